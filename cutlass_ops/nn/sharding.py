"""`linear` on DTensors: our kernels on the local shards, and `torch.distributed` between them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.pytorch.operators import run_layer


class _Placements(NamedTuple):
    """Along one axis of the mesh."""

    x: Any
    bias: Any
    product: Any


def _placements(x: Any, weight: Any, last: int) -> _Placements:
    if weight == Shard(0):  # Column-parallel
        return _Placements(Replicate(), Shard(0), Shard(last))
    if weight == Shard(1):  # Row-parallel
        return _Placements(Shard(last), Replicate(), Partial())
    if weight != Replicate():
        raise UnsupportedError(f"weight is placed as {weight!r}. Redistribute it to Shard(0), Shard(1) or Replicate().")
    rows = x if type(x) is Shard and x.dim != last else Replicate()
    return _Placements(rows, Replicate(), rows)


def _local(tensor: DTensor, placements: list[Any], results: list[Any]) -> Tensor:
    """Where the ranks share a tensor but make different results of it, each has only a part of its gradient."""
    gradients = [
        Partial() if own == Replicate() and result != Replicate() else own
        for own, result in zip(placements, results, strict=True)
    ]
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=gradients)


def sharded_linear(x: DTensor, weight: DTensor, bias: DTensor | None, activation: Any) -> DTensor:
    for name, tensor in (("x", x), ("weight", weight), ("bias", bias)):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise OperandError(f"{name} is a plain tensor beside a DTensor. Wrap it with `DTensor.from_local`.")
        if tensor is not None and tensor.device_mesh != x.device_mesh:
            raise OperandError(f"{name} is on the mesh {tensor.device_mesh}, but x is on {x.device_mesh}. Use one.")
    axes = [_placements(*pair, x.ndim - 1) for pair in zip(x.placements, weight.placements, strict=True)]
    products = [axis.product for axis in axes]
    summed = [Replicate() if product == Partial() else product for product in products]

    # The shape is given, since the shards may be uneven.
    shape, strides = (*x.shape[:-1], weight.shape[0]), [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)

    def distributed(local: Tensor, placements: list[Any]) -> DTensor:
        return DTensor.from_local(local, x.device_mesh, placements, shape=shape, stride=tuple(strides))

    factors = _local(x, [axis.x for axis in axes], products), _local(weight, list(weight.placements), products)
    local_bias = None if bias is None else _local(bias, [axis.bias for axis in axes], summed)
    if summed == products or (bias is None and activation is None):
        return distributed(run_layer("linear", activation, *factors, local_bias), products)
    parts = distributed(run_layer("linear", None, *factors, None), products)
    return distributed(run_layer("activate", activation, _local(parts, summed, summed), local_bias), summed)
