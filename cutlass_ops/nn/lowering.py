"""Finds the kernels of a model by running it on the meta device, so that they can be compiled side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_ops.api.program import Program
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.frameworks.pointers import from_pointer
from cutlass_ops.frameworks.torch_tensors import is_plain
from cutlass_ops.pytorch.operators import COLLECTOR

_MAX_FLOATS, _MAX_OTHERS = 2**20, 2**28
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_ALIGNED_ADDRESS = 512


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_OTHERS)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class MetaRun(TorchDispatchMode):  # type: ignore[misc]
    """A model may branch on masks, tokens and positions. So what is small, and from no parameter, is also computed."""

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


def lower(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Program]:
    """The programs that `ops.nn` would launch in `model(*args, **kwargs)` and in its backward pass.

    `model` is a module or a function. It is called on the meta device, under the current grad mode and autocast.
    Pass the result to `ops.par_compile`.
    """
    if not callable(model):
        raise OperandError(f"model is a {type(model).__name__}. Pass a module or a function, and then its arguments.")
    is_module = isinstance(model, torch.nn.Module)
    state = dict((*model.named_parameters(), *model.named_buffers())) if is_module else {}  # type: ignore[attr-defined]
    placed = (leaf for leaf in tree_leaves((args, kwargs, state)) if isinstance(leaf, Tensor) and leaf.is_cuda)
    device = next((tensor.get_device() for tensor in placed), 0)
    programs: dict[tuple[str, ...], Program] = {}

    def stand_in(tensor: Tensor) -> Any:
        """Unlike a TensorSpec it has a device, for which the kernels are then chosen."""
        address = _ALIGNED_ADDRESS + tensor.storage_offset() * tensor.itemsize
        return from_pointer(address, tensor.shape, tensor.dtype, tensor.stride(), device)

    def collect(lowered: Callable[[Any], Iterable[Program]], operands: Any) -> None:
        for program in lowered(tree_map_only(Tensor, stand_in, operands)):
            programs.setdefault(tuple(kernel.source for kernel in program.kernels), program)

    meta = MetaRun()
    args, kwargs, state = tree_map_only(Tensor, meta.stand_in, (args, kwargs, state))
    token = COLLECTOR.set(collect)
    try:
        # The collector belongs to this thread.
        with torch.autograd.set_multithreading_enabled(False), meta:
            result = torch.func.functional_call(model, state, args, kwargs) if is_module else model(*args, **kwargs)
            ends = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
            torch.autograd.backward(ends, [torch.empty_like(end) for end in ends])
    finally:
        COLLECTOR.reset(token)
    return list(programs.values())
