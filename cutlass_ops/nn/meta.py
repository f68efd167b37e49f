"""Runs a model on the meta device, with the values that it may branch on: masks, tokens and positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.frameworks.torch_tensors import is_plain

_MAX_FLOATS, _MAX_OTHERS = 2**20, 2**28
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_OTHERS)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class MetaRun(TorchDispatchMode):  # type: ignore[misc]
    """What is small, and comes from no parameter, is also computed on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._values = WeakIdKeyDictionary()

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not is_plain(type(tensor)):
            raise OperandError(
                f"`lower` got a {type(tensor).__name__}, but takes plain tensors, such as one rank's shards."
            )
        storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
        view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        result = view.detach().requires_grad_(tensor.requires_grad)
        if _is_small(tensor) and not (tensor.is_meta or isinstance(tensor, torch.nn.Parameter)):
            self._values[result] = tensor.detach().to("cpu", copy=True)
        return result

    def _on_cpu(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda each: self._values.get(each, each), (args, kwargs))
        return operator(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags = kwargs or {}, set(operator.tags)
        on_meta = [each for each in _tensors((args, kwargs)) if each.is_meta]
        is_known = operator.namespace == "aten" and all(each in self._values for each in on_meta)
        leaves_meta = kwargs.get("device", torch.device("meta")).type != "meta"
        try:
            result = operator(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if not on_meta or not (leaves_meta or tags & _READS_DATA):
                raise
            if not is_known:
                raise OperandError(
                    f"The model reads a value that it computed from its weights, with `{operator}`, and `lower` has no"
                    " such values. Lower the layers before and after that point separately."
                ) from error
            value = self._on_cpu(operator, args, kwargs)
            return value if leaves_meta else tree_map_only(Tensor, self.stand_in, value)
        results = _tensors(result)
        is_steady = torch.Tag.nondeterministic_seeded not in tags and "empty" not in operator.name()
        if is_known and is_steady and results and all(each.is_meta and _is_small(each) for each in results):
            self._values.update(zip(results, _tensors(self._on_cpu(operator, args, kwargs)), strict=True))
        elif operator._schema.is_mutable:
            for each in results:
                self._values.pop(each, None)
        return result
