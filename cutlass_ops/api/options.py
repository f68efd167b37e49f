"""Reads and checks the constructor keywords that plans share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from cutlass_ops.arguments.dtypes import TF32, DType, as_dtype
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.views import Layout, View, as_layout
from cutlass_ops.compiler.toolchain import compiles_for, nvrtc_version
from cutlass_ops.emitter.kernels import Tile, as_arch, capability_of
from cutlass_ops.families.problem import Config


@dataclass(frozen=True)
class Options:
    elements: dict[str, DType]
    """Declared types, by operand."""
    layouts: dict[str, Layout]
    accumulator: DType | None
    allow_tf32: bool
    arch: str | None
    config: Config

    def check_declared(self, view: View, role: str | None = None) -> None:
        """`role` is the letter that the keywords call the operand by, if that is not its name."""
        name, role = view.buffer, role or view.buffer
        element, layout = self.elements.get(role), self.layouts.get(role)
        if element is not None and view.dtype.storage is not element.storage:
            raise OperandError(
                f"{name} is {view.dtype}, but the plan declares element_{role}={element}. Convert it, or change"
                " the plan."
            )
        if layout is not None and view.rank >= 2 and not view.has_layout(layout):
            raise OperandError(
                f"{name} has shape {view.shape} and strides {view.strides}, but the plan declares it {layout}-major."
                " Leave the layout out, and it is read from the strides."
            )


def buildable(value: Any) -> str:
    """An architecture that NVRTC compiles for."""
    if not compiles_for(capability_of(arch := as_arch(value))):
        raise UnsupportedError(
            f"NVRTC {nvrtc_version()} does not know {arch}. Check the name, or for a new GPU run"
            " `pip install --upgrade 'nvidia-cuda-nvrtc<14'`."
        )
    return arch


def _per_operand(kind: str, keywords: dict[str, Any], read: Any) -> dict[str, Any]:
    """`element` and `layout` speak of A and B, and give way to `element_A` and the like."""
    found = {}
    for name in "ABCD":
        keyword = f"{kind}_{name}" if keywords[f"{kind}_{name}"] is not None or name in "CD" else kind
        if keywords[keyword] is not None:
            found[name] = read(keywords[keyword], keyword)
    return found


def _read_split(split_k: Any) -> tuple[int, int]:
    """The serial splits and the parallel slices."""
    is_pair = isinstance(split_k, tuple | list) and len(split_k) == 2
    mode, count = split_k if is_pair else ("serial", 1 if split_k is None else split_k)
    if (
        mode not in ("serial", "parallel")
        or isinstance(count, bool)
        or not isinstance(count, Integral)
        or int(count) < 1
    ):
        raise OperandError(f'split_k is {split_k!r}. Use a positive number n, ("serial", n) or ("parallel", n).')
    return (int(count), 1) if mode == "serial" else (1, int(count))


def read_options(given: Mapping[str, Any]) -> Options:
    keywords: dict[str, Any] = defaultdict(lambda: None, {"scheduler": "auto", "deterministic": True, **given})
    api, tile, accumulator, arch = (keywords[name] for name in ("api", "tile", "element_accumulator", "arch"))
    if api not in (None, 2, 3):
        raise OperandError(f"api is {api!r}. Use 2 or 3 for that CUTLASS generation, or leave it out.")
    if tile is not None and not isinstance(tile, Tile):
        raise OperandError(f"tile is {tile!r}, but must be a Tile, such as `Tile(128, 128, 64)`.")
    scheduler, (splits, slices) = keywords["scheduler"], _read_split(keywords["split_k"])
    if scheduler not in ("auto", "data_parallel", "stream_k"):
        raise OperandError(f'scheduler is {scheduler!r}. Use "auto", "data_parallel" or "stream_k".')
    if scheduler == "auto" and keywords["split_k"] is not None and splits == slices == 1:
        scheduler = "data_parallel"
    if keywords["stock"] and api == 2:
        raise OperandError("stock=True asks for CUTLASS's own 3.x kernel, but api is 2. Leave one of them out.")
    elements = _per_operand("element", keywords, as_dtype)
    config = Config(api, tile, bool(keywords["fast_accum"]), scheduler, splits, slices, bool(keywords["deterministic"]))
    return Options(
        elements,
        _per_operand("layout", keywords, as_layout),
        None if accumulator is None else as_dtype(accumulator, "element_accumulator"),
        bool(keywords["allow_tf32"]) or TF32 in (elements.get("A"), elements.get("B")),
        None if arch is None else buildable(arch),
        replace(config, api=3, is_stock=True) if keywords["stock"] else config,
    )
