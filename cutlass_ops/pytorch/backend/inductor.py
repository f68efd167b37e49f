"""Has the code that Inductor writes call our operator's function itself, as it does cuBLAS's.

The way through PyTorch's dispatcher takes nearly as long as the rest of the call, and small models wait for the host.
"""

from __future__ import annotations

from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from cutlass_ops.pytorch.backend.operator import FUSED, run_fused


def _lowered(text: str, tensors: list[Any]) -> list[Any]:
    results = ir.FallbackKernel.create(FUSED, text, tensors)
    if not (V.graph.cpp_wrapper or V.graph.fx_wrapper):  # Those look the operator up by this name.
        results[0].inputs[0].set_python_kernel_name("extern_kernels.cutlass_ops_fused")
    return [*map(ir.TensorBox.create, results)]


def register_lowering() -> None:
    extern_kernels.cutlass_ops_fused = run_fused
    lowering.make_fallback(FUSED, lowering.constrain_to_fake_tensors, warn=False)
    lowering.lowerings[FUSED] = _lowered
