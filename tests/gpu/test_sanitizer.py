"""compute-sanitizer on ragged calls of every family."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.exports import CASES, ON_HOPPER, SCHEDULES_AND_LOADS
from tests.gpu.support import require_hopper

pytestmark = pytest.mark.sanitize
# Unfiltered it is far too slow, and counts cuda.bindings' probing for functions as errors.
_FLAGS = ("--kernel-name", "kns=cutlass_ops", "--report-api-errors", "no")


def sanitized(tool, case):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer is not on PATH. It comes with the CUDA toolkit."
    # With its cache, PyTorch would put many tensors in one allocation, and hide an overrun from one into the next.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = ["compute-sanitizer", "--tool", tool, *_FLAGS, "--error-exitcode", "9"]
    command += [sys.executable, "-m", "tests.gpu.sanitized", case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("case", [*CASES, "training", "mixture"])
def test_no_access_is_out_of_bounds(case):
    if case in (*ON_HOPPER, "mixture"):
        require_hopper()
    status, report = sanitized("memcheck", case)
    assert status == 0 and "ERROR SUMMARY: 0 errors" in report, report[-4000:]


@pytest.mark.parametrize(
    "case", ["gemm_3x", "serial_3x", "sums_3x", "dgrad_3x", "training", "rope", "depthwise_wgrad", *SCHEDULES_AND_LOADS]
)
def test_no_access_to_shared_memory_races(case):
    require_hopper()
    status, report = sanitized("racecheck", case)
    assert status == 0 and "0 hazards displayed" in report, report[-4000:]


def test_a_planted_overrun_is_caught():
    status, report = sanitized("memcheck", "overrun")
    assert status != 0 and "Invalid __global__ write" in report, report[-4000:]
