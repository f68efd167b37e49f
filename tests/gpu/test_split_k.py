"""Stream-K, and serial and parallel split-K. A hang ends the process, as no signal reaches a wait for the GPU."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from cutlass_ops.epilogues import row_index
from tests.gpu.marks import sweep
from tests.gpu.support import (
    DEVICE,
    E4M3,
    Guarded,
    assert_matches,
    check,
    check_epilogue,
    laid_out,
    normal,
    ones,
    product,
    quarters,
    require_hopper,
    stock,
)

pytestmark = pytest.mark.timeout(600, method="thread")

STREAM_K = {"scheduler": "stream_k"}
WAYS = {"stream_k": STREAM_K, "serial": {"split_k": 4}, "parallel": {"split_k": ("parallel", 4)}}
each_way = pytest.mark.parametrize("way", WAYS)


def plain(api, **options):
    """A fixed tile, so that all sizes share one kernel."""
    tile = Tile(128, 128, 64, cluster=(1, 2), schedule="cooperative") if api == 3 else Tile(64, 64, 32)
    return ops.Gemm(**{"api": api, "element_D": "f32", "tile": tile, **options})


def weights(k, n, make=quarters, **keywords):
    return make(n, k, **keywords).T


def was_split(plan, m, n, k):
    """For each element, whether some part of its sum started afresh.

    The first term is so large that f32 loses every later one that is added to it, even 16 at a time.
    """
    A, B = ones(m, k), weights(k, n, ones)
    A[:, 0] = B[0] = 2**15
    return plan.run(A, B) > 2**30


@each_way
def test_tiles_really_are_split(api, way):
    assert not was_split(plain(api, scheduler="data_parallel"), 256, 256, 8192).any()
    assert was_split(plain(api, **WAYS[way]), 256, 256, 8192).all()


@pytest.mark.parametrize("tiles", [8, 100], ids=["a nearly empty last wave", "a nearly full one"])
def test_stream_k_splits_only_the_last_waves(api, tiles):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    plan = plain(api, **STREAM_K)
    m, n = (128 * (sms + tiles // 2), 256) if api == 3 else (64 * (2 * sms + tiles // 2), 256)
    split = was_split(plan, m, n, 8192)
    assert split.any()
    assert not split.all()
    check(plan, stock, quarters(m, 4104), weights(4104, n), kernels=[api])


def test_auto_takes_stream_k_for_a_mostly_empty_last_wave(api):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    m, n = (128 * (sms // 2 + 1), 256) if api == 3 else (64, 64)
    plan = plain(api)
    assert was_split(plan, m, n, 16384).any()
    assert not was_split(plan, 128 * (sms // 2), 256, 16384).any()


@pytest.mark.parametrize("split_k", [3, 4, ("serial", 3), ("parallel", 3), ("parallel", 4), 1000, ("parallel", 1000)])
def test_the_epilogue_is_applied_once(api, split_k):
    C = ones(16, 24, dtype=torch.float32)
    D = plain(api, split_k=split_k).run(ones(16, 256), weights(256, 24, ones), C, alpha=2.0, beta=3.0)
    assert (D == 515).all()


def everything(accum, C, bias, scale):
    y = F.glu(accum / 8 + bias) * scale + C + row_index(accum)
    return {"D": y, "rows": (y * y).sum(-1), "columns": y.amin(0), "total": y.sum()}


@each_way
@pytest.mark.parametrize(("m", "n", "k"), [(200, 272, 4096), (1, 16, 2056), (700, 1040, 2048)])
def test_a_gated_epilogue_with_reductions_sees_finished_sums(api, way, m, n, k):
    operands = {"C": normal(m, n // 2), "bias": normal(n), "scale": normal(m, 1)}
    slices = [api, api] if k % 64 else [api]  # A rest is one more launch.
    kernels = [*slices, "reduce"] if way == "parallel" else {3: [3], 2: [2, 2]}[api]
    plan = plain(api, epilogue=everything, **WAYS[way])
    check(plan, everything, quarters(m, k), weights(k, n), kernels=kernels, slack=1e-5, **operands)


@pytest.mark.parametrize("cluster", [(1, 1), (1, 2), sweep((2, 1))], ids=str)
def test_short_and_thin_products_do_not_hang(cluster):
    require_hopper()
    for options in (STREAM_K, {"split_k": 3}):
        plan = plain(3, tile=Tile(128, 128, 64, cluster=cluster), **options)
        for m, n, k in itertools.product((8, 16), (128, 384, 2560), (64, 1024, 8192)):
            for _ in range(3):
                assert (plan.run(ones(m, k), weights(k, n, ones)) == k).all(), (m, n, k)


def random_products(api, count, **options):
    generator = random.Random(0)
    for _ in range(count):
        split = generator.choice([STREAM_K, STREAM_K, {"split_k": generator.randint(2, 9)}])
        plan = plain(api, **split, deterministic=generator.random() < 0.8, **options)
        batch = generator.choice([(), (), (), (3,), (40,)])
        m, n, k = (
            step * generator.randint(1, most // (1 + 3 * len(batch))) for step, most in ((1, 3000), (8, 300), (8, 600))
        )
        A, B, D = quarters(*batch, m, k), quarters(*batch, n, k).mT, Guarded((*batch, m, n))
        plan.run(A, B, D=D.tensor)
        assert torch.equal(D.tensor.double(), product(A, B)), (split, batch, m, n, k)
        D.assert_intact()


def test_random_sizes_and_batches(api):
    random_products(api, 150)


@pytest.mark.sweep
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (2, 2), (4, 1)], ids=str)
def test_random_sizes_in_other_clusters(cluster):
    require_hopper()
    random_products(3, 150, tile=Tile(128, 128, 64, cluster=cluster))


def test_parallel_slices_of_any_length_and_batch(api):
    plan = plain(api, split_k=("parallel", 3))
    for batch, k in itertools.product([(), (5,)], [8, 40, 48, 1000, 4096]):
        A, B = quarters(*batch, 50, k), weights(k, 72)
        assert torch.equal(plan.run(A, B).double(), product(A, B))


@each_way
def test_the_same_bits_every_time(api, way):
    plan, A, B = plain(api, **WAYS[way]), normal(300, 16384), weights(16384, 504, normal)
    first = plan.run(A, B)
    assert_matches(first, product(A, B), slack=1e-4)
    assert all(torch.equal(plan.run(A, B), first) for _ in range(30))


@each_way
def test_empty_products(api, way):
    plan = plain(api, **WAYS[way])
    for m, n in ((0, 24), (16, 0)):
        assert plan.run(ones(m, 256), weights(256, n, ones)).shape == (m, n)
    assert (plan.run(ones(16, 0), weights(0, 24, ones), ones(16, 24, dtype=torch.float32), beta=2.0) == 2).all()


@each_way
def test_one_plan_on_two_streams_at_once(api, way):
    plan, streams = plain(api, **WAYS[way]), [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)]
    for size in (64, 1536):
        inputs, B = [value * ones(size, 1024) for value in (1, 2)], weights(1024, size, ones)
        plan.run(inputs[0], B)
        torch.cuda.synchronize()
        for stream in streams:  # So that both have a queue when they start.
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
        results = [
            [plan.run(A, B, stream=stream) for A, stream in zip(inputs, streams, strict=True)] for _ in range(20)
        ]
        torch.cuda.synchronize()
        assert all((first == 1024).all() and (second == 2048).all() for first, second in results)


@each_way
def test_a_graph_prepares_its_workspace_on_every_replay(api, way):
    plan, A, B = plain(api, **WAYS[way]), ones(64, 4096), weights(4096, 64, ones)
    plan.run(A, B)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = plan.run(A, B)
    for value in (1, 2, 3):
        A.fill_(value)
        plan.run(A * 5, B)
        graph.replay()
        assert (4096 * value == D).all()


@each_way
def test_the_workspace_comes_from_torch_and_may_hold_anything(api, way):
    plan, A, B = plain(api, **WAYS[way]), ones(64, 4096), weights(4096, 64, ones)
    D = plan.run(A, B)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    litter = [torch.full((size,), 0x55, dtype=torch.uint8, device=DEVICE) for size in (2**19, 2**19, 2**19, 2**24)]
    del litter
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    plan.run(A, B, D=D.zero_())
    assert torch.cuda.max_memory_allocated() > before == torch.cuda.memory_allocated()
    assert (D == 4096).all()


def test_stream_k_on_any_layout_and_alignment():
    A, B = laid_out(quarters(77, 3001), "column"), quarters(3001, 45)
    for options in (STREAM_K, {"split_k": 5}):
        plan = ops.Gemm(**options)
        check(plan, stock, A, B, kernels=[2], layouts={"D": "column"})
        assert plan.lower(A, B).kernels[0].name.endswith("stream_k")


TYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16, {}),
    "int8": (torch.int8, torch.int8, {}),
    "fp8": (E4M3, E4M3, {}),
    "int8 weights": (torch.float16, torch.int8, {}),
    "tf32": (torch.float32, torch.float32, {"allow_tf32": True}),
    "f16 sums": (torch.float16, torch.float16, {"element_accumulator": "f16"}),
    "f32": (torch.float32, torch.float32, {}),
    "f64": (torch.float64, torch.float64, {}),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("api", "types"), [*itertools.product([2], TYPES), *itertools.product([3], list(TYPES)[:-2])])
def test_other_types(api, types):
    if api == 3:
        require_hopper()
    a, b, options = TYPES[types]
    A, B = quarters(100, 4096, dtype=a), weights(4096, 144, dtype=b)
    slack = 1e-2 if types == "f16 sums" else 2e-6
    for split in (STREAM_K, {"split_k": 3}):
        check_epilogue(lambda accum: accum * 0.5, api, A, B, options=options | split, slack=slack)


@pytest.mark.parametrize("types", ["int8", "f64"])
def test_parallel_sums_stay_in_the_accumulators_type(types):
    dtype = TYPES[types][0]
    A, B = (torch.full(shape, 127, device=DEVICE).to(dtype) for shape in ((8, 2049), (8, 2049)))
    assert (ops.Gemm(split_k=("parallel", 4), api=2).run(A, B.T) == 33048321).all()
