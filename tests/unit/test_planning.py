"""Which kernels a call gets."""

import itertools
import os
import re
from pathlib import Path

import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.__main__ import drawn_suites
from cutlass_ops import TensorSpec, Tile
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.emitter.source import host_source
from cutlass_ops.families.sm90.cost import Model
from cutlass_ops.families.sm90.tiling import Columns, with_tail
from tests.exports import elastic

GOLDEN = Path(__file__).parents[1] / "data" / "golden"


def linear(m=256, n=256, k=256, dtype="bf16", **keywords):
    return TensorSpec((m, k), dtype, **keywords), TensorSpec((k, n), dtype, strides=(1, k))


def generations(program):
    return [kernel.api for kernel in program.kernels]


def launches(plan, **operands):
    return plan.lower(**operands)._spec.schedule().launches


@pytest.mark.parametrize(
    ("options", "operands", "expected"),
    [
        ({}, linear(), [3]),
        ({}, linear(m=13), [3]),
        ({"api": 2}, linear(), [2]),
        ({"arch": "sm_80"}, linear(), [2]),
        ({"arch": "sm_120"}, linear(), [2]),
        ({}, linear(k=33), [2]),
        ({}, linear(n=250), [3]),
        ({"arch": "sm_80"}, linear(n=250), [2]),
        ({}, linear(4096, 768, 50257), [None, 3]),
        ({}, linear(8, 768, 50257), [2]),
        ({}, linear(alignment=2), [2]),
        ({}, linear(5, 1024, 512, strides=(1, 5)), [None, 3]),
        ({}, linear(5, 1020, 512, strides=(1, 5)), [None, 3]),
        ({}, linear(1001, 1024, 512, strides=(1, 1001)), [2]),
        ({}, linear(1001, 4096, 512, strides=(1, 1001)), [None, 3]),
        ({}, linear(72, 4096, 4096, strides=(1, 72)), [None, 3]),
        ({}, linear(128, 4096, 4096, strides=(1, 128)), [3]),
        ({"api": 2}, linear(5, 1024, 512, strides=(1, 5)), [2]),
        ({}, linear(dtype="f32"), [2]),
        ({"allow_tf32": True}, linear(dtype="f32"), [3]),
        ({}, linear(dtype="tf32"), [3]),
        ({}, linear(dtype="f64"), [2]),
        ({}, linear(dtype="int8"), [3]),
        ({}, linear(dtype="int8", strides=(1, 256)), [None, 3]),
        ({}, linear(strides=(512, 2)), [None, 3]),
        ({"arch": "sm_89"}, linear(dtype="e4m3"), [2]),
        ({"epilogue": F.glu}, linear(), [3]),
        ({"epilogue": F.glu, "api": 2}, linear(), [2, 2]),
        ({}, linear(m=0), []),
        ({"api": 3}, (TensorSpec((2, 1, 0), "f16"), TensorSpec((0, 8), "f16")), [3]),
    ],
)
def test_generation(options, operands, expected):
    assert generations(ops.Gemm(**options).lower(*operands)) == expected


@pytest.mark.parametrize(
    ("options", "operands", "message"),
    [
        ({"api": 3}, linear(k=33), "TMA cannot address A.*only 2 bytes"),
        ({"api": 3}, linear(dtype="f32"), "allow_tf32"),
        ({"api": 3, "arch": "sm_80"}, linear(), "need sm_90a"),
        ({"tile": Tile(100, 128, 64)}, linear(), "(?s)3.x.*100x128x64.*2.x.*100x128x64"),
        ({"tile": Tile(128, 256, 64, schedule="pingpong")}, linear(), "256 accumulator registers"),
        ({"tile": Tile(128, 320, 64)}, linear(), "needs a cluster along M"),
        ({"tile": Tile(128, 352, 64, cluster=(2, 1))}, linear(), "up to 320"),
        ({"tile": Tile(128, 320, 64, cluster=(2, 1)), "stock": True}, linear(), "up to 256"),
        ({"tile": Tile(128, 128, 64, stages=9)}, linear(), "B of shared memory"),
        ({"tile": Tile(128, 128, 64, cluster=(2, 1)), "api": 2}, linear(), "only in 3.x"),
        ({"element_accumulator": "f16"}, linear(), "accumulates in float32"),
    ],
)
def test_what_cannot_be_built_says_why(options, operands, message):
    with pytest.raises(ops.UnsupportedError, match=message):
        ops.Gemm(**options).lower(*operands)


def test_a_given_tile_is_completed_and_kept():
    (kernel,) = ops.Gemm(tile=Tile(128, 256, 64, cluster=(2, 1))).lower(*linear()).kernels
    assert (kernel.arch, kernel.tile) == ("sm_90a", Tile(128, 256, 64, 4, (2, 1), "cooperative"))
    assert kernel.cubin is None


