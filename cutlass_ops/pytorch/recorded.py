"""An activation that is given as a function, recorded with its derivative as a text that an operator can carry.

PyTorch's own autograd makes the derivative, so kinks, `detach` and an `autograd.Function` mean what they do there.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.limits import MAX_VARIANTS
from cutlass_ops.epilogues import spellings
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.checks import Check
from cutlass_ops.epilogues.functions import FUNCTIONS
from cutlass_ops.epilogues.watching import Watch

_SHAPES = ((2, 3), (7, 4099, 65537))
"""A function that does the same at both is taken not to depend on the shape."""
_AS_THEY_ARE = {*FUNCTIONS, "rsub", "clamp_min", "clamp_max", "nan_to_num"} - {"elu", "tril", "triu"}
"""The tracer has these with ATen's own arguments."""
_LIFTS = ("lift_fresh", "lift_fresh_copy")
_COPIES = ("clone", "alias", "detach", *_LIFTS)
_FILLS = {
    form.format(word): int(word == "ones")
    for word in ("zeros", "ones", "empty")
    for form in ("{}", "{}_like", "new_{}")
}
_FILLS_WITH_LAST = ("scalar_tensor", "full_like", "new_full", "full", "fill")


_of_objects: WeakIdKeyDictionary = WeakIdKeyDictionary()


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Each step is a name, arguments and keywords. Among those, `[n]` is step n's value and `[n, 0]` a dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self._held: list[Tensor] = []
        self._contents: dict[int, int] = {}
        """The step that each storage holds. No view moves an element, so all of a storage's tensors agree."""

    def add(self, result: Tensor, name: str, *args: Any, **kwargs: Any) -> Tensor:
        self.steps.append([name, [*map(self.encode, args)], {key: self.encode(each) for key, each in kwargs.items()}])
        self._held.append(result)
        self._contents[result.untyped_storage()._cdata] = len(self.steps) - 1
        return result

    def encode(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return [str(value).removeprefix("torch."), 0] if isinstance(value, torch.dtype) else value
        if value.untyped_storage()._cdata not in self._contents:
            raise EpilogueError("it uses a tensor of its own, such as a parameter")
        return [self._contents[value.untyped_storage()._cdata]]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            with self:
                value = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            return self.add(args[0], "to", value.expand_as(args[0]), args[0].dtype)
        if operator.namespace == "prim":  # A question about a tensor
            return operator(*args, **kwargs)
        if name not in _LIFTS:
            tree_map_only(Tensor, self.encode, (args, kwargs))
        if name in ("view", "view_as", "expand") and tuple(args[1]) == args[0].shape:
            return operator(*args, **kwargs)
        if name in _LIFTS and args[0].ndim == 0:
            with _disable_current_modes():
                number = args[0].item()
            return self.add(operator(*args), "constant", number, args[0].dtype)
        if name in _FILLS or name in _FILLS_WITH_LAST:
            result = operator(*args, **kwargs)
            return self.add(result, "constant", _FILLS.get(name, args[-1]), result.dtype)
        if name in (*_COPIES, "_to_copy", "convert_element_type", "copy"):
            result = operator(*args, **kwargs)
            return self.add(result, "to", args[name == "copy"], result.dtype)
        if name in _AS_THEY_ARE:
            return self.add(operator(*args, **kwargs), name, *args, **kwargs)
        with self:
            parts = decomposition_table.get(operator, operator.decompose)
            is_element_wise = torch.Tag.pointwise in operator.tags or name.endswith(("_backward", "_forward", "shrink"))
            result = (parts if is_element_wise else operator.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise EpilogueError(f"it uses `{name}`, which is not among the element-wise operations that can be fused")
        return result


def _record(function: Callable[..., Any], dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    with FakeTensorMode(allow_non_fake_inputs=True) as without_data:
        x, gradient = (torch.empty(shape, dtype=dtype, device="cpu") for _ in range(2))
    recorder = _Recorder()
    for tensor in (x.requires_grad_(), gradient):
        recorder.add(tensor, "input", dtype)
    with without_data, recorder:
        y = function(x.clone())  # It may work in place.
        if not isinstance(y, Tensor) or (y.shape, y.dtype) != (shape, dtype):
            raise EpilogueError("its result does not have the shape and the dtype of its input")
        value = recorder.encode(y)
        (derivative,) = torch.autograd.grad(y, x, gradient) if y.requires_grad else (torch.zeros_like(x),)
    return json.dumps([*value, *recorder.encode(derivative), recorder.steps], separators=(",", ":"))


class Recorded(NamedTuple):
    text: str
    check: Check | None
    """Of what the function reads beside its argument."""
    earlier: frozenset[str]


_of_builtins: dict[Any, dict[Any, Recorded]] = {}


def recorded(function: Callable[..., Any], dtype: torch.dtype) -> Recorded:
    known = (_of_objects if type(function).__weakrefoffset__ else _of_builtins).setdefault(function, {})
    last = known.get(dtype)
    change = last and last.check and last.check()
    if last and not change:
        return last
    name, watch = getattr(function, "__name__", type(function).__name__), Watch(None, {"activation": function}, ())
    try:
        # Another thread has none of the caller's modes: no autocast, `no_grad`, fake tensors or saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            text, *others = set(thread.map(functools.partial(_record, function, dtype), _SHAPES))
        if others:
            raise EpilogueError("it depends on its input's shape, or differs from call to call")
    except Exception as error:
        raise EpilogueError(f"The activation {name} cannot be fused: {error}. Apply it after the layer.") from error
    texts = frozenset((text, *(last.earlier if last else ())))
    if len(texts) > MAX_VARIANTS:
        raise EpilogueError(f"The activation {name} reads {change}, which keeps changing. Apply it after the layer.")
    known[dtype] = found = Recorded(text, watch.check({}), texts)
    return found


def is_recorded(name: str) -> bool:
    return name.startswith("[")


def replay(text: str, x: Any, gradient: Any = None) -> Any:
    """On traced values: the activation of `x` or, with that one's gradient, the gradient of `x`."""
    result, derivative, steps = json.loads(text)
    last = result if gradient is None else derivative
    values: list[Any] = []

    def decode(value: Any) -> Any:
        return value if not isinstance(value, list) else as_dtype(value[0]) if value[1:] else values[value[0]]

    for name, encoded, keywords in steps[: last + 1]:
        args = [*map(decode, encoded)]
        if name == "input":
            values.append(converted(x.recording, gradient if values and gradient is not None else x, *args))
        elif name == "constant":
            values.append(spellings.call("full_like", x, *args))
        elif name == "to" and args[0].element is args[1]:
            values.append(args[0])
        else:
            values.append(spellings.call(name, *args, **{key: decode(each) for key, each in keywords.items()}))
    for each in (x, gradient):
        getattr(each, "shape", None)  # It counts as used, even if the result does not depend on it.
    return values[last]
