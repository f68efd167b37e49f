"""Streams, graphs and refusals."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.convolutions import channels_last
from tests.exports import elastic
from tests.gpu.support import DEVICE, Guarded, assert_matches, launched, ones, product, quarters, require_hopper

BUSY_CYCLES = 400_000_000


def f32(*shape):
    return Guarded(shape).tensor


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_run_is_ordered_on_its_stream_and_does_not_wait(api, how):
    plan, A, B, D = ops.Gemm(api=api), ones(16, 32), ones(32, 16), f32(16, 16)
    plan.run(A, B, D=D)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        A.fill_(2)
        if how == "current":
            plan.run(A, B, D=D)
    if how != "current":
        plan.run(A, B, D=D, stream=stream if how == "object" else stream.cuda_stream)
    assert not stream.query()
    stream.synchronize()
    assert (D == 64).all()


def chained(step, start):
    """Hopper kernels start before their predecessor ends, and must still see all that it wrote."""
    x, y = start.clone(), torch.empty_like(start)
    step(x, y)
    torch.cuda._sleep(BUSY_CYCLES // 10)  # So that they queue up behind each other.
    for _ in range(100):
        step(x, y)
        x, y = y, x
    return x


def shifting(size):
    return torch.eye(size, device=DEVICE).roll(1, 1).half()


def test_a_chain_of_dependent_launches(api):
    plan, shift, start = ops.Gemm(api=api), shifting(512), quarters(512, 512)
    assert torch.equal(chained(lambda x, y: plan.run(x, shift, D=y), start), start.roll(100, 1))


@pytest.mark.parametrize(
    "plan",
    [
        elastic(ops.Tile(128, 128, 64, cluster=(2, 2), schedule="cooperative"), 128),
        elastic(ops.Tile(64, 128, 64, schedule="pingpong"), 128, splits=2),
        ops.Gemm(api=3, split_k=2),
        ops.Gemm(api=3, split_k=("parallel", 2)),
    ],
    ids=["cluster", "split", "serial", "parallel"],
)
def test_a_chain_through_either_operand_however_blocks_share_their_work(plan):
    require_hopper()
    shift, start = shifting(256), quarters(256, 256)
    assert torch.equal(chained(lambda x, y: plan.run(x, shift, D=y), start), start.roll(100, 1))
    assert torch.equal(chained(lambda x, y: plan.run(shift, x, D=y), start), start.roll(-100, 0))


def test_a_chain_of_convolutions(api):
    plan, start = ops.Conv2d(api=api), channels_last(quarters(2, 128, 16, 16))
    weight = channels_last(F.pad(shifting(128)[:, :, None, None], (1, 1, 1, 1)))
    assert torch.equal(chained(lambda x, y: plan.run(x, weight, D=y, padding=1), start), start.roll(-100, 1))


def test_graph_replays_with_new_data_and_its_own_workspace(api):
    def epilogue(accum, s):
        return {"D": s * accum, "total": (s * accum).sum()}

    plan, A, B, s = (
        ops.Gemm(epilogue=epilogue, api=api),
        ones(16, 32),
        ones(32, 16),
        ones(dtype=torch.float32),
    )
    other = plan.compile(A, B, s=s)
    assert other.kernels[0].api == api
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The very first launch, so the kernel is also loaded during the capture.
        out = plan.run(A, B, s=s)
    A.fill_(2)
    s.fill_(0.25)
    for _ in range(2):
        plan.run(A * 3, B, s=s * 5)
        graph.replay()
        assert (out["D"] == 16).all()
        assert out["total"] == 16 * 256


def test_in_place_and_between_the_columns_of_one_buffer(api):
    plan, B = ops.Gemm(api=api, element_D="f16"), ones(32, 32)
    buffer = ones(16, 96)
    A, C = buffer[:, :32], buffer[:, 32:64]
    assert plan.run(A, B, C, C, beta=2.0) is C
    assert buffer[3, ::32].tolist() == [1, 34, 1]


def test_a_users_formula_reads_nan_where_beta_zero_does_not():
    nan = ones(16, 16) * torch.nan
    assert not ops.Gemm(api=2).run(ones(16, 8), ones(8, 16), nan).isnan().any()
    assert not ops.Gemm(api=2).run(ones(16, 8), ones(8, 16), nan, beta=ones() * 0).isnan().any()
    assert (
        ops.Gemm(api=2, epilogue=lambda accum, C, beta: accum + beta * C)
        .run(ones(16, 8), ones(8, 16), nan, beta=0)
        .isnan()
        .all()
    )


def test_refusals_write_nothing_and_leave_the_plan_working(api):
    plan, A, B, D = ops.Gemm(api=api), ones(16, 32), ones(32, 16), f32(16, 16)
    shared = ones(16, 32, dtype=torch.float32)
    refused = {
        "needs B to have 32 rows": lambda: plan.run(A, B.T, D=D),
        "A is float16 and B is bfloat16": lambda: plan.run(A, B.bfloat16(), D=D),
        "B is a torch tensor that is not on a GPU": lambda: plan.run(A, B.cpu(), D=D),
        "several results would share": lambda: plan.run(A, B, D=D[:1].expand(16, 16)),
        "shares memory with A": lambda: plan.run(shared.view(torch.float16)[:, :32], B, D=shared[:, :16]),
        "requires a gradient": lambda: plan.run(A.clone().requires_grad_(), B, D=D),
        "bias has shape": lambda: plan.run(A, B, D=D, bias=ones(15)),
        "on device 7": lambda: plan.run(A, ops.from_pointer(B.data_ptr(), B.shape, B.dtype, device=7), D=D),
    }
    for message, call in refused.items():
        with pytest.raises(ops.OperandError, match=message):
            call()
    assert D.isnan().all()
    assert (shared == 1).all()
    with torch.no_grad():
        assert (plan.run(A.clone().requires_grad_(), B, D=D) == 32).all()


def test_overlap_is_checked_again_for_a_known_signature(api):
    plan, B, buffer = ops.Gemm(api=api, element_D="f16"), ones(16, 16), ones(32, 16)
    plan.run(buffer[:16], B, D=buffer[16:])
    with pytest.raises(ops.OperandError, match="shares memory with A"):
        plan.run(buffer[:16], B, D=buffer[8:24])


def test_a_call_is_not_taken_for_one_of_the_same_sizes():
    plan, A, B = ops.Gemm(element_D="f32"), quarters(64, 64), quarters(64, 64)
    calls = [(A, B), (A.T, B), (A, A), (A, B), (A.view(32, 128), B.view(128, 32)), (A.bfloat16(), B.bfloat16())]
    for a, b in [*calls, (A[:1].expand(64, 64), B)] * 2:
        assert_matches(plan.run(a, b), product(a, b))
    weight = torch.nn.Parameter(B)
    with torch.no_grad():
        assert_matches(plan.run(A, weight), product(A, B))
    for b, reason in ((weight, "requires a gradient"), (torch._neg_view(B), "negated"), (B.cpu(), "not on a GPU")):
        with pytest.raises(ops.OperandError, match=reason):
            plan.run(A, b)


def test_autograd_notices_a_saved_tensor_being_overwritten():
    x, D = ones(16, 16).requires_grad_(), ones(16, 16)
    loss = (x * D).sum()
    ops.Gemm(api=2).run(ones(16, 8), ones(8, 16), D=D)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_device_memory_beyond_the_output(api):
    plan, A, B, D = ops.Gemm(api=api), ones(256, 64), ones(64, 256), f32(256, 256)
    plan.run(A, B, D=D)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    plan.run(A, B, D=D)
    assert torch.cuda.max_memory_allocated() == before


def test_a_plan_for_an_earlier_gpu_runs_here():
    plan, A, B, D = ops.Gemm(arch="sm_80"), ones(16, 32), ones(32, 16), f32(16, 16)
    (name,) = launched(lambda: plan.run(A, B, D=D))
    assert "gemm_2x" in name
    assert (D == 32).all()


def test_each_epilogue_of_one_name_gets_its_own_kernel():
    A, B = ones(16, 8), ones(8, 16)
    plans = [ops.Gemm(api=2, epilogue=function) for function in (lambda acc: acc + 1, lambda acc: acc + 2)]
    assert [plan.run(A, B)[0, 0].item() for plan in plans] == [9, 10]


def test_a_new_process_runs_a_cached_kernel_without_compilers(api, tmp_path):
    ops.Gemm(api=api).run(ones(16, 32), ones(32, 16), D=f32(16, 16))
    script = (
        "import subprocess, torch, cutlass_ops as ops; subprocess.Popen = None;"
        "A, B = torch.ones(16, 32).half().cuda(), torch.ones(32, 16).half().cuda();"
        f"print(ops.Gemm(api={api}, element_D='f32').run(A, B)[0, 0].item())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.strip() == "32.0", result.stderr
    assert not list(tmp_path.iterdir())


def test_hopper_needs_no_compiler_on_the_path(tmp_path):
    require_hopper()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PATH": str(tmp_path)}
    environment |= {"CUTLASS_OPS_CACHE_DIR": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
    result = subprocess.run([sys.executable, "-m", "tests.gpu.bare"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} & {".cubin", ".so"} == {".cubin"}
