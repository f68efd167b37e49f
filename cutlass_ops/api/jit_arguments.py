"""Sorts a `jit` function's arguments into operands, which each call passes, and constants, which specialise it."""

from __future__ import annotations

import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.api.annotations import TensorType, annotation_of, ptr
from cutlass_ops.arguments.composites import Gather, joined, spread
from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.epilogues.checks import is_array, is_plain
from cutlass_ops.epilogues.tracer import Tracer
from cutlass_ops.frameworks.callees import Placeholder
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.pointers import DeviceArray
from cutlass_ops.lowering.operands import Operands
from cutlass_ops.runtime import driver

_NO_MEMORY = TensorSpec((0,), U8)
_MAX_KINDS = 16
_SIMPLEST = frozenset((int, bool, str, type(None)))


class JitExtras(NamedTuple):
    constants: dict[str, Any]
    pointers: tuple[str, ...]
    key: Hashable
    """Equal for calls with the same constants. It keeps none of them alive."""
    sizes: Mapping[str, int] = {}
    """Those that were given in place of tensors."""
    differentiated: tuple[str, ...] = ()
    """The operands that need gradients."""
    facts: Mapping[str, tuple[type, int, int]] = {}
    """As `Operands` has them, of the graph's tensors that specs stand for."""


@dataclass(frozen=True)
class Pointer:
    """What the function gets for a parameter that is annotated `ops.ptr`."""

    name: str


