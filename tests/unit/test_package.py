import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cutlass_ops.epilogues.functions import FUNCTIONS

ROOT = Path(__file__).parents[2]
LAYERS = ["arguments", "epilogues", "emitter", "compiler", "runtime", "frameworks", "families", "lowering"]
LAYERS += ["tuning", "export", "api", "pytorch", "nn", "compat", "cli"]
"""From the bottom up. A module may import from its own layer and from those before it."""
OUTSIDE = {
    "torch": {"frameworks", "pytorch", "nn"},
    "cupy": {"frameworks"},
    "cuda": {"runtime"},
    "subprocess": {"compiler"},
    "cutlass_cppgen": set(),
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(layer):
    return ((path.name, name) for path in (ROOT / "cutlass_ops" / layer).rglob("*.py") for name in imported_by(path))


def test_every_subpackage_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("cutlass_ops/*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_downward(layer):
    for file, name in imports(layer):
        package, *rest = name.split(".")
        if name == "cutlass_ops":
            assert LAYERS.index(layer) > LAYERS.index("nn"), f"{layer}/{file} imports the whole package"
        elif package == "cutlass_ops":
            assert rest[0] in LAYERS[: LAYERS.index(layer) + 1], f"{layer}/{file} imports {name}"
        assert layer in OUTSIDE.get(package, {layer}), f"{layer}/{file} imports {name}"
        assert name != "cuda.bindings.driver" or layer == "runtime", f"{layer}/{file} calls the driver"


def test_no_modules_import_each_other_in_a_circle():
    """Not even inside a function, or only for the type checker."""
    paths = [
        *ROOT.glob("cutlass_ops/*.py"),
        *(p for name in LAYERS for p in (ROOT / "cutlass_ops" / name).rglob("*.py")),
    ]
    files = {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}
    needs = {module: set() for module in files}
    for module, path in files.items():
        for name in imported_by(path):
            needs[module] |= {next((each for each in (name, name.rpartition(".")[0]) if each in files), name)}
    graphlib.TopologicalSorter(needs).prepare()


def test_importing_touches_no_gpu_no_torch_and_no_files(tmp_path):
    (tmp_path / "arguments.py").write_text("raise RuntimeError('the project of the user was imported')")
    script = (
        "import sys, cutlass_ops;"
        "print([m for m in ('torch', 'cupy', 'cuda.bindings', 'scipy') if m in sys.modules],"
        " 'libcuda' in open('/proc/self/maps').read())"
    )
    environment = {"PYTHONPATH": ":".join([str(ROOT), *sys.path]), "HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert printed.strip() == "[] False"
    assert [path.name for path in tmp_path.iterdir()] == ["arguments.py"]


def test_the_guide_lists_every_operation():
    guide = (ROOT / "docs" / "epilogues.md").read_text()
    assert [name for name in FUNCTIONS if not re.search(rf"`{name}[`(]", guide)] == []
