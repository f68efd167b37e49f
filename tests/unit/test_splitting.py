"""Which kernels stream-K, split-K, a short M and `Reduce` get, and what is refused."""

import numpy as np
import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec, Tile
from tests.unit.test_planning import launches, linear


def names(program):
    return [kernel.name.removeprefix("cutlass_ops_") for kernel in program.kernels]


def streams(options, *sizes):
    (name,) = names(ops.Gemm(**options).lower(*linear(*sizes)))
    return name.endswith("stream_k")


@pytest.mark.parametrize("api", [2, 3])
def test_the_scheduler_that_is_asked_for(api):
    assert streams({"api": api, "scheduler": "stream_k"}, 128, 128, 64)
    assert streams({"api": api, "split_k": 2}, 128, 128, 64)
    assert not streams({"api": api, "split_k": 1}, 128, 128, 64)
    assert not streams({"api": api, "scheduler": "data_parallel"}, 128, 128, 65536)


@pytest.mark.parametrize(
    ("options", "m", "n"),
    [
        ({"arch": "sm_80"}, 256, 256),
        ({"tile": Tile(128, 256, 64)}, 2176, 2048),
    ],
)
def test_auto_streams_where_the_last_wave_is_mostly_empty_and_k_is_long(options, m, n):
    assert streams(options, m, n, 16384)
    assert not streams(options, 256, 256, 256)
    assert not streams(options, 8192, 8192, 8192)