def _is_operand(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__dlpack__") or kind in (float, TensorSpec, Placeholder, Quantized):
        return True
    is_float = isinstance(value, Real) and not isinstance(value, Integral)
    return is_float or (not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"))


def _parts(value: Any) -> list[Any] | None:
    """Of a constant that is no more than the sum of them."""
    if isinstance(value, tuple | list):
        return list(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return [getattr(value, field.name) for field in fields(value)] if is_frozen else None


def _key_of(name: str, value: Any) -> Any:
    """With the type, since 1 equals True. An object goes by its identity, as the trace watches its attributes."""
    kind = type(value)
    if kind in _SIMPLEST:
        return kind, value
    if kind is Gather:
        raise OperandError(f"{name} is gathered. Pass its matrix and its rows, and call `gather` in the function.")
    if is_array(value):
        raise OperandError(f"{name} holds tensors. Pass each as an argument of its own.")
    if (parts := _parts(value)) is not None:
        return kind, *(_key_of(name, part) for part in parts)
    if kind.__hash__ is None:
        raise OperandError(f"{name} is a {kind.__name__}. Pass a tensor, or a value that can be hashed.")
    if kind.__weakrefoffset__:
        return id(value), weakref.ref(value)
    return kind, repr(value) if isinstance(value, float) else value


def objects_in(constants: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the function may read more of than their key says, by what to call them."""
    found: dict[str, Any] = {}
    for name, value in constants.items():
        if (parts := _parts(value)) is not None:
            found |= objects_in({f"{name}[{index}]": part for index, part in enumerate(parts)})
            found |= {} if type(value) in (tuple, list, types.MethodType) else {f"type({name})": type(value)}
        elif not is_plain(value):
            found[name] = value
    return found


def _at_address(name: str, value: Any) -> Any:
    if not isinstance(value, Integral):
        return value
    address = operator.index(value)
    if not 0 <= address < 2**64 or (device := driver.device_of(address) if address else 0) is None:
        raise OperandError(f"{name} is {address:#x}, which is not an address in a GPU's memory.")
    return DeviceArray(address, (0,), U8, (1,), device)


def pointed_at(operands: Operands, name: str, spec: TensorSpec | None) -> View:
    """The tensor that the body made of a pointer."""
    given, tensor = operands.tensor(name), operands.tensors.get(name)
    view = replace((spec or _NO_MEMORY).view(name, {}), base_alignment=given.base_alignment)
    is_address = tensor is None or (
        given.dtype is U8 and given.shape == (0,) and type(operands.objects[name]) is DeviceArray
    )
    (low, high), (start, end) = view.byte_range(), given.byte_range()
    if tensor is not None and tensor.device == HOST:
        raise OperandError(f"{name} is in the host's memory, but a pointer must be to a GPU's.")
    if view.size and (view.base_alignment < view.dtype.bytes or (tensor and not operands.values[name])):
        raise OperandError(f"{name} is {operands.values[name] or 0:#x}, which cannot hold a {view.dtype}.")
    if not is_address and (low < start or high > end):
        raise OperandError(
            f"{name} spans {end - start} bytes, but is made a tensor {view.shape} of {high - low} bytes."
        )
    return view


class Parameters:
    def __init__(self, tracer: Tracer[Any]) -> None:
        if (signature := tracer.signature) is None:
            raise tracer.refuse(f"{tracer.name} has no signature. Wrap it in a function of your own.")
        self._name, self._signature, self._described = tracer.name, signature, tracer.described
        parameters = signature.parameters
        for name, parameter in parameters.items():
            if name == "stream" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise tracer.refuse(
                    f"{self._name} has the parameter `{parameter}`. Give each argument a name, other than `stream`."
                )
        annotations = {name: annotation_of(tracer.described, parameter) for name, parameter in parameters.items()}
        self.types = {name: each for name, each in annotations.items() if isinstance(each, TensorType)}
        self._pointers = frozenset(name for name, each in annotations.items() if each is ptr)
        self._function = inspect.unwrap(getattr(self._described, "__func__", self._described))
        self._known: tuple[Any, ...] = (None, None, None)
        """The function's two collections of defaults when they were last read, and all the defaults by name."""
        self._usual: dict[tuple[type, ...] | None, JitExtras] = {}
        """By the types of the arguments, for calls that had no constant but None."""
        self._names = tuple(parameters)
        self._positional = tuple(name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY)
        sizes = {(size.name, size.is_dynamic) for each in self.types.values() for size in each.names}
        self._sizes = {name for name, _ in sizes}
        for name in self._sizes:
            if {(name, True), (name, False)} <= sizes:
                raise OperandError(f"The annotations of {self._name} have {name} both as const and as dynamic.")

    def _named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if len(args) > len(named) or (kwargs and (named.keys() & kwargs.keys() or kwargs.keys() - self._names)):
            try:
                self._signature.bind_partial(*args, **kwargs)
            except TypeError as error:
                raise OperandError(f"The arguments do not fit {self._name}: {error}.") from None
        named.update(kwargs)
        return named if len(named) == len(self._names) else self._defaults() | named

    def _defaults(self) -> dict[str, Any]:
        """As they are now."""
        function, (positional, keywords, defaults) = self._function, self._known
        now = getattr(function, "__defaults__", None), getattr(function, "__kwdefaults__", None)
        if defaults is None or now[0] is not positional or (now[1] is None) != (keywords is None):
            parameters = inspect.signature(self._described).parameters
            self._known = *now, (defaults := {n: p.default for n, p in parameters.items() if p.default is not p.empty})
        return defaults | now[1] if now[1] and function is self._described else defaults

    def gather(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], JitExtras]:
        kinds = None if kwargs or len(args) != len(self._names) else (*map(type, args),)
        if (extras := self._usual.get(kinds)) is not None:  # The usual call, where every microsecond shows.
            objects = dict(zip(self._names, args, strict=True))
            for name in extras.constants:
                del objects[name]
            return spread(objects) if Quantized in (kinds or ()) else objects, extras
        objects, extras = self._sorted(self._named(args, kwargs))
        if (
            kinds
            and not self._pointers
            and all(hasattr(kind, "__dlpack__") or kind in (float, types.NoneType, Quantized) for kind in kinds)
        ):
            self._usual = {kinds: extras, **dict(itertools.islice(self._usual.items(), _MAX_KINDS))}
        return objects, extras

    def gather_in_graph(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], JitExtras]:
        named = self._named(args, kwargs)
        for name, value in spread(named).items():
            is_memory = (_is_operand(value) and not isinstance(value, Real)) or name in self._pointers
            if is_memory and value is not None and not isinstance(value, Placeholder):
                raise OperandError(f"{name} is memory that torch.compile cannot see. Pass a torch tensor for it.")
        return self._sorted(named)

    def gather_with_sizes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], JitExtras]:
        """Annotations, and the values of their sizes, stand in for the tensors that are not passed."""
        named = self._named(
            args, {name: v for name, v in kwargs.items() if name in self._names or name not in self._sizes}
        )
        sizes = {name: value for name, value in {**named, **kwargs}.items() if name in self._sizes}
        for name, value in sizes.items():
            if not isinstance(value, Integral) or int(value) < 0:
                raise OperandError(f"{name} is {value!r}, but a size must be an integer and not negative.")
        named |= {name: each.spec(name, sizes) for name, each in self.types.items() if name not in named}
        named |= {name: _NO_MEMORY for name in self._pointers if name not in named}
        return self._sorted(named, {name: int(size) for name, size in sizes.items()})

    def _sorted(self, named: Mapping[str, Any], sizes: Mapping[str, int] = {}) -> tuple[dict[str, Any], JitExtras]:
        objects, constants, pointers, key = {}, {}, [], []
        for name in self._names:
            if name not in named:
                raise OperandError(f"{self._name} needs the argument {name!r}.")
            value = named[name]
            if name in self._pointers and value is not None:
                objects[name] = _at_address(name, value)
                pointers.append(name)
            elif (
                name in self.types
                and value is not None
                and (type(value) in (float, Quantized) or not _is_operand(value))
            ):
                raise OperandError(f"{name} is {value!r}, but is annotated as a tensor.")
            elif _is_operand(value):
                objects[name] = value
            else:
                constants[name] = value = operator.index(value) if isinstance(value, np.integer) else value
                key.append((name, _key_of(name, value)))
        if all(isinstance(value, Real) for value in objects.values()):
            raise OperandError(f"No argument of {self._name} is a tensor. Pass at least one.")
        return spread(objects), JitExtras(constants, tuple(pointers), (*key, *pointers), sizes)

    def arrange(self, extras: JitExtras, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = {**joined(values), **extras.constants}
        return tuple(map(named.pop, self._positional)), named
