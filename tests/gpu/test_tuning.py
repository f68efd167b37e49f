"""Tuning on 2.x kernels, which are quick to build. The benchmarks tune 3.x ones."""

import os
import subprocess
import sys
import time

import pytest
import torch

import cutlass_ops as ops
from cutlass_ops.cli.main import main
from cutlass_ops.tuning import tuner
from tests.gpu.support import assert_matches, launched, normal, product, quarters, require_hopper

pytestmark = pytest.mark.usefixtures("tuning_cache")


def test_later_calls_use_the_winner_and_no_tensor_changes(tuning_cache, monkeypatch):
    A, B, D = quarters(520, 256), quarters(256, 384), normal(520, 384)
    plan, other, saved = ops.Gemm(api=2), ops.Gemm(api=2), [t.clone() for t in (A, B, D)]
    default = launched(lambda: other.run(A, B))
    timed = tuner._timed

    def default_last(*args):
        times = timed(*args)
        return dict(sorted(((c, t + 100 * (c.tile is None)) for c, t in times.items()), key=lambda pair: pair[1]))

    monkeypatch.setattr(tuner, "_timed", default_last)
    program = plan.lower(A, B, D=D)
    timings = program.tune(budget_s=200)
    assert all(map(torch.equal, (A, B, D), saved))
    assert len(timings) == 3 and timings[-1].is_default and 1 < timings[0].microseconds <= timings[1].microseconds < 100
    assert [kernel.tile for kernel in program.kernels] == [timings[0].tile]
    assert launched(lambda: other.run(A, B)) == list(timings[0].kernels) != default
    assert_matches(other.run(A, B), product(A, B))
    assert len(list(tuning_cache.folder.glob("*.tuning"))) == 1


@pytest.mark.parametrize("rows", [64, 8200], ids=["against the reference", "against the default"])
def test_a_wrong_candidate_is_dropped(monkeypatch, rows):
    shortlist = tuner.shortlist

    def spoilt(*args):
        schedules = shortlist(*args)
        list(schedules.values())[1].launches[0].arguments.settings["k"] //= 2
        return schedules

    monkeypatch.setattr(tuner, "shortlist", spoilt)
    with pytest.warns(RuntimeWarning, match="wrong result and is dropped"):
        timings = ops.Gemm(api=2).lower(quarters(rows, 256), quarters(256, 384)).tune(budget_s=200)
    assert len(timings) == 2


def test_a_short_budget_leaves_out_what_is_not_built():
    program = ops.Gemm(api=2, activation="mish").compile(quarters(64, 64), quarters(64, 64))
    start = time.monotonic()
    assert [timing.is_default for timing in program.tune(budget_s=0.2)] == [True]
    assert time.monotonic() - start < 5


def test_orders_of_a_hopper_tile_and_groups():
    require_hopper()
    A, B = quarters(2048, 128), quarters(128, 2048)
    plan = ops.Gemm(tile=ops.Tile(128, 128, 64, cluster=(2, 1)), scheduler="data_parallel")
    assert len({timing.order for timing in plan.lower(A, B).tune(budget_s=200)}) >= 8
    assert_matches(plan.run(A, B), product(A, B))
    specs = ops.TensorSpec((300, 64), "f16"), ops.TensorSpec((4, 64, 32), "f16")
    assert len(ops.GroupedGemm(api=2).lower(*specs, offsets=ops.TensorSpec((4,), "int32")).tune(budget_s=200)) == 3


def test_a_pack_runs_its_tuned_kernel_where_no_compiler_is(tmp_path, monkeypatch, capsys):
    assert main(["tune", "-m", "520", "-n", "384", "-k", "256", "--dtype", "f16", "--layout", "NN", "--api", "2"]) == 0
    winner = capsys.readouterr().out.split()[2]
    assert main(["cache", "pack", str(tmp_path / "all.zip")]) == 0
    with monkeypatch.context() as patch:
        patch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "elsewhere"))
        assert main(["cache", "unpack", str(tmp_path / "all.zip")]) == 0
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    script = (
        "import numpy as np, cutlass_ops as ops; A, B = np.ones((520, 256), 'f2'), np.ones((256, 384), 'f2');"
        "plan = ops.Gemm(api=2); print(plan.lower(A, B).kernels[0].name, plan.run(A, B).mean())"
    )
    environment |= {"PATH": "", "CUTLASS_OPS_NO_COMPILE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [winner, "256.0"]
