"""GroupedGemm without a GPU: its reference, its kernels, and what it refuses."""

import itertools

import numpy as np
import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from tests.unit.test_planning import generations, linear

X, W, ENDS = TensorSpec((64, 32), "f16"), TensorSpec((4, 32, 16), "f16"), TensorSpec((4,), "int32")


def ones(*shape):
    return np.ones(shape, np.float16)


def totals(*ends):
    return np.array(ends, np.int32)


def lists(*sizes):
    return [list(each) for each in zip(*(linear(*size) for size in sizes), strict=True)]


def test_the_reference_of_rows():
    B, bias = ones(2, 32, 4) * np.float16([1, 2])[:, None, None], np.float32([[0.5] * 4, [0.25] * 4])
    D = ops.GroupedGemm().reference(ones(16, 32), B, offsets=totals(3, 8), bias=bias)
    assert D[:, 0].tolist() == [32.5] * 3 + [64.25] * 5 + [0] * 8
    given = -ones(16, 4)
    D = ops.GroupedGemm().reference(ones(16, 32), B, D=given, offsets=totals(3, 2), alpha=ops.per_group(bias[:, 0]))
    assert D[:, 0].tolist() == [16] * 3 + [-1] * 13
    assert (given == -1).all()


def test_the_reference_of_a_cut_shared_dimension():
    D = ops.GroupedGemm().reference(ones(2, 20), ones(20, 4), offsets=totals(3, 3, 20), bias=ones(3, 4))
    assert D.shape == (3, 2, 4)
    assert D[:, 0, 0].tolist() == [4, 1, 18]


def test_the_reference_of_lists():
    def epilogue(accum, gain, shift):
        return {"D": accum * gain + shift, "total": accum.sum()}

    A, B = [ones(1, 3), ones(0, 5), ones(2, 0)], (ones(3, 2), ones(5, 2), ones(0, 1))
    results = ops.GroupedGemm(epilogue=epilogue).reference(A, B, gain=[2.0, 3, 4], shift=ops.per_group(totals(1, 2, 3)))
    assert [d.tolist() for d in results["D"]] == [[[7, 7]], [], [[3], [3]]]
    assert results["total"] == [6, 0, 0]


def test_no_groups():
    plan = ops.GroupedGemm()
    assert plan.run([], []) == plan.reference([], []) == plan.compile([], []).kernels == []


@pytest.mark.parametrize(
    ("options", "operands", "expected"),
    [
        ({}, (X, W), [3]),
        ({"epilogue": F.glu}, (X, TensorSpec((4, 32, 16), "f16", (512, 1, 32))), [3]),
        ({"epilogue": F.glu, "arch": "sm_80"}, (X, W), [None, 2, 2]),
        ({}, (X, TensorSpec((4, 32, 15), "f16")), [None, 2]),
        ({}, (TensorSpec((64, 32), "f16", (1, 64)), W), [None, 3]),
        ({}, (TensorSpec((64, 32), "f16", (1, 64)), TensorSpec((32, 16), "f16")), [3]),
        ({"layout_D": "column"}, (X, W), [None, 2]),
    ],
)
def test_generation_with_offsets(options, operands, expected):
    assert generations(ops.GroupedGemm(**options).lower(*operands, offsets=ENDS)) == expected


def test_one_kernel_serves_a_list_and_its_least_aligned_member_decides():
    assert generations(ops.GroupedGemm().lower(*lists((1, 8, 8), (300, 64, 0), (0, 3, 3), (7, 520, 72)))) == [None, 3]
    assert generations(ops.GroupedGemm().lower(*lists((64, 64, 64), (64, 64, 33)))) == [None, 2]


def test_a_dynamic_number_of_rows_lists_every_kernel_that_it_can_select():
    def sources(rows):
        A, B = TensorSpec((rows, 2048), "bf16"), TensorSpec((4, 2048, 4096), "bf16")
        return {kernel.source for kernel in ops.GroupedGemm().lower(A, B, offsets=ENDS).kernels}

    assert set().union(*map(sources, (1, 100, 1000, 100_000))) <= sources("T")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a"])
