"""The state of one trace: the nodes so far, their kinds, and what was assumed about sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass_ops.arguments.dtypes import DType, Kind
from cutlass_ops.arguments.errors import EpilogueError, Error
from cutlass_ops.arguments.limits import MOST_COPIED_NODES, MOST_NODES
from cutlass_ops.arguments.views import Dynamic
from cutlass_ops.epilogues.diagnostics import current_line
from cutlass_ops.epilogues.graph import (
    Access,
    Builder,
    Cast,
    Constant,
    Measure,
    Node,
    Number,
    Op,
    Requirement,
    reachable,
)
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.sizes import Shapes, SizeExpression, dims_in, evaluate_size

_KINDS: tuple[Kind, ...] = ("bool", "int", "float")
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float}
_SAME_IN_FLOATS = frozenset(OPERATIONS[name] for name in ("add", "sub", "mul", "neg"))
_UNLIKE_TENSORS: dict[Operation, Kind] = {
    OPERATIONS["add"]: "int",  # True + True is 2
    OPERATIONS["bitwise_not"]: "int",  # ~True is -2
    OPERATIONS["pow"]: "float",  # 2 ** -1 is 0.5
}
"""Where Python's bools and ints give a wider kind than tensors of them do."""
_ON_BOOLS = {
    "add": "logical_or",
    "maximum": "logical_or",
    "mul": "logical_and",
    "minimum": "logical_and",
    "bitwise_not": "logical_not",
}


def kind_of_number(value: bool | int | float) -> Kind:
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"


