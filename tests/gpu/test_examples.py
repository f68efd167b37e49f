"""The examples and the README's code. Each checks its own results."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py") if path.stem != "demo"))
def test_example(name, capsys, monkeypatch):
    if name == "resnet50.py":
        pytest.importorskip("torchvision")
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"against float64: (\S+)", printed)[1]) < 2e-3
    assert "TFLOP/s" in printed


def test_readme():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], scope)
    expected = scope["swiglu"](scope["x"].double() @ scope["w"].double().T)
    assert (scope["h"] - expected).norm() / expected.norm() < 2e-3
    assert scope["y"].dtype == torch.bfloat16
