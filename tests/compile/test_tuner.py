"""The tuner's steps, with a stand-in for the driver. No kernel runs, so the test says how long each takes."""

import numpy as np
import pytest

import cutlass_ops as ops

pytestmark = pytest.mark.usefixtures("tuning_cache")


def matrices(rows):
    return np.ones((rows, 256), "f2"), np.ones((256, 384), "f2")


def test_the_fastest_is_kept_and_launched_from_then_on(driver, tuning_cache):
    plan, launched, graphs, started = ops.Gemm(api=2), [], {}, []
    A, B = (ops.from_pointer(1 + i << 40, shape, "f16") for i, shape in enumerate([(8200, 256), (256, 384)]))
    driver.entry_points.on_launch = lambda function, _: launched.append(driver.names[function])
    plan.run(A, B)
    (default,) = launched

    def instantiate(graph, flags):
        graphs[graph] = launched[-1]
        return 0, graph

    def record(event, stream):
        graphs[event] = graphs[started[-1]]
        return (0,)

    driver.cuGraphInstantiate, driver.cuEventRecord = instantiate, record
    driver.cuGraphLaunch = lambda graph, stream: started.append(graph) or (0,)
    driver.cuEventElapsedTime = lambda start, end: (0, 2.0 if graphs[end] == default else 1.0)
    timings = plan.lower(A, B).tune(budget_s=600)
    assert [timing.is_default for timing in timings] == [False, False, True]
    assert timings[-1].microseconds == 2 * timings[0].microseconds
    assert len(list(tuning_cache.folder.glob("*.tuning"))) == 1 and not driver.memory
    for each in (plan, ops.Gemm(api=2)):
        each.run(A, B)
        assert launched[-1] == timings[0].kernels[0] != default


def test_kernels_that_write_nothing_are_all_dropped(driver, tuning_cache):
    program = ops.Gemm(api=2).lower(*matrices(64))
    with pytest.warns(RuntimeWarning, match="wrong result"), pytest.raises(ops.DeviceError, match="nothing was tuned"):
        program.tune(budget_s=0.01)
    assert not list(tuning_cache.folder.glob("*.tuning")) and not driver.memory