def test_auto_takes_parallel_slices_for_a_few_tiles_of_a_very_long_k():
    """A weight's gradient. The last slice is shorter, and still of the same launch."""
    A, B = TensorSpec((512, 24001), "bf16", (1, 512)), TensorSpec((24001, 512), "bf16")
    product, reduction = (launch.arguments.settings for launch in launches(ops.Gemm(), A=A, B=B))
    assert product["batches"] == reduction["parts"] == -(-24001 // product["slice"]) == 7  # 112 blocks


@pytest.mark.parametrize("shape", [(8, 1024, 8192), (128, 4096, 14336), (40, 1536, 8960)])
def test_auto_splits_a_long_k_in_clusters_that_all_fit_at_once(shape):
    operands = dict(zip("AB", linear(*shape), strict=True))
    (launch,) = launches(ops.Gemm(), **operands)
    settings = launch.arguments.settings
    assert launch.kernel.is_split and 40 < settings["blocks"] <= (132 if settings["cluster_parts"] == 2 else 116)
    assert not launches(ops.Gemm(scheduler="data_parallel"), **operands)[0].kernel.is_split


@pytest.mark.parametrize("shape", [("M", 4096, 14336), ("M", 1024, 8200), (128, "N", 16384), (64, 512, "K")], ids=str)
def test_a_dynamic_size_lists_the_kernels_that_split_too(shape):
    plan = ops.Gemm(activation="relu")
    listed = {kernel.source for kernel in plan.lower(*linear(*shape)).kernels}
    for size in (8, 32, 64, 128, 256, 1152, 4096, 8200, 65536):
        sizes = (size if isinstance(extent, str) else extent for extent in shape)
        assert {kernel.source for kernel in plan.lower(*linear(*sizes)).kernels} <= listed


@pytest.mark.parametrize("n", [320, 1280, 2560])
def test_a_gradient_over_any_number_of_tokens_lists_all_its_sliced_kernels(n):
    def kernels(m, k):
        A, B = TensorSpec((m, k), "bf16", (1, m)), TensorSpec((k, n), "bf16")
        return {kernel.source for kernel in ops.Gemm().lower(A, B).kernels}

    for m in (128, 320, 640, 1536):
        assert set().union(*(kernels(m, k) for k in (512, 4096, 24000, 131072))) <= kernels(m, "K")


def test_parallel_slices_are_a_batch_and_share_a_kernel_among_epilogues():
    A, B = linear(64, 64, 4096)
    product, reduction = launches(ops.Gemm(split_k=("parallel", 4)), A=A, B=B)
    assert [product.arguments.settings[name] for name in ("batches", "k")] == [4, 1024]
    assert reduction.arguments.settings["parts"] == 4
    plain, gated = (ops.Gemm(split_k=("parallel", 4), epilogue=e).lower(A, B).kernels for e in (None, F.glu))
    assert plain[0].source == gated[0].source
    assert plain[1].source != gated[1].source


@pytest.mark.parametrize("k", [1, 15, 16, 47, 48, 49, 1000, 3072, 3073, 100_000])
def test_parallel_slices_cover_k_exactly_once(k):
    A, B = linear(64, 64, k)
    *products, reduction = launches(ops.Gemm(split_k=("parallel", 3)), A=A, B=B)
    slices = [launch.arguments.views["A"] for launch in products]
    covered = [a.offset + i * a.strides[0] + j for a in slices for i in range(a.shape[0]) for j in range(a.shape[2])]
    assert covered == list(range(k))
    assert reduction.arguments.settings["parts"] == sum(a.shape[0] for a in slices)


def test_a_short_m_becomes_the_narrow_side_of_the_tile():
    A, B = linear(8, 4096, 4096)
    (launch,) = launches(ops.Gemm(), A=A, B=B)
    assert (launch.arguments.settings["m"], launch.arguments.settings["n"]) == (4096, 8)
    assert launch.kernel.tile.n < 64


@pytest.mark.parametrize("split_k", [0, -1, True, 2.0, "2", ("atomic", 2), ("serial", 0), ("parallel",), (2, 2)])
def test_a_bad_split_k_is_refused(split_k):
    with pytest.raises(ops.OperandError, match="split_k is"):
        ops.Gemm(split_k=split_k)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ops.Gemm(scheduler="stream_k", tile=Tile(64, 128, 64, schedule="pingpong")).lower(*linear()),
            r'Tile\(128, 128, 64, schedule="cooperative"\)',
        ),
        (lambda: ops.Gemm(split_k=2, api=2).lower(*linear(2**20, 2**20, 2**20)), "in int32"),
        (lambda: ops.Gemm(split_k=2, api=3).lower(*linear(2**20, 2**20, 2**20)), "in int32"),
        (lambda: ops.GroupedGemm(scheduler="stream_k"), "call a Gemm"),
        (lambda: ops.GroupedGemm(split_k=("parallel", 2)), "call a Gemm"),
        (lambda: ops.Reduce(tile=Tile(64, 64, 32)), "use Gemm"),
        (lambda: ops.Reduce(element_accumulator="f16").lower(TensorSpec((2, 8, 8), "f16")), "is float32"),
    ],
)
def test_what_cannot_be_built_names_what_can(make, message):
    with pytest.raises(ops.UnsupportedError, match=message):
        make()


@pytest.mark.parametrize(
    ("parts", "total"), [("f16", "float16"), ("e4m3", "bfloat16"), ("f64", "float64"), ("int8", "int32")]
)
def test_reduce_takes_its_output_type_from_the_parts(parts, total):
    partials = np.ones((20, 2, 3), TensorSpec((), parts).dtype.numpy)
    result = ops.Reduce().reference(partials, alpha=10)
    assert result.dtype.name == total
    assert result.tolist() == [[200] * 3] * 2


def test_reduce_refuses_what_is_no_stack_of_matrices():
    with pytest.raises(ops.OperandError, match=r"partials has shape \(8, 8\)"):
        ops.Reduce().lower(TensorSpec((8, 8), "f32"))
    with pytest.raises(ops.OperandError, match="partials is float32, but the plan declares"):
        ops.Reduce(element="f16").lower(TensorSpec((2, 8, 8), "f32"))
    with pytest.raises(ops.OperandError, match="partials is 3, but must be a tensor"):
        ops.Reduce().lower(3)
    with pytest.raises(ops.EpilogueError, match="'partials', which is a keyword of `run`"):
        ops.Reduce(epilogue=lambda accum, partials: accum + partials)
