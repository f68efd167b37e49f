"""Each kind of kernel compiles without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from cutlass_ops.compiler.build import build, jobs_for
from cutlass_ops.epilogues import row_index
from tests.gpu.marks import sweep
from tests.machine import has_gpu
from tests.vocabulary import FLOAT_CASES, INTEGER_CASES

ROOT = Path(__file__).parents[2]


def linear(a="bf16", b=None, k=64):
    return TensorSpec((200, k), a), TensorSpec((k, 256), b or a, strides=(1, k))


def assert_builds(*programs):
    for program in ops.par_compile(programs):
        assert program.kernels
        for kernel in program.kernels:
            assert kernel.cubin.startswith(b"\x7fELF")
            assert kernel.name.encode() in kernel.cubin
            assert f"-arch {kernel.arch} ".encode() in kernel.cubin


def every_port(accum, C, matrix, bias, scale, number):
    y = F.glu(accum + bias) * scale + C + matrix * number + row_index(accum)
    return {
        "D": y,
        "fp8": y.to(torch.float8_e4m3fn),
        "mask": y > 0,
        "rows": y.sum(-1),
        "columns": y.amin(0),
        "amax": y.amax(),
    }


@pytest.mark.parametrize("arch", ["sm_90a", sweep("sm_80")])
def test_a_gated_kernel_with_every_kind_of_port(arch):
    operands = {
        "C": TensorSpec((200, 128), "bf16"),
        "matrix": TensorSpec((200, 128), "f16", strides=(1, 200)),
        "bias": TensorSpec((256,), "f32"),
        "scale": TensorSpec((), "f32"),
    }
    assert_builds(ops.Gemm(epilogue=every_port, arch=arch).lower(*linear(), number=2, **operands))


@pytest.mark.parametrize(
    ("arch", "operands"),
    [
        ("sm_80", linear("f16", k=33)),
        sweep("sm_80", linear("f64")),
        sweep("sm_80", linear("e4m3")),
        ("sm_86", linear("f32")),
        sweep("sm_86", linear("int8", k=33)),
        ("sm_89", linear("e4m3", "e5m2")),
        sweep("sm_100", linear("tf32")),
        ("sm_120", linear("f16", "int8")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].dtype.name,
)
def test_2x_types_on_other_gpus(arch, operands):
    assert_builds(ops.Gemm(arch=arch, activation="relu").lower(*operands))


def family(name, arch):
    options = {"arch": arch, "activation": "relu"}
    if name in ("gemm", "stream_k"):
        x = TensorSpec((4096, 4096), "bf16")
        return ops.Gemm(scheduler="stream_k" if name == "stream_k" else "data_parallel", **options).lower(x, x)
    if name == "reduce":
        return ops.Reduce(**options).lower(TensorSpec((3, 200, 256), "f32"))
    if name == "lists":
        return ops.GroupedGemm(**options).lower(*([spec] for spec in linear()))
    if name == "offsets":
        experts, ends = TensorSpec((5, 64, 256), "bf16"), TensorSpec((5,), "int32")
        return ops.GroupedGemm(**options).lower(linear()[0], experts, offsets=ends)
    return convolution(name, 128, 1, **options)


def convolution(kind, channels, groups, **options):
    x, w, y = (64, 28, 28, channels), (128, 3, 3, channels // groups), (64, 26, 26, 128)
    a, b, result = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[kind]
    plan = ops.Conv2d(kind, "NHWC", **options)
    return plan.lower(TensorSpec(a, "f16"), TensorSpec(b, "f16"), output_shape=result, groups=groups)


@pytest.fixture
def no_host_compiler(monkeypatch):
    """Nor any library that one has built before, since CXX is a part of its key."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PATH", "")


FAMILIES = ("gemm", "stream_k", "reduce", "lists", "offsets", "fprop", "dgrad", "wgrad")
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}


@pytest.mark.parametrize("name", FAMILIES)
def test_no_family_needs_a_host_compiler_on_hopper(name, no_host_compiler):
    assert_builds(family(name, "sm_90a"))


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("word", "channels", "groups", "arch"),
    [("fold", 3, 1, "sm_90a"), *(("depthwise", 128, 128, arch) for arch in ("sm_80", "sm_90a", "sm_120"))],
)
def test_stems_and_depthwise_layers_need_no_host_compiler(kind, word, channels, groups, arch, no_host_compiler):
    program = convolution(kind, channels, groups, arch=arch, activation="relu")
    assert any(word in kernel.name for kernel in program.kernels)
    assert_builds(program)


@pytest.mark.parametrize(
    "operands",
    [
        linear("bf16", "int8"),
        linear("e4m3", "e5m2"),
        linear("int8"),
        (TensorSpec((200, 64), "tf32"), TensorSpec((64, 256), "tf32")),
    ],
    ids=["mixed", "fp8", "int8", "tf32"],
)
def test_every_way_to_multiply_on_hopper(operands, no_host_compiler):
    program = ops.Gemm().lower(*operands)
    assert [kernel.api for kernel in program.kernels] == [3]
    assert_builds(program)


def test_a_stock_kernel_is_cutlasss_own_and_asks_for_a_host_compiler(monkeypatch, tmp_path):
    program = ops.Gemm(stock=True, activation="relu", scheduler="stream_k").lower(*linear())
    assert program.source.count("CollectiveBuilder<") == 2 and "sm90/" not in program.source
    assert_builds(program)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path))  # Without a compiler, another one's library would do.
    with pytest.raises(ops.ToolchainError, match="stock kernel needs a host"):
        program.compile()


@pytest.mark.parametrize(
    ("name", "arch"),
    [  # Each family once on the smallest of them, and the other GPUs with a family each
        (name, arch) if arch == "sm_86" or index == place else sweep(name, arch)
        for index, name in enumerate(FAMILIES)
        for place, arch in enumerate(SHARED_KIB)
    ],
)
def test_every_2x_family_fits_every_other_gpu(name, arch):
    assert_builds(program := family(name, arch))
    descriptions = [kernel._kernel for kernel in program.kernels]
    for description, binary in zip(descriptions, build(jobs_for(descriptions)), strict=True):
        assert (binary.facts or description).shared_bytes <= SHARED_KIB[arch] * 1024


@pytest.mark.parametrize(("cases", "dtype"), [(FLOAT_CASES, "f16"), (FLOAT_CASES, "f64"), (INTEGER_CASES, "int32")])
def test_every_operation(cases, dtype):
    def epilogue(accum, x, y):
        return accum + sum(case(x, y) for case in cases.values())

    operand = TensorSpec((200, 256), dtype)
    assert_builds(ops.Gemm(epilogue=epilogue, api=2).lower(*linear(), x=operand, y=operand))


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_the_demo_says_that_nothing_was_launched():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    assert "gmma::MMA_64x" in printed
    assert "nothing was launched" in printed


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_elementwise_kernels_need_neither_cutlass_nor_a_host_compiler(arch, monkeypatch):
    def every_port(x, crossing, column, number):
        y = F.glu(x) * column + crossing.T * number + row_index(x)
        return y, y.to(torch.float8_e4m3fn), y > 0

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CUTLASS_PATH", "no-such-folder")
    plan, column = ops.Elementwise(every_port, arch=arch), TensorSpec((70, 1), "f32")
    tiles, vectors = (
        plan.lower(TensorSpec((70, 128), "bf16"), TensorSpec((64, 70), "f16", strides), column, 2.0)
        for strides in ((72, 1), (1, 64))
    )
    assert "tiles" in tiles.kernels[0].name and "vectors" in vectors.kernels[0].name
    assert_builds(tiles, vectors)
