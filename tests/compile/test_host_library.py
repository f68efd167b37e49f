"""The mirrors and the launch path, with C++ reading what Python packed and a stand-in for the driver."""

import ctypes
from ctypes import c_float, c_int32, c_void_p

import pytest

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from cutlass_ops.arguments.mirror import ctype_of
from cutlass_ops.compiler.build import agreed_facts, build, jobs_for
from cutlass_ops.emitter.source import host_source, layout_proof
from cutlass_ops.families.schedule import SCRATCH, ZEROED
from cutlass_ops.runtime.loading import _ENTRY_POINTS, LAUNCH
from tests import stand_in
from tests.compile.support import host_library, numbers_from
from tests.stand_in import CONTEXT, EntryPoints

VALUES = {"A": 0x10000, "B": 0x20000, "C": 0x30000, "D": 0x40000, "bias": 0x50000, "alpha": 3.0, "beta": 5.0}
SMALL = {
    "A": TensorSpec((3, 24, 32), "f16", (2**33, 40, 1)),
    "B": TensorSpec((32, 48), "f16", (1, 56)),
    "alpha": 3.0,
}
LARGE = {
    **SMALL,
    "C": TensorSpec((3, 24, 48), "f16", (2000, 1, 24)),
    "beta": 5.0,
    "bias": TensorSpec((48,), "f32", (2,)),
}


def last_launch(plan, **operands):
    launch = plan.lower(**operands)._spec.schedule().launches[-1]
    with stand_in.installed():
        return launch.kernel, stand_in.packed(launch, VALUES | {"offsets": 0x70000, ZEROED: 0x80000, SCRATCH: 0x90000})


def planned(api, operands):
    return last_launch(ops.Gemm(api=api, stock=api == 3), **operands)


UNIVERSAL_2X = {
    "a.mode == cutlass::gemm::GemmUniversalMode::kBatched": 1,
    **{"a.problem_size.m()": 24, "a.problem_size.n()": 48, "a.problem_size.k()": 32, "a.batch_count": 3},
    **{"a.ptr_A": 0x10000, "a.ptr_B": 0x20000, "a.batch_stride_A": 2**33, "a.batch_stride_B": 0},
    **{"a.lda": 40, "a.ldb": 56, "a.stride_a[0]": 40, "a.stride_b[0]": 56},
    **{"a.ptr_gather_A_indices": 0, "a.ptr_gather_B_indices": 0, "a.ptr_scatter_D_indices": 0},
}
UNIVERSAL_3X = {
    "a.mode == cutlass::gemm::GemmUniversalMode::kBatched": 1,
    **{f"get<{i}>(a.problem_shape)": extent for i, extent in enumerate((24, 48, 32, 3))},
    **{"a.mainloop.ptr_A": 0x10000, "get<0>(a.mainloop.dA)": 40, "get<2>(a.mainloop.dA)": 2**33},
    **{"a.mainloop.ptr_B": 0x20000, "get<0>(a.mainloop.dB)": 56, "get<2>(a.mainloop.dB)": 0},
    **{"a.epilogue.ptr_D": 0x40000, "get<0>(a.epilogue.dD)": 48, "get<2>(a.epilogue.dD)": 24 * 48},
    "a.mainloop.mma_promotion_interval": 4,
    **{"a.hw_info.sm_count": 132, "a.scheduler.max_swizzle_size > 0": 1},
    "a.scheduler.raster_order == decltype(a.scheduler.raster_order)::AlongM": 1,
}
READ_BACK = {
    "2x, three ops": (2, SMALL, UNIVERSAL_2X | {"a.epilogue.op_1.value": 3, "a.epilogue.op_2.data": 0x40000}),
    "3x, three ops": (3, SMALL, UNIVERSAL_3X | {"a.epilogue.thread.op_1.value": 3, "a.epilogue.ptr_C": 0}),
    "2x, six ops": (
        2,
        LARGE,
        UNIVERSAL_2X
        | {
            "get<2>(a.epilogue).value": 5,
            "get<3>(a.epilogue).data": 0x50000,
            "get<2>(get<4>(a.epilogue).strides)": 24,
        },
    ),
    "3x, six ops": (
        3,
        LARGE,
        UNIVERSAL_3X
        | {"get<2>(get<3>(a.epilogue.thread).strides)": 2, "get<4>(a.epilogue.thread).is_read": 1}
        | {"a.epilogue.ptr_C": 0x30000, "get<1>(a.epilogue.dC)": 24, "get<2>(a.epilogue.dC)": 2000},
    ),
}


@pytest.mark.parametrize("case", READ_BACK)
def test_cpp_reads_back_what_python_packed(case):
    api, operands, expected = READ_BACK[case]
    assert_reads_back(*planned(api, operands), expected)


