"""Our choice of kernel against that of NVIDIA's `nvidia-matmul-heuristics`, both on our kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import cutlass_ops as ops
from benchmarks import architectures
from benchmarks.layers import Shape
from benchmarks.measuring import measured
from benchmarks.results import Row
from benchmarks.suites import SUITES, Suite
from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M, RASTER_ALONG_N

_MAX_SUGGESTIONS = 64


@functools.cache
def _adviser() -> Any:
    import nvMatmulHeuristics as nv

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "H200"
    gpu = nv.NvMatmulHeuristicsNvidiaGpu["H200_SXM" if "H200" in card else "H100_SXM"]
    interface = nv.NvMatmulHeuristicsInterfaceEx(nv.NvMatmulHeuristicsTarget.CUTLASS3, gpu=gpu)
    layout = nv.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR
    return lambda shape: interface.get(
        interface.makeNvMatmulHeuristicsProblem(*shape, layout), _MAX_SUGGESTIONS, precision="TST"
    )


def advised(suite: Suite, shape: Shape) -> ops.Gemm:
    """The first suggestion that we can build."""
    for config in (suggestion["kernel"] for suggestion in _adviser()(shape)):
        with contextlib.suppress(ops.OperandError, ops.UnsupportedError):
            sides = config.cta_tile_m, config.cta_tile_n, config.cta_tile_k
            tile = ops.Tile(*sides, cluster=(config.cluster_m, config.cluster_n))
            plan = ops.Gemm(api=3, tile=tile, split_k=config.split_k)
            # No keyword sets the order of the tiles, or forbids swapping the operands.
            order = config.swizzle_factor, RASTER_ALONG_M if config.cta_order else RASTER_ALONG_N
            plan._options = replace(plan._options, config=replace(plan._options.config, order=order, swaps=False))
            plan.lower(**suite.specs(shape))
            return plan
    raise ops.UnsupportedError(f"None of the {_MAX_SUGGESTIONS} suggestions for {shape} can be built.")


def rows() -> Iterator[Row]:
    suite = replace(SUITES["dense"], shapes=architectures.products("NT", 60, 0))
    plans = {shape: advised(suite, shape) for shape in suite.shapes}
    ops.par_compile([each.lower(**suite.specs(shape)) for shape, plan in plans.items() for each in (plan, suite.plan)])
    for shape, plan in plans.items():
        yield measured("kernel choice", replace(suite, peer_name="nvidia-matmul-heuristics", peer=plan.run), shape)
