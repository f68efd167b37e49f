"""Finds all that a traced function reads beside its operands: globals, captured values, defaults and attributes.

Before the function runs, its code is followed from value to value, through helpers and methods, and each step becomes
a line of a check. Following too much only costs a trace, so wherever the code is unclear, more is followed: a value
that *escapes*, by being called, passed on or stored, may be read by any code that is followed at all.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextvars
import functools
import importlib.util
import inspect
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from cutlass_ops.epilogues.bytecode import Reads, Step, Use, parameters_of, reads_of
from cutlass_ops.epilogues.checks import (
    MISSING,
    Check,
    CheckWriter,
    Held,
    cached_results,
    is_array,
    is_of_stdlib,
    is_plain,
)
from cutlass_ops.epilogues.diagnostics import Line, is_library

_MAX_LINES = 5000
"""With more than this to check, tracing again for every call costs no more."""
_ESCAPING = Use(escapes=True)
_SEQUENCES = (list, tuple, collections.deque)
_WRITERS = frozenset(("append", "appendleft", "add", "extend", "insert", "update", "clear"))
_FACTS_OF_ARRAYS = ("shape", "dtype", "ndim", "device", "is_cuda", "requires_grad")
_WALKS_MODULES = frozenset(("children", "named_children", "modules", "named_modules", "get_submodule"))
_SPECIALS_THAT_GIVE_NOTHING = """init new del init_subclass post_init setattr delattr getattr getattribute repr eq
    hash dir getstate setstate reduce reduce_ex copy deepcopy setitem delitem iadd annotate annotate_func replace"""
"""Of an instance. What `__getattr__` gives is checked by asking for it."""
_REFLECTIVE = frozenset(("vars", "dir", "asdict", "astuple", "attrgetter", "methodcaller", "getmembers"))
_NEVER_REPEAT = {
    "builtins": ("eval", "exec", "globals", "input", "open"),
    "posix": ("urandom",),
    "time": tuple(f"{name}{unit}" for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")),
}
_ASKS_OUTSIDE = ("now", "today", "utcnow", "read_text", "read_bytes")
_SETTINGS = {"get_default_dtype", "get_float32_matmul_precision", "is_autocast_enabled", "is_grad_enabled"}
_SETTINGS |= {"is_inference_mode_enabled", "are_deterministic_algorithms_enabled"}


def _is_followed_function(value: Any) -> bool:
    return inspect.isfunction(value) and not is_library(value.__globals__.get("__name__"))


def _is_of_torch(value: Any, name: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), operator.attrgetter(name)(torch))


def _module_of(value: Any) -> str:
    if inspect.ismodule(value):
        return value.__name__
    return str(getattr(value if inspect.isroutine(value) or inspect.isclass(value) else type(value), "__module__", ""))


def _never_repeats(value: Any) -> bool:
    """A clock, a source of random numbers, or anything else that gives a new answer when it is asked again."""
    module = _module_of(value).lstrip("_")
    if inspect.isroutine(value) and getattr(value, "__name__", "") in (*_NEVER_REPEAT.get(module, ()), *_ASKS_OUTSIDE):
        return is_library(module) or module == "None"
    if inspect.isbuiltin(value) and value.__module__ and not is_library(value.__module__):  # It has no code to follow.
        return True
    return module in ("random", "secrets", "uuid") or module.startswith("numpy.random") or isinstance(value, Iterator)


def _is_stock_member(stored: Any) -> bool:
    """A library's method, or something that every object has."""
    if isinstance(stored, types.GetSetDescriptorType | types.MemberDescriptorType):
        return stored.__objclass__.__module__ == "builtins"
    kinds = types.FunctionType | types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
    return isinstance(stored, kinds) and not _is_followed_function(inspect.unwrap(stored))


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _own_names(value: Any) -> list[str]:
    """Those that the user's classes of an object, or of a class itself, define."""
    bases = (value if inspect.isclass(value) else type(value)).__mro__
    return [name for base in bases if not is_library(base.__module__) for name in vars(base)]


