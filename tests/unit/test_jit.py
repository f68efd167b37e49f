"""What `@ops.jit` makes of a function, when it specialises, and what it refuses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec

M, N, K = ops.dynamic("M"), ops.const("N"), ops.const("K")


def spec(*shape, dtype="f16"):
    return TensorSpec(shape, dtype)


def layer(x: ops.Tensor[[M, K], torch.float16], w: ops.Tensor[[N, K], torch.float16], bias=None, scale=1.0, act=F.gelu):
    return act(F.linear(x, w, bias)) * scale / K


def test_what_specialises(capsys):
    jitted = ops.jit(layer, verbose=True)

    def traces(*args, **kwargs):
        jitted.lower(*args, **kwargs)
        return capsys.readouterr().out.count("Specialised layer as Gemm")

    assert traces(spec(8, 64), spec(32, 64)) == 1
    assert traces(spec(800, 64), spec(32, 64)) == traces(M=5, N=32, K=64) == traces(N=32, K=64, scale=3.5) == 0
    assert traces(spec(8, 64), spec(48, 64)) == 1
    assert traces(N=32, K=64, act=F.relu) == traces(N=32, K=64, bias=spec(32)) == 1
    assert traces(N=48, K=64) == 0


def test_a_dynamic_size_lists_every_kernel_that_it_can_select():
    jitted = ops.jit(layer)
    every = {kernel.source for kernel in jitted.lower(N=1024, K=1024).kernels}
    assert all(jitted.lower(M=m, N=1024, K=1024).kernels[0].source in every for m in (2, 100, 20000))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: F.gelu(x @ w.T + b), [(2, 5, 8), (6, 8), (6,)]),
        (lambda x, w: (w @ x.mT).mT.relu() + x, [(5, 8), (8, 8)]),
        (lambda x, w: F.linear(x, w) + 1, [(8,), (6, 8)]),
        (lambda w, x: torch.matmul(w, x), [(6, 8), (8,)]),
        (lambda c, a, b: torch.addmm(c, a, b, beta=2), [(6,), (5, 8), (8, 6)]),
        (lambda x, w: (x @ w) * (x @ w).sigmoid(), [(5, 8), (8, 6)]),
        (lambda x, w: x.chunk(2, -1)[1] @ w.float(), [(5, 8), (4, 6)]),
        (lambda x, w: F.glu(x @ w).sum(0), [(5, 8), (8, 6)]),
        (lambda x, w, b: F.conv2d(x, w, b, 2, groups=2).relu(), [(2, 4, 7, 8), (6, 2, 3, 3), (6,)]),
        (lambda x, w, v: F.conv2d(x, w, padding="same") * v + x, [(2, 4, 7, 8), (4, 4, 3, 3), (8,)]),
        (lambda x, y: (x.T * y).tanh(), [(5, 8), (5,)]),
    ],
)
def test_the_reference_equals_the_undecorated_function(function, shapes):
    args, jitted = [torch.randn(shape) for shape in shapes], ops.jit(function)
    torch.testing.assert_close(jitted.reference(*args), function(*args), atol=1e-4, rtol=1e-4)
    assert jitted.lower(*(arg.numpy() for arg in args)).kernels


def test_results_come_in_the_form_that_the_function_returns():
    def function(x, out):
        out[...] += x
        out.copy_(out * 2)
        return {"same": out, "positive": x > 0}

    result = ops.jit(function).reference(np.array([-1.0, 2.0]), np.array([5.0, 5.0]))
    assert {name: array.tolist() for name, array in result.items()} == {"same": [8, 14], "positive": [False, True]}


def test_one_jit_function_can_call_another_and_be_a_method():
    double = ops.jit(lambda x: 2 * x)

    class Model:
        @ops.jit
        def forward(self, x):
            return double(x) + 1

    assert Model().forward.__name__ == "forward"
    assert Model.forward.reference(Model(), np.ones(2)).tolist() == [3, 3]


def test_annotations_that_are_text():
    def function(x: "ops.Tensor[[N, 4], torch.float16]", other: "Unknown" = 1):  # noqa: F821
        return x * other

    assert ops.jit(function).lower(N=3).kernels


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((spec(8, 64), spec(32, 48)), {}, r"w has shape \(32, 48\).*has 48 and must have 64, as x makes K 64"),
        ((spec(8, 64), spec(32, 64)), {"N": 16}, "w has shape.*has 32 and must have 16"),
        ((spec(2, 8, 64), spec(32, 64)), {}, r"x has shape \(2, 8, 64\), but is annotated with \[M, K\]"),
        ((spec(8, 64, dtype="bf16"), spec(32, 64)), {}, "x is bfloat16, but is annotated as float16"),
        ((3, spec(32, 64)), {}, "x is 3, but is annotated as a tensor"),
        ((spec(8, "K"), spec(32, "K")), {}, "K is `const`"),
        ((), {"K": 64}, "`N=...`"),
        ((), {"K": 64, "N": -1}, "N is -1"),
        ((), {"K": 64, "N": 8, "Q": 1}, "unexpected keyword"),
        ((), {"K": 64, "N": 8, "act": {}}, "act is a dict"),
        ((), {"K": 64, "N": 8, "bias": spec(9)}, r"bias has shape \(9,\)"),
    ],
)
def test_calls_that_contradict_the_function(args, keywords, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.jit(layer).lower(*args, **keywords)


def test_fixed_sizes_and_strides_are_checked():
    @ops.jit
    def function(x: ops.StridedTensor[[4, 2 * N], [None, 1]]):
        return x + 1

    for x, message in ((spec(5, 8), "has 5 and must have 4"), (spec(4, 7), "has 7"), (np.ones((8, 4)).T, "strides")):
        with pytest.raises(ops.OperandError, match=message):
            function.lower(x)


def branches(x: ops.Tensor[[M, K]], w):
    return x if x.shape[0] > 4 else w


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: torch.einsum("ij,jk", x, w), "Write the product with"),
        (branches, "'M' is dynamic"),
        (lambda x, w: None, "has no result"),
        (lambda x, w: (x, 3), "returned 3"),
    ],
)
def test_bodies_that_cannot_be_fused(function, message):
    with pytest.raises(ops.EpilogueError, match=message):
        ops.jit(function).lower(spec(8, 8), spec(8, 8))


def transposes_itself(x, w):
    x[...] = x.T + w


def enlarges(x, w):
    x[...] = w.expand(2, 8, 8)


@pytest.mark.parametrize(
    ("function", "message"),
    [(transposes_itself, "also read at other positions"), (enlarges, "shape")],
)
def test_writes_that_would_be_wrong(function, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.jit(function).lower(spec(8, 8), spec(8, 8))


def test_mismatched_factors_show_the_line():
    with pytest.raises(ops.OperandError, match=r"(?s)\(9, 8\).*8 rows.*x @ w"):
        ops.jit(lambda x, w: x @ w).lower(spec(8, 8), spec(9, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.jit(layer, activation="relu"), "no option 'activation'"),
        (lambda: ops.jit(lambda *tensors: 0), "Give each argument a name"),
        (lambda: ops.jit(torch.relu), "no signature"),
        (lambda: ops.use_tile(ops.Tile(64, 64, 32)), "only in the body"),
        (lambda: ops.Tensor[[M, 1.5], "f16"], "list of integers"),
        (lambda: ops.jit(lambda x: x + 1, tile=ops.Tile(64, 64, 32)).lower(spec(4)), "no product"),
        (lambda: ops.jit(lambda x: ops.make_tensor(x, (4,), "f16")).lower(spec(4)), "annotated `ops.ptr`"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ops.Error, match=message):
        call()
