"""For tests of `ops.nn` that run its kernels on a GPU, and `reference` in their place where there is none."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import cutlass_ops as ops
from tests.machine import has_gpu

DEVICE = "cuda" if has_gpu() else "cpu"


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _by_reference(plan, *args, out=None, stream=None, **named):
    D = named.get("D")
    given, named = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (args, named))
    results = plan.reference(*given, out=out, **named)
    for name, buffer in (out or {"D": args[-1] if args else D}).items():
        buffer.copy_(results[name] if out else results)


@pytest.fixture
def launches(monkeypatch):
    """The plans that have run."""
    plans = []
    for kind in (ops.Gemm, ops.Elementwise, ops.Reduce):

        def run(plan, *args, _run=kind.run if DEVICE == "cuda" else _by_reference, **named):
            plans.append(plan)
            return _run(plan, *args, **named)

        monkeypatch.setattr(kind, "run", run)
    return plans