class Recorder(Builder):
    def __init__(self, shapes: Shapes, real: DType, torch: Any = None, axes: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self._copies, self._is_copying = 0, False
        self.shapes = shapes
        self.real = real
        """The type of float arithmetic, as far as the operands tell."""
        self.torch = torch
        """The module, if values are to give their types as torch's own objects."""
        self.axes = axes
        """As in `Graph`."""
        self.requirements: list[Requirement] = []
        self.guards: dict[SizeExpression, int] = {}
        self.inspected: set[str] = set()
        """Operands whose shape or type the function looked at."""
        self.finished = False
        self.python_numbers: set[int] = set()
        """Nodes that would be plain numbers if the function ran on real tensors."""
        self._either_kind: set[int] = set()
        """Python numbers, and their sums and products: nodes that mean the same as ints and as floats."""

    def constant(self, value: bool | int | float) -> int:
        if isinstance(value, int) and not -(2**63) < value < 2**63:
            value = float(value)
        return self.number(Constant(repr(value)), kind_of_number(value))

    def number(self, op: Constant | Number | Measure, kind: Kind) -> int:
        index = self.add(op, (), kind)
        self._either_kind.add(index)
        return index

    def add(self, op: Op, inputs: Sequence[int], kind: Kind) -> int:
        index = super().add(op, inputs, kind)
        if not self._is_copying and index - self._copies >= MOST_NODES:
            raise EpilogueError(f"The function has over {MOST_NODES} operations, which is the limit. Cut it in parts.")
        if not isinstance(op, Access) and self.python_numbers.issuperset(inputs):
            self.python_numbers.add(index)
        return index

    def rewrite(self, root: int, key: object, change: Callable[[Node], Node]) -> int:
        before, self._is_copying = len(self.nodes), True
        try:
            index = super().rewrite(root, key, change)
        finally:
            self._copies, self._is_copying = self._copies + len(self.nodes) - before, False
        if self._copies > MOST_COPIED_NODES:
            raise EpilogueError(
                f"The function's slices and transposes repeat over {MOST_COPIED_NODES} operations, which is the limit."
                " Apply them earlier, or cut the function in parts."
            )
        return index

    def known_value(self, root: int) -> bool | int | float | None:
        """The value of arithmetic on sizes and constants alone, which forces those sizes."""
        order = reachable(self.nodes, [root]) if root in self.python_numbers else []
        if not order or any(isinstance(self.nodes[index].op, Number | Cast) for index in order):
            return None
        values: dict[int, Any] = {}
        for index in order:
            op, inputs, kind = self.nodes[index]
            if isinstance(op, Operation):
                values[index] = _PYTHON_TYPES[kind](op.numpy(*(values[i] for i in inputs)))
            elif isinstance(op, Measure | Constant):
                values[index] = _PYTHON_TYPES[kind](self.force(op.size) if isinstance(op, Measure) else op.value)
        return values[root]

    def convert(self, index: int, kind: Kind) -> int:
        op, _, have = self.nodes[index]
        if have == kind:
            return index
        if isinstance(op, Constant):
            return self.constant(_PYTHON_TYPES[kind](op.value))
        if kind == "int" and isinstance(op, Number):
            return self.number(op, kind)
        if kind == "float" and index in self._either_kind:
            # Taking the numbers as floats from the start lets `scale=2` and `scale=2.5` share a kernel.
            return self.rewrite(index, "as floats", _as_float)
        return super().convert(index, kind)

    def operate(self, operation: Operation, inputs: Sequence[int]) -> int:
        """Adds an operation, after bringing its inputs to the kinds that it takes."""
        typing = operation.typing
        values = inputs[1:] if typing == "select" else inputs
        kind = max((self.nodes[i].kind for i in values), key=_KINDS.index)
        if operation in _UNLIKE_TENSORS and kind != "float" and self.python_numbers.issuperset(inputs):
            kind = _UNLIKE_TENSORS[operation]
        if kind == "bool" and OPERATIONS.get(operation.name) is operation and operation.name in _ON_BOOLS:
            return self.operate(OPERATIONS[_ON_BOOLS[operation.name]], inputs)
        if typing == "bits" and kind == "float":
            raise EpilogueError(
                f"`{operation.symbol}` needs bools or integers, but got a float. Put each comparison in"
                " parentheses, as in `(x > 0) & (x < 1)`."
            )
        if typing == "float":
            kind = "float"
        elif typing == "logic":
            kind = "bool"
        elif kind == "bool" and (typing == "number" or operation.symbol in ("<<", ">>")):
            kind = "int"
        converted = [self.convert(i, kind) for i in values]
        if typing == "select":
            converted.insert(0, self.convert(inputs[0], "bool"))
        index = self.add(operation, converted, "bool" if typing == "compare" else kind)
        if operation in _SAME_IN_FLOATS and self._either_kind.issuperset(converted):
            self._either_kind.add(index)
        return index

    def multiply(self, spelling: str, *args: Any, **kwargs: Any) -> Any:
        """A matrix product or a convolution."""
        raise EpilogueError(
            "An epilogue works element by element, so it cannot hold a second product. Use a second plan."
        )

    def assign(self, target: Any, value: Any) -> None:
        """`target[...] = value`, where a `target` of None is only a part of a value."""
        raise EpilogueError("Assigning to part of a value cannot be fused. Write `x = where(mask, new, x)`.")

    def require(
        self, left: SizeExpression, right: SizeExpression, message: str, error: type[Error] = EpilogueError
    ) -> None:
        if left != right:
            self.requirements.append(Requirement(left, right, message, current_line(), error))

    def force(self, size: SizeExpression) -> int:
        """A size's present value. The trace is then valid for that value alone."""
        for dim in dims_in(size):
            extent = self.shapes[dim.operand][dim.index]
            if isinstance(extent, Dynamic):
                raise EpilogueError(
                    f"The size {extent.name!r} is dynamic, so it has no value to branch on or to turn into a"
                    " Python number. Keep it symbolic (`x.shape[-1] // 2`, `x / x.shape[-1] ** 0.5`), or give"
                    " it a fixed value in the TensorSpec."
                )
        return self.guards.setdefault(size, evaluate_size(size, self.shapes))


def _as_float(node: Node) -> Node:
    op = Constant(repr(float(node.op.value))) if isinstance(node.op, Constant) else node.op
    return Node(op, node.inputs, "float")
