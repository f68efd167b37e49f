"""Checks on a call's operands, and the types of its results."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cutlass_ops as ops
from cutlass_ops import TensorSpec, from_pointer
from cutlass_ops.runtime import driver
from tests.machine import has_gpu


def spec(*shape, dtype="f16", **keywords):
    return TensorSpec(shape, dtype, **keywords)


A, B = spec(16, 32), spec(32, 24)


@pytest.mark.parametrize(
    ("options", "operands", "message"),
    [
        (
            {},
            {"B": spec(24, 32)},
            r"B has shape \(24, 32\), but A \(16, 32\) needs B to have 32 rows.\nIf B is a weight",
        ),
        ({}, {"A": spec(32)}, "must be a matrix"),
        ({}, {"A": spec(2, 16, 32), "B": spec(3, 32, 24)}, "do not broadcast"),
        ({}, {"A": spec(2**31, 32)}, "no extent may pass"),
        ({}, {"A": spec(16, "K"), "B": spec("J", 24)}, "needs B to have 'K' rows"),
        ({}, {"B": spec(32, 24, dtype="bf16")}, "A is float16 and B is bfloat16"),
        ({}, {"A": [[1.0]]}, "A is a list"),
        ({}, {"A": None}, "must be a tensor"),
        ({}, {"A": np.ones((16, 32), np.complex64)}, "A's dtype"),
        ({}, {"A": torch.ones(16, 32).to_sparse()}, "not a dense, strided tensor"),
        ({}, {"A": from_pointer(257, (16, 32), "f16")}, "multiple of only 1 bytes"),
        (
            {},
            {"A": from_pointer(256, (16, 32), "f16"), "B": from_pointer(4096, (32, 24), "f16", device=1)},
            "on device 1",
        ),
        ({}, {"C": spec(16, 23), "beta": 1}, r"C has shape \(16, 23\)"),
        ({}, {"C": spec(2, 16, 24), "beta": 1}, "never enlarge"),
        ({}, {"bias": spec(16)}, r"pass bias\[:, None\]"),
        ({}, {"beta": 1.0}, "no C for it to scale"),
        ({}, {"alpha": 1j}, "alpha is a complex"),
        ({}, {"alpha": None}, "must be a number"),
        ({}, {"D": spec(24, 16)}, r"the result has shape \(16, 24\)"),
        ({}, {"D": spec(16, 24, strides=(0, 1))}, "several results would share"),
        ({}, {"D": spec(16, 24, strides=(23, 1))}, "several results would share"),
        ({}, {"out": spec(16, 24)}, "must be a dict"),
        ({}, {"out": {"E": spec(16, 24)}}, "returns only 'D'"),
        ({}, {"D": spec(16, 24), "out": {"D": spec(16, 24)}}, "passed twice"),
        ({}, {"stream": "main"}, "stream is 'main'"),
        ({"element": "bf16"}, {}, "declares element_A=bfloat16"),
        ({"layout_B": "column"}, {}, "declares it column-major"),
        ({"element_D": "f32"}, {"D": spec(16, 24)}, "element_D=float32"),
        ({"epilogue": lambda x: x.float()}, {"D": spec(16, 24)}, "conflicting types"),
        ({"epilogue": lambda x: x.amax(0)}, {"A": spec(0, 32)}, "empty axis"),
        ({"epilogue": lambda x, b: {"D": x, "E": b * 2}}, {"b": spec(1, 24)}, "must have the shape"),
        ({"epilogue": lambda x, b: (x + b)[:, ::2]}, {"b": spec(12)}, "b has an extent of 12 along an axis of 24"),
        ({"epilogue": lambda x, b: (x + b)[:, ::2]}, {"b": spec(2)}, "b has an extent of 2 along an axis of 24"),
        ({"epilogue": lambda x, b: x[:, ::2] + b}, {"b": spec(24)}, "gated value's"),
    ],
)
def test_mismatches_name_the_operand(options, operands, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.Gemm(**options).lower(**{"A": A, "B": B, **operands})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"api": 4}, ops.OperandError),
        ({"arch": "hopper"}, ops.OperandError),
        ({"tile": (128, 128, 64)}, ops.OperandError),
        ({"scheduler": "greedy"}, ops.OperandError),
        ({"arch": "sm_75"}, ops.UnsupportedError),
    ],
)
def test_bad_constructor_keywords(options, error):
    with pytest.raises(error):
        ops.Gemm(**options)


def test_error_classes():
    kinds = (
        ops.OperandError,
        ops.EpilogueError,
        ops.UnsupportedError,
        ops.CompileError,
        ops.ToolchainError,
        ops.DeviceError,
    )
    assert all(issubclass(kind, ops.Error) for kind in kinds)
    assert issubclass(ops.OperandError, ValueError)


def test_run_refuses_what_has_no_device_memory():
    with pytest.raises(ops.OperandError, match="not on a GPU"):
        ops.Gemm().run(torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises(ops.OperandError, match="TensorSpec"):
        ops.Gemm().run(A, B)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_run_without_a_gpu_says_so():
    with pytest.raises(ops.DeviceError, match="`lower`, `compile`, `export` and `reference` need none"):
        ops.Gemm().run(np.ones((2, 2)), np.ones((2, 2)))


def test_overlaps_are_refused_before_a_gpu_is_needed():
    memory, other = np.ones((16, 16)), np.ones((16, 16))
    for plan, operands in [
        (ops.Gemm(), {"A": memory, "D": memory}),
        (ops.Gemm(), {"C": memory.T, "D": memory, "beta": 1}),
        (ops.Gemm(), {"bias": memory[0], "D": memory}),
        (ops.Gemm(epilogue=lambda x, C: x + C.T), {"C": memory, "D": memory}),
        (ops.Gemm(epilogue=lambda x: {"D": x, "E": -x}), {"out": {"D": memory, "E": memory}}),
        (ops.Gemm(epilogue=lambda x, b: (x + b).sum(0)), {"b": memory[0], "D": memory[0]}),
    ]:
        with pytest.raises(ops.OperandError, match="shares memory"):
            plan.run(**{"A": other, "B": other, **operands})


@pytest.mark.parametrize(
    ("dtype", "options", "operands", "expected"),
    [
        (np.float16, {}, {}, np.float16),
        (np.float16, {}, {"C": np.ones((2, 2), np.float32)}, np.float32),
        (np.float16, {"element_D": "bf16"}, {}, ml_dtypes.bfloat16),
        (np.float16, {}, {"D": np.ones((2, 2), np.int8)}, np.int8),
        (np.float16, {"epilogue": lambda x: x.double()}, {}, np.float64),
        (np.float16, {"epilogue": lambda x: x.sum()}, {}, np.float32),
        (np.float16, {"epilogue": lambda x: x.sum(0).half()}, {}, np.float16),
        (np.float16, {"epilogue": lambda x: x > 0}, {}, np.bool_),
        (np.float64, {"epilogue": lambda x: x.sum()}, {}, np.float64),
        (ml_dtypes.float8_e5m2, {}, {}, ml_dtypes.bfloat16),
        (np.int8, {}, {}, np.int32),
        (np.int8, {"activation": "relu"}, {"alpha": 2.0}, np.int32),
        (np.int8, {}, {"alpha": 0.5}, ml_dtypes.bfloat16),
        (np.int8, {"epilogue": lambda x: x.sum()}, {}, np.int64),
    ],
)
def test_result_types(dtype, options, operands, expected):
    ones = np.ones((2, 2), dtype)
    assert ops.Gemm(**options).reference(ones, ones, **operands).dtype == expected


def test_reference_is_exact_for_integers_and_writes_no_operand():
    A, D = np.full((2, 2049), 127, np.int8), np.zeros((2, 2), np.int32)
    assert (ops.Gemm().reference(A, A.T, D=D) == 33048321).all()
    assert not D.any()


@pytest.mark.parametrize(
    "lower",
    [
        lambda k: ops.Gemm().lower(spec(8, k, dtype="int8"), spec(k, 8, dtype="int8")),
        lambda k: ops.jit(lambda x, w: x @ w.T).lower(*[spec(8, k, dtype="int8")] * 2),
        lambda k: ops.GroupedGemm().lower([spec(8, k, dtype="int8")], [spec(k, 8, dtype="int8")]),
        lambda k: ops.Conv2d("fprop", "NHWC").lower(*[spec(8, 2, 2, k // 4, dtype="int8")] * 2),
    ],
)
def test_a_sum_of_int8_products_that_could_overflow_is_refused(lower):
    assert lower(131008).kernels
    with pytest.raises(ops.UnsupportedError, match="overflow int32"):
        lower(131072)


def test_an_architecture_is_known_if_nvrtc_lists_it(monkeypatch):
    with pytest.raises(ops.UnsupportedError, match="does not know sm_99"):
        ops.Gemm(arch="sm_99")
    monkeypatch.setattr("cutlass_ops.compiler.toolchain._nvrtc_capabilities", lambda: (80, 107))
    assert [(each.api, each.arch) for each in ops.Gemm(arch="sm_107").lower(A, B).kernels] == [(2, "sm_107")]


@pytest.mark.parametrize("method", ["run", "lower"])
def test_a_plan_for_an_earlier_gpu_keeps_to_the_devices_shared_memory(monkeypatch, method):
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, 89, 128, None, "A GPU"))
    plan = ops.Gemm(arch="sm_80", tile=ops.Tile(128, 256, 64, stages=3))
    assert plan.lower(spec(512, 512), spec(512, 512)).kernels
    with pytest.raises(ops.UnsupportedError, match="147456 B of shared memory; sm_89 has 101376"):
        getattr(plan, method)(*(from_pointer(place << 40, (512, 512), "f16") for place in (1, 2)))


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"epilogue": swiglu}, (B, spec(32, 16)), "two halves must be alike"),
        ({"epilogue": swiglu}, (B, spec(32, 24, dtype="bf16")), "two halves must be alike"),
        ({"epilogue": swiglu}, (B, B, B), "tuple of 3"),
        ({}, (B, B), "does not combine the two halves"),
        ({"epilogue": lambda accum: accum[..., 0::2] * accum[..., 1::2]}, (B, B), "does not combine the two halves"),
        ({"stock": True, "api": 2}, B, "api is 2"),
        ({"stock": True, "arch": "sm_80"}, B, "sm_80|sm_90a"),
    ],
)
def test_two_weights_and_stock_kernels_say_what_they_need(options, weights, message):
    with pytest.raises(ops.Error, match=message):
        ops.Gemm(**options).lower(A, weights)
