"""How a grouped call's arguments become labelled operands: lists are spread out, and `per_group` is unwrapped."""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.limits import check_groups
from cutlass_ops.arguments.views import View
from cutlass_ops.plans.operands import Gathered, Operands, PerGroup, is_output


def per_group(tensor: Any) -> PerGroup:
    """Marks an operand of a `GroupedGemm`'s epilogue as having a scalar (G,) or a row (G, N) for each group."""
    return tensor if isinstance(tensor, PerGroup) else PerGroup(tensor)


class GroupedExtras(NamedTuple):
    marked: tuple[str, ...]
    """The operands that came through `per_group`."""
    groups: int | None = None
    """How many there are, if A and B are lists."""
    listed: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


def label_of(name: str, index: int) -> str:
    return f"{name}[{index}]"


def gather_groups(objects: dict[str, Any]) -> Gathered:
    marked = tuple(name for name, item in objects.items() if type(item) is PerGroup)
    for name in marked:
        if name in ("A", "B", "offsets") or is_output(name):
            raise OperandError(f"{name} is marked `per_group`, which is only for the epilogue's inputs. Pass it bare.")
        objects[name] = objects[name].tensor
    lists = {name: item for name, item in objects.items() if isinstance(item, list | tuple)}
    if "offsets" in objects:
        for name in lists:
            raise OperandError(
                f"{name} is a list, but with `offsets` every operand is one tensor. Stack it, and mark an epilogue's"
                " operand with `per_group`."
            )
        return objects, GroupedExtras(marked)

    for name, item in objects.items():
        if name not in lists and (name in ("A", "B") or is_output(name)):
            raise OperandError(
                f"{name} is a {type(item).__name__}, but without `offsets` it must be a list with one entry for each"
                " group. Pass `list(tensor)` for a stack, or use Gemm if all sizes are equal."
            )
    count, spread = len(lists["A"]), {}
    check_groups(count)
    for name, item in objects.items():
        if name not in lists:
            spread[name] = item
        elif len(item) != count:
            raise OperandError(f"{name} has {len(item)} entries, but A has {count}. Pass one for each group.")
        else:
            may_lack = name == "C" or is_output(name)
            spread |= {label_of(name, i): entry for i, entry in enumerate(item) if not (may_lack and entry is None)}
    shared = tuple(name for name in objects if name not in lists)
    return spread, GroupedExtras(tuple(name for name in marked if name in shared), count, tuple(lists), shared)


def marked_view(operands: Operands, name: str, groups: int, columns: int) -> View:
    view = operands.tensor(name)
    if (
        view.rank not in (1, 2)
        or view.shape[0] != groups
        or view.shape[1:] not in ((), (1,), (columns,), (columns // 2,))
    ):
        raise OperandError(
            f"{name} has shape {view.shape}, but one scalar or one row for each of {groups!r} groups has the shape"
            f" ({groups!r},) or ({groups!r}, {columns!r})."
        )
    return view
