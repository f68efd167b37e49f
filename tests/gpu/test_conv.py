"""The three convolutions over geometries, types and memory layouts."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from tests.convolutions import KINDS, Geometry, channels_last, random_geometry
from tests.exports import configured
from tests.gpu.conv_support import check_conv, families, fixed, guarded, tensor
from tests.gpu.marks import sweep
from tests.gpu.support import DEVICE, assert_matches, normal, ones, quarters, require_hopper

pytestmark = pytest.mark.timeout(600, method="thread")

each_kind = pytest.mark.parametrize("kind", KINDS)
ALIGNED = (8, 16, 40, 64, 72, 136)
PLAIN = Geometry(3, 64, 72, (13, 10))


def geometries(count, *choices, **keywords):
    """Without those that are plain matrix products."""
    rng = random.Random(count)
    drawn = (random_geometry(rng, *choices, **keywords) for _ in range(count))
    return [geometry for geometry in drawn if geometry.taps != (1, 1) or geometry.padding != (0, 0)]


@each_kind
@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
def test_random_geometries(api, kind, mode):
    plan = fixed(kind, api, mode=mode)
    for geometry in geometries(60, ALIGNED, ALIGNED):
        assert check_conv(plan, kind, geometry, is_flipped=mode == "convolution") & {f"conv_{api}x", f"gemm_{api}x"}


@each_kind
@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
def test_odd_channels(kind, mode):
    plan = fixed(kind, 2, mode=mode)
    for geometry in geometries(40, (1, 3, 5, 9, 33, 67), (1, 5, 7, 65)):
        check_conv(plan, kind, geometry, is_flipped=mode == "convolution")


@each_kind
@pytest.mark.parametrize(("channels", "filters"), [((1,), (1, 3)), ((8, 24), (8, 72))], ids=["depthwise", "aligned"])
def test_groups(kind, channels, filters):
    for geometry in geometries(25, channels, filters, groups=(2, 3, 7)):
        check_conv(fixed(kind, 2), kind, geometry)


@each_kind
@pytest.mark.parametrize("split_k", [3, ("parallel", 3)], ids=["serial", "parallel"])
def test_split_k(kind, split_k):
    for geometry in geometries(20, (16, 136), (8, 136), groups=(1, 1, 2)):
        ran = check_conv(fixed(kind, 2, split_k=split_k), kind, geometry)
        assert ran == ({"conv_2x"} if split_k == 3 else {"conv_2x", "reduce"})
    # Another order of the additions shows in the last bits.
    geometry = Geometry(16, 136, 136, (12, 12), (3, 3))
    A, B = (channels_last(normal(*shape)) for shape in geometry.shapes(kind)[:2])
    split, whole = (
        fixed(kind, 2, split_k=each, element_D="f32").run(
            A, B, **geometry.keywords, output_shape=geometry.shapes(kind)[2]
        )
        for each in (split_k, 1)
    )
    assert not torch.equal(split, whole) and torch.allclose(split, whole, atol=1e-2)


@each_kind
@pytest.mark.parametrize("split_k", [2, ("parallel", 2)], ids=["serial", "parallel"])
def test_sums_really_are_split(kind, split_k):
    """The first term is so large that f32 loses every later one that is added to it."""
    geometry = Geometry(32, 1024, 1024, (4, 4), (1, 1), padding=(0, 0), groups=2)
    shapes = geometry.shapes(kind)
    A, B = (channels_last(ones(*shape)) for shape in shapes[:2])
    if kind == "wgrad":
        A[0, :, 0, 0] = B[0, :, 0, 0] = 2**15
    else:
        A[:, ::512] = 2**15
        (B[:, 0] if kind == "fprop" else B[::512]).fill_(2**15)
    for splits, expected in ((1, False), (split_k, True)):
        plan = fixed(kind, 2, split_k=splits, element_D="f32")
        assert ((plan.run(A, B, groups=2, output_shape=shapes[2]) > 2**30) == expected).all()


def test_wgrad_fills_the_gpu_with_slices(api):
    geometry = Geometry(32, 64, 64, (28, 28))
    assert check_conv(fixed("wgrad", api), "wgrad", geometry) == {f"conv_{api}x", "reduce"}
    assert check_conv(fixed("wgrad", api, split_k=1), "wgrad", geometry) == {f"conv_{api}x"}


@pytest.mark.parametrize(
    ("kind", "geometry"),
    [
        ("fprop", Geometry(40, 64, 56, (28, 27))),
        sweep("fprop", Geometry(83, 136, 264, (14, 14))),
        sweep("dgrad", Geometry(40, 56, 64, (28, 27))),
        sweep("dgrad", Geometry(83, 264, 136, (14, 14))),
        sweep("dgrad", Geometry(83, 128, 136, (29, 28), stride=(2, 2))),
        sweep("wgrad", Geometry(40, 64, 56, (28, 27))),
        sweep("wgrad", Geometry(83, 256, 264, (14, 14))),
    ],
)
def test_the_librarys_own_tiles_over_several_waves(kind, geometry):
    require_hopper()
    assert "conv_3x" in check_conv(ops.Conv2d(kind), kind, geometry)


@pytest.mark.sweep
@each_kind
def test_clusters(kind):
    require_hopper()
    for cluster in [(1, 2), (2, 1), (2, 2)]:
        plan = fixed(kind, 3, tile=Tile(128, 128, 64, cluster=cluster))
        for geometry in geometries(20, (64, 192), ALIGNED):
            check_conv(plan, kind, geometry._replace(stride=(1, 1)) if kind == "dgrad" else geometry)


@each_kind
@pytest.mark.parametrize("swaps", [False, sweep(True)])
def test_a_tile_that_takes_two_instructions(kind, swaps):
    require_hopper()
    for geometry in geometries(6, (64, 200, 392), (72, 328)):
        plan = configured(fixed(kind, 3, tile=Tile(128, 320, 64, cluster=(2, 1))), width=320, swaps=swaps)
        assert "conv_3x" in check_conv(plan, kind, geometry) or (kind == "dgrad" and max(geometry.stride) > 1)


@each_kind
@pytest.mark.parametrize(
    ("tile", "swaps", "splits"),
    [
        (Tile(128, 192, 64, cluster=(2, 1), schedule="pingpong"), True, 1),
        (Tile(128, 128, 64, schedule="cooperative"), False, 3),
        sweep(Tile(128, 192, 64, cluster=(1, 2), schedule="pingpong"), False, 1),
        sweep(Tile(64, 128, 64, schedule="pingpong"), True, 4),
    ],
)
def test_elastic_tiles_and_clusters_that_split_the_taps(kind, tile, swaps, splits):
    require_hopper()
    widths = (64, 128) if kind == "wgrad" and not swaps else (64, 96, 128)
    for geometry, width in zip(geometries(24, (40, 64, 136), (40, 72, 200)), itertools.cycle(widths)):
        plan = configured(fixed(kind, 3, tile=tile), width=width, swaps=swaps, splits=splits)
        assert "conv_3x" in check_conv(plan, kind, geometry) or (kind == "dgrad" and max(geometry.stride) > 1)


@each_kind
@pytest.mark.parametrize(
    ("cluster", "swaps", "splits"), [((2, 1), False, 1), ((1, 2), True, 1), sweep((1, 1), True, 3)]
)
def test_short_boxes_leave_no_trace_of_what_shared_memory_held(kind, cluster, swaps, splits):
    """Every remainder of the channels and the filters, each time after a kernel that has loaded only NaN."""
    require_hopper()
    tile = Tile(128, 128, 64 if kind == "wgrad" else 48, cluster=cluster, schedule="cooperative")
    nan = torch.full((2048, 2048), torch.nan, device=DEVICE, dtype=torch.float16)
    widths = itertools.cycle((64, 128) if kind == "wgrad" and not swaps else (64, 96, 128))
    for channels, width in zip(range(8, 200, 8), widths, strict=False):
        plan = configured(fixed(kind, 3, tile=tile), width=width, swaps=swaps, splits=splits)
        geometry = Geometry(2, channels, 208 - channels, (13, 10))
        a, b, shape = geometry.shapes(kind)
        A, B, D = tensor(a), tensor(b), guarded(shape)
        torch.mm(nan, nan)
        plan.run(A, B, D=D.tensor, padding=1)
        assert_matches(D.tensor, geometry.exact(kind, A, B))
        D.assert_intact()


@pytest.mark.parametrize(("dtype", "channels"), [(torch.bfloat16, 144), (torch.int8, 96), sweep(torch.float32, 24)])
def test_steps_of_three_quarters_of_a_line(dtype, channels):
    require_hopper()
    plan, geometry = ops.Conv2d(allow_tf32=True), Geometry(3, channels, 80, (13, 10))
    ab = [channels_last(quarters(*shape, dtype=dtype)) for shape in geometry.shapes("fprop")[:2]]
    assert f"x{96 // dtype.itemsize}_" in plan.lower(*ab, padding=1).kernels[0].name
    check_conv(plan, "fprop", geometry, dtype=dtype, ab=ab)


STEMS = (
    Geometry(3, 3, 64, (37, 30), (7, 7), (2, 2), (3, 3)),
    Geometry(2, 4, 72, (19, 21)),
    sweep(Geometry(2, 3, 96, (28, 36), (4, 4), (4, 4), (0, 0))),
    sweep(Geometry(1, 3, 40, (14, 42), (14, 14), (14, 14), (0, 0))),
    sweep(Geometry(2, 1, 48, (23, 9), (3, 5), (1, 3), (4, 0), (3, 1))),
    sweep(Geometry(1, 16, 48, (5, 40), (3, 2), (1, 1), (0, 4))),
)


@each_kind
@pytest.mark.parametrize("geometry", STEMS)
def test_few_channels_are_folded_for_the_hopper_kernel(kind, geometry):
    require_hopper()
    for mode in ("cross_correlation", "convolution"):
        ran = check_conv(ops.Conv2d(kind, mode=mode), kind, geometry, is_flipped=mode == "convolution")
        assert ran & {"conv_3x", "gemm_3x"} and ("fold" in ran or (kind, geometry.channels) == ("dgrad", 16))


@each_kind
def test_an_infinity_in_a_stem_reaches_only_its_own_sums(kind):
    geometry = STEMS[0]
    ab = [tensor(shape).abs() + 1 for shape in geometry.shapes(kind)[:2]]
    ab[kind == "wgrad"][1, 2, 4, 5] = torch.inf
    check_conv(ops.Conv2d(kind), kind, geometry, ab=ab)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, sweep(torch.float32)])
def test_types(kind, dtype):
    for geometry in geometries(10, (16, 40), (8, 72)):
        assert "conv_2x" in check_conv(ops.Conv2d(kind, api=2), kind, geometry, dtype=dtype)


@each_kind
def test_f32_is_exact_unless_tf32_is_allowed(kind):
    A, B, shape = (
        *(channels_last(normal(*s, dtype=torch.float32)) for s in PLAIN.shapes(kind)[:2]),
        PLAIN.shapes(kind)[2],
    )
    exact = PLAIN.exact(kind, A, B)

    def error(**options):
        return (ops.Conv2d(kind, **options).run(A, B, padding=1, output_shape=shape) - exact).norm() / exact.norm()

    assert error() < 1e-6 and 1e-5 < error(allow_tf32=True, api=2) < 1e-3


@pytest.mark.parametrize(
    ("api", "dtype", "channels"),
    [
        (2, torch.int8, (16, 80)),
        (2, torch.int8, (1, 3, 5)),
        sweep(2, torch.int8, (17, 67)),
        sweep(3, torch.int8, (16, 80, 144)),
        sweep(3, torch.bfloat16, ALIGNED),
        sweep(3, torch.float32, ALIGNED),
    ],
)
def test_fprop_types(api, dtype, channels):
    if api == 3:
        require_hopper()
    tile = Tile(128, 128, 128 // dtype.itemsize) if api == 3 else None
    plan = ops.Conv2d(api=api, tile=tile, allow_tf32=True)
    for geometry in geometries(15, channels, (16, 144)):
        ab = [channels_last(normal(*s, dtype=dtype)) for s in geometry.shapes("fprop")[:2]]
        assert check_conv(plan, "fprop", geometry, dtype=dtype, ab=ab if dtype == torch.int8 else None) - {"fold"} <= {
            f"conv_{api}x",
            f"gemm_{api}x",
        }


@each_kind
def test_a_pointwise_convolution_is_a_gemm(kind):
    assert check_conv(fixed(kind, 2, split_k=1), kind, PLAIN._replace(taps=(1, 1), padding=(0, 0))) == {"gemm_2x"}


@each_kind
def test_crops_are_read_in_place(api, kind):
    def crop(n, c, h, w):
        whole = torch.full((n, h + 2, w + 3, c + 8), torch.nan, device=DEVICE, dtype=torch.float16)
        return whole.permute(0, 3, 1, 2)[:, 8:, 1:-1, 2:-1].copy_(quarters(n, c, h, w))

    a, b, _ = PLAIN.shapes(kind)
    ab = (tensor(a) if (kind, api) == ("wgrad", 3) else crop(*a)), crop(*b)
    assert check_conv(fixed(kind, api), kind, PLAIN, ab=ab) - {"reduce"} == {f"conv_{api}x"}


@each_kind
def test_plain_nchw_is_converted_with_one_warning(kind):
    plan, (a, b, shape) = fixed(kind, 2), PLAIN.shapes(kind)
    A, B, D = quarters(*a), quarters(*b), torch.empty(shape, device=DEVICE)
    with pytest.warns(UserWarning, match="channels_last") as shown:
        plan.run(A, B, D=D, padding=1)
        fresh = plan.run(A, B, padding=1, output_shape=shape)
    assert len(shown) == 1 and fresh.is_contiguous(memory_format=torch.channels_last)
    assert_matches(D, PLAIN.exact(kind, A, B))
    assert_matches(fresh, PLAIN.exact(kind, A, B))


def test_numpy_operands():
    x, w = quarters(2, 16, 7, 9).cpu(), quarters(8, 16, 3, 3).cpu()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = fixed("fprop", 2, element_D="f32").run(x.numpy(), w.numpy(), padding="same")
    np.testing.assert_array_equal(y, F.conv2d(x.double(), w.double(), padding=1).numpy())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_of_an_even_filter(api):
    x, w = tensor((2, 64, 7, 9)), tensor((8, 64, 2, 4))
    y = fixed("fprop", api, element_D="f32").run(x, w, padding="same", dilation=(3, 1))
    assert_matches(y, F.conv2d(x.double(), w.double(), padding="same", dilation=(3, 1)))


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(1, 64, 8, (40, 3), (35, 1)),
        Geometry(1, 64, 8, (3, 300), dilation=(1, 140), padding=(1, 130)),
        Geometry(2, 64, 8, (40, 9), stride=(9, 1)),
    ],
    ids=["many taps", "long reach", "long stride"],
)
@each_kind
def test_windows_past_the_fast_iterators_limits(kind, geometry):
    check_conv(ops.Conv2d(kind, api=2 if kind != "fprop" or geometry.taps[0] > 3 else None), kind, geometry)


@pytest.mark.parametrize("channels", [3, 9, 16])
def test_a_nan_reaches_only_its_own_windows(channels):
    geometry = Geometry(2, channels, 5, (9, 9))
    A, B = (tensor(shape) for shape in geometry.shapes("fprop")[:2])
    A[1, 0, 4, 4] = torch.nan
    check_conv(fixed("fprop", 2), "fprop", geometry, ab=(A, B))


def test_odd_channels_of_a_strided_gradient():
    plan = fixed("dgrad", 2, data_format="NHWC", element_D="f32")
    assert (plan.run(ones(1, 5, 5, 5), ones(5, 2, 2, 6), stride=2, padding=1, output_shape=(1, 8, 8, 6)) == 5).all()


def test_pitched_output():
    buffer = torch.full((1, 4, 6, 8), -7.0, device=DEVICE, dtype=torch.float16)
    ops.Conv2d(data_format="NHWC").run(ones(1, 4, 6, 8), ones(8, 1, 3, 8), D=buffer[:, :, :4])
    assert (buffer[:, :, :4] == 24).all() and (buffer[:, :, 4:] == -7).all()


@each_kind
@pytest.mark.parametrize("empty", ["images", "channels", "filters"])
def test_empty_axes_give_empty_sums(kind, empty):
    a, b, shape = PLAIN._replace(**{empty: 0}).shapes(kind)
    D = guarded(shape)
    ops.Conv2d(kind).run(tensor(a), tensor(b), D=D.tensor, padding=1)
    assert (D.tensor == 0).all()
    D.assert_intact()


@each_kind
def test_tensors_past_two_gibibytes(api, kind):
    """The images lie far apart, so the span is large while the work is small."""
    geometry = PLAIN._replace(images=5)
    a, b, _ = geometry.shapes(kind)
    n, c, h, w = b if kind == "wgrad" else a
    spread = torch.empty((n, 5 * 2**26), device=DEVICE, dtype=torch.float16)[:, : h * w * c].view(n, h, w, c)
    spread = spread.permute(0, 3, 1, 2).copy_(quarters(n, c, h, w))
    check_conv(fixed(kind, api), kind, geometry, ab=(tensor(a), spread) if kind == "wgrad" else (spread, tensor(b)))


def test_an_output_past_two_gibibytes(api):
    x = torch.ones((130, 256, 256, 8), device=DEVICE, dtype=torch.float16)
    x *= torch.arange(130, device=DEVICE)[:, None, None, None]
    plan, w = fixed("fprop", api, data_format="NHWC", element_D="f32"), ones(72, 1, 2, 8)
    y = plan.run(x, w).flatten(1)
    assert y.nbytes > 2**31 and families(lambda: plan.run(x[:1], w)) - {"fold"} == {f"conv_{api}x"}
    assert y.amin(1).tolist() == y.amax(1).tolist() == [16 * image for image in range(130)]
