"""Sorts a `jit` function's arguments into operands, which each call passes, and constants, which specialise it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.traces import Traces
from cutlass_ops.frameworks.callees import Placeholder
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.pointers import DeviceArray
from cutlass_ops.plans.annotations import TensorType, annotation_of, ptr
from cutlass_ops.plans.operands import Gathered, Operands
from cutlass_ops.runtime import driver

Constant = tuple[str, type, Any]
"""With its name, and its type, since 1 equals True."""

_NO_MEMORY = TensorSpec((0,), U8)


class Form(NamedTuple):
    constants: tuple[Constant, ...]
    pointers: tuple[str, ...]
    sizes: tuple[Constant, ...] = ()
    """Those that were given in place of tensors."""


def _is_operand(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__dlpack__") or kind in (float, TensorSpec, Placeholder):
        return True
    is_float = isinstance(value, Real) and not isinstance(value, Integral)
    return is_float or (not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"))


def _constant(name: str, value: Any) -> Constant:
    value = tuple(value) if type(value) is list else value
    value = value if type(value) is bool or not isinstance(value, Integral) else operator.index(value)
    if isinstance(value, tuple) and any(hasattr(type(item), "__dlpack__") for item in value):
        raise OperandError(f"{name} holds tensors. Pass each as an argument of its own.")
    try:
        hash(value)
    except TypeError:
        raise OperandError(
            f"{name} is a {type(value).__name__}. Pass a tensor, or a value that can be hashed."
        ) from None
    return name, type(value), value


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
    def __init__(self, traces: Traces[Any]) -> None:
        try:
            self._name, self._signature = traces.name, inspect.signature(traces.described)
        except (TypeError, ValueError):
            raise traces.refuse(f"{traces.name} has no signature. Wrap it in a function of your own.") from None
        parameters = self._signature.parameters
        for name, parameter in parameters.items():
            if name == "stream" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise traces.refuse(
                    f"{self._name} has the parameter `{parameter}`. Give each argument a name, other than `stream`."
                )
        annotations = {name: annotation_of(traces.described, parameter) for name, parameter in parameters.items()}
        self.types = {name: each for name, each in annotations.items() if isinstance(each, TensorType)}
        self._pointers = frozenset(name for name, each in annotations.items() if each is ptr)
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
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
        return {**self._defaults, **named, **kwargs}

    def gather(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Gathered:
        return self._sorted(self._named(args, kwargs))

    def gather_in_graph(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Gathered:
        named = self._named(args, kwargs)
        for name, value in named.items():
            is_memory = (_is_operand(value) and not isinstance(value, Real)) or name in self._pointers
            if is_memory and value is not None and not isinstance(value, Placeholder):
                raise OperandError(f"{name} is memory that torch.compile cannot see. Pass a torch tensor for it.")
        return self._sorted(named)

    def gather_with_sizes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Gathered:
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
        return self._sorted(named, tuple(_constant(*item) for item in sizes.items()))

    def _sorted(self, named: Mapping[str, Any], sizes: tuple[Constant, ...] = ()) -> Gathered:
        objects, constants, pointers = {}, [], []
        for name in self._names:
            if name not in named:
                raise OperandError(f"{self._name} needs the argument {name!r}.")
            value = named[name]
            if name in self._pointers and value is not None:
                objects[name] = _at_address(name, value)
                pointers.append(name)
            elif name in self.types and value is not None and (type(value) is float or not _is_operand(value)):
                raise OperandError(f"{name} is {value!r}, but is annotated as a tensor.")
            elif _is_operand(value):
                objects[name] = value
            else:
                constants.append(_constant(name, value))
        if all(isinstance(value, Real) for value in objects.values()):
            raise OperandError(f"No argument of {self._name} is a tensor. Pass at least one.")
        return objects, Form(tuple(constants), tuple(pointers), sizes)

    def arrange(self, form: Form, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = {**values, **{name: value for name, _, value in form.constants}}
        return tuple(map(named.pop, self._positional)), named
