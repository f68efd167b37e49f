"""Finds how to read each kind of operand, and which stream a call means."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.arguments.dtypes import Kind
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.epilogues.tracer import Fixed
from cutlass_ops.epilogues.values import as_number
from cutlass_ops.frameworks.foreign import Foreign, Jax
from cutlass_ops.frameworks.numpy_arrays import NUMPY
from cutlass_ops.frameworks.pointers import POINTERS, DeviceArray

Reader = Callable[[Any], tuple[Any, Any]]
"""Gives what changes from call to call (an address or a number), and a hashable key for the rest."""


class NumberKey(NamedTuple):
    """The default epilogue needs to know a zero beta and a whole alpha."""

    kind: Kind
    is_zero: bool
    is_whole: bool


_FLOATS = (NumberKey("float", True, True), NumberKey("float", False, True), NumberKey("float", False, False))
_INTS = (NumberKey("int", True, True), NumberKey("int", False, True))
_BOOLS = (NumberKey("bool", True, True), NumberKey("bool", False, True))
_MAX_TYPES = 1024

READERS: dict[type, Reader] = {
    float: lambda x: (x, _FLOATS[(x != 0) + (x % 1 != 0)]),
    int: lambda x: (x, _INTS[x != 0]),
    bool: lambda x: (x, _BOOLS[x]),
    str: lambda x: (None, Fixed(x)),
    type(None): lambda x: (None, Fixed(None)),
    Format: lambda x: (None, Fixed(x)),
    TensorSpec: lambda x: (None, x),
    DeviceArray: POINTERS.read,
    np.ndarray: NUMPY.read,
}

_GUARDED: set[type] = set()
"""PyTorch's own tensor classes, once one has been seen."""


def _read_other_number(value: Any) -> tuple[Any, Any]:
    number = as_number(value)
    return READERS[type(number)](number)


@functools.cache
def _foreign(package: str) -> Foreign:
    return Jax("jax") if package in ("jax", "jaxlib") else Foreign(package)


def _find_reader(name: str, operand: Any) -> Reader:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(operand, torch.Tensor):
        from cutlass_ops.frameworks.torch_tensors import OWN_CLASSES, TORCH, is_plain

        if not is_plain(type(operand)):
            raise OperandError(
                f"{name} is a {type(operand).__name__}, which has no memory of its own. Pass a plain tensor."
            )
        _GUARDED.update(OWN_CLASSES)
        return TORCH.read
    if cupy is not None and isinstance(operand, cupy.ndarray):
        from cutlass_ops.frameworks.cupy_arrays import CUPY

        return CUPY.read
    if isinstance(operand, np.ndarray):
        return NUMPY.read
    if isinstance(operand, enum.Enum):  # Even one of ints, which the function may tell apart with `is`.
        return READERS[str]
    if as_number(operand) is not None:
        return _read_other_number
    if hasattr(operand, "__dlpack__") or hasattr(operand, "__cuda_array_interface__"):
        return _foreign(type(operand).__module__.partition(".")[0]).read
    raise OperandError(
        f"{name} is a {type(operand).__name__}. Pass a tensor (torch, CuPy, NumPy, or any with DLPack or"
        " `__cuda_array_interface__`), or a real number for a scalar."
    )


def read(name: str, operand: Any) -> tuple[Any, Any]:
    """The careful way. After it has seen a type once, `READERS` has that type."""
    reader = READERS.get(type(operand)) or _find_reader(name, operand)
    if len(READERS) < _MAX_TYPES:
        READERS[type(operand)] = reader
    try:
        return reader(operand)
    except (RuntimeError, BufferError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise OperandError(f"{name} is not a dense, strided tensor that can be read in place ({cause}).") from error


def quick_key(key: Hashable, objects: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """What a repeated call is looked up by, its addresses and numbers, and its torch tensors.

    Asking such a tensor for all of its facts takes longer than a launch. So the key has only its size and alignment,
    and `matcher` checks the rest. It raises for a type that `read` has not seen.
    """
    facts, values, tensors = [key, *objects], [], []
    for item in objects.values():
        if type(item) in _GUARDED:
            tensors.append(item)
            values.append(address := item.data_ptr())
            facts.append(item.numel() << 4 | address & 15)
        else:
            value, rest = READERS[type(item)](item)
            values.append(value)
            facts.append(rest)
    return tuple(facts), values, tensors


def matcher(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Says whether the tensors of another call with the same quick key have the same facts as these."""
    if not tensors:
        return lambda: True
    from cutlass_ops.frameworks.torch_tensors import guard

    return guard(tensors)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif type(stream).__module__.startswith(("cuda.", "cupy")):  # cuda.bindings' handles, and CuPy before 14
        stream = stream.ptr if hasattr(stream, "ptr") else int(stream)
    if isinstance(stream, bool) or not hasattr(stream, "__index__") or not 0 <= operator.index(stream) < 2**64:
        raise OperandError(
            f"stream is {stream!r}. Pass a handle, or an object with `__cuda_stream__` or `cuda_stream`."
        )
    return operator.index(stream)
