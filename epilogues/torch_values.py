"""Makes traced values real `torch.Tensor`s, and sees the torch calls that no traced value takes part in.

PyTorch's C++ reads the memory of anything that passes `isinstance`, so a stand-in that only claimed to be a tensor
could crash the process. The module is handed in, since this layer does not import it.
"""

from __future__ import annotations

import functools
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.applying import captured
from cutlass_ops.epilogues.creation import FACTORIES
from cutlass_ops.epilogues.spellings import attribute, call
from cutlass_ops.epilogues.values import Traced, as_scalar, is_stand_in, spelling_of

_READS_DATA = frozenset(
    ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__contains__")
) | {"equal", "allclose", "is_nonzero", "nonzero", "unique", "masked_select", "__dlpack__"}


@functools.cache
def _tensor_class(torch: Any) -> Any:
    def dispatch(cls: type, function: Any, *_: Any, **__: Any) -> Any:
        raise EpilogueError(f"`{function}` needs a real tensor. Write it with the operations in docs/epilogues.md.")

    def rerouted(name: str) -> property:
        return property(lambda self: attribute(self, name))

    public = [name for name in dir(torch.Tensor) if not name.startswith("_") and not hasattr(Traced, name)]
    members = {"__torch_dispatch__": classmethod(dispatch), **{name: rerouted(name) for name in public}}
    return type(torch.Tensor)("Tensor", (Traced, torch.Tensor), members)


def new_tensor(torch: Any) -> Traced:
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_wrapper_subclass(_tensor_class(torch), (), device="meta")


def _holds_stand_in(values: Any) -> bool:
    return any(_holds_stand_in(value) if type(value) in (tuple, list) else is_stand_in(value) for value in values)


@functools.cache
def interception(torch: Any) -> Any:
    """A class of context managers, to hold while the function runs."""

    class Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = spelling_of(function), kwargs or {}
            is_table = name in ("tensor", "as_tensor") and not (args and as_scalar(args[0]) is not None)
            if _holds_stand_in((*args, *kwargs.values())) or (name in FACTORIES and not is_table):
                return call(name, *args, **kwargs)
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if (writes or name in _READS_DATA) and args and isinstance(args[0], torch.Tensor):
                raise captured(args[0])
            return function(*args, **kwargs)

    return Interception