@pytest.mark.parametrize("api", [2, 3])
def test_sizes_and_numbers_are_run_time_values(api):
    def epilogue(accum, s, t):
        return accum * (1 - s) + t * accum.shape[0]

    sources = {
        ops.Gemm(epilogue=epilogue, api=api).lower(*linear(m, n, k), **numbers).source
        for (m, n, k), numbers in (((1, 64, 64), {"s": 1, "t": 0.0}), ((40, 72, 80), {"t": True, "s": 0.5}))
    }
    assert len(sources) == 1
    C = TensorSpec((256, 256), "bf16")
    assert (
        len({ops.Gemm(api=api).lower(*linear(), C, **numbers).source for numbers in ({}, {"alpha": 2, "beta": 0.5})})
        == 1
    )


def with_sums(accum):
    return {"D": accum, "rows": accum.sum(-1)}


@pytest.mark.parametrize("layer", [(256, 64), (4096, 1024), (4096, 4096), (1152, 4304), (2048, 8192), (28672, 8192)])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        *((options, "bf16") for options in ({}, {"activation": "gelu"}, {"epilogue": F.glu}, {"epilogue": with_sums})),
        *(({"api": api}, "bf16") for api in (2, 3)),
        *(({"fast_accum": is_fast}, "e4m3") for is_fast in (False, True)),
    ],
)
def test_a_dynamic_m_lists_fourteen_kernels_at_most_and_every_one_that_it_can_select(options, dtype, layer):
    plan = ops.Gemm(**options)
    listed = {kernel.source for kernel in plan.lower(*linear("M", *layer, dtype)).kernels}
    for m in (1, 2, 7, 40, 64, 100, 256, 513, 2000, 8192, 16384):
        assert {kernel.source for kernel in plan.lower(*linear(m, *layer, dtype)).kernels} <= listed
    assert len(listed) <= 14


def test_a_dynamic_m_of_a_column_major_a_lists_the_kernels_for_its_copy_too():
    listed = {kernel.source for kernel in ops.Gemm().lower(*linear("M", 4096, 4096, strides=(1, "M"))).kernels}
    for m in (8, 64, 72, 200, 256, 1000, 8192):
        assert {kernel.source for kernel in ops.Gemm().lower(*linear(m, 4096, 4096, strides=(1, m))).kernels} <= listed


@pytest.mark.parametrize(
    ("m", "width", "waves"), [(1200, 304, 1), (1408, 176, 2), (384, 96, 1), (512, 128, 1), (8192, 192, 11)]
)
def test_a_tile_is_narrowed_to_fill_whole_waves(m, width, waves):
    (launch,) = launches(ops.Gemm(scheduler="data_parallel"), **dict(zip("AB", linear(m, 4096, 4096), strict=True)))
    assert (launch.kernel.tile.m, launch.arguments.settings["width"]) == (128, width)
    assert 0.9 * waves * 132 < 4096 // 128 * -(-m // width) <= waves * 132


@pytest.mark.parametrize(
    ("strides", "stages"),
    [(None, {256: 4, 192: 5, 144: 6, 128: 6, 80: 8}), ((1, 1024), {256: 4, 192: 5, 144: 5, 128: 6, 80: 6})],
    ids=["K-major", "in lines of 64"],
)
def test_a_narrower_tile_gets_more_stages(strides, stages):
    A, B = linear(1024, 4096, 4096, strides=strides)
    for width, expected in stages.items():
        (launch,) = launches(elastic(Tile(128, 256, 64, schedule="cooperative"), width, swaps=True), A=A, B=B)
        settings = launch.arguments.settings
        assert settings["stages"] == expected and settings["stage_bytes"] % 1024 == 0
        assert expected * settings["stage_bytes"] <= launch.kernel.ring_bytes < launch.kernel.shared_bytes <= 227 * 1024


@pytest.mark.parametrize(
    ("shape", "cut"),
    [
        ((8192, 4096, 4096), [192, 41, 80, 4]),
        ((8192, 6144, 4096), [192, 41, 112, 3]),
        ((1408, 4096, 4096), [176, 8, 176, 0]),  # Its waves are full.
    ],
)
def test_a_tail_spreads_the_last_wave_over_the_gpu(shape, cut):
    (launch,) = launches(ops.Gemm(), **dict(zip("AB", linear(*shape), strict=True)))
    assert [launch.arguments.settings[name] for name in Columns._fields] == cut


