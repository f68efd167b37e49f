"""For tests that run kernels on a GPU, and `reference` in their place where there is none."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.composites import spread
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.frameworks.torch_random import draw_seed
from tests.machine import has_gpu

DEVICE = "cuda" if has_gpu() else "cpu"


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _by_reference(plan, objects, stream, key=None, extras=None):
    """Stands in for `Plan._run`: it chooses the kernels, and then fills the outputs from the reference."""
    objects = spread(objects)
    copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), objects)  # NumPy would pin their storage.
    operands = plan._read(copies, key if extras is None else extras)
    plan._lower(operands)
    binding = plan._bind(operands)
    if binding.draws and SEED not in objects:
        operands = operands.with_seed(draw_seed(-1))
        objects |= {name: operands.values[name] for name in (SEED, SEED_ADDRESS)}
    with mock.patch.object(plan, "_bind", return_value=replace(binding, results=dict)):
        results = plan._reference(operands)
    for view in binding.outputs:
        if view.rank == 4 and view.buffer not in objects and torch.is_tensor(found := results[view.buffer]):
            results[view.buffer] = found.new_empty_strided(view.shape, view.strides).copy_(found)  # Maybe channels-last
    for name in results.keys() & objects.keys():
        objects[name].detach().copy_(results[name])
    return binding.results(results | objects)


@pytest.fixture
def launches(monkeypatch):
    """The plans that have run."""
    plans, run = [], Plan._run if DEVICE == "cuda" else _by_reference

    def counted(plan, *args):
        plans.append(plan)
        return run(plan, *args)

    monkeypatch.setattr(Plan, "_run", counted)
    return plans
