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
from cutlass_ops.epilogues import functions, products, shaping, slicing, tensors
from cutlass_ops.epilogues.applying import (
    apply,
    as_traced,
    captured,
    common_type,
    converted,
    exactly,
    recording_of,
)
from cutlass_ops.epilogues.dropout import dropout
from cutlass_ops.epilogues.evaluate import constant_value
from cutlass_ops.epilogues.indexing import INDEXING
from cutlass_ops.epilogues.normalising import NORMALISING
from cutlass_ops.epilogues.tensors import CREATORS, FACTORIES
from cutlass_ops.epilogues.values import (
    Traced,
    as_scalar,
    holds_stand_in,
    is_stand_in,
    is_traced,
    resolved,
    spelling_of,
)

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
        "amax": "numpy.max",
        "amin": "numpy.min",
        "swapaxes": "swapdims",
        "movedim": "moveaxis",
        "unsqueeze": "expand_dims",
        "tensor_split": "numpy.split",
        "cat": "concat concatenate",
        "split": "split_with_sizes",
        "expand": "broadcast_to",
        "clone": "copy numpy.positive",
        "dim": "ndimension numpy.ndim",
        "numel": "nelement numpy.size",
        "size": "numpy.shape",
    }.items()
    for alias in aliases.split()
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "a_min": "min", "a_max": "max", "k": "diagonal"}
_CHANGES_NO_DATA = frozenset(("t", "transpose", "swapaxes", "unsqueeze", "squeeze", "detach"))
_F32_UNDER_AUTOCAST = frozenset(
    ("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "square", "reciprocal", "rdiv", "rsqrt", "softplus", "sum")
)
_JOINS_ELEMENTS = """softmin group_norm batch_norm norm prod cumsum cumprod sort topk any all
    scaled_dot_product_attention"""
_MOVES_ELEMENTS = "hstack vstack flip roll tile pad scatter take diagonal"
_REMEDIES = {
    **dict.fromkeys(
        _JOINS_ELEMENTS.split(),
        "It needs many elements at once, and a kernel sees one. Apply it before the call or after it. An epilogue can"
        " return a `sum`, `mean`, `amax` or `amin` for that.",
    ),
    **dict.fromkeys(
        _MOVES_ELEMENTS.split(),
        "It moves elements to other places. Apply it to an operand before the call, or to the result after it.",
    ),
}

_READS_DATA = frozenset(
    ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__contains__")
) | {"equal", "allclose", "is_nonzero", "nonzero", "unique", "masked_select", "__dlpack__"}


def _is_device(value: Any) -> bool:
    name = value if isinstance(value, str) else str(value) if type(value).__name__ == "device" else ""
    if name.partition(":")[0] in ("cpu", "meta"):
        raise EpilogueError("A kernel's values stay on the GPU. Move the result after the call.")
    return name.startswith("cuda")


def _to(x: Traced, *targets: Any, copy: Any = False, **named: Any) -> Traced:
    if unknown := named.keys() - {"dtype", "device", "non_blocking", "memory_format"}:
        raise EpilogueError(f"A cast cannot be fused with the argument `{unknown.pop()}`. Leave it out.")
    flags = [target for target in targets if type(target) is bool]  # By position: `non_blocking`, and then `copy`.
    given = (*targets, named.get("dtype"), named.get("device"))
    wanted = [each for each in given if each is not None and type(each) is not bool and not _is_device(each)]
    result = tensors.cast(x, wanted[0]) if wanted else x
    if copy or flags[1:] == [True]:
        return shaping.clone(result, named.get("memory_format"))
    return shaping.contiguous(result, named["memory_format"]) if "memory_format" in named else result


def _item(x: Traced, advice: str = "") -> Any:
    if (value := constant_value(x.recording, x.node)) is None:
        raise EpilogueError(
            advice
            or "A traced value has no data to turn into a Python number or an array. Use the functions of"
            " torch, NumPy or cutlass_ops.epilogues in place of `math`'s, and `x.to(dtype)` to convert."
        )
    return value


def _device(x: Traced) -> Any:
    torch = x.recording.torch
    return "cuda" if torch is None else torch.device("cuda", x.recording.device)


def _size(x: Traced, dim: Any = None) -> Any:
    return x.shape if dim is None else x.shape[shaping.normal_dim(dim, x.ndim)]


def _glu(x: Traced, dim: Any = -1) -> Any:
    value, gate = slicing.halves(x, dim)
    return apply("mul", value, apply("sigmoid", gate))


def _nan_to_num(x: Traced, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.element.kind != "float":
        return shaping.clone(x)
    largest, held = float(ml_dtypes.finfo(x.element.numpy).max), x
    if x.element not in dtypes.FP8:  # What overflows its type is infinite.
        held = exactly(x.recording, x, x.element)
    y = functions.where(functions.isnan(x), 0.0 if nan is None else nan, x)
    y = functions.where(apply("eq", held, math.inf, rounds=False), largest if posinf is None else posinf, y)
    return functions.where(apply("eq", held, -math.inf, rounds=False), -largest if neginf is None else neginf, y)


def _setitem(target: Traced, index: Any, source: Any) -> None:
    if any(map(is_traced, index if isinstance(index, tuple) else [index])):
        raise EpilogueError("Assigning through a tensor of positions cannot be fused. Write `x = where(mask, new, x)`.")
    part = slicing.getitem(target, index)
    if is_traced(source) and (extra := len(source.sizes) - len(part.sizes)) > 0:  # Unlike `copy_`, it drops leading 1s.
        source = shaping.squeeze(source, tuple(range(extra)))
    tensors.assign(part, source)


def _result_type(*args: Any) -> Any:
    recording = next(arg.recording for arg in args if is_stand_in(arg))
    return converted(recording, 0, common_type(recording, *args)).dtype


_ON_TRACED: dict[str, Callable[..., Any]] = {
    "getitem": slicing.getitem,
    "setitem": _setitem,
    "copy_": tensors.assign,
    "fill_": tensors.assign,
    "zero_": lambda x: tensors.assign(x, 0),
    "permute": shaping.permute,
    "transpose": shaping.transpose,
    "swapaxes": shaping.swapaxes,
    "movedim": shaping.movedim,
    "t": shaping.numpy_transpose,
    "numpy.transpose": lambda x, axes=None: shaping.numpy_transpose(x, axes),
    "matrix_transpose": lambda x: shaping.swapaxes(x, -1, -2) if x.sizes else x,
    "unsqueeze": shaping.unsqueeze,
    "squeeze": shaping.squeeze,
    **{each.__name__: each for each in (shaping.reshape, shaping.view, shaping.flatten, shaping.unflatten)},
    "reshape_as": lambda x, other: shaping.reshape(x, as_traced(other).shape),
    "view_as": lambda x, other: shaping.view(x, as_traced(other).shape),
    "repeat_interleave": shaping.repeat_interleave,
    "expand": shaping.expand,
    "expand_as": lambda x, other: shaping.expand(x, as_traced(other).shape),
    **{each.__name__: each for each in (slicing.chunk, slicing.split, slicing.narrow, slicing.select, slicing.unbind)},
    "tensor_split": slicing.even_split,
    "repeat": slicing.repeat,
    "clone": shaping.clone,
    "contiguous": shaping.contiguous,
    "is_contiguous": shaping.is_contiguous,
    "detach": tensors.detach,
    "positive": lambda x: x,
    "glu": _glu,
    "nan_to_num": _nan_to_num,
    "dropout": dropout,
    "to": _to,
    "astype": functools.partial(_to, copy=True),
    "type": lambda x, dtype, non_blocking=False: tensors.cast(x, dtype),
    "type_as": lambda x, other: tensors.cast(x, as_traced(other)),
    "item": _item,
    "size": _size,
    "dim": lambda x: x.ndim,
    "numel": lambda x: math.prod(x.shape),
    "element_size": lambda x: tensors.read_dtype(x).bytes,
    "is_floating_point": lambda x: tensors.read_dtype(x).kind == "float",
    "is_complex": lambda x: False,
    "sum": functools.partial(tensors.reduce, "sum"),
    "amax": functools.partial(tensors.reduce, "max"),
    "amin": functools.partial(tensors.reduce, "min"),
    "mean": tensors.mean,
    **NORMALISING,
    **INDEXING,
    **{name: function for name, function in CREATORS.items() if name.startswith("new_") or name.endswith("_like")},
    **{
        name: functools.partial(tensors.cast, dtype=dtype)
        for name, dtype in {
            **{"half": dtypes.F16, "bfloat16": dtypes.BF16, "float": dtypes.F32, "double": dtypes.F64},
            **{"bool": dtypes.BOOL, "byte": dtypes.U8, "char": dtypes.I8, "short": dtypes.I16},
            **{"int": dtypes.I32, "long": dtypes.I64},
        }.items()
    },
}
"""These take a tensor first."""

_NAMES: dict[str, Callable[..., Any]] = {
    **functions.FUNCTIONS,
    **CREATORS,
    **_ON_TRACED,
    **dict.fromkeys(("matmul", "mm", "bmm"), products.matmul),
    **{function.__name__: function for function in (products.linear, products.addmm, products.conv2d)},
    **dict.fromkeys(("grouped_mm", "_grouped_mm"), products.grouped_mm),
    **dict.fromkeys(("dot", "einsum", "tensordot", "baddbmm", "mv", "inner"), products.refuse),
    "cat": slicing.cat,
    "stack": slicing.stack,
    "max": functools.partial(tensors.extremum, "max"),
    "min": functools.partial(tensors.extremum, "min"),
    "clamp_min": lambda x, min: functions.clamp(x, min=min),
    "clamp_max": lambda x, max: functions.clamp(x, max=max),
    "rsub": lambda x, other, *, alpha=None: functions.sub(other, x, alpha=alpha),
    "rdiv": lambda x, other: functions.div(other, x),
    "result_type": _result_type,
}
_PROPERTIES: dict[str, Callable[[Traced], Any]] = {
    "T": _NAMES["t"],
    "mT": _NAMES["matrix_transpose"],
    "data": _NAMES["detach"],
    "itemsize": _NAMES["element_size"],
    "device": _device,
    "is_cuda": lambda x: True,
}


def _resolve(spelling: str) -> str | None:
    for candidate in (spelling, spelling.removeprefix("numpy.").removeprefix("special_")):
        name = _ALIASES.get(candidate, candidate)
        if name in _NAMES:
            return name
    return None


def _unknown(spelling: str, *, may_be_a_typo: bool = False) -> EpilogueError:
    close = difflib.get_close_matches(spelling, _NAMES, n=1, cutoff=0.88) if may_be_a_typo else []
    remedy = _REMEDIES.get(spelling.removeprefix("numpy.")) or (
        "Write it with the operations in docs/epilogues.md, or use it outside the function. One that works element by"
        " element can be added with `cutlass_ops.epilogues.define_operation`."
    )
    return EpilogueError(f"`{spelling}` cannot be fused.{f' Did you mean `{close[0]}`?' if close else ''} {remedy}")


def _under_autocast(args: tuple[Any, ...]) -> tuple[Any, ...]:
    def widened(arg: Any) -> Any:
        is_narrow = is_traced(arg) and arg.element.kind == "float" and arg.element.bytes == 2
        return converted(arg.recording, arg, dtypes.F32) if is_narrow and arg.recording.autocast_type() else arg

    return tuple(map(widened, args))


def _check_normalising(spelling: str, x: Traced) -> None:
    if x.recording.named_sizes is None and spelling != "logsumexp":
        raise EpilogueError(
            f"`{spelling}` cannot be fused into one kernel, as it needs many elements at once. Use `@ops.jit`, which"
            " takes several. An epilogue can return a `sum`, `mean`, `amax`, `amin`, `argmax` or `logsumexp`."
        )
    if spelling.startswith("numpy.") or (x.recording.torch is None and spelling in ("var", "std")):
        raise EpilogueError(f"NumPy's `{spelling}` has other defaults than PyTorch's. Write it with `mean`.")


def call(spelling: str, *args: Any, **kwargs: Any) -> Any:
    in_place = bool(kwargs.pop("inplace", False))
    name = _resolve(spelling)
    if name is None and spelling.endswith("_") and not spelling.endswith("__"):
        name, in_place = _resolve(spelling[:-1]), True
    first = "condition" if name == "where" else "input"
    if first in kwargs and not args:
        args = (kwargs.pop(first),)
    args = tuple(map(resolved, args))
    if args and not holds_stand_in(args[:1]) and as_scalar(args[0]) is None and hasattr(args[0], "shape"):
        raise captured(args[0])  # Whichever of its methods led here.
    if name is None or spelling in ("numpy.select", "numpy.repeat"):  # These mean something else.
        raise _unknown(spelling)
    if kwargs.pop("out", None) is not None:
        raise EpilogueError(f"`{spelling}` cannot write to `out=` in a traced function. Use its result.")
    if in_place and name in _CHANGES_NO_DATA:
        raise EpilogueError(f"`{spelling}` cannot be fused. Write `x = x.{spelling[:-1]}(...)`.")
    if name in ("max", "min") and "axis" in kwargs:  # NumPy's method, which returns no indices
        name = f"a{name}"
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if "other" in kwargs and name not in ("where", "max", "min") and len(args) == 1:
        args = (*args, kwargs.pop("other"))
    if name in _ON_TRACED:
        args = (as_traced(args[0]), *args[1:])
    if name in NORMALISING:
        _check_normalising(spelling, args[0])
    function = _NAMES[name]
    if kwargs:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise EpilogueError(f"`{spelling}` cannot be fused with these arguments: {error}.") from None
    if in_place:
        target, result = as_traced(args[0]), function(*args, **kwargs)
        return target if result is target else tensors.update(target, result)
    if name in _F32_UNDER_AUTOCAST and kwargs.get("dtype") is None and recording_of(*args) is not None:
        args = _under_autocast(args)
    return function(*args, **kwargs)


def attribute(value: Traced, name: str) -> Any:
    """It never raises AttributeError, which `hasattr` would take for an answer about the real tensor."""
    if name in _PROPERTIES:
        return _PROPERTIES[name](value)
    if name == "where":  # The method has the condition second.
        return lambda condition, other: call("where", condition, value, other)
    if _resolve(name) is None and _resolve(name.removesuffix("_")) is None:
        raise _unknown(name, may_be_a_typo=True)
    return functools.partial(call, name, value)


@functools.cache
def interception(torch: Any) -> Any:
    """A class of context managers, to hold while the function runs. It also sees torch's calls without a stand-in."""

    class Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = spelling_of(function), kwargs or {}
            is_table = name in ("tensor", "as_tensor") and not (args and as_scalar(args[0]) is not None)
            if holds_stand_in((*args, *kwargs.values())) or (name in FACTORIES and not is_table):
                return call(name, *args, **kwargs)
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if (writes or name in _READS_DATA) and args and isinstance(args[0], torch.Tensor):
                raise captured(args[0])
            return function(*args, **kwargs)

    return Interception
