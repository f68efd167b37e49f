"""Reads and checks the constructor keywords that plans share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.dtypes import TF32, DType, as_dtype
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.views import Layout, View, as_layout
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.hardware import as_arch
from cutlass_ops.planning.problem import Choices


@dataclass(frozen=True)
class Options:
    elements: dict[str, DType]
    """Declared types, by operand."""
    layouts: dict[str, Layout]
    accumulator: DType | None
    allow_tf32: bool
    arch: str | None
    choices: Choices

    def check_declared(self, view: View) -> None:
        name = view.buffer
        element, layout = self.elements.get(name), self.layouts.get(name)
        if element is not None and view.dtype.storage is not element.storage:
            raise OperandError(
                f"{name} is {view.dtype}, but the plan declares element_{name}={element}. Convert it, or change"
                " the plan."
            )
        if layout is not None and view.rank >= 2 and not view.has_layout(layout):
            raise OperandError(
                f"{name} has shape {view.shape} and strides {view.strides}, but the plan declares it {layout}-major."
                " Leave the layout out, and it is read from the strides."
            )


def _per_operand(kind: str, keywords: dict[str, Any], read: Any) -> dict[str, Any]:
    """`element` and `layout` speak of A and B, and give way to `element_A` and the like."""
    found = {}
    for name in "ABCD":
        keyword = f"{kind}_{name}" if keywords[f"{kind}_{name}"] is not None or name in "CD" else kind
        if keywords[keyword] is not None:
            found[name] = read(keywords[keyword], keyword)
    return found


def _check_splitting(scheduler: Any, split_k: Any) -> None:
    if scheduler not in ("auto", "data_parallel", "stream_k"):
        raise OperandError(f'scheduler is {scheduler!r}. Use "auto" or "data_parallel".')
    if scheduler == "stream_k" or split_k not in (None, 1, ("serial", 1), ("parallel", 1)):
        raise UnsupportedError(
            "No kernel splits K. Leave out `scheduler` and `split_k` to get the data-parallel kernel."
        )


def read_options(keywords: dict[str, Any]) -> Options:
    api, tile, accumulator, arch = (keywords[name] for name in ("api", "tile", "element_accumulator", "arch"))
    if api not in (None, 2, 3):
        raise OperandError(f"api is {api!r}. Use 2 or 3 for that CUTLASS generation, or leave it out.")
    if tile is not None and not isinstance(tile, Tile):
        raise OperandError(f"tile is {tile!r}, but must be a Tile, such as `Tile(128, 128, 64)`.")
    _check_splitting(keywords["scheduler"], keywords["split_k"])
    elements = _per_operand("element", keywords, as_dtype)
    return Options(
        elements,
        _per_operand("layout", keywords, as_layout),
        None if accumulator is None else as_dtype(accumulator, "element_accumulator"),
        bool(keywords["allow_tf32"]) or TF32 in (elements.get("A"), elements.get("B")),
        None if arch is None else as_arch(arch),
        Choices(api, tile, bool(keywords["fast_accum"])),
    )
