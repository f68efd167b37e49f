"""Quantised products at a layer's sizes, with every tile, tuned, in a CUDA graph and exported."""

import importlib

import pytest
import torch

import cutlass_ops as ops
from tests import building
from tests.gpu.marks import sweep
from tests.gpu.support import Guarded, assert_matches, kinds_launched, require_hopper
from tests.quantized import KINDS, assert_quantizes, four_bit, normal, operands

GEMM = ops.Gemm(element_D="f32")


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape", [(3, 4100, 4112), (29, 14340, 1040), (61, 2056, 8192), (121, 12040, 2064), (2711, 4360, 1168)]
)
def test_a_layer_is_one_kernel_and_needs_no_memory(kind, shape):
    (a, w, left, right), D = operands(kind, *shape), Guarded(shape[:2])
    assert kinds_launched(lambda: GEMM.run(a, w.T, D=D.tensor)) == [3]
    assert_matches(D.tensor, left @ right.T)
    D.assert_intact()


def test_fp8_of_any_values_is_as_close_as_a_rounding_to_bf16():
    x, w = ops.quantize(normal(300, 8192), "e4m3", (1, 128)), ops.quantize(normal(520, 8192), "e4m3", (128, 128))
    exact = x.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    assert torch.dist(ops.Gemm().run(x, w.T).double(), exact) < 1.02 * torch.dist(exact.bfloat16().double(), exact)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_an_infinite_scale_or_row_stays_in_its_place(kind):
    a, w, left, right = operands(kind, 40, 300, 400)
    w.scale[-1, -1] = torch.inf
    first = 256 if kind == "fp8" else 299
    found = GEMM.run(a, w.T)
    assert not found[:, first:].isfinite().any()
    assert_matches(found[:, :first], left @ right[:first].T)


@pytest.mark.parametrize("kind", [sweep("fp8"), sweep("int4")])
def test_every_candidate_of_tuning_is_right(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    (a, w, left, right), plan = operands(kind, 48, 1000, 2048), ops.Gemm(element_D="f32")
    assert len(plan.lower(a, w.T).tune()) > 2
    assert_matches(plan.run(a, w.T), left @ right.T)


def test_a_graph_replays_with_new_codes_and_scales():
    x, (w, _), (other, value) = normal(8, 2048), four_bit(1024, 2048), four_bit(1024, 2048)
    GEMM.run(x, w.T)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = GEMM.run(x, w.T)
    for target, source in zip(w.parts, other.parts, strict=True):
        target.copy_(source)
    graph.replay()
    assert_matches(y, x.double() @ value.T)


@building.needs_nvcc
def test_an_exported_package_takes_and_returns_them(tmp_path, monkeypatch):
    plan = ops.Gemm(epilogue=lambda accum: ops.quantize(accum, "e4m3", (1, 128)))
    a, w, _, _ = operands("int4", 200, 256, 512)
    building.install(plan.lower(a, w.T).export(tmp_path / "project", "narrow", target="torch"), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    run, (a, w, left, right) = importlib.import_module("narrow").run, operands("int4", 333, 400, 256)
    assert_quantizes(ops.Quantized(*run(a, w.T), (1, 128)), left @ right.T, 1e-4)
    with pytest.raises(ValueError, match="B must be a Quantized with the format"):
        run(a, four_bit(400, 256, zero="whole")[0].T)
