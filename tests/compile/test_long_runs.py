"""The host's side of many calls, threads and a fork, with a stand-in for the driver."""

import collections
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutlass_ops as ops
from cutlass_ops.runtime import loading
from tests import machine

TILE = ops.Tile(128, 128, 64, cluster=(2, 1))


def operands(m, n, place=0):
    shapes = {"A": (m, 64), "B": (64, n), "D": (m, n)}
    return {name: ops.from_pointer((1 + i << 40) + 256 * place, shapes[name], "f16") for i, name in enumerate(shapes)}


@pytest.mark.sweep
def test_100_000_calls_over_10_000_shapes_leave_memory_flat(driver):
    """A plan's memory of calls is full after 4096 shapes."""
    plan, marks = ops.Gemm(tile=TILE, scheduler="data_parallel"), []
    for shape in range(10_000):
        for call in range(10):
            plan.run(**operands(1 + shape // 10, 8 + shape % 10 * 8, shape + call), alpha=1.0 + call)
        if shape in (5903, 9999):  # 4096 shapes apart, so each cache is at the same point of its cycle.
            marks.append((machine.resident_bytes(), sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))))
    size, blocks, files = (after - before for before, after in zip(*marks, strict=True))
    assert size < 2**23 and blocks < 2048 and files == 0  # A leak of one object for each shape would be 4096.
    assert len(driver.names) == 1 and not driver.memory


def test_8_threads_on_4_streams_each_launch_their_own_call(driver):
    plan, barrier = ops.Gemm(tile=TILE, scheduler="data_parallel"), threading.Barrier(8)
    seen, interval = collections.defaultdict(list), sys.getswitchinterval()
    driver.entry_points.calls = type("ByThread", (), {"append": lambda _, c: seen[threading.get_ident()].append(c)})()

    def work(index):
        barrier.wait()
        for step in range(100):
            given = operands(8 + step % 20, 64, 100 * index + step)  # They race to plan the same shapes.
            plan.run(**given, stream=10 + index % 4)
            calls = seen.pop(threading.get_ident())
            assert {call[1] for call in calls if call[0] == "encode"} == {each.address for each in given.values()}
            assert [call[1].stream for call in calls if call[0] == "launch"] == [10 + index % 4]

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert len(driver.names) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy", ["tracing", "loading"])
def test_a_child_forked_while_another_thread_is_busy_does_not_hang(driver, monkeypatch, busy):
    parent, started, load = os.getpid(), threading.Event(), loading.LoadedKernel

    def linger(step):
        if step == busy and os.getpid() == parent:
            started.set()
            time.sleep(0.5)

    monkeypatch.setattr(loading, "LoadedKernel", lambda *args: linger("loading") or load(*args))
    plan = ops.Gemm(epilogue=lambda accum: linger("tracing") or accum, api=2)
    ops.Gemm(epilogue=lambda accum: accum, api=2).compile(**operands(8, 8))
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(plan.run, **operands(8, 8))
        assert started.wait(60)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
                plan.run(**operands(8, 8))
                os._exit(0)
            finally:
                os._exit(1)
        first.result()
    assert os.waitpid(child, 0)[1] == 0
