"""The pages that a reader follows step by step."""

import re
import shlex
import subprocess
from pathlib import Path

from cutlass_ops.cli.main import main
from tests import machine
from tests.building import build, needs_nvcc

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@needs_nvcc
def test_from_export_to_a_running_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block("export.md", "python"), {})
    Path("CMakeLists.txt").write_text(block("export.md", "cmake"))
    Path("main.cpp").write_text(block("export.md", "cpp"))
    done = subprocess.run(build(tmp_path) / "app", capture_output=True, text=True)
    assert done.stdout == "33\n" if machine.has_gpu() else "there is no GPU" in done.stderr


def test_the_command_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mlp.py").write_text("from tests.exports import swiglu")
    for line in block("cli.md", "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0
        assert "__global__" in capsys.readouterr().out


def test_every_link_leads_somewhere():
    for page in (*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")):
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles)], anchor
