"""The README's install line under pip's own resolver, among empty packages that have the real ones' requirements."""

import json
import os
import re
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
BINDINGS = ("12.9.4", "12.9.11", "13.0.3", "13.5.1")
TORCH = {"2.9.1": [], "2.10.0": ["cuda-bindings==12.9.4"], "2.16.0": ["cuda-bindings>=13.0.3,<14"]}


def write_wheel(folder, name, version, requirements=()):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: torch"]
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines + [f"Requires-Dist: {r}" for r in requirements]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path


@pytest.mark.parametrize(
    ("installed", "is_whole_line"),
    [
        ({"torch": "2.9.1"}, True),
        ({"torch": "2.10.0", "cuda-bindings": "12.9.4"}, True),
        ({"torch": "2.10.0", "cuda-bindings": "12.9.4"}, False),
        ({"torch": "2.16.0", "cuda-bindings": "13.0.3", "nvidia-cuda-cccl": "13.3.5"}, True),
    ],
)
def test_installing_changes_none_of_pytorchs_packages(tmp_path, installed, is_whole_line):
    requirements = metadata.requires("cutlass-ops")
    ours = write_wheel(tmp_path, "cutlass-ops", "1", requirements)
    for each in map(Requirement, requirements):
        if not each.marker and each.name not in ("cuda-bindings", "nvidia-cutlass"):
            write_wheel(tmp_path, each.name, metadata.version(each.name))
    write_wheel(tmp_path, "nvidia-cuda-cccl", "13.3.5")
    write_wheel(tmp_path, "nvidia-cutlass", "4.2.0.0", ["cuda-python>=11.8.0"])
    for version in BINDINGS:
        write_wheel(tmp_path, "cuda-bindings", version)
        write_wheel(tmp_path, "cuda-python", version, [f"cuda-bindings~={version}"])
    for version, needed in TORCH.items():
        write_wheel(tmp_path, "torch", version, needed)

    venv.create(tmp_path / "env")
    (line,) = re.findall(r"^pip install .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    line = (line if is_whole_line else line.partition(" $(")[0]).replace("'.[", f"'{ours}[")
    script = f"""
        pip() {{ '{sys.executable}' -m pip --python env/bin/python "$@"; }}
        pip install {" ".join(f"{name}=={version}" for name, version in installed.items())} &&
        {line} --dry-run --report report.json"""
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env={"PATH": os.environ["PATH"], **settings}, check=True)
    added = {each["metadata"]["name"] for each in json.loads((tmp_path / "report.json").read_text())["install"]}
    assert "cutlass-ops" in added and not added & installed.keys()
