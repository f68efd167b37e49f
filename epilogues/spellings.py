"""What each name of a torch function, a NumPy function or a tensor method does to traced values."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from cutlass_ops.arguments import dtypes
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues import functions, results, shaping
from cutlass_ops.epilogues.applying import apply, as_traced
from cutlass_ops.epilogues.sizes import Arithmetic
from cutlass_ops.epilogues.values import Reduced, Symbolic, Traced, UnknownName, size_expression


def _to(
    x: Any, *targets: Any, dtype: Any = None, device: Any = None, copy: Any = None, non_blocking: Any = None
) -> Any:
    wanted = [t for t in (*targets, dtype) if t is not None and not (isinstance(t, str) and t == "cuda")]
    result = results.cast(x, wanted[0]) if wanted else x
    return _clone(result) if copy and isinstance(result, Traced) else result


def _clone(x: Traced) -> Traced:
    return Traced(x.recorder, x.node, x.sizes, x.stored)


def _full_like(x: Traced, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Traced:
    value = as_traced(fill_value, x.recorder)
    if dtype is None:
        return Traced(x.recorder, x.recorder.convert(value.node, x.kind), x.sizes, x.stored)
    return results.cast(Traced(x.recorder, value.node, x.sizes), dtype)


def _arange(*bounds: Any, dtype: Any = None, device: Any = None) -> Traced:
    like = next(bound for bound in bounds if isinstance(bound, Symbolic))
    start, stop = (0, *bounds) if len(bounds) == 1 else bounds[:2]
    first, end = size_expression(start), size_expression(stop)
    if len(bounds) > 2 or first is None or end is None:
        raise EpilogueError("`arange` can be fused only over sizes and without a step, as in `arange(x.shape[-1])`.")
    positions = functions.counting(like, end if first == 0 else Arithmetic("-", end, first))
    positions = positions if first == 0 else apply("add", positions, start)
    return positions if dtype is None else results.cast(positions, dtype)


def _size(x: Traced, dim: Any = None) -> Any:
    return x.shape if dim is None else x.shape[shaping.normal_dim(dim, x.ndim)]


def _glu(x: Traced, dim: Any = -1) -> Any:
    value, gate = shaping.chunk(x, 2, dim)
    return apply("mul", value, apply("sigmoid", gate))


def _nan_to_num(x: Traced, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = float(ml_dtypes.finfo(x.element.numpy).max) if x.kind == "float" else 0
    y = functions.where(functions.isnan(x), 0.0 if nan is None else nan, x)
    y = functions.where(apply("eq", x, math.inf), largest if posinf is None else posinf, y)
    return functions.where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, y)


def _product(spelling: str, *args: Any, **kwargs: Any) -> Any:
    recorder = next(arg.recorder for arg in (*args, *kwargs.values()) if isinstance(arg, Symbolic))
    return recorder.multiply(spelling, *args, **kwargs)


def _copy_into(target: Traced, source: Any, non_blocking: Any = None) -> Traced:
    target[...] = source
    return target


def _swapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(other, x)


_ON_TRACED: dict[str, Callable[..., Any]] = {
    "getitem": shaping.getitem,
    "permute": shaping.permute,
    "transpose": shaping.transpose,
    "swapaxes": shaping.swapaxes,
    "movedim": shaping.movedim,
    "t": shaping.numpy_transpose,
    "numpy.transpose": shaping.numpy_transpose,
    "matrix_transpose": lambda x: shaping.swapaxes(x, -1, -2),
    "unsqueeze": shaping.unsqueeze,
    "squeeze": shaping.squeeze,
    "reshape": shaping.reshape,
    "view_as": lambda x, other: shaping.reshape(x, as_traced(other).shape),
    "expand": shaping.expand,
    "expand_as": lambda x, other: shaping.expand(x, as_traced(other).shape),
    "chunk": shaping.chunk,
    "split": shaping.split,
    "numpy.split": shaping.chunk,
    "glu": _glu,
    "clone": _clone,
    "contiguous": lambda x: x,
    "size": _size,
    "dim": lambda x: x.ndim,
    "numel": lambda x: math.prod(x.shape),
    "is_floating_point": lambda x: x.kind == "float",
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None, device=None: _full_like(x, 0, dtype),
    "empty_like": lambda x, dtype=None, device=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None, device=None: _full_like(x, 1, dtype),
    "nan_to_num": _nan_to_num,
}
"""These take a tensor first, and never a reduction."""

_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "dot", "linear", "einsum", "conv2d")

_CASTS = {
    "half": dtypes.F16,
    "bfloat16": dtypes.BF16,
    "float": dtypes.F32,
    "double": dtypes.F64,
    "bool": dtypes.BOOL,
    "byte": dtypes.U8,
    "char": dtypes.I8,
    "short": dtypes.I16,
    "int": dtypes.I32,
    "long": dtypes.I64,
}

_NAMES: dict[str, Callable[..., Any]] = {
    **functions.FUNCTIONS,
    **_ON_TRACED,
    **{name: functools.partial(results.cast, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "astype": functools.partial(_to, copy=True),
    "sum": functools.partial(results.reduce, "sum"),
    "amax": functools.partial(results.reduce, "max"),
    "amin": functools.partial(results.reduce, "min"),
    "mean": results.mean,
    "max": functools.partial(results.extremum, "max"),
    "min": functools.partial(results.extremum, "min"),
    "arange": _arange,
    **{name: functools.partial(_product, name) for name in _PRODUCTS},
    "copy_": _copy_into,
    "clamp_min": lambda x, min: functions.clamp(x, min=min),
    "clamp_max": lambda x, max: functions.clamp(x, max=max),
    "rsub": _swapped(functions.sub),
    "log10": lambda x: apply("mul", apply("log2", x), math.log10(2)),
}

_ALIASES = {
    alias: name
    for name, aliases in {
        "sub": "subtract",
        "mul": "multiply",
        "div": "divide true_divide",
        "pow": "power",
        "neg": "negative",
        "abs": "absolute fabs",
        "sign": "sgn",
        "round": "rint around",
        "trunc": "fix",
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
        "eq": "numpy.equal",
        "ne": "not_equal",
        "bitwise_not": "invert",
        "bitwise_left_shift": "left_shift",
        "bitwise_right_shift": "right_shift",
        "clamp": "clip",
        "sigmoid": "expit",
        "threshold": "_threshold",
        "to": "type type_as",
        "amax": "numpy.max",
        "amin": "numpy.min",
        "swapaxes": "swapdims",
        "movedim": "moveaxis",
        "unsqueeze": "expand_dims",
        "reshape": "view",
        "chunk": "tensor_split",
        "expand": "broadcast_to",
        "clone": "copy positive",
        "contiguous": "detach",
    }.items()
    for alias in aliases.split()
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "a_min": "min", "a_max": "max", "k": "diagonal"}
_PROPERTIES = {"T": "t", "mT": "matrix_transpose"}


def _resolve(spelling: str) -> str | None:
    for candidate in (spelling, spelling.removeprefix("numpy.").removeprefix("special_")):
        name = _ALIASES.get(candidate, candidate)
        if name in _NAMES:
            return name
    return None


def _unknown(spelling: str, *, may_be_a_typo: bool = False) -> UnknownName:
    close = difflib.get_close_matches(spelling, _NAMES, n=1, cutoff=0.88) if may_be_a_typo else []
    return UnknownName(
        f"`{spelling}` cannot be fused into an epilogue.{f' Did you mean `{close[0]}`?' if close else ''} Write it"
        " with the operations in docs/epilogues.md, or add it with `cutlass_ops.epilogues.define_operation`."
    )


def call(spelling: str, *args: Any, **kwargs: Any) -> Any:
    in_place = bool(kwargs.pop("inplace", False))
    name = _resolve(spelling)
    if name is None and spelling.endswith("_") and not spelling.startswith("_"):
        name, in_place = _resolve(spelling[:-1]), True
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    if args and not isinstance(args[0], Symbolic) and hasattr(args[0], "shape"):
        recorder = next((a.recorder for a in (*args, *kwargs.values()) if isinstance(a, Symbolic)), None)
        as_traced(args[0], recorder)  # Refuses a captured tensor, whichever of its methods led here.
    if name is None:
        raise _unknown(spelling)
    if kwargs.pop("out", None) is not None:
        raise EpilogueError(f"`{spelling}` cannot write to `out=` inside an epilogue. Use its result.")
    if name in ("max", "min") and "axis" in kwargs:  # NumPy's method, which returns no indices
        name = f"a{name}"
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if "other" in kwargs and name not in ("where", "max", "min") and len(args) == 1:
        args = (*args, kwargs.pop("other"))
    if name in _ON_TRACED:
        args = (as_traced(args[0]), *args[1:])
    function = _NAMES[name]
    if kwargs:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise EpilogueError(f"`{spelling}` cannot be fused with these arguments: {error}.") from None
    result = function(*args, **kwargs)
    return as_traced(args[0]).become(result) if in_place else result


def method(value: Symbolic, name: str) -> Any:
    if name in _PROPERTIES:
        return call(_PROPERTIES[name], value)
    if name == "where":  # The method has the condition second.
        return lambda condition, other: call("where", condition, value, other)
    if _resolve(name.removesuffix("_")) is None:
        if isinstance(value, Reduced):
            try:
                as_traced(value)
            except EpilogueError as error:
                raise UnknownName(str(error)) from None
        raise _unknown(name, may_be_a_typo=True)
    return functools.partial(call, name, value)