def _read_by_layer(module: Any) -> dict[str, Any]:
    """PyTorch's own layers read their settings, and its containers call their children."""
    stock = [base for base in type(module).__mro__ if base.__module__.startswith("torch.")]
    attributes = vars(module) if len(stock) > 1 else {}
    names = [name for name in attributes if not name.startswith("_") or (name == "_modules" and attributes[name])]
    return {f"{{}}.{name}": attributes[name] for name in names}


def _wrapped_by(value: Any) -> dict[str, Any]:
    """What a library's object holds for the user, by the code that reads it."""
    if isinstance(value, functools.partial):
        is_stock = inspect.isfunction(value.func) and not _is_followed_function(value.func) and is_plain(value.args)
        names = () if is_stock and not value.keywords else ("func", "args", "keywords")
        return {f"{{}}.{name}": getattr(value, name) for name in names}
    if isinstance(value, contextvars.ContextVar):
        return {"{}.get(missing)": value.get(MISSING)}
    if isinstance(value, weakref.ref):
        return {"{}()": value()}
    if type(value) is type(reads_of):  # Under `functools.lru_cache`
        return {"{}.__wrapped__": value.__wrapped__, "cached({})": cached_results(value)}
    if isinstance(value, property):
        return {"{}.fget": value.fget}
    if _is_of_torch(value, "nn.Module"):
        return _read_by_layer(value)
    attributes = {} if inspect.ismodule(value) or inspect.isclass(value) else getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return {"{}.__wrapped__": value.__wrapped__}
    is_stock = is_of_stdlib(value)
    if isinstance(value, collections.UserDict | collections.UserList) or (is_stock and isinstance(value, Collection)):
        return {f"{{}}.{name}": item for name, item in attributes.items()}
    return {f"{{}}.{name}": item for name, item in attributes.items() if is_stock and is_plain(item)}