def test_every_type_layout_and_alignment_gets_a_kernel(arch):
    types = [(t, t) for t in ("f16", "f32", "tf32", "f64", "int8", "e4m3")] + [("bf16", "int8")]
    for (a, b), size, a_rows, b_rows, epilogue in itertools.product(types, (2, 34, 256), (0, 1), (0, 1), (None, F.glu)):
        plan, strides = ops.GroupedGemm(arch=arch, epilogue=epilogue), [(size, 1), (1, size)]
        A, B = TensorSpec((size, size), a, strides[a_rows]), TensorSpec((size, size), b, strides[b_rows])
        stack = TensorSpec((4, size, size), b, (size * size, *strides[b_rows]))
        other = TensorSpec((5, 16), a), TensorSpec((16, 6), b)
        programs = (
            plan.lower(A, B, offsets=ENDS),
            plan.lower(A, stack, offsets=ENDS),
            plan.lower([A, other[0]], [B, other[1]]),
        )
        assert all(program.kernels[-1].name.endswith("grouped") for program in programs)


@pytest.mark.parametrize(
    ("operands", "keywords", "message"),
    [
        ((X, W), {}, "without `offsets` it must be a list"),
        (([X], W), {}, "B is a TensorSpec, but without"),
        (([X], [W]), {"offsets": ENDS}, "A is a list, but with `offsets`"),
        (([X, X], [W]), {}, "B has 1 entries, but A has 2"),
        (([X], [W]), {}, "In group 0: .* one matrix"),
        (([X, None], [X, X]), {}, "In group 0: B has shape"),
        (lists((8, 8, 8)), {"D": X}, "D is a TensorSpec, but without"),
        (lists((8, 8, 8), (8, 16, 8)), {"bias": TensorSpec((8,), "f16")}, r"In group 1: bias has shape \(8,\)"),
        ((X, W), {"offsets": TensorSpec((4,), "int64")}, "vector of int32"),
        ((X, W), {"offsets": TensorSpec((5,), "int32")}, "5 entries, but B .* has 4 groups"),
        ((X, W), {"offsets": 3}, "offsets is 3, but must be a tensor"),
        ((W, W), {"offsets": ENDS}, r"they are \(T, K\) and \(G, K, N\)"),
        ((X, X), {"offsets": ENDS}, "needs B to have 32 rows"),
        ((X, W), {"offsets": ENDS, "bias": TensorSpec((3, 16), "f16")}, r"bias has shape \(3, 16\).* 4 groups"),
        ((X, W), {"offsets": ENDS, "bias": TensorSpec((4, 5), "f16")}, r"bias has shape \(4, 5\)"),
        ((X, W), {"offsets": ENDS, "alpha": ops.per_group(2.0)}, "alpha is 2.0, but must be a tensor"),
        ((X, ops.per_group(W)), {"offsets": ENDS}, "only for the epilogue's inputs"),
    ],
)
def test_bad_operands(operands, keywords, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.GroupedGemm().lower(*operands, **keywords)


def test_what_cannot_be_built_names_what_can():
    with pytest.raises(ops.UnsupportedError, match=r"x.amax\(-1\)"):
        ops.GroupedGemm(epilogue=lambda accum: accum.amax()).lower(X, W, offsets=ENDS)
    with pytest.raises(ops.UnsupportedError, match=r"(?s)mixed types.*Leave out `api`"):
        ops.GroupedGemm(api=3).lower(X, TensorSpec((4, 32, 16), "int8", (512, 1, 32)), offsets=ENDS)
    with pytest.raises(ops.EpilogueError, match="'offsets', which is a keyword of `run`"):
        ops.GroupedGemm(epilogue=lambda accum, offsets: accum + offsets)
    with pytest.raises(ops.OperandError, match="only a GroupedGemm"):
        ops.Gemm().lower(*linear(), bias=ops.per_group(X))
