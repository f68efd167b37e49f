"""Exported code gives `run`'s bits, at the example's sizes and at others."""

import importlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cutlass_ops as ops
from benchmarks.timing import microseconds, rotating
from tests import building
from tests.building import Exported, as_members, build, needs_nvcc, run, with_outputs
from tests.exports import CASES, ON_HOPPER, called, export, scaled
from tests.gpu import support
from tests.gpu.marks import only, sweep

pytestmark = needs_nvcc
ONE_OF_EVERY_PLAN = (
    "elastic",
    "split",
    "fp8",
    "batch",
    "gated",
    "stream_k_2x",
    "parallel",
    "lists",
    "conv_2x",
    "reduce",
    "in_place",
    "layer",
)


def new(*shape, dtype=torch.float16):
    return support.normal(*shape, dtype=dtype)


def exact(*shape, dtype=torch.float16):
    """At other sizes `run` may split K otherwise. These sums do not depend on their order."""
    return support.quarters(*shape, dtype=dtype)


def twice(operands, make, sizes):
    """Equal operands in two places."""
    for _ in range(2):
        torch.manual_seed(1)
        yield operands(make, *sizes)


@pytest.mark.parametrize("case", only(ONE_OF_EVERY_PLAN, CASES))
def test_an_export_gives_the_bits_of_run(tmp_path, case):
    if case in ON_HOPPER:
        support.require_hopper()
    plan, operands, every = CASES[case]
    assert "100% tests passed" in (report := run("ctest", "--test-dir", build(export(case, tmp_path, new))))
    assert "Skipped" not in report
    library = Exported(tmp_path, case)
    for sizes in every:
        ours, theirs = twice(operands, new if sizes is every[0] else exact, sizes)
        objects, outputs = with_outputs(plan, ours, "cuda")
        launch = library.bind(as_members(objects))
        assert launch() == building.SUCCESS, library.text("last_error")
        if case != "in_place":  # Nothing may be left over in the workspace.
            assert launch() == building.SUCCESS
        results = called(plan, theirs)
        for found, expected in zip(outputs, tree_leaves(getattr(results, "parts", results)), strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text, s=sizes: f"{s}: {text}")


def test_an_exports_dropout_follows_its_seed(tmp_path, monkeypatch):
    x = torch.ones(300, 256, device="cuda")
    dropped = ops.jit(lambda x: torch.nn.functional.dropout(x, 0.5))
    building.install(dropped.lower(x).export(tmp_path / "project", "dropped", target="torch"), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    first, again, other = (importlib.import_module("dropped").run(x, seed=seed) for seed in (7, 7, 8))
    assert torch.equal(first, again) and first.unique().tolist() == [0, 2]
    assert abs(first.mean() - 1) < 0.02 and abs((first * other).mean() - 1) < 0.04


def test_statuses_streams_and_graphs(tmp_path):
    plan, operands, _ = CASES["gemm_2x"]
    build(export("gemm_2x", tmp_path, new))
    library, given = Exported(tmp_path, "gemm_2x"), operands(exact, 64, 32, 32)
    launch, D = library.bind(given), given["D"].fill_(7)
    assert launch(A=given["A"].data_ptr() + 2) == building.MISALIGNED
    assert library.text("last_error") == "A must be aligned to 16 bytes"
    assert launch(B=None) == building.NULL_ARGUMENT
    assert launch(A=D) == launch(C=D) == building.OVERLAP
    assert (D == 7).all()

    product = {name: given[name] for name in ("A", "B", "alpha", "bias")}
    for C in (None, torch.full_like(given["C"], float("nan"))):
        assert launch(C=C, beta=0.0) == building.SUCCESS
        assert torch.equal(D, plan.run(**product))
    expected, C = plan.run(**{**given, "D": None}), given["C"].clone()
    assert library.bind({**given, "C": C, "D": C})() == building.SUCCESS
    assert torch.equal(C, expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Waiting or allocating would fail here.
        assert launch() == building.SUCCESS
    D.fill_(7)
    graph.replay()
    assert torch.equal(D, expected)

    empty = operands(exact, 16, 8, 0)
    empty["C"].fill_(1), empty["bias"].zero_()
    launch = library.bind(empty)
    assert launch(workspace=None) == building.NULL_ARGUMENT
    assert launch() == building.SUCCESS and (empty["D"] == 2).all()


@pytest.mark.sweep
def test_an_exported_gemm_is_within_2_percent_of_run(tmp_path):
    plan, (rows, width) = ops.Gemm(), (8192, 4096)
    calls = rotating(lambda: {"A": new(rows, width), "B": new(width, width).T, "D": new(rows, width), "alpha": 1.0})
    build(plan.lower(**calls[0]).export(tmp_path, "dense"))
    times = microseconds({"export": Exported(tmp_path, "dense").bind(calls[0]), "run": plan.run}, calls)
    assert times["export"] < 1.02 * times["run"], times


def test_the_ramp_with_a_dynamic_m(tmp_path):
    specs = {"s": ops.TensorSpec(("M", 1), "f32"), "b": ops.TensorSpec((8,), "f32")}
    plan = ops.Gemm(epilogue=scaled, element_D="f32", arch="sm_80")
    build(plan.lower(ops.TensorSpec(("M", 8), "f16"), ops.TensorSpec((8, 8), "f16"), **specs).export(tmp_path, "ramp"))
    for rows in (16, 20_000):
        ramp, steps = (
            torch.arange(-3, 5, device="cuda").repeat(rows, 1).half(),
            torch.arange(rows, device="cuda").float(),
        )
        given = {"A": ramp, "B": torch.eye(8, device="cuda").half(), "s": steps[:, None] + 1, "b": steps[:8]}
        assert Exported(tmp_path, "ramp").bind(given | {"D": (D := ramp.float())})() == building.SUCCESS
        assert D[1].tolist() == [0, 0, 0, 3, 6, 9, 12, 15]


@pytest.mark.parametrize("case", ["sums", "in_place", sweep("dgrad"), sweep("lists")])
def test_a_torch_export(tmp_path, monkeypatch, case):
    plan, operands, every = CASES[case]
    building.install(export(case, tmp_path / "project", new, target="torch"), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    module, operator = importlib.import_module(case), getattr(torch.ops, case).run.default

    for sizes in every:
        ours, theirs = twice(operands, exact, sizes)
        ours = {name: item for name, item in ours.items() if name not in ("stride", "padding")}
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = tree_leaves(ours)[0]
            saved = first.clone()
            first.zero_()
            torch.cuda._sleep(10**7)  # A launch on another stream would read the zeros.
            first.copy_(saved)
            found = module.run(**ours)
        stream.synchronize()
        torch.testing.assert_close(found, called(plan, theirs), rtol=0, atol=0)

    given = operands(exact, *every[0])
    shape = [list(given.pop("output_shape"))] if "output_shape" in given else []
    args = [item for name, items in given.items() if name not in ("stride", "padding") for item in tree_leaves(items)]
    if case == "in_place":  # opcheck wants no two arguments to share memory.
        args = [item.clone() for item in args]
    torch.library.opcheck(operator, (*args, *shape))
    expected = operator(*args, *shape)
    torch.testing.assert_close(torch.compile(operator, fullgraph=True, backend="aot_eager")(*args, *shape), expected)
    second = len(tree_leaves(next(iter(given.values()))))
    args[second] = args[second][:-1]
    with pytest.raises(ValueError, match="it needs"):
        operator(*args, *shape)
