"""Operands from NumPy, CuPy, JAX and raw pointers."""

import types

import ml_dtypes
import numpy as np
import pytest
import torch

import cutlass_ops as ops
from tests.gpu.support import DEVICE, ones


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def with_total(accum):
    return {"D": accum, "total": accum.sum()}


def test_numpy_arrays_are_copied_in_and_out(api):
    A, B = integers(24, 32), integers(32, 40)
    expected = A.astype(np.float32) @ B.astype(np.float32)
    plan = ops.Gemm(api=api, element_D="f32")
    D = plan.run(A, B)
    assert isinstance(D, np.ndarray)
    np.testing.assert_array_equal(D, expected)
    np.testing.assert_array_equal(plan.run(A[::-1], B[:, ::-1]), expected[::-1, ::-1])

    buffer = np.full((24, 90), -7, np.float32)
    plan.run(A, B, D=buffer[:, 1:81:2])
    np.testing.assert_array_equal(buffer[:, 1:81:2], expected)
    assert (buffer[:, ::2] == -7).all()


def test_numpy_bf16_column_major_and_in_place():
    A, B, C = (integers(*shape, dtype=ml_dtypes.bfloat16) for shape in ((24, 16), (16, 40), (24, 40)))
    B, C = np.asfortranarray(B), np.asfortranarray(C)
    plan = ops.Gemm(api=2)
    expected = plan.reference(A, B, C, beta=2.0)
    assert plan.run(A, B, C, C, beta=2.0) is C
    np.testing.assert_array_equal(C, expected)
    C.flags.writeable = False
    with pytest.raises(ops.OperandError, match="read-only"):
        plan.run(A, B, C, C, beta=2.0)


def test_numpy_operand_beside_torch_tensors_and_a_workspace():
    out = ops.Gemm(api=2, epilogue=with_total).run(ones(16, 8), np.ones((8, 16), np.float16))
    assert out["total"].is_cuda and out["total"] == 8 * 256
    out = ops.Gemm(api=2, epilogue=with_total).run(np.ones((16, 8), np.float16), np.ones((8, 16), np.float16))
    assert out["total"].shape == () and out["total"] == 8 * 256


def test_cupy_on_its_current_stream(api):
    import cupy

    plan, A, B = (
        ops.Gemm(api=api, element_D="f32"),
        cupy.ones((16, 32), cupy.float16),
        cupy.ones((32, 16), cupy.float16),
    )
    plan.run(A, B)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        A.fill(2)
        D = plan.run(A, B)
        assert isinstance(D, cupy.ndarray)
        assert (D.get() == 64).all()
    assert (plan.reference(A, B) == D).all()


def test_cupy_reversed_view_and_graph_capture():
    import cupy

    plan, A, B = (
        ops.Gemm(api=2, epilogue=with_total),
        cupy.asarray(integers(16, 8)),
        cupy.asarray(integers(8, 16)),
    )
    out = plan.run(A[::-1], B)
    np.testing.assert_array_equal(out["D"].get(), (A.get() @ B.get())[::-1])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        plan.run(A[::-1], B, out=out)
        graph = stream.end_capture()
        A.fill(1)
        graph.launch(stream)
        assert out["total"].get() == 16 * B.get().sum()


def test_mixed_libraries_need_a_stream():
    import cupy

    plan, A, B = ops.Gemm(api=2), ones(16, 8), cupy.ones((8, 16), cupy.float16)
    with pytest.raises(ops.OperandError, match="torch and CuPy"):
        plan.run(A, B)
    assert (plan.run(A, B, stream=torch.cuda.current_stream()) == 8).all()


def test_raw_pointers():
    plan, A, B = ops.Gemm(api=2), ones(16, 64), ones(32, 16)
    raw_a = ops.from_pointer(A.data_ptr(), (16, 32), "f16", strides=(64, 1))
    raw_b = ops.from_pointer(B.data_ptr(), (32, 16), torch.float16)
    D = plan.run(raw_a, raw_b)
    assert (torch.as_tensor(D, device=DEVICE) == 32).all()
    assert (torch.from_dlpack(D) == 32).all()
    bf16 = ones(16, dtype=torch.bfloat16)
    assert torch.equal(torch.from_dlpack(ops.from_pointer(bf16.data_ptr(), (16,), "bf16")), bf16)
    assert (plan.reference(raw_a, raw_b) == 32).all()