LONG = {"A": TensorSpec((200, 4096), "f16"), "B": TensorSpec((4096, 256), "f16", (1, 4096))}
EXPERTS = {"A": LONG["A"], "B": TensorSpec((5, 4096, 256), "f16"), "offsets": TensorSpec((5,), "int32")}
IMAGES = {"A": TensorSpec((2, 9, 11, 64), "f16"), "B": TensorSpec((16, 3, 5, 64), "f16")}
WINDOW = {"stride": (1, 2), "padding": (3, 4), "dilation": (2, 1)}
SIZE_2X = {"N": 2, "H": 9, "W": 11, "C": 64, "P": 11, "Q": 8, "K": 16, "R": 3, "S": 5}
SIZE_2X |= {"pad_h": 3, "pad_w": 4, "stride_w": 2, "dilation_h": 2}
FAMILIES = {
    "split 2x": (ops.Gemm(api=2, split_k=3), LONG, {"a.batch_count": 3, "a.problem_size.k()": 4096}),
    "split 3x": (
        ops.Gemm(stock=True, split_k=3),
        LONG,
        {
            "a.scheduler.splits": 3,
            "a.scheduler.reduction_mode == decltype(a.scheduler.reduction_mode)::Deterministic": 1,
            "a.scheduler.decomposition_mode == decltype(a.scheduler.decomposition_mode)::SplitK": 1,
        },
    ),
    "grouped 2x": (ops.GroupedGemm(api=2), EXPERTS, {"a.problem_count": 5, "a.host_problem_sizes": 0}),
    "conv 2x": (
        ops.Conv2d("fprop", "NHWC", api=2),
        IMAGES | WINDOW,
        {f"a.conv.problem_size.{name}": size for name, size in SIZE_2X.items()}
        | {"a.conv.ref_A.stride(1)": 11 * 64, "a.conv.ref_B.data()": 0x20000},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_cpp_reads_back_the_other_families(family):
    plan, operands, expected = FAMILIES[family]
    assert_reads_back(*last_launch(plan, **operands), expected)


def assert_reads_back(kernel, packed, expected):
    reads = "".join(f"  *p++ = (long long)({expression});\n" for expression in expected)
    reader = f"""CUTLASS_OPS_EXPORT int read_back(kernel::Launcher::Arguments const& a, long long* out) {{
  using cute::get;
  auto* p = out;
{reads}  return p - out;
}}"""
    found = numbers_from(host_library(host_source(kernel) + reader), "read_back", packed)
    assert dict(zip(expected, found, strict=True)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda fields: [(n, c_float if n == "batch_count" else t) for n, t in fields],
            "the type of batch_count",
        ),
        (lambda fields: [(n, c_int32 if n == "lda" else t) for n, t in fields], "the size of lda"),
        (lambda fields: [*fields[:-2], fields[-1], fields[-2]], "the offset of ptr_scatter_D_indices"),
        (lambda fields: fields[:-1], "the struct.?'s size"),
    ],
)
def test_a_wrong_mirror_is_caught(change, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path))
    kernel, _ = planned(2, SMALL)
    right = ctype_of(kernel.mirror())
    wrong = type("Wrong", (ctypes.Structure,), {"_fields_": change(right._fields_)})
    with pytest.raises(ops.CompileError, match=f"mirror mismatch: {message}"):
        host_library(host_source(kernel).replace(layout_proof(right), layout_proof(wrong)))


def test_params_that_the_compilers_disagree_on_are_caught():
    first, second = build(jobs_for([planned(2, operands)[0] for operands in (SMALL, LARGE)]))
    assert first.facts.params_bytes < second.facts.params_bytes
    with pytest.raises(ops.CompileError, match="disagree about the parameters"):
        agreed_facts(first.name, first.cubin, second.library)


def test_a_launch_encodes_once_and_restores_the_context():
    kernel, packed = planned(3, SMALL)
    launch, driver = LAUNCH(("cutlass_ops_launch", host_library(host_source(kernel)))), EntryPoints(context=0)
    table = (c_void_p * len(_ENTRY_POINTS))(*map(driver.address, _ENTRY_POINTS))
    target = (c_void_p * 3)(ctypes.addressof(table), CONTEXT, 88)

    driver.encoding_status = 1
    assert launch(ctypes.addressof(target), packed, 99) == 1
    assert driver.taken("launch") == []

    driver.encoding_status = 0
    assert launch(ctypes.addressof(target), packed, 99) == 0
    push, *encodings, start, pop = driver.taken()
    assert (push, pop) == (("push", CONTEXT), ("pop",))
    assert (start[1].threads, start[1].stream) == (384, 99)
    assert sorted(address for _, address, *_ in encodings) == [VALUES[name] for name in "ABD"]
    assert launch(ctypes.addressof(target), packed, 99) == 0
    assert driver.taken() == [push, start, pop]
