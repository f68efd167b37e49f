"""PyTorch. This module is imported only once a torch tensor has been seen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch.autograd import forward_ad

from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.views import View
from cutlass_ops.frameworks.library import HOST, Library

NEEDS_GRADIENT = (
    "requires a gradient, but this call is not differentiable. Use `@ops.jit` or `ops.nn`, which are; or call it"
    " under `torch.no_grad()`, pass a detached tensor, or wrap the call in a `torch.autograd.Function`."
)
_NEGATED = "is a lazily negated view. Pass its `.resolve_neg()`."
_ON_HOST = "is a torch tensor that is not on a GPU. Move it with `.cuda()`, or pass a NumPy array to have it copied."

OWN_CLASSES = (torch.Tensor, torch.nn.Parameter)
"""A subclass may answer for its facts itself."""

_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes, _has_function_mode = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
_empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda
"""What Inductor's code allocates with. It skips the dispatcher, and every microsecond shows in a repeated call."""


def refuse_tangents(operands: Iterable[Any]) -> None:
    if forward_ad._current_level >= 0 and any(
        isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in operands
    ):
        raise UnsupportedError(
            "A tensor has a forward-mode tangent, which our kernels would drop. Use PyTorch's own operations there, or"
            " pass `tensor.detach()`."
        )


def _refuse_recording(operands: Mapping[str, Any]) -> None:
    if not (_dispatch_modes() or _has_function_mode() or _is_jit_tracing() or forward_ad._current_level >= 0):
        return
    refuse_tangents(operands.values())
    keys = torch._C._TorchDispatchModeKey
    modes = (*map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE)), _get_dispatch_mode_pre_dispatch(keys.PROXY))
    if _is_jit_tracing() or any(mode is not None for mode in modes):
        raise UnsupportedError(
            "PyTorch is recording this call, as `make_fx` and `torch.jit.trace` do, and the record would lack the"
            " kernel. Use `torch.compile` on an `@ops.jit` function, or wrap the call in a `torch.library.custom_op`."
        )


def _check_memory(name: str, tensor: Any, size: int) -> None:
    storage = tensor.untyped_storage()
    held = storage.nbytes() if storage.data_ptr() else 0
    if held < (needed := tensor.storage_offset() * tensor.itemsize + size):
        raise OperandError(
            f"{name} needs {needed} bytes of storage, but has {held}. It was freed or resized, as FSDP does to"
            " parameters outside their module's forward. Pass a tensor that has its data."
        )


class Torch(Library):
    name = "torch"
    note_written = staticmethod(getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version))
    refuse_recording, check_memory = staticmethod(_refuse_recording), staticmethod(_check_memory)

    def __init__(self) -> None:
        # The public way builds a Stream object, which takes longer than the launch itself.
        if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.current_stream = raw  # type: ignore[method-assign]

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        address = tensor.data_ptr()
        if not tensor.is_cuda:
            return address, (self, tensor.dtype, tensor.shape, tensor.stride(), HOST, address & 15, _ON_HOST)
        objection = (
            NEEDS_GRADIENT if tensor.requires_grad and _is_grad_enabled() else _NEGATED if tensor.is_neg() else None
        )
        return address, (
            self,
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.get_device(),
            address & 15,
            objection,
            type(tensor),
        )

    def current_stream(self, device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def on_stream(self, device: int, stream: int) -> Any:
        """The allocator ties memory to the current stream, and reuses it only in that stream's order."""
        if stream == self.current_stream(device):
            return contextlib.nullcontext()
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        )

    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        dtype = getattr(torch, view.dtype.storage.name)
        if stream == self.current_stream(device) and device == torch._C._cuda_getDevice():
            tensor = _empty_on_current_device(view.shape, view.strides, dtype)
        else:
            with self.on_stream(device, stream):
                tensor = torch.empty_strided(view.shape, view.strides, dtype=dtype, device=device)
        return tensor, tensor.data_ptr()

    def workspace(self, size: int, device: int, stream: int) -> tuple[Any, int]:
        return self.empty(View("workspace", U8, (size,), (1,)), device, stream)

    def to_numpy(self, tensor: Any, view: View, address: int, device: int) -> Any:
        # As integers, because torch cannot hand bf16 or fp8 to NumPy.
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[view.dtype.bytes]
        return tensor.detach().resolve_neg().view(bits).cpu().numpy().view(view.dtype.numpy)

    def from_numpy(self, array: Any, like: Any) -> Any:
        bits = torch.from_numpy(array.view(np.dtype(f"i{array.itemsize}")))
        return bits.view(getattr(torch, array.dtype.name)).to(like.device)


def guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Compares all that `Torch.read` gives but the address, with torch.compile's own check in C++."""
    places = [next(index for index, other in enumerate(tensors) if other is tensor) for tensor in tensors]
    distinct = [*dict.fromkeys(places)]
    guards = torch._C._dynamo.guards.TensorGuards(
        *(tensors[index] for index in distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check, needs_gradient = guards.check, any(tensor.requires_grad for tensor in tensors)
    if len(distinct) == len(tensors):
        return (lambda *given: not _is_grad_enabled() and check(*given)) if needs_gradient else check

    def with_aliases(*given: Any) -> bool:  # The check refuses a tensor that comes twice.
        are_aliases = all(given[index] is tensor for index, tensor in zip(places, given, strict=True))
        return (
            are_aliases and not (needs_gradient and _is_grad_enabled()) and check(*[given[index] for index in distinct])
        )

    return with_aliases


def is_plain(kind: type) -> bool:
    """A subclass that takes over dispatch, such as DTensor or FakeTensor, has no memory of its own."""
    return getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__


TORCH = Torch()