@pytest.mark.parametrize(
    ("shape", "cluster", "blocks"),
    [((3072, 768, 14208), 4, 120), ((640, 2560, 2048), 8, 120), ((50304, 2560, 2456), 2, 132)],
)
def test_a_gradient_gives_up_sms_for_large_clusters_only_where_l2_limits_it(shape, cluster, blocks):
    m, n, k = shape
    (launch,) = launches(ops.Gemm(), A=TensorSpec((m, k), "bf16", (1, m)), B=TensorSpec((k, n), "bf16"))
    assert (launch.kernel.cluster_size, launch.arguments.settings["blocks"]) == (cluster, blocks)


def test_a_cooperative_tile_has_a_tail_too():
    plan = elastic(Tile(128, 256, 64, schedule="cooperative"), 256, swaps=True)
    (launch,) = launches(plan, **dict(zip("AB", linear(8192, 4096, 14336), strict=True)))
    assert [launch.arguments.settings[name] for name in Columns._fields] == [256, 28, 208, 5]


@pytest.mark.parametrize("sm_count", [2, 114, 132])
def test_a_tail_covers_the_rest_in_legal_tiles_and_adds_no_wave(sm_count):
    (launch,) = launches(ops.Gemm(), **dict(zip("AB", linear(8192, 4096, 4096), strict=True)))
    for width, m, n in itertools.product((48, 176, 192), (1, 257, 4096, 40_000), range(1, 9000, 37)):
        cut, down = with_tail(launch.kernel, width, m, n, sm_count), ceil_div(m, 256)
        assert cut.wide >= 1 and cut.tail_width in launch.kernel.widths and cut.tail_width <= width
        assert 0 <= cut.wide * width + cut.tail * cut.tail_width - n < (cut.tail_width if cut.tail else width)
        waves = [ceil_div(down * columns, sm_count // 2) for columns in (cut.wide + cut.tail, ceil_div(n, width))]
        assert waves[0] <= waves[1]


@pytest.mark.parametrize("name", drawn_suites(0))
def test_the_cost_models_lower_bound_hides_no_faster_kernel(name, monkeypatch):
    suite = drawn_suites(3)[name]

    def times():
        return [suite.plan.lower(**suite.specs(shape))._spec.schedule().time for shape in suite.shapes]

    pruned = times()
    monkeypatch.setattr(Model, "_min_time", lambda *_: 0)
    assert times() == pruned


def test_batches_have_no_tail():
    (launch,) = launches(ops.Gemm(), A=TensorSpec((2, 4096, 4096), "f16"), B=TensorSpec((2, 4096, 4096), "f16"))
    assert launch.arguments.settings["tail"] == 0


def test_a_batch_over_one_weight_is_one_tall_product():
    (launch,) = launches(ops.Gemm(), A=TensorSpec((32, 3, 64), "f16"), B=TensorSpec((64, 64), "f16"))
    assert [launch.arguments.settings[name] for name in ("m", "n", "batches")] == [64, 96, 1]  # Swapped


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_every_type_layout_and_alignment_gets_a_kernel(arch):
    types = [(t, t) for t in ("f16", "bf16", "f32", "tf32", "f64", "int8", "e4m3")] + [("bf16", "int8")]
    for (a, b), size, a_rows, b_rows in itertools.product(types, (1, 7, 34, 36, 4096), (0, 1), (0, 1)):
        strides = [(size, 1), (1, size)]
        operands = TensorSpec((size, size), a, strides[a_rows]), TensorSpec((size, size), b, strides[b_rows])
        assert generations(ops.Gemm(arch=arch).lower(*operands))[-1] in (2, 3)


def test_users_names_never_reach_cpp():
    def epilogue(accum, **operands):
        return {'a"); x(': sum(operands.values(), accum)}

    source = (
        ops.Gemm(epilogue=epilogue).lower(*linear(), **dict.fromkeys(("class", "größe", "gr-e", "a;}"), 1.0)).source
    )
    assert source.isascii()
    assert "float in_4, float& out_0)" in source and not re.search(r'_class|gr.e|a;}|a"', source)


@pytest.mark.parametrize("api", [2, 3])
def test_emitted_source_is_the_golden_copy(api):
    """After a deliberate change, run with UPDATE_GOLDEN=1 and read the diff."""
    plan = ops.Gemm(activation="gelu_tanh", api=api, tile=Tile(128, 128, 64))
    source = plan.lower(*linear(), bias=TensorSpec((256,), "bf16")).source
    golden = GOLDEN / f"bias_gelu_{api}x.cu"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(source)
    assert source == golden.read_text()


def test_formulas_over_the_same_operands_share_their_signature():
    operands = {"s": 2.0, "bias": TensorSpec((256,), "bf16")}
    first, second = (
        ops.Gemm(epilogue=function, api=2).lower(*linear(), **operands).kernels[0]._kernel
        for function in (lambda x, s, bias: x * s + bias, lambda x, s, bias: F.relu(bias - s) / x)
    )
    assert host_source(first) == host_source(second)
