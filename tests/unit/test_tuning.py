"""Short lists, and the records that tuning leaves."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from cutlass_ops.compiler import packs
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.tuning import records
from cutlass_ops.tuning.shortlist import shortlist
from tests import machine, tuned_functions, tuned_setups
from tests.exports import CASES, on_host

X, W = TensorSpec((512, 256), "bf16"), TensorSpec((256, 384), "bf16", (1, 256))
TILE = ops.Tile(256, 128, 64, 4, (1, 2), "cooperative")

STORED_KEY = "b67ec0bbfcbe1e325764f3a29c8126c484ff98ac"
STORED = {
    "version": 1,
    "gpu": "NVIDIA H200",
    "microseconds": 5.0,
    "problem": {
        **{"plan": "gemm", "arch": "sm_90a", "window": None, "operations": ["maximum", "mul"]},
        "tensors": {
            "A": ["bfloat16", [512, 256], [256, 1], 16],
            "B": ["bfloat16", [256, 384], [1, 256], 16],
            "D": ["bfloat16", [512, 384], [384, 1], 16],
        },
        "asked": {
            **{"api": None, "tile": None, "scheduler": "auto", "splits": 1, "slices": 1},
            **{"swaps": None, "order": None, "width": 0, "fast_accum": False, "deterministic": True},
        },
    },
    "setup": {
        "tile": {"m": 256, "n": 128, "k": 64, "stages": 4, "cluster": [1, 2], "schedule": "cooperative"},
        **{"api": 3, "scheduler": "data_parallel", "splits": 1, "slices": 1},
        **{"swaps": False, "order": [2, 1], "width": 0},
    },
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    return Cache.current()


def lowered(x=X):
    return ops.Gemm(activation="relu").lower(x, W)


def test_a_record_of_format_1_steers_its_own_problem_and_its_export(cache, tmp_path):
    cache.write(STORED_KEY, "tuning", json.dumps(STORED).encode())
    assert [kernel.tile for kernel in lowered().kernels] == [TILE]
    assert "256x128x64" in (lowered().export(tmp_path / "mlp", "mlp") / "src" / "kernel_0.cu").read_text()
    assert lowered(TensorSpec((520, 256), "bf16")).kernels[0].tile != TILE
    assert ops.Gemm(activation="relu", api=2).lower(X, W).kernels[0].api == 2


@pytest.mark.parametrize("name", tuned_functions.NAMES)
def test_the_records_that_the_first_release_packed_are_used(cache, name):
    assert tuned_functions.lowered(name).kernels[0].tile != TILE
    packs.unpack(cache, Path(__file__).parents[1] / "data" / "tuning_0.1.0.zip")
    assert tuned_functions.lowered(name).kernels[0].tile == TILE


@pytest.mark.parametrize("name", tuned_setups.CALLS)
def test_each_hopper_setup_that_the_first_release_packed_is_used(cache, name):
    lower, setup = tuned_setups.CALLS[name], tuned_setups.SETUPS[name]
    assert setup["tile"] not in [kernel.tile for kernel in lower().kernels]
    assert packs.unpack(cache, Path(__file__).parents[1] / "data" / "hopper_0.1.0.zip") == len(tuned_setups.CALLS) + 2
    assert all(cache.read(entry.path.stem, entry.kind) for entry in cache.entries())
    assert setup["tile"] in [kernel.tile for kernel in lower().kernels]
    assert setup.items() <= vars(lower()._spec.tuned().config).items()


def test_a_record_serves_no_other_function(cache):
    cache.write(STORED_KEY, "tuning", json.dumps(STORED).encode())
    assert all(ops.Gemm(activation=name).lower(X, W).kernels[0].tile != TILE for name in (None, "relu6", "gelu"))


def test_a_record_belongs_to_its_model_of_gpu(cache):
    spec = lowered()._spec
    binding, h200 = spec.bind(), replace(spec.gpu, model="NVIDIA H200")
    config = replace(binding.config, api=3, tile=TILE, scheduler="data_parallel", swaps=False, order=(2, 1))
    records.keep(spec.plan._problem(spec.operands, binding, h200), h200, config, 5.0)
    assert json.loads(cache.read(STORED_KEY, "tuning")) == STORED
    assert replace(spec, gpu=h200).tuned().config == config
    assert replace(spec, gpu=replace(h200, model="NVIDIA H100 PCIe")).tuned().config is None


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (None, "damaged"),
        (b"[1]", "damaged"),
        (b"\xff{", "damaged"),
        (STORED | {"version": 2}, "has format 2"),
        (STORED | {"problem": {}}, "damaged"),
        *((STORED | {"setup": STORED["setup"] | c}, "damaged") for c in ({"order": [3, 1]}, {"slices": 0}, {"x": 1})),
        (STORED | {"setup": STORED["setup"] | {"width": 7}}, "No kernel fits"),
        (STORED | {"setup": STORED["setup"] | {"api": 2}}, "No kernel fits"),
    ],
)
def test_a_damaged_or_newer_record_is_ignored_with_a_warning(cache, payload, reason):
    default = lowered().source
    cache.write(STORED_KEY, "tuning", payload if isinstance(payload, bytes) else json.dumps(payload or STORED).encode())
    if payload is None:
        (path,) = cache.folder.glob("*.tuning")
        path.write_bytes(path.read_bytes()[:-3])
    with pytest.warns(RuntimeWarning, match=f"ignores the tuning record.*{reason}"):
        assert lowered().source == default


def test_a_record_with_more_stages_than_now_fit_keeps_its_tile(cache):
    tile = STORED["setup"]["tile"] | {"stages": 30}
    cache.write(STORED_KEY, "tuning", json.dumps(STORED | {"setup": STORED["setup"] | {"tile": tile}}).encode())
    found = lowered().kernels[0].tile
    assert (found.m, found.n, found.schedule) == (tile["m"], tile["n"], tile["schedule"]) and found.stages < 30


def listed(program):
    binding = program._spec.bind()
    return shortlist(lambda config: binding.schedule(program._spec.gpu, config), binding.config), binding.config


@pytest.mark.parametrize("case", ["gemm_3x", "gemm_2x", "gated", "fp8", "offsets", "dgrad", "stream_k_3x"])
def test_a_short_list_starts_with_the_default_and_keeps_what_was_asked(case):
    plan, operands, (sizes, *_) = CASES[case]
    schedules, asked = listed(plan.lower(**operands(on_host, *sizes)))
    assert next(iter(schedules)) == asked and 2 < len(schedules) <= 12
    for schedule in schedules.values():
        kernel = schedule.launches[-1].kernel
        assert asked.api in (None, kernel.api) and ("stream_k" in kernel.name or asked.scheduler != "stream_k")


@pytest.mark.parametrize("case", ["conv_3x", "dgrad_3x", "wgrad_3x", "stem", "split"])
def test_a_record_can_keep_every_setup_of_a_short_list(case):
    plan, operands, (sizes, *_) = CASES[case]
    free = ops.Gemm() if case == "split" else ops.Conv2d(plan._kind)
    schedules, asked = listed(free.lower(**operands(on_host, *sizes)))
    assert len(schedules) > 2 and any(config.width for config in schedules)
    for config in schedules:
        record = {"version": 1, "problem": {}, "setup": records._setup(config)}
        assert records._decoded(json.dumps(record).encode(), "{}", asked) == config


def test_a_given_tile_stays():
    schedules, _ = listed(ops.Gemm(tile=TILE, scheduler="data_parallel").lower(X, W))
    assert {launch.kernel.tile for schedule in schedules.values() for launch in schedule.launches} == {TILE}


@pytest.mark.parametrize("budget", [0, -1, "long", float("nan"), True])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ops.OperandError, match="budget_s"):
        lowered().tune(budget)


@pytest.mark.skipif(machine.has_gpu(), reason="needs a machine without a GPU")
def test_tuning_needs_a_gpu():
    with pytest.raises(ops.DeviceError, match="tune a kernel"):
        lowered().tune()
