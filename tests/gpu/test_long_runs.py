"""Threads and streams on one plan, a fork, and memory over many calls."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutlass_ops as ops
from tests import machine
from tests.gpu.support import Guarded, ones

pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.mark.parametrize("scheduler", ["data_parallel", "stream_k"])
def test_8_threads_and_4_streams_share_a_plan(api, scheduler):
    """Stream-K has a workspace, which launches that overlap must not share."""
    plan, B, barrier = ops.Gemm(api=api, scheduler=scheduler), ones(2048, 64), threading.Barrier(8)
    streams = [torch.cuda.Stream() for _ in range(4)]
    inputs = [(value * ones(8 * value, 2048), Guarded((200, 8 * value, 64))) for value in range(1, 9)]
    torch.cuda.synchronize()

    def work(index):  # A new thread has no CUDA context of its own.
        (A, results), _ = inputs[index], barrier.wait()
        for step, D in enumerate(results.tensor):
            plan.run(A, B, D=D, alpha=float(step), stream=streams[index % 4])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    torch.cuda.synchronize()
    for value, (_, results) in enumerate(inputs, 1):
        assert (results.tensor.cpu() == 2048 * value * torch.arange(200)[:, None, None]).all()
        results.assert_intact()


_FORKING = """
import os, signal, sys, numpy as np, cutlass_ops as ops
x, gemm, double = np.ones((16, 16), "f2"), ops.Gemm(api=2), ops.Elementwise(lambda x: 2 * x)
calls = [lambda: gemm.run(x, x), lambda: double.run(8 * x), lambda: ops.Gemm(api=2).run(x, x)]
if sys.argv[1] == "after":
    [call() for call in calls]
if os.fork() == 0:
    signal.alarm(120)
    for call in calls:
        try:
            print(call().mean(), flush=True)
        except ops.DeviceError as error:
            print("spawn" if "spawn" in str(error) else error, flush=True)
    os._exit(0)
os.wait()
print(gemm.run(x, x).mean())
"""


@pytest.mark.parametrize(("when", "in_the_child"), [("before", "16.0"), ("after", "spawn")])
def test_a_forked_child_works_or_is_told_why_not(when, in_the_child):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", _FORKING, when], env=environment, text=True)
    assert printed.splitlines() == [in_the_child] * 3 + ["16.0"]


@pytest.mark.sweep
def test_100_000_calls_over_10_000_shapes_leave_memory_flat(api):
    tile = ops.Tile(128, 128, 64 if api == 3 else 32)
    plan = ops.Gemm(epilogue=lambda accum: {"D": accum, "rows": accum.sum(-1)}, api=api, tile=tile, split_k=1)
    A, B, marks = ones(1000, 64), ones(64, 80), []
    for shape in range(10_000):
        m, n = 1000 - shape // 10, 80 - shape % 10 * 8
        for _ in range(10):
            out = plan.run(A[:m], B[:, :n])
        if shape in (5903, 9999):
            assert (out.pop("rows") == 64 * n).all() and (out.pop("D") == 64).all()
            marks.append((machine.resident_bytes(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    host, allocated, reserved = (after - before for before, after in zip(*marks, strict=True))
    assert host < 2**23 and allocated == reserved == 0
