"""`@ops.jit`, from the decorator to the result."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.gpu.conv_support import families, tensor
from tests.gpu.support import DEVICE, Guarded, assert_matches, normal, product, quarters

M, N, K = ops.dynamic("M"), ops.const("N"), ops.const("K")


@pytest.fixture
def forbid_compiling(monkeypatch):
    """From when it is called, only the cache may supply kernels."""
    return lambda: monkeypatch.setenv("CUTLASS_OPS_NO_COMPILE", "1")


def test_a_gemm_into_a_buffer_with_its_tile_as_parameters():
    @ops.jit
    def gemm(A, B, C, block_m=128, block_n=128, block_k=32, stages=3):
        ops.use_tile(ops.Tile(block_m, block_n, block_k, stages))
        C[...] = A @ B

    A, B, C = quarters(1024, 1024), quarters(1024, 1024), Guarded((1024, 1024), torch.float16)
    assert gemm(A, B, C.tensor) is None
    assert_matches(C.tensor, product(A, B))
    C.assert_intact()
    tiles = [gemm.lower(A, B, C.tensor, **given).kernels[0].tile for given in ({}, {"block_n": 64, "stages": 4})]
    assert [(tile.m, tile.n, tile.k, tile.stages) for tile in tiles] == [(128, 128, 32, 3), (128, 64, 32, 4)]


def test_a_gemm_from_pointers_built_before_any_tensor_exists(forbid_compiling):
    @ops.jit
    def gemm(A: ops.ptr, B: ops.ptr, C: ops.ptr, M, N, K, dtype="f16", out_dtype=torch.float32):
        a, b = ops.make_tensor(A, (M, K), dtype), ops.make_tensor(B, (K, N), dtype)
        ops.make_tensor(C, (M, N), out_dtype)[...] = a @ b

    sizes, types = {"M": 1024, "N": 1024, "K": 1024}, {"f16": torch.float16, "tf32": torch.float32}
    programs = gemm.par_compile([{**sizes, "dtype": dtype} for dtype in types])
    assert all(kernel.cubin for program in programs for kernel in program.kernels)
    assert "tf32" in programs[1].kernels[0].name
    forbid_compiling()
    for name, dtype in types.items():
        A, B = quarters(1024, 1024, dtype=dtype), quarters(1024, 1024, dtype=dtype)
        for pointer in (torch.Tensor.data_ptr, lambda tensor: tensor):
            C = torch.full((1024, 1024), torch.nan, device=DEVICE)
            gemm(pointer(A), pointer(B), pointer(C), 1024, 1024, 1024, name)
            assert_matches(C, product(A, B))
    with pytest.raises(ops.OperandError, match="B is 0x1000, which is not an address"):
        gemm(A, 4096, C, **sizes)
    with pytest.raises(ops.OperandError, match="C spans 4096 bytes"):
        gemm(A, B, C[0], **sizes)


def assign(target, source):
    target[...] = source
    return target


@pytest.mark.parametrize("kinds", [*itertools.product(["fixed", "const", "dynamic"], repeat=2)], ids="-".join)
def test_copies_under_every_mix_of_sizes(kinds):
    rows, columns = (
        128 if kind == "fixed" else getattr(ops, kind)(name) for kind, name in zip(kinds, "MN", strict=True)
    )
    matrix = ops.Tensor[[rows, columns], torch.float32]
    strided = ops.StridedTensor[[rows, columns], [ops.dynamic("S"), ops.const("T")], torch.float32]

    @ops.jit
    def into(x: matrix, y: matrix):
        assign(y, x)

    @ops.jit
    def returned(x: strided):
        return assign(torch.zeros_like(x), x)

    other = [128 if kind == "fixed" else size for kind, size in zip(kinds, (77, 200), strict=True)]
    wide = normal(128, 2, 128, 2, dtype=torch.float32)
    for x in (normal(128, 128, dtype=torch.float32), wide[:, 0, :, 0], normal(*other, dtype=torch.float32)):
        y = Guarded(x.shape)
        into(x, y.tensor)
        assert torch.equal(y.tensor, x) and torch.equal(returned(x), x) and returned(x).data_ptr() != x.data_ptr()
        y.assert_intact()


def test_a_transpose_compiled_from_its_sizes(forbid_compiling):
    @ops.jit
    def transpose(x: ops.Tensor[[ops.const("M"), N], torch.float16]):
        return x.T

    assert "tiles" in transpose.compile(M=1024, N=1024).kernels[0].name
    forbid_compiling()
    for side in (1024, 8192):
        x = normal(side, side)
        assert torch.equal(y := transpose(x), x.T) and y.is_contiguous()


def linear_gelu(x: ops.Tensor[[M, K], torch.bfloat16], w: ops.Tensor[[N, K], torch.bfloat16], bias):
    return F.gelu(F.linear(x, w, bias))


def swiglu(x: ops.Tensor[[M, K]], w: ops.Tensor[[2 * N, K]]):
    h = x @ w.T
    return F.silu(h[:, :N]) * h[:, N:]


def run_as_one_plan(function, *args, family):
    fused = ops.jit(function)
    result = fused(*args)
    assert {name.partition("_")[0] for name in families(lambda: fused(*args))} == {family}
    return result


def test_linear_and_gelu():
    args = [quarters(*shape, dtype=torch.bfloat16) for shape in ((200, 128), (264, 128), (264,))]
    result = run_as_one_plan(linear_gelu, *args, family="gemm")
    torch.testing.assert_close(result, linear_gelu(*args), atol=2e-2, rtol=2e-2)
    assert_matches(result, linear_gelu(*(arg.double() for arg in args)), 1e-5)


def test_swiglu():
    def plain(x, w):
        gate, up = (x @ w.T).chunk(2, dim=-1)
        return F.silu(gate) * up

    x, w = quarters(200, 128), quarters(272, 128)
    for function in (plain, swiglu):
        torch.testing.assert_close(run_as_one_plan(function, x, w, family="gemm"), plain(x, w), atol=1e-3, rtol=2e-3)


def test_conv_and_relu():
    def conv_relu(x, w, bias, stride=2):
        return F.relu(F.conv2d(x, w, bias, stride, padding=1))

    args = tensor((4, 64, 17, 16)), tensor((72, 64, 3, 3)), quarters(72)
    result = run_as_one_plan(conv_relu, *args, family="conv")
    torch.testing.assert_close(result, conv_relu(*args), atol=2e-2, rtol=2e-3)
    assert_matches(result, conv_relu(*(arg.double() for arg in args)))


def test_updates_reductions_and_several_results():
    @ops.jit(api=2)
    def step(x, w, hidden, squares, scale=1.0):
        h = hidden + scale * (x @ w)
        hidden[...] = h
        squares[...] = (h * h).sum(-1)
        return hidden, h > 0

    x, w, hidden, squares = (
        quarters(3, 50, 64),
        quarters(64, 72),
        quarters(3, 50, 72),
        torch.empty(3, 50, device=DEVICE),
    )
    for scale in (0.5, 0.25):
        expected = hidden.double() + scale * product(x, w)
        same, mask = step(x, w, hidden, squares, scale)
        assert same is hidden and torch.equal(mask, expected > 0)
        assert_matches(hidden, expected)
        assert_matches(squares, (expected * expected).sum(-1))


def test_a_factor_cannot_be_overwritten_even_if_it_is_also_the_residual():
    @ops.jit
    def block(x, w, out):
        out[...] = x + x @ w

    x = quarters(64, 64)
    with pytest.raises(ops.OperandError, match=r"out .* shares memory with x"):
        block(x, quarters(64, 64), x)


def test_numpy_arrays_are_updated_in_place():
    @ops.jit
    def decay(x, rate):
        x *= rate

    x = quarters(5, 7, dtype=torch.float32).cpu().numpy()
    expected = x / 2
    decay(x, 0.5)
    assert (x == expected).all()
