"""What holds for any call that Hypothesis draws, as far as no GPU is needed to see it."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from cutlass_ops.api.overlap import OverlapCheck
from cutlass_ops.arguments.mirror import Array, Field, Struct
from cutlass_ops.arguments.sources import Deferred, TensorMap
from tests import stand_in
from tests.drawn_calls import FAMILIES, seeded
from tests.random_graphs import random_epilogue, random_operands

each_family = pytest.mark.parametrize("family", FAMILIES)
TYPES = [(t, t) for t in ("f16", "bf16", "f32", "tf32", "f64", "int8", "e4m3")] + [("bf16", "int8"), ("e4m3", "e5m2")]
SHARED_KIB = {"sm_90a": 227, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}
ARCHITECTURES = ["sm_90a", *SHARED_KIB]


@pytest.fixture(autouse=True, scope="module")
def driver():
    with stand_in.installed() as bindings:
        yield bindings


@each_family
@seeded(15)
@given(data=st.data())
def test_the_reference_is_pytorchs_result_rounded_once(family, data):
    call = FAMILIES[family].draw(data, "cpu")
    found = call.plan.reference(**call.operands)
    for result, exact in zip(tree_leaves(found), call.exact(), strict=True):
        limits = torch.finfo(result.dtype)
        torch.testing.assert_close(result.double(), exact, rtol=0.51 * limits.eps, atol=1e-7, equal_nan=True)


@seeded(100)
@given(st.integers(0, 2**32), st.sampled_from([(), (1,), (2, 3)]), *[st.integers(1, 9)] * 2, st.integers(0, 9))
def test_the_reference_of_a_random_function_is_that_function_on_tensors(seed, batch, m, n, k):
    torch.manual_seed(seed)
    function, operands = random_epilogue(seed), random_operands(lambda *s: torch.randn(s).double(), batch, m, n)
    A, B = torch.randn(*batch, m, k).double(), torch.randn(k, n).double()
    found = ops.Gemm(epilogue=function).reference(A, B, **operands)
    torch.testing.assert_close(found, function(A @ B, **operands), rtol=1e-9, atol=1e-9)


def fields_by_name(mirror, value):
    """Each field with what the ctypes class holds under its name, which is how the kernel reads it."""
    if isinstance(mirror, Field):
        yield mirror, value
    elif isinstance(mirror, Struct):
        for name, inner in mirror.members:
            yield from fields_by_name(inner, getattr(value, name))
    elif isinstance(mirror, Array):
        for inner, element in zip(mirror.elements, value, strict=True):
            yield from fields_by_name(inner, element)
    else:
        stored = [each for each in mirror.elements if not isinstance(each, int) and getattr(each, "members", True)]
        for inner, element in zip(stored, value.values if stored else (), strict=True):
            yield from fields_by_name(inner, element)


def assert_stays_inside_its_memory(spec, driver):
    """A kernel finds each planned value under its name, and is given only the operands' memory and the workspace."""
    schedule, views = spec.schedule(), spec.operands.views | {v.buffer: v for v in spec.bind().outputs}
    ranges = {name: view.byte_range() for name, view in views.items()}
    ranges |= {part: (0, size) for part, size in schedule.workspace.items()}
    addresses = {name: (slot + 1) << 48 for slot, name in enumerate(ranges)}
    values = addresses | {name: spec.operands.values[name] for name in spec.operands.numbers}

    def is_inside(first, last):
        return any(at + ranges[name][0] <= first <= last < at + ranges[name][1] for name, at in addresses.items())

    for launch in schedule.launches:
        for name, view in launch.arguments.views.items():
            is_unread = name == "partials" and launch.arguments.settings["parts"] == 0
            if view.size and view.buffer in ranges and not is_unread:
                (low, high), (least, most) = view.byte_range(), ranges[view.buffer]
                assert least <= low and high <= most, (launch.kernel.name, view)
        driver.entry_points.taken()
        packed = stand_in.packed(launch, values)  # It refuses what TMA cannot describe.
        for _, address, extents, strides, box, *_ in driver.entry_points.taken("encode"):
            is_tiled = len(strides) == len(extents) - 1 and max(extents) < 2**30  # Neither im2col nor ragged
            reach = sum((extent - 1) * stride for extent, stride in zip(extents[1:], strides, strict=False))
            assert is_inside(address, address + reach * (is_tiled and len(box) == 3)), (launch.kernel.name, extents)
        arguments = ops.Kernel(launch.kernel).arguments
        assert len(packed) == ctypes.sizeof(arguments)
        for field, found in fields_by_name(launch.kernel.mirror(), arguments.from_buffer_copy(packed)):
            planned = field.source.read(launch.arguments)
            if isinstance(planned, TensorMap):
                assert any(bytes(found)) != planned.is_unused
            elif isinstance(planned, Deferred):
                assert (found or 0) == values[planned.name] + planned.offset, (launch.kernel.name, field)
            elif not isinstance(planned, list):  # The entries of a table
                assert (found or 0) == planned, (launch.kernel.name, field)
    return schedule


@each_family
@seeded(25)
@given(data=st.data())
def test_every_plan_packs_what_it_planned(driver, family, data):
    call = FAMILIES[family].draw(data, "cpu")
    program = call.plan.lower(**call.operands)
    assert program.kernels or not any(result.numel() for result in call.results) or family.startswith("cut_rows")
    if program.kernels:
        assert_stays_inside_its_memory(program._spec, driver)


