import ctypes
import math
import random
from ctypes import c_float, c_int32, c_int64, c_void_p

import ml_dtypes
import numpy as np
import pytest
import torch
from cutlass_library import DataType, LayoutType

import cutlass_ops as ops
from cutlass_ops.arguments import cute_tuple
from cutlass_ops.arguments.dtypes import BF16, E4M3, F16, F32, I8, as_dtype
from cutlass_ops.arguments.mirror import Field, ctype_of, struct
from cutlass_ops.arguments.operands import divisor_settings
from cutlass_ops.arguments.packing import Fields, Template
from cutlass_ops.arguments.sources import Deferred, LaunchArguments, Pointer, ScalarValue, Setting
from cutlass_ops.arguments.views import View, as_layout
from tests.tuple_specs import MEASURED, as_spec, layout


@pytest.mark.parametrize("rule", ["eso", "ebo"])
def test_cute_tuple_matches_every_measured_layout(rule):
    assert len(MEASURED) == 122
    for row in MEASURED:
        assert layout(cute_tuple(as_spec(row["tuple"]), rule)) == row[rule], row["tuple"]


def test_cute_tuple_holds_its_values_at_its_offsets():
    stride = cute_tuple((c_int32, 1, (c_int32, c_int64)))(7, -8, 2**40)
    assert stride.values == (7, -8, 2**40)
    assert c_int64.from_buffer(stride, stride.offsets[2]).value == 2**40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cute_tuple((c_int32,))(2**31), "does not fit in 32 bits"),
        (lambda: cute_tuple((c_int32,))(1, 2), "stores 1 values"),
        (lambda: cute_tuple(("i64",)), "Use a ctypes type"),
        (lambda: cute_tuple((), "packed"), "rule is 'packed'"),
        (lambda: as_dtype("complex64"), "not a supported type"),
        (lambda: as_dtype(ml_dtypes.float8_e4m3), "not a supported type"),
        (lambda: as_layout("nhwc", "layout_A"), "layout_A is 'nhwc'"),
        (lambda: ops.TensorSpec((2, -1), "f16"), "cannot be negative"),
        (lambda: ops.TensorSpec((2, 2.5), "f16"), "sequence of integers"),
        (lambda: ops.TensorSpec((2, 2), "f16", strides=(1,)), "one entry for each axis"),
        (lambda: ops.TensorSpec((2, 2), "f32", alignment=2), "at least 4 bytes"),
        (lambda: ops.from_pointer(0, (2, 2), "f16"), "cannot hold a tensor"),
        (lambda: ops.from_pointer(256, ("M", 2), "f16"), "needs numbers"),
        (lambda: ops.Tile(128, 0, 64), "n is 0"),
        (lambda: ops.Tile(128, 128, 64, cluster=2), "must be a pair"),
        (lambda: ops.Tile(128, 128, 64, schedule="fast"), "schedule is 'fast'"),
    ],
)
def test_bad_values_are_refused(call, message):
    with pytest.raises(ops.OperandError, match=message):
        call()


def test_spellings_of_types_and_layouts():
    for dtype, spellings in {
        BF16: ("bf16", "bfloat16", torch.bfloat16, ml_dtypes.bfloat16, DataType.bf16),
        F16: ("f16", np.float16, np.dtype("float16"), torch.half, DataType.f16),
        E4M3: ("float8_e4m3fn", torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn, DataType.e4m3),
        I8: ("int8", np.int8, DataType.s8),
    }.items():
        assert {as_dtype(spelling) for spelling in spellings} == {dtype}
    assert as_dtype("tf32").storage is F32
    assert as_layout(LayoutType.ColumnMajor, "layout") == "column"


MIRROR = struct(
    "Example",
    n=Field(c_int32, Setting("n")),
    data=Field(c_void_p, Pointer("x")),
    scale=Field(c_float, ScalarValue("scale")),
    count=Field(c_int64, ScalarValue("count")),
)


def template(n=5):
    view = View("buffer", F16, (4,), (1,), offset=3)
    arguments = LaunchArguments({"n": n}, {"x": view}, {"scale": Deferred("scale"), "count": Deferred("count")})
    return Template(Fields(MIRROR), arguments, {"buffer": 0, "scale": 1, "count": 2}, None)


def test_packing_fills_the_ctypes_struct():
    packed = template().pack([4096, 1e60, 3.0])
    assert len(packed) == ctypes.sizeof(ctype_of(MIRROR))
    arguments = ctype_of(MIRROR).from_buffer_copy(packed)
    assert (arguments.n, arguments.data, arguments.scale, arguments.count) == (5, 4102, math.inf, 3)


def test_packing_never_wraps_an_integer():
    with pytest.raises(ops.OperandError, match="2147483648, which does not fit in 32 bits"):
        template(n=2**31)
    with pytest.raises(ops.OperandError, match="count is 9223372036854775808"):
        template().pack([0, 0.0, 2**63])


def test_division_by_multiplication_is_exact():
    rng = random.Random(0)
    for value in (
        1,
        2,
        3,
        7,
        2**31 - 1,
        2**32,
        2**32 + 1,
        *(rng.randrange(1, 2 ** rng.randint(2, 62)) for _ in range(200)),
    ):
        _, multiplier, shift = divisor_settings("any", value).values()
        last = (2**63 - 1) // value * value
        assert multiplier < 2**64
        for n in (0, value - 1, value, last - 1, last, 2**63 - 1, rng.randrange(2**63)):
            assert 2 * n * multiplier >> 64 + shift == n // value