class Watch:
    """Is made just before a trace, so that what the function itself changes counts as changed."""

    def __init__(self, function: Any, objects: Mapping[str, Any], operands: Collection[str]) -> None:
        """`objects` are those among its arguments, and `operands` name the parameters that get stand-ins."""
        self.packages = {_module_of(each).partition(".")[0] for each in (function, *objects.values())}
        """Those whose values it uses."""
        self.asks_identity = self.compares_variables = False
        self.type_tests: dict[Line, set[str]] = {}
        self._writer = CheckWriter()
        self._waiting: collections.deque[tuple[Any, ...]] = collections.deque()
        self._seen: set[tuple[Any, ...]] = set()
        self._escaped: dict[Held, None] = {}
        self._loose: dict[Use, Use] = {}
        self._comparable: dict[type, list[Held]] = {}
        self._optional: set[str] = set()
        self._is_reflective, self._unsteady = False, ""

        self._function, self._operands = function, operands
        self._objects = {name: self._writer.root(value, name) for name, value in objects.items()}
        named = parameters_of(function.__code__) if _is_followed_function(function) else ()
        for name, held in self._objects.items():
            self._follow(None if name in named else held, _ESCAPING)
        self._follow(self._writer.root(function, getattr(function, "__name__", "self"), is_kept=True), _ESCAPING)
        while self._waiting and len(self._writer.lines) < _MAX_LINES:
            action, *args = self._waiting.popleft()
            action(*args)
        self._unsteady = "more values than can be watched" if self._waiting else self._unsteady

    def check(self, settings: Mapping[str, tuple[Callable[[], Any], Any]]) -> Check | None:
        """`settings` has further functions to ask, each with the answer that it gave."""
        writer, unsteady = self._writer, self._unsteady
        for label, (function, answer) in settings.items():
            writer.require(f"{writer.constant(function)}() is {writer.constant(answer)}", label)
        return (lambda: unsteady) if unsteady else writer.finish()

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _step(self, held: Held, source: str, value: Any, use: Use, label: str = "", is_fresh: bool = False) -> Any:
        self.packages.add(_module_of(value).partition(".")[0])
        self._follow(found := self._writer.below(held, source, value, label, is_fresh), use)
        return found

    def _follow(self, held: Held | None, use: Use, is_loose: bool = False) -> None:
        if held is not None and self._is_new(held, use):
            self._waiting += ((self._take, held, step, rest, is_loose) for step, rest in use.steps.items())
            if use.escapes and held not in self._escaped:
                self._escaped[held] = None
                self._waiting.append((self._escape, held))

    def _loosen(self, use: Use) -> None:
        """What is read from a value of unknown origin may be read from any that has escaped."""
        if use.steps and use not in self._loose:
            self._loose[use] = Use(use.steps)
            for held in self._escaped:
                self._follow(held, self._loose[use], is_loose=True)
            for rest in use.steps.values():
                self._loosen(rest)

    def _take(self, held: Held, step: Step, rest: Use, is_loose: bool) -> None:
        value, key = held.value, step.key
        if step.kind == "attribute":
            self._attribute(held, key, rest, is_loose)
        elif type(value) is dict and type(key) in (int, str):
            source = f"{{}}[{key!r}]" if key in value else f"{{}}.get({key!r}, missing)"
            self._step(held, source, value.get(key, MISSING), rest)
        elif step.kind == "get":
            self._attribute(held, "get", rest, is_loose)
        elif type(value) in _SEQUENCES and type(key) is int and -len(value) <= key < len(value):
            self._step(held, f"{{}}[{key}]", value[key], rest)
        else:
            self._follow(held, _ESCAPING)
            self._loosen(rest)

    def _attribute(self, held: Held, name: str, rest: Use, is_loose: bool) -> None:
        value, label = held.value, f"{held.label}.{name}"
        if is_array(value) and name not in _FACTS_OF_ARRAYS and name not in getattr(value, "__dict__", ()):
            return self._follow(held, _ESCAPING)
        if type(value) in (*_SEQUENCES, dict, set) and name in _WRITERS:
            return None
        if _is_of_torch(value, "nn.Module"):
            if name in _WALKS_MODULES:
                self._step(held, "{}._modules", value._modules, _ESCAPING)
            for table in ("_modules", "_parameters", "_buffers"):  # Many times quicker than its `__getattr__`
                if name in vars(value).get(table, ()):
                    return self._step(held, f"{{}}.{table}[{name!r}]", vars(value)[table][name], rest, label)
        stored = inspect.getattr_static(value, name, MISSING)
        if self._property(held, name, stored):
            return self._loosen(rest)
        is_inherited = stored is not MISSING and name not in getattr(value, "__dict__", ())
        if is_inherited and _is_followed_function(stored) and not inspect.isclass(value):
            self._enter(self._step(held, f"{{}}.{name}.__func__", stored, Use(), label), held)
            return self._loosen(rest)
        if is_loose and (_is_stock_member(stored) if is_inherited else stored is MISSING and inspect.ismodule(value)):
            return None  # The value has escaped already. A library's `__getattr__` may import, or warn.
        try:
            found, again = getattr(value, name), getattr(value, name)
        except Exception:
            if not is_loose or (name in self._optional and not inspect.isroutine(value)):
                self._writer.require(f"not hasattr({held.variable}, {name!r})", label)
            return None
        if is_loose and found is not again and type(found) is type(value):  # As a path's parent: there is no end.
            return None
        source = f"{{}}.{name}" if name.isidentifier() else f"getattr({{}}, {name!r})"
        return self._step(held, source, found, rest, label, is_fresh=found is not again)

    def _property(self, held: Held, name: str, stored: Any) -> bool:
        """Follows the code of one, since running it may cost much, or have effects. Returns whether it is one."""
        field = "fget" if isinstance(stored, property) else "func" if type(stored) is functools.cached_property else ""
        if not field or inspect.isclass(held.value) or not _is_followed_function(getter := getattr(stored, field)):
            return False
        if field == "func":
            self._writer.require(f"{name!r} not in vars({held.variable})", f"{held.label}.{name}")
        self._enter(self._step(held, f"type({{}}).{name}.{field}", getter, Use()), held)
        return True

    def _enter(self, held: Held, instance: Held | None = None) -> None:
        """A function that may be called. With an instance, as its method."""
        if not self._is_new("enter", held, instance):
            return
        function, code = held.value, held.value.__code__
        reads, is_root = reads_of(code), function is self._function
        for position, name in enumerate(parameters_of(code)):
            use = reads.variables.get(name, Use())
            if instance is not None and position == 0:
                self._follow(instance, use)
            elif not (is_root and name in self._operands):
                self._follow(self._objects.get(name) if is_root else None, use)
                self._loosen(use)
        if not parameters_of(code):
            self._follow(instance, _ESCAPING)
        if "super" in reads.globals:
            self._bases(function, reads, instance)
        if self._is_new("code", held):
            self._writer.require(f"{held.variable}.__code__ is {self._writer.constant(code)}", held.label)
            self._captures(held, reads)
            self._globals(function.__globals__, reads)
            self.asks_identity |= reads.asks_identity
            self.compares_variables |= reads.compares_variables
            self.type_tests |= {Line(code.co_filename, line): names for line, names in reads.type_tests.items()}
            self._optional |= reads.optional
            self._loosen(reads.loose)
            if reads.is_reflective:
                self._reflect()

    def _bases(self, function: Any, reads: Reads, instance: Held | None) -> None:
        """What `super()` may lead to."""
        self._follow(instance, _ESCAPING)
        cells = dict(zip(function.__code__.co_freevars, map(_contents_of, function.__closure__ or ()), strict=True))
        owner = cells.get("__class__", object) if instance is None else type(instance.value)
        for base in owner.__mro__:
            for step in reads.loose.steps:
                if _is_followed_function(member := vars(base).get(step.key)) or isinstance(member, property):
                    self._follow(self._writer.root(member, step.key), _ESCAPING)

    def _captures(self, held: Held, reads: Reads) -> None:
        function = held.value
        for defaults in ("__defaults__", "__kwdefaults__"):
            if found := getattr(function, defaults):
                self._step(held, f"{{}}.{defaults}", found, _ESCAPING, f"a default of {held.label}")
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            if name in reads.variables and (found := _contents_of(cell)) is not MISSING:
                self._step(held, f"{{}}.__closure__[{index}].cell_contents", found, reads.variables[name], name)

    def _globals(self, scope: dict[str, Any], reads: Reads) -> None:
        held = self._writer.root(scope, "")
        for name, use in reads.globals.items():
            if name in scope:
                self._step(held, f"{{}}[{name!r}]", scope[name], use, name)
            elif name in _NEVER_REPEAT["builtins"]:
                self._unsteady = name
            elif name in _REFLECTIVE:
                self._reflect()
            elif not hasattr(builtins, name):
                self._writer.require(f"{name!r} not in {held.variable}", name)
        for name, dots in reads.imports:
            whole = importlib.util.resolve_name("." * dots + name, scope.get("__package__") or "_") if dots else name
            for each in {whole, whole.partition(".")[0]}:
                self._step(self._writer.root(sys.modules, ""), f"{{}}.get({each!r})", sys.modules.get(each), _ESCAPING)

    def _reflect(self) -> None:
        """Some code computes the names of attributes, and so may read any."""
        if not self._is_reflective:
            self._is_reflective = True
            self._waiting += ((self._everything, held) for held in self._escaped)

    def _everything(self, held: Held) -> None:
        value = held.value
        is_stock = (inspect.ismodule(value) or inspect.isclass(value)) and is_library(_module_of(value))
        if is_stock or is_array(value) or inspect.isroutine(value):
            return
        if attributes := getattr(value, "__dict__", {}):
            self._writer.require(f"len(vars({held.variable})) == {len(attributes)}", held.label)
        for name in (*attributes, *_own_names(value)):
            if isinstance(name, str) and not name.startswith("__"):
                self._attribute(held, name, _ESCAPING, is_loose=True)

    def _escape(self, held: Held) -> None:
        """All that calling the value, iterating over it or computing with it may read."""
        value = held.value
        for use in self._loose.values():
            self._follow(held, use, is_loose=True)
        if self._is_reflective:
            self._everything(held)
        if _never_repeats(value):
            self._unsteady = held.label
        elif is_array(value) or isinstance(value, bytearray | array.array):
            self._array(held)
        elif _is_followed_function(value):
            self._enter(held)
        elif inspect.ismethod(value):
            use = Use() if _is_followed_function(value.__func__) else _ESCAPING
            function, instance = (
                self._step(held, f"{{}}.{n}", getattr(value, n), use) for n in ("__func__", "__self__")
            )
            if not use.escapes:
                self._enter(function, instance)
        else:
            self._library_calls(held)
            self._items(held)
            for source, item in _wrapped_by(value).items():
                self._step(held, source, item, _ESCAPING, held.label)
            self._special_methods(held)
            if _is_of_torch(value, "nn.Module"):
                self._module_call(held)

    def _library_calls(self, held: Held) -> None:
        """The library functions that read more than their arguments."""
        value = held.value
        name = getattr(value, "__name__", "") if inspect.isroutine(value) or inspect.isclass(value) else ""
        if name in _REFLECTIVE or isinstance(value, operator.attrgetter | operator.methodcaller):
            self._reflect()
        elif name in _SETTINGS:
            self._step(held, "{}()", value(), Use())
        elif value is os.getenv:
            self._follow(self._writer.root(os.environ, "os.environ", is_kept=True), _ESCAPING)
        elif inspect.isbuiltin(value) and not isinstance(value.__self__, types.ModuleType | type | None):
            self._step(held, "{}.__self__", value.__self__, _ESCAPING)

    def _special_methods(self, held: Held) -> None:
        value = held.value
        names = {name for name in _own_names(value) if name.startswith("__")}
        if not inspect.isclass(value):
            names -= {f"__{word}__" for word in _SPECIALS_THAT_GIVE_NOTHING.split()}
        kind = value if inspect.isclass(value) else type(value)
        if "__eq__" in _own_names(value):  # It reads every field, so it counts only if there are two to compare.
            (alike := self._comparable.setdefault(kind, [])).append(held)
            for each in alike if len(alike) > 1 else ():
                self._attribute(each, "__eq__", _ESCAPING, is_loose=True)
        for name in sorted(names):
            if callable(inspect.getattr_static(value, name, None)):
                self._attribute(held, name, _ESCAPING, is_loose=True)

    def _module_call(self, held: Held) -> None:
        hooks = {name: getattr(held.value, name) for name in ("_forward_pre_hooks", "_forward_hooks")}
        if not any(hooks.values()):
            self._writer.require(f"not ({' or '.join(f'{held.variable}.{name}' for name in hooks)})", held.label)
        for name in hooks if any(hooks.values()) else ():
            self._step(held, f"{{}}.{name}", hooks[name], _ESCAPING)
        self._attribute(held, "forward", _ESCAPING, is_loose=True)

    def _array(self, held: Held) -> None:
        """The tracer refuses to read a torch tensor's data, but it cannot see another library's being read."""
        if isinstance(held.value, np.ndarray | bytearray | array.array):
            content = self._writer.constant(np.asarray(held.value).tobytes())
            self._writer.require(
                f"{self._writer.constant(np.asarray)}({held.variable}).tobytes() == {content}", held.label
            )
        elif not _is_of_torch(held.value, "Tensor"):
            self._unsteady = held.label
        for name in ("shape", "dtype"):
            self._attribute(held, name, _ESCAPING, is_loose=True)

    def _items(self, held: Held) -> None:
        value, variable, writer = held.value, held.variable, self._writer
        if not isinstance(value, (*_SEQUENCES, dict, types.MappingProxyType, set, frozenset)):
            return
        if not value:
            return writer.require(f"not {variable}", held.label)
        values = {"{}.values()": value.values()} if isinstance(value, Mapping) else {}
        for source, items in {"{}": value, **values}.items():
            if all(map(is_plain, items)):
                writer.require(f"same_items({source.format(variable)}, {writer.constant([*items])})", held.label)
                continue
            listed = held if isinstance(value, list | tuple) else self._step(held, f"[*{source}]", [*items], Use())
            writer.require(f"len({listed.variable}) == {len(items)}", held.label)
            for index, item in enumerate(items):
                self._step(listed, f"{{}}[{index}]", item, _ESCAPING, held.label)
        return None
