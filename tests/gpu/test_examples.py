"""The examples. Each checks its own results."""

import re
import runpy
from pathlib import Path

import pytest

from tests.gpu.marks import sweep

ROOT = Path(__file__).parents[2]


def run_example(name):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


LARGE = {"demo", "resnet50", "llama_mlp", "int4_llama", "transformer"}
SMALL = sorted({path.stem for path in ROOT.glob("examples/*.py")} - LARGE)


@pytest.mark.parametrize("name", [sweep(name) if name == "moe" else name for name in SMALL])
def test_example(name, capsys):
    run_example(name)
    assert capsys.readouterr().out


@pytest.mark.sweep
def test_resnet50(capsys, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr("sys.argv", ["resnet50.py"])
    run_example("resnet50")
    assert "relative error" in capsys.readouterr().out


@pytest.mark.sweep
def test_llama_mlp(capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("sys.argv", ["llama_mlp.py"])
    run_example("llama_mlp")
    assert "torch.compile" in capsys.readouterr().out


@pytest.mark.sweep
def test_int4_llama(capsys):
    run_example("int4_llama")
    wide, narrow = map(float, re.findall(r"(\d+) MiB", capsys.readouterr().out))
    assert narrow < 0.3 * wide


def test_a_transformers_loss_follows_eager_pytorchs(capsys):
    run_example("transformer")
    losses = [tuple(map(float, each)) for each in re.findall(r"eager (\S+), fused (\S+)", capsys.readouterr().out)]
    assert losses[-1][0] < losses[0][0] / 2
    assert all(fused == pytest.approx(eager, rel=0.05, abs=0.02) for eager, fused in losses)


def test_demo(capsys):
    run_example("demo")
    printed = capsys.readouterr().out
    assert float(re.search(r"against float64: (\S+)", printed)[1]) < 2e-3
    assert "TFLOP/s" in printed
