"""4-bit codes in bytes and words: as our kernel reads them, and as GPTQ's and AWQ's checkpoints store them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass_ops.arguments.arrays import cast, contiguous, counting, element_of, library_of, padded, stable_order
from cutlass_ops.arguments.dtypes import I32
from cutlass_ops.arguments.errors import OperandError

UNIT = 32
"""Codes that are packed together, into 16 bytes."""
GROUPS = (32, 64, 128)
USUAL_ZERO = 8

# Lane t of a quad needs columns 2t and 2t + 1 of every eight. Word t has the first of each pair in its lower half.
_LOW = [16 * (byte % 2) + byte // 4 * 2 + byte // 2 % 2 for byte in range(UNIT // 2)]
_HIGH = [column + 8 for column in _LOW]
_BY_COLUMN = [(_LOW + _HIGH).index(column) for column in range(UNIT)]

_IN_TURN, _AWQ = range(8), (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word that holds each of its eight values."""


def pack(codes: Any) -> Any:
    """From uint8 (..., K), with K rounded up to whole units."""
    *rows, k = (codes := padded(codes, -1, -codes.shape[-1] % UNIT)).shape
    units = codes.reshape(*rows, k // UNIT, UNIT)
    return contiguous((units[..., _LOW] | units[..., _HIGH] << 4).reshape(*rows, k // 2))


def unpack(data: Any, padding: int) -> Any:
    *rows, size = data.shape
    units = data.reshape(*rows, 2 * size // UNIT, UNIT // 2)
    codes = library_of(data).concatenate([units & 15, units >> 4], -1)[..., _BY_COLUMN]
    return codes.reshape(*rows, 2 * size)[..., : 2 * size - padding]


def group_of(k: int, count: int, given: Any) -> int:
    """The length of the groups, of which a row of `k` codes has `count`."""
    sizes = f"{', '.join(map(str, GROUPS))} or all of K"
    if given is not None:
        if given not in (*GROUPS, k):
            raise OperandError(f"The group is {given!r}, but 4-bit weights have groups of {sizes}, which is {k}.")
        return int(given)
    fitting = [group for group in (k, *GROUPS) if group and -(-k // group) == count]
    if fitting and (k % count or k // count == fitting[0]):
        return fitting[0]
    if k == 0:
        return GROUPS[-1]
    found = f"groups of {k // count}" if count and k % count == 0 else "no group size"
    counts = ", ".join(f"{-(-k // group)} for {group}" for group in GROUPS)
    partial = f" If the last of its groups is partial, pass `group={fitting[0]}`." if fitting else ""
    raise OperandError(
        f"A row of {k} codes has {count} scales, which makes {found}. Groups have {sizes}, so it needs {counts}, or 1."
        + partial
    )


class Checkpoint(NamedTuple):
    """One layer, laid out as `torch.nn.Linear`'s weight is."""

    codes: Any
    scale: Any
    zero: Any
    group: int
    order: Any = None


def _nibbles(words: Any, order: Sequence[int]) -> Any:
    """Along the last axis."""
    nibbles = library_of(words).stack([cast(words >> 4 * nibble & 15, "uint8") for nibble in order], -1)
    return nibbles.reshape(words.shape[0], 8 * words.shape[1])


def _check(qweight: Any, scales: Any, qzeros: Any, layout: str) -> None:
    for name, tensor in (("qweight", qweight), ("qzeros", qzeros)):
        if element_of(tensor, name) is not I32 or tensor.ndim != 2:
            raise OperandError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but a checkpoint has a matrix of int32"
                f" words."
            )
    if element_of(scales, "scales").kind != "float" or scales.ndim != 2:
        raise OperandError(
            f"scales is {scales.dtype} of shape {tuple(scales.shape)}, but must be floats of the shape (K / group, N)."
        )
    (groups, n), columns = scales.shape, qweight.shape[1] * (8 if layout == "(K, N / 8)" else 1)
    if columns != n:
        raise OperandError(
            f"qweight has shape {tuple(qweight.shape)}, which as {layout} makes N {columns}. So scales must have the"
            f" shape (K / group, {columns}), but has {(groups, n)}."
        )
    if tuple(qzeros.shape) != (groups, -(-n // 8)):
        raise OperandError(
            f"qzeros has shape {tuple(qzeros.shape)}, but 4-bit zeros for scales {(groups, n)} have"
            f" {(groups, -(-n // 8))}."
        )


def read_gptq(qweight: Any, scales: Any, qzeros: Any, g_idx: Any, group: Any) -> Checkpoint:
    _check(qweight, scales, qzeros, "(K / 8, N)")
    codes, (count, n), order = _nibbles(qweight.T, _IN_TURN), scales.shape, None
    # The packer takes 1 from each zero. That of a 0 is read as 15, and comes back as 0.
    zero, k = _nibbles(qzeros, _IN_TURN)[:, :n] + 1 & 15, codes.shape[1]
    if g_idx is None:
        return Checkpoint(codes, scales.T, zero.T, group_of(k, count, group))
    if element_of(g_idx, "g_idx").kind != "int" or tuple(g_idx.shape) != (k,):
        raise OperandError(f"g_idx is {g_idx.dtype} of shape {tuple(g_idx.shape)}, but must be ({k},) integers.")
    group, positions = group_of(k, count, int((g_idx == 0).sum()) if group is None else group), counting(k, g_idx)
    if (g_idx != positions // group).any():
        order = stable_order(g_idx)
        if (g_idx[order] != positions // group).any():
            raise OperandError(f"g_idx must name each of the groups from 0 to {count - 1} for {group} of the columns.")
        codes, order = codes[:, order], cast(order, "int32")
    return Checkpoint(codes, scales.T, zero.T, group, order)


def read_awq(qweight: Any, scales: Any, qzeros: Any, group: Any) -> Checkpoint:
    _check(qweight, scales, qzeros, "(K, N / 8)")
    codes, zero = _nibbles(qweight, _AWQ).T, _nibbles(qzeros, _AWQ).T
    return Checkpoint(codes, scales.T, zero, group_of(codes.shape[1], scales.shape[0], group))
