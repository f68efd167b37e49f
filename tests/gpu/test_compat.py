"""Programs written for cutlass_cppgen, with only their imports changed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
import cutlass_ops.compat as cutlass_cppgen
from cutlass_ops.compat.utils.profiler import CUDAEventProfiler
from tests.convolutions import channels_last
from tests.gpu.support import Guarded, assert_matches, launched, product, quarters, require_hopper, stock

ROW = cutlass_cppgen.LayoutType.RowMajor
M, N, K = 136, 72, 64


def gemm(**keywords):
    return cutlass_cppgen.op.Gemm(**{"element": torch.float16, "layout": ROW, "cc": 80, **keywords})


def operands(m=M, n=N, k=K, dtype=torch.float16):
    A, B, C = (quarters(*shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
    return A, B, C, torch.full_like(C, torch.nan)


def kernels_of(plan, *args, **keywords):
    return " ".join(launched(lambda: plan.run(*args, sync=False, **keywords)))


def test_the_default_plan_uses_the_devices_own_kernels(capsys):
    require_hopper()
    plan = cutlass_cppgen.op.Gemm(element=torch.float16, layout=ROW, element_accumulator=torch.float32)
    A, B, C, _ = operands()
    D = Guarded((M, N), torch.float16)
    plan.run(A, B, C, D.tensor, alpha=2.0, beta=0.5, print_module=True)
    assert_matches(D.tensor, stock(product(A, B), 2, 0.5, C))
    D.assert_intact()
    assert plan.cc == 90 and "gemm_3x" in capsys.readouterr().out


def test_tensors_and_factors_may_come_from_the_constructor():
    A, B, C, D = operands()
    cutlass_cppgen.Gemm(A, torch.nn.Parameter(B), C, D, alpha=0.5, beta=2, kernel_cc=80).run()
    assert_matches(D, stock(product(A, B), 0.5, 2, C))


def test_numpy_operands():
    A, B, C, D = operands()
    arrays = [tensor.cpu().numpy().copy() for tensor in (A, B, C, D)]
    gemm(element=np.float16).run(*arrays, np.float16(1), np.float16(2), sync=False).sync()
    assert_matches(torch.from_numpy(arrays[3]), stock(product(A, B), 1, 2, C).cpu())


def test_a_batch_with_a_shared_weight_and_a_bias_for_c():
    A, B, bias = quarters(3, M, K), quarters(K, N), quarters(1, N)
    D = Guarded((3, M, N), torch.float16)
    gemm().run(A, B, bias, D.tensor, beta=1.0)
    assert_matches(D.tensor, product(A, B) + bias)
    D.assert_intact()


def test_a_void_c_and_a_column_major_weight():
    A, weight, D = quarters(M, K), quarters(N, K), Guarded((M, N)).tensor
    types = {"element_C": cutlass_cppgen.DataType.void, "element_D": cutlass_cppgen.DataType.f32}
    gemm(layout_B=cutlass_cppgen.LayoutType.ColumnMajor, **types).run(A, weight.T, None, D)
    assert_matches(D, product(A, weight.T))


@pytest.mark.parametrize("waits_in_run", [True, False])
def test_sync_waits_for_the_given_stream(waits_in_run):
    plan, (A, B, C, D), stream = gemm(), operands(), torch.cuda.Stream()
    plan.run(A.mul_(2), B, C, D)  # Loading a kernel for the first time would wait for the device.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        A.mul_(2)
    arguments = plan.run(A, B, C, D, sync=waits_in_run, stream=stream)
    if not waits_in_run:
        assert not stream.query()
        arguments.sync()
    assert stream.query()
    assert_matches(D, product(A, B))


def test_activations():
    plan, (A, B, C, D) = gemm(), operands()
    for activation, reference in [
        (cutlass_cppgen.epilogue.relu, F.relu),
        ("gelu", F.gelu),
        (("leaky_relu", 0.5), lambda x: F.leaky_relu(x, 0.5)),
        ("identity", lambda x: x),
    ]:
        plan.activation = activation
        plan.run(A, B, C, D, beta=1.0)
        assert_matches(D, reference(product(A, B) + C), slack=1e-5)


def test_f32_is_exact_until_the_tensor_cores_are_asked_for():
    plan, (A, B, C, D) = gemm(element=torch.float32), operands(64, 64, 64, torch.float32)
    A.fill_(1 + 2**-12)
    B.copy_(torch.eye(64))
    plan.run(A, B, C, D)
    assert torch.equal(D, A)
    plan.opclass = cutlass_cppgen.OpcodeClass.TensorOp
    assert "tf32" in kernels_of(plan, A, B, C, D.zero_())
    assert_matches(D, A, slack=2**-11)


def test_a_tile_description_chooses_the_kernel():
    plan, (A, B, C, D) = gemm(), operands()
    plan.tile_description = {"threadblock_shape": [128, 64, 32], "warp_count": [2, 2, 1], "stages": 3}
    assert "128x64x32" in kernels_of(plan, A, B, C, D)
    assert_matches(D, product(A, B))


def test_a_tile_that_cannot_be_built_gives_way():
    plan, (A, B, C, D) = gemm(), operands()
    plan.tile_description = {"threadblock_shape": [32, 32, 32]}
    with pytest.warns(UserWarning, match="in place of 32x32x32"):
        plan.run(A, B, C, D)
    assert_matches(D, product(A, B))


def test_run_uses_the_kernel_that_compile_built():
    plan, (A, B, C, D) = gemm(cc=None, kernel_cc=80), operands()
    operation = plan.compile()
    assert kernels_of(plan, A, B, C, D) == operation.procedural_name()
    assert_matches(D, product(A, B))


def test_stream_k():
    plan, (A, B, C, D) = gemm(), operands(64, 64, 2048)
    plan.swizzling_functor = cutlass_cppgen.swizzle.ThreadblockSwizzleStreamK
    plan.run(A, B, C, D, 0.25, 1.0)
    assert_matches(D, stock(product(A, B), 0.25, 1, C))


def test_a_refused_call_writes_nothing():
    plan, (A, B, C, D) = gemm(), operands()
    for bad in ((A.float(), B.float(), C), (A, B.T, C), (A, B, C[:, :8])):
        with pytest.raises(ops.OperandError):
            plan.run(*bad, D, beta=1.0)
    assert D.isnan().all()


def test_the_profiler_runs_the_plan():
    A, B, C, D = operands()
    profiler = CUDAEventProfiler(gemm(), 2, 5, A, B, C, D)
    D.zero_()
    assert 0 < profiler() < 1000
    assert_matches(D, product(A, B))


def test_grouped_gemm_and_its_module():
    plan = cutlass_cppgen.op.GroupedGemm(element=torch.float16, layout=ROW, cc=80)
    As, Bs, Cs, Ds = zip(operands(), operands(8, 16, 32), operands(200, 8, 8), strict=True)
    plan.run(As, Bs, Cs, Ds, 2.0, 1.0)
    module = cutlass_cppgen.emit.pytorch(plan.construct(), name="grouped_gemm", cc=plan.cc, jit=True)
    for A, B, C, D, returned in zip(As, Bs, Cs, Ds, module.run(As, Bs, Cs, 2.0, 1.0), strict=True):
        assert_matches(D, stock(product(A, B), 2, 1, C))
        assert torch.equal(returned, D)


def test_the_module_of_a_gemm_keeps_its_activation():
    plan, (A, B, C, _) = gemm(), operands()
    plan.activation = "relu"
    module = cutlass_cppgen.emit.pytorch(plan.construct(), "cutlass_gemm", 80, jit=True)
    assert_matches(module.run(A, B, C, alpha=2.0, beta=1.0), stock(product(A, B), 2, 1, C).relu())
    assert_matches(module.run(A, B), product(A, B).relu())


def convolution(channels=16, **geometry):
    """For each kind: its A, its B and its result."""
    x, w = (channels_last(quarters(*shape)) for shape in ((2, channels, 11, 9), (32, channels, 3, 3)))
    wide = [tensor.double().requires_grad_() for tensor in (x, w)]
    y = F.conv2d(*wide, **geometry)
    dy = channels_last(quarters(*y.shape))
    dx, dw = torch.autograd.grad(y, wide, dy.double())
    return {"fprop": (x, w, y.detach()), "dgrad": (dy, w, dx), "wgrad": (dy, x, dw)}


def buffers(expected):
    C = channels_last(quarters(*expected.shape))
    return C, torch.full_like(C, torch.nan)


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
def test_each_kind_of_convolution_and_its_module(kind):
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    A, B, exact = convolution(**geometry)[kind]
    C, D = buffers(exact)
    plan = getattr(cutlass_cppgen, f"Conv2d{kind.title()}")(element=torch.float16, cc=80)
    plan.run(A, B, C, D, *geometry.values(), 2.0, 0.5)
    assert_matches(D, stock(exact, 2, 0.5, C))

    module = cutlass_cppgen.emit.pytorch(plan.construct(), f"conv2d_{kind}", plan.cc, jit=True)
    size = () if kind == "fprop" else (exact.shape,)
    assert torch.equal(module.run(*size, A, B, C, alpha=2.0, beta=0.5, **geometry), D)


def test_a_default_convolution_with_keywords():
    require_hopper()
    x, w, exact = convolution(64, padding=1)["fprop"]
    C, y = buffers(exact)
    plan = cutlass_cppgen.op.Conv2dFprop(element=torch.float16, element_accumulator=torch.float32)
    plan.activation = "relu"
    plan.run(input=x, weight=w, C=C, output=y, padding=(1, 1), alpha=0.5, beta=1.0)
    assert_matches(y, stock(exact, 0.5, 1, C).relu())


@pytest.mark.parametrize("split_k", [("serial", 1), ("serial", 2), ("parallel", 3)])
def test_nhwc_arrays_with_an_iterator_algorithm_and_split_k(split_k):
    x, w, exact = convolution()["fprop"]
    C, D = buffers(exact)
    arrays = [tensor.permute(0, 2, 3, 1).cpu().numpy().copy() for tensor in (x, w, C, D)]
    plan = cutlass_cppgen.op.Conv2d("fprop", element=np.float16)
    plan.iterator_algorithm = "optimized"
    plan.run(*arrays, beta=1.0, split_k=split_k)
    assert plan.output_size(arrays[0].shape, arrays[1].shape, (0, 0), (1, 1), (1, 1)) == arrays[3].shape
    assert_matches(torch.from_numpy(arrays[3]).permute(0, 3, 1, 2), (exact + C).cpu())
