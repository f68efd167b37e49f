"""Runs the suites and prints peer time / our time, so that above 1 is ours."""

from __future__ import annotations

import argparse
import re
import statistics
import sys
from importlib import metadata

import torch

import cutlass_ops as ops
from benchmarks import host, memory
from benchmarks.conv import CONV_SUITES
from benchmarks.grouped import GROUPED_SUITES
from benchmarks.suites import SUITES, Suite
from benchmarks.timing import Operands, microseconds, rotating


def _check(suite: Suite, operands: Operands) -> None:
    suite.plan.run(**operands)
    expected = suite.exact(**operands)
    error = ((operands["D"] - expected).norm() / expected.norm()).item()
    if not error < (1e-2 if suite.dtype.itemsize == 1 else 3e-3):
        sys.exit(f"Wrong result: the relative error is {error:.1e}.")


def _describe(program: ops.Program) -> str:
    """Its kernels' names, without the parts that are the same for a whole suite."""
    return " + ".join(
        re.sub(r"^cutlass_ops_((gemm|conv)_3x_[a-z0-9]+_)?", "", kernel.name) for kernel in program.kernels
    )


def _run_suite(name: str, suite: Suite) -> None:
    print(f"\n{name}, against {suite.peer_name}")
    ratios = []
    for shape in suite.shapes:
        calls = rotating(lambda shape=shape: suite.operands(shape))
        _check(suite, calls[0])
        times = microseconds({"ours": suite.plan.run, "peer": suite.peer}, calls)
        ratios.append(times["peer"] / times["ours"])
        size, kernel = "x".join(map(str, shape)), _describe(suite.plan.lower(**calls[0]))
        print(
            f"  {size:<20} {kernel:<36} {times['ours']:8.1f} us  peer {times['peer']:8.1f} us  {ratios[-1]:.3f}",
            flush=True,
        )
    print(f"  geometric mean {statistics.geometric_mean(ratios):.3f}")


def main() -> None:
    every = SUITES | GROUPED_SUITES | CONV_SUITES
    names = [*every, "memory", "host"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(names)} (default: all)")
    chosen = parser.parse_args().suites or names
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no suite called {unknown.pop()}")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU and a CUDA build of PyTorch.")

    cublas = next((d.version for d in metadata.distributions(name="nvidia-cublas")), "unknown")
    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuBLAS {cublas}, cuDNN {cudnn}")
    suites = {name: every[name] for name in chosen if name in every}
    ops.par_compile([suite.plan.lower(**suite.specs(shape)) for suite in suites.values() for shape in suite.shapes])
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    for name, suite in suites.items():
        _run_suite(name, suite)
    if "memory" in chosen:
        memory.report()
    if "host" in chosen:
        times = host.repeated_call()
        print(f"\nhost time of a repeated call: {times['ours']:.1f} us, torch.mm(out=) {times['peer']:.1f} us")
        times = host.repeated_activation()
        print(f"host time of silu_and_mul: {times['ours']:.1f} us, torch.mul(out=) {times['peer']:.1f} us")
        print(f"first call in a new process, kernel cached: {host.first_call():.2f} s")
        print(f"first silu_and_mul, with its compile: {host.activation_compile():.2f} s")


if __name__ == "__main__":
    main()
