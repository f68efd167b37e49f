"""Operands, guarded outputs, and checks against PyTorch in float64."""

import gc
import math

import pytest
import torch
from cuda.bindings import driver

import cutlass_ops as ops
from tests.either_device import DEVICE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_GUARD_BYTE, _GUARD_ELEMENTS = 0xFF, 256  # NaN in every float type, and -1 in the integers


def require_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("CUTLASS 3.x kernels need a Hopper GPU")


def laid_out(tensor, layout="row", pad=0):
    """The same values, row- or column-major, with `pad` further elements in each line."""
    if layout == "column":
        return laid_out(tensor.mT, "row", pad).mT
    *lines, width = tensor.shape
    buffer = torch.full((*lines, width + pad), 3.0, device=DEVICE).to(tensor.dtype)
    return buffer[..., :width].copy_(tensor)


def normal(*shape, dtype=torch.float16):
    if not dtype.is_floating_point:
        return torch.randint(-128, 128, shape, device=DEVICE).to(dtype)
    return torch.randn(shape, device=DEVICE, dtype=torch.float64).to(dtype)


def quarters(*shape, dtype=torch.float16):
    """Multiples of 1/4 in [-1, 1]. Their products sum exactly, so tolerances can be the epilogue's alone."""
    values = torch.randint(-4, 5, shape, device=DEVICE)
    return (values / 4 if dtype.is_floating_point else values).to(dtype)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, device=DEVICE, dtype=dtype)


class Guarded:
    """An output full of NaN, with more of it around and between its lines."""

    def __init__(self, shape, dtype=torch.float32, layout="row", pad=0):
        shape = tuple(shape)
        swapped = layout == "column" and len(shape) >= 2
        *lines, width = (*shape[:-2], shape[-1], shape[-2]) if swapped else shape or (1,)
        count = math.prod(lines) * (width + pad)
        size = (count + 2 * _GUARD_ELEMENTS) * dtype.itemsize
        self._bytes = torch.full((size,), _GUARD_BYTE, dtype=torch.uint8, device=DEVICE)
        self._outside = torch.ones(count + 2 * _GUARD_ELEMENTS, dtype=torch.bool, device=DEVICE)

        def inside(flat):
            return flat[_GUARD_ELEMENTS : _GUARD_ELEMENTS + count].view(*lines, width + pad)[..., :width]

        inside(self._outside).fill_(False)
        tensor = inside(self._bytes.view(dtype))
        self.tensor = tensor.mT if swapped else tensor.view(shape)

    def assert_intact(self):
        around = self._bytes.view(len(self._outside), -1)[self._outside]
        assert (around == _GUARD_BYTE).all(), "written outside the output"


def launched(call):
    """The names of the kernels that a call launches, read from a CUDA graph of it."""
    call()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    gc.disable()  # Collecting an earlier test's graph would end this capture.
    try:
        # Nor may a thread that another library left running.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            call()
    finally:
        gc.enable()
    handle = graph.raw_cuda_graph()
    _, nodes, _ = driver.cuGraphGetNodes(handle, driver.cuGraphGetNodes(handle)[2])
    kernel = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    # A node's `func` points into its parameters, so those must stay alive.
    launches = [driver.cuGraphKernelNodeGetParams(n)[1] for n in nodes if driver.cuGraphNodeGetType(n)[1] == kernel]
    return [driver.cuFuncGetName(launch.func)[1].decode() for launch in launches]


def kinds_launched(call):
    """2 or 3 for each GEMM kernel, and a word such as "copy" for each other one, in no particular order."""
    kinds = {"cutlass_ops_gemm_2x": 2, "cutlass_ops_gemm_3x": 3}
    return sorted((kinds.get(name[:19], name.split("_")[2]) for name in launched(call)), key=str)


def widened(value):
    if not isinstance(value, torch.Tensor) or value.dtype == torch.bool:
        return value
    return value.double() if value.is_floating_point() else value.long()


def product(A, B):
    exact = A.double() @ B.double()
    return exact if A.is_floating_point() or B.is_floating_point() else exact.long()


def assert_matches(actual, expected, slack=2e-6):
    """Within one rounding of the output's type, plus `slack` times the largest magnitude for the arithmetic."""
    assert actual.shape == expected.shape
    if not actual.is_floating_point():
        assert torch.equal(actual.long(), expected.long())
        return
    expected, limits = expected.double(), torch.finfo(actual.dtype)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    atol = slack * scale + limits.smallest_normal * limits.eps
    torch.testing.assert_close(actual.double(), expected, rtol=0.51 * limits.eps, atol=atol, equal_nan=True)


def stock(accum, alpha=1, beta=0, C=None, bias=None):
    return alpha * accum.double() + (beta * C.double() if beta else 0) + (0 if bias is None else bias)


def check(plan, function, A, B, *, kernels, types=None, layouts=None, pad=0, slack=2e-6, **operands):
    """Runs a plan into guarded buffers, and compares with `function` on float64 tensors.

    `kernels` is what `kinds_launched` must give. Outputs are f32 and row-major unless `types` and `layouts`
    say otherwise by name.
    """
    expected = function(product(A, B), **{name: widened(value) for name, value in operands.items()})
    expected = expected if isinstance(expected, dict) else {"D": expected}
    buffers = {
        name: Guarded(value.shape, (types or {}).get(name, torch.float32), (layouts or {}).get(name, "row"), pad)
        for name, value in expected.items()
    }
    out = {name: buffer.tensor for name, buffer in buffers.items()}
    assert kinds_launched(lambda: plan.run(A, B, out=out, **operands)) == kernels
    for name, buffer in buffers.items():
        try:
            assert_matches(buffer.tensor, expected[name], slack)
            buffer.assert_intact()
        except AssertionError as error:
            raise AssertionError(f"output {name!r} for {tuple(A.shape)} @ {tuple(B.shape)}: {error}") from None
    return out


def check_epilogue(function, api, A, B, *, kernels=None, options=None, **keywords):
    plan = ops.Gemm(epilogue=function, api=api, **(options or {}))
    return check(plan, function, A, B, kernels=kernels or [api], **keywords)