@pytest.mark.parametrize("protocol", ["__dlpack__", "__cuda_array_interface__"])
def test_any_object_with_an_exchange_protocol(protocol):
    class Wrapper:
        def __init__(self, tensor):
            self._tensor = tensor

        def __getattr__(self, name):
            if name.removesuffix("device__").rstrip("_") != protocol.rstrip("_"):
                raise AttributeError(name)
            return getattr(self._tensor, name)

    D = ones(16, 16)
    ops.Gemm(api=2).run(Wrapper(ones(16, 8)), Wrapper(ones(8, 16)), D=Wrapper(D))
    assert (D == 8).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_jax_arrays_are_read_and_never_written(monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    A, B = jax.numpy.ones((16, 8), dtype), jax.numpy.ones((8, 16), dtype)
    D = ops.Gemm(api=2).run(A, B)
    assert isinstance(D, jax.Array) and D.dtype == dtype
    assert (D == 8).all()
    with pytest.raises(ops.OperandError, match="read-only"):
        ops.Gemm(api=2).run(A, B, D=D)


def test_jax_work_is_ordered_before_and_after_a_call(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: jax.numpy.roll(y, 1) % 5 + 1, x)[:16, :8])
    plan, stream = ops.Gemm(api=2), torch.cuda.Stream()
    start, B = jax.numpy.ones((2048, 2048), "float16"), jax.numpy.ones((8, 16), "float16")
    plan.run(slow(start), B)
    # JAX is still computing A when the call starts.
    assert (plan.run(slow(start + 1), B) == 16).all()
    # Our stream is still busy when JAX wants to read D.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    D = plan.run(B.T * 3, B, stream=stream)
    assert stream.query() and (D == 24).all()


@pytest.mark.parametrize("how", ["object", "handle"])
@pytest.mark.parametrize("is_passed", [False, True], ids=["allocated", "passed"])
def test_a_raw_result_is_ordered_before_whoever_imports_it(how, is_passed):
    import cupy

    plan, stream, tensors = ops.Gemm(api=2), torch.cuda.Stream(), [ones(16, 16) for _ in range(3)]
    A, B, D = (ops.from_pointer(each.data_ptr(), (16, 16), "f16") for each in tensors)
    plan.run(A, B)
    importers = torch.from_dlpack, cupy.from_dlpack, cupy.asarray, lambda D: plan.reference(B, D) / 16
    for value, imported in enumerate(importers, start=2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            tensors[0].fill_(value)
        result = plan.run(A, B, D=D if is_passed else None, stream=stream if how == "object" else stream.cuda_stream)
        assert result.__cuda_array_interface__["stream"] == stream.cuda_stream
        assert (imported(result) == 16 * value).all()


def test_an_array_interfaces_stream_is_waited_for():
    plan, stream, A, B = ops.Gemm(api=2), torch.cuda.Stream(), ones(16, 8), ones(8, 16)
    described = A.__cuda_array_interface__ | {"version": 3, "stream": stream.cuda_stream}
    for value in (2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            A.fill_(value)
        D = plan.run(types.SimpleNamespace(__cuda_array_interface__=described), B, D=ones(16, 16), stream=0)
        assert (8 * value == D).all()


def test_dropping_a_raw_result_does_not_end_a_capture():
    plan, A, D, graph = ops.Gemm(api=2), ones(16, 16), ones(16, 16), torch.cuda.CUDAGraph()
    results = [plan.run(*[ops.from_pointer(A.data_ptr(), (16, 16), "f16")] * 2)]
    with torch.cuda.graph(graph):
        results.clear()
        plan.run(A, A, D=D)
    graph.replay()
    assert (D == 16).all()