@st.composite
def matrices(draw, batch, rows, columns, dtype):
    """With any layout, pitch and alignment, and also stepped, expanded and reversed."""
    pad, step = draw(st.sampled_from([0, 0, 1, 8, 16])), draw(st.sampled_from([1, 1, 1, 1, 2, 0, -1]))
    by_rows = draw(st.booleans())
    pitch = (columns if by_rows else rows) * max(abs(step), 1) + pad
    strides = [(rows if by_rows else columns) * pitch * draw(st.integers(0, 1))] * len(batch)
    strides += [pitch, step] if by_rows else [step, pitch]
    alignment = draw(st.sampled_from([16, 16, TensorSpec((), dtype).dtype.bytes]))
    return TensorSpec((*batch, rows, columns), dtype, strides, alignment)


EXTENTS = st.integers(0, 70) | st.integers(1, 2048).map(lambda n: 16 * n) | st.sampled_from([50257, 2**20])
OPTIONS = [{}, {}, {"api": 2}, {"scheduler": "data_parallel"}, {"split_k": ("parallel", 3)}]


def assert_suits_the_hardware(kernel, views, arch):
    """By NVIDIA's limits, and not by the rules that chose the kernel."""
    tile, (a, b) = kernel.tile, (views[name].dtype.bytes for name in "AB")
    assert 2 <= tile.stages <= SHARED_KIB[arch] * 1024 // (tile.k * (tile.m * a + tile.n * b))
    for view, matrix in ((views["A"], kernel.a), (views["B"], kernel.b)):
        unit = 2 if matrix.layout == "row" else 1
        assert view.strides[unit] == 1 or view.shape[unit] == 1
        steps = [stride for axis, stride in enumerate(view.strides) if axis != unit and view.shape[axis] > 1]
        access = 16 if kernel.api == 3 else matrix.alignment
        assert min(steps, default=0) >= 0 and view.base_alignment % access == 0
        assert all(each * view.dtype.bytes % access == 0 for each in (view.offset, view.shape[unit], *steps))
    if kernel.api == 3:
        threads = 256 if tile.schedule == "cooperative" else 128
        assert arch == "sm_90a" and kernel.shared_bytes <= 227 * 1024 and tile.cluster[0] * tile.cluster[1] <= 8
        assert tile.m % (threads // 2) == 0 and tile.n % 8 == 0 and tile.n <= 256  # WGMMA's shapes
        assert tile.m * tile.n // threads < 232  # A consumer's registers


@seeded(400)
@given(st.data(), *map(st.sampled_from, (TYPES, ARCHITECTURES, OPTIONS, [(), (), (3,)])), EXTENTS, EXTENTS, EXTENTS)
def test_every_valid_product_gets_a_legal_kernel(driver, data, types, arch, options, batch, m, n, k):
    k = min(k, 131071) if types == ("int8", "int8") else k
    A, B = data.draw(matrices(batch, m, k, types[0])), data.draw(matrices(batch, k, n, types[1]))
    launches = assert_stays_inside_its_memory(ops.Gemm(arch=arch, **options).lower(A, B)._spec, driver).launches
    assert bool(launches) == (m * n > 0)
    for launch in launches:
        assert launch.kernel.arch == arch
        if hasattr(launch.kernel, "tile"):
            assert_suits_the_hardware(launch.kernel, launch.arguments.views, arch)


SHAPES = st.lists(st.integers(0, 3), min_size=2, max_size=4).map(tuple)


@seeded(400)
@given(SHAPES, SHAPES, st.lists(st.integers(0, 3), max_size=4).map(tuple))
def test_shapes_are_refused_exactly_where_pytorch_refuses_them(a, b, c):
    try:
        shape = (torch.empty(a) @ torch.empty(b)).shape
        is_valid = torch.broadcast_shapes(shape, c) == shape
    except RuntimeError:
        is_valid = False
    plan, operands = ops.Gemm(epilogue=lambda accum, C: accum + C), [torch.ones(each) for each in (a, b, c)]
    if is_valid:
        assert torch.equal(plan.reference(*operands), operands[0] @ operands[1] + operands[2])
    else:
        with pytest.raises(ops.OperandError):
            plan.lower(*operands)


PLACES = st.tuples(*[st.integers(1, 4)] * 2, *[st.integers(0, 12)] * 2, st.integers(0, 40))


@seeded(400)
@given(PLACES, PLACES)
def test_an_output_is_refused_exactly_if_it_shares_an_element_with_an_input(output, other):
    def elements(rows, columns, down, across, start):
        return {start + row * down + column * across for row in range(rows) for column in range(columns)}

    places = {"D": output, "A": other}
    views = {name: TensorSpec(place[:2], "f16", place[2:4]).view(name, {}) for name, place in places.items()}
    check, addresses = (
        OverlapCheck(views, ["D"], set(), {"D": 0, "A": 1}).check,
        [4096 + 2 * p[4] for p in places.values()],
    )
    if elements(*output) & elements(*other):
        with pytest.raises(ops.OperandError, match="shares memory"):
            check(addresses)
    else:
        assert check(addresses) is None
