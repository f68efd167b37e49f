"""What the plans with an accumulator share: their keywords and their epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import EpilogueError, UnsupportedError
from cutlass_ops.arguments.views import packed
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.signatures import EpilogueFunction
from cutlass_ops.epilogues.stock import default_epilogue
from cutlass_ops.epilogues.tracer import TensorOperand
from cutlass_ops.plans.binding import Binding, bind_epilogue
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import read_options
from cutlass_ops.plans.plan import Plan


class EpiloguePlan(Plan):
    _KEYWORDS: ClassVar[tuple[str, ...]] = ()
    """Those of its `run` that other plans do not have."""
    _axes: tuple[int, ...] | None = None
    """The order in which the user sees the accumulator's axes, if it is not a matrix or a batch of them."""

    def __init__(
        self,
        *,
        activation: str | tuple[Any, ...] | None = None,
        epilogue: Callable[..., Any] | None = None,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        layout: Any = None,
        layout_A: Any = None,
        layout_B: Any = None,
        layout_C: Any = None,
        layout_D: Any = None,
        allow_tf32: bool = False,
        fast_accum: bool = False,
        arch: str | None = None,
        api: int | None = None,
        tile: Tile | None = None,
        scheduler: str = "auto",
        split_k: int | tuple[str, int] | None = None,
        deterministic: bool = True,
        stock: bool = False,
    ) -> None:
        super().__init__(read_options(dict(locals())))
        if stock and self._kind != "gemm":
            raise UnsupportedError(f"Only Gemm has stock kernels. Leave `stock` out of {type(self).__name__}.")
        self._check_options()
        if activation is not None and epilogue is not None:
            raise EpilogueError(
                "An epilogue is the whole formula, so it cannot go with `activation`. Call the activation inside it."
            )
        self._has_default_epilogue = epilogue is None
        self._epilogue = EpilogueFunction(
            default_epilogue(activation) if epilogue is None else epilogue, self._KEYWORDS, self._axes
        )

    def _check_options(self) -> None:
        """Refuses the constructor's keywords that this kind of plan has no kernel for."""
        return

    def _bind_epilogue(self, operands: Operands, own: Sequence[str], dtype: DType, shape: Sequence[int]) -> Binding:
        """To an accumulator of this type and shape. `own` names the operands that make it, A first."""
        for view in operands.views.values():
            self._options.check_declared(view)
        kind, device, _ = operands.facts.get(own[0], (None, 0, 0))  # It is of A's library, and on its device.
        accumulator, like = (
            TensorOperand(packed(ACCUMULATOR, dtype, shape), kind, device),
            operands.views[own[0]].dtype.storage,
        )
        return bind_epilogue(
            self._epilogue, self._has_default_epilogue, operands.without(own), accumulator, like, self._options
        )
