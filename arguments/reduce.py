"""Mirror of the split-K reduction's `Arguments`. Its operand "partials" is the first of the (batch, M, N) parts."""

from __future__ import annotations

from ctypes import c_int64, c_uint64

from cutlass_ops.arguments.gemm import coord
from cutlass_ops.arguments.mirror import Field, Struct, struct
from cutlass_ops.arguments.ports import (
    BATCH,
    COLUMN,
    NULL,
    ROW,
    ZERO,
    KernelOperand,
    operand_arguments,
    pointer,
    setting,
    stride,
)


def _tensor_ref(data: Field, pitch: Field) -> Struct:
    return struct("TensorRef", ptr_=data, layout_=struct("RowMajor", stride_=coord(pitch)))


def reduce_split_k(operands: tuple[KernelOperand, ...]) -> Struct:
    """`ReduceSplitK::Params`, and what it has no place for. The operands stand in for its source and destination."""
    params = struct(
        "ReduceSplitKParams",
        problem_size=coord(setting("m"), setting("n")),
        partitions=setting("parts"),
        partition_stride=setting("part_bytes", c_uint64),
        workspace=_tensor_ref(pointer("partials"), stride("partials", ROW)),
        destination=_tensor_ref(NULL, ZERO),
        source=_tensor_ref(NULL, ZERO),
        output=struct("Empty"),
        reduction=struct("Empty"),
    )
    partials = struct(
        "Partials",
        split_k=params,
        batch_stride=stride("partials", BATCH),
        column_stride=stride("partials", COLUMN),
        pair_distance=setting("pair_distance", c_int64),
    )
    return struct(
        "ReduceArguments", partials=partials, **{operand.name: operand_arguments(operand) for operand in operands}
    )
