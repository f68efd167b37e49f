"""The state of one trace: the nodes so far, what they assume about the call, and which values share memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from cutlass_ops.arguments.dtypes import F32, DType, as_dtype
from cutlass_ops.arguments.errors import EpilogueError, Error, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Dim, Expression, Shape, as_python, evaluate, leaves
from cutlass_ops.arguments.limits import MAX_NODES, MAX_OPERATIONS
from cutlass_ops.arguments.symbolic import is_dynamic
from cutlass_ops.arguments.views import COMPLEMENTS, TensorSpec, View
from cutlass_ops.epilogues.diagnostics import Line, current_line, located
from cutlass_ops.epilogues.graph import (
    ACCUMULATOR,
    Arrange,
    Builder,
    Cat,
    Cut,
    Expand,
    Graph,
    Op,
    Requirement,
    Reshape,
    Slice,
    Span,
)
from cutlass_ops.epilogues.operations import Operation

RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)

_REPEATED = "This changes in place a value that was expanded from {right} to {left}. `clone` it first."


def is_tracing() -> bool:
    return RECORDING.get() is not None


def jit_recording(what: str) -> Recording:
    recording = RECORDING.get()
    if recording is None or recording.named_sizes is None:
        raise EpilogueError(f"{what} has a meaning only in the body of an `@ops.jit` function.")
    return recording


def dynamic_size_in(expression: Expression, operands: Mapping[str, Any]) -> Any:
    """One that the expression depends on, if there is any."""
    extents = (evaluate(leaf, operands) for leaf in leaves(expression) if isinstance(leaf, Dim))
    return next((extent for extent in extents if is_dynamic(extent)), None)


def _mentions_accumulator(size: Expression) -> bool:
    return any(isinstance(leaf, Dim) and leaf.operand == ACCUMULATOR for leaf in leaves(size))


def _extents_in(size: Expression) -> Shape:
    return size.args if isinstance(size, Arithmetic) and size.op == "broadcast" else (size,)


class Vocabulary(Protocol):
    """What each name does to traced values. spellings.py is the one."""

    def call(self, spelling: str, *args: Any, **kwargs: Any) -> Any: ...

    def attribute(self, value: Any, name: str) -> Any: ...


class Recording(Builder):
    def __init__(
        self,
        operands: Mapping[str, Any],
        vocabulary: Vocabulary,
        torch: Any = None,
        named_sizes: Mapping[str, Expression] | None = None,
    ) -> None:
        super().__init__()
        self.operands = dict(operands)
        """This call's views and numbers."""
        self.vocabulary = vocabulary
        self.torch = torch
        """The module, if the function is to see its tensors and dtypes in place of NumPy's."""
        self.named_sizes = named_sizes
        """Those of a `jit` function's annotations. Other functions have None."""
        self.lines: list[Line | None] = []
        self.requirements: dict[Requirement, None] = {}
        self.guards: dict[Expression, Any] = {}
        """What the function turned into Python values. The trace holds only while they keep them."""
        self.layouts: dict[Expression, bool] = {}
        """Whether values were contiguous. That matters only to a function that changes something in place."""
        self.settings: set[str] = set()
        """The names of the functions of torch whose answers the graph depends on."""
        self.inspected: set[str] = set()
        """Operands whose shape or type the function looked at."""
        self.tensors: dict[str, Any] = {}
        """Each tensor parameter's stand-in."""
        self.written: list[str] = []
        """The parameters that have been changed in place so far."""
        self.uses: dict[str, int] = {}
        """For each parameter, how many of those had been changed when it was last read or written."""
        self.made: dict[str, TensorSpec] = {}
        """The shape that each pointer was given."""
        self.tile: Any = None
        self.device = 0
        self.has_mutation = self.is_finished = False
        self.rebinds = False
        """Whether `x += y` means `x = x + y`."""
        self.is_differentiated = self.ignores_autocast = False
        self.gradient_objection = ""
        """Why the graph's derivative would not be PyTorch's, if it would not."""
        self.dropouts = 0
        self._operations = 0

    def start_from(self, graph: Graph) -> None:
        self.nodes, self.lines = [*graph.nodes], [*graph.lines]
        self._indices = {node: index for index, node in enumerate(graph.nodes)}

    def object_to_gradients(self, reason: str) -> None:
        self.gradient_objection = self.gradient_objection or located(reason, current_line())

    def add(self, op: Op, inputs: Sequence[int], shape: Shape, dtype: DType) -> int:
        index = super().add(op, inputs, shape, dtype)
        if index == len(self.lines):
            self.lines.append(current_line())
            self._operations += isinstance(op, Operation)
            if self._operations > MAX_OPERATIONS:
                raise EpilogueError(
                    f"The function has over {MAX_OPERATIONS} operations, which is the limit. Cut it in parts."
                )
            if index >= MAX_NODES:
                raise EpilogueError(f"The function has over {MAX_NODES} values, which is the limit. Cut it in parts.")
        return index

    def require(self, left: Expression, right: Expression, message: str, error: type[Error] = EpilogueError) -> None:
        if left != right:
            self.requirements.setdefault(Requirement(left, right, message, current_line(), error))

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Expression] = [1] * max(map(len, shapes))
        for shape in shapes:
            for index in range(-len(shape), 0):
                result[index] = self._broadcast(result[index], shape[index])
        return tuple(result)

    def _broadcast(self, a: Expression, b: Expression) -> Expression:
        if a == 1 or a == b:
            return b
        if b == 1:
            return a
        for size, other in ((a, b), (b, a)):  # Nothing may enlarge the accumulator, so its extent is the answer.
            if _mentions_accumulator(size):
                self.require_fit(other, size)
                return size
        extents = dict.fromkeys((*_extents_in(a), *_extents_in(b)))
        message = "The extents {left} and {right} do not broadcast. They must be equal, or one of them 1."
        if len(extents) > max(len(_extents_in(a)), len(_extents_in(b))):
            self.require(Arithmetic("broadcast", a, b), Arithmetic("broadcast", b, a), message, OperandError)
        return Arithmetic("broadcast", *extents)

    def require_fit(self, size: Expression, target: Expression) -> None:
        """That `size` broadcasts to `target`."""
        if size not in (1, target):
            message = "An extent of {left} does not broadcast to a shape with {right} there. It must be that, or 1."
            self.require(Arithmetic("broadcast", size, target), target, message, OperandError)

    def example(self, expression: Expression) -> Any:
        """Its value in this call, which ties the trace to nothing."""
        plain = {name: each.example() if isinstance(each, View) else each for name, each in self.operands.items()}
        return evaluate(expression, plain)

    def force(self, expression: Expression) -> Any:
        """An expression's present value. The trace is then valid for that value alone."""
        if (size := dynamic_size_in(expression, self.operands)) is not None:
            raise EpilogueError(
                f"The size {size!r} is dynamic, so it has no value to branch on or to turn into a Python number."
                " Keep it symbolic (`x.shape[-1] // 2`, `x / x.shape[-1] ** 0.5`), or give it a fixed value in the"
                " TensorSpec."
            )
        value = evaluate(expression, self.operands)
        return value if isinstance(expression, int | float) else self.guards.setdefault(expression, value)

    def assume(self, condition: Expression) -> bool:
        """Its truth in this call. Other sizes get another trace, or are refused if they are dynamic."""
        if dynamic_size_in(condition, self.operands) is None:
            return bool(self.force(condition))
        text = as_python(condition).replace("{", "{{").replace("}", "}}")
        answer = bool(self.example(condition))
        self.require(condition, answer, f"With dynamic sizes this needs {text} to be {{right}}. Fix those sizes.")
        return answer

    def are_equal(self, a: Expression, b: Expression) -> bool:
        """For a shortcut: what follows from False must hold for equal sizes too."""
        if a == b or (isinstance(a, int) and isinstance(b, int)):
            return a == b
        condition = Arithmetic("eq", a, b)
        is_free = dynamic_size_in(condition, self.operands) is not None and not self.example(condition)
        return not is_free and self.assume(condition)

    def is_packed(self, condition: Expression, is_seen: bool = False) -> bool:
        """`is_seen` says that the function gets the answer itself."""
        return (self.guards if is_seen else self.layouts).setdefault(condition, self.example(condition))

    def default_float(self) -> DType:
        """The type of a float that is made of integers, or of Python's numbers."""
        if self.torch is None:
            return F32
        self.settings.add("get_default_dtype")
        return as_dtype(self.torch.get_default_dtype())

    def autocast_type(self) -> DType | None:
        if self.torch is None or self.ignores_autocast:
            return None
        self.settings.add("is_autocast_enabled")
        if not self.torch.is_autocast_enabled():
            return None
        self.settings.add("get_autocast_dtype")
        return as_dtype(self.torch.get_autocast_dtype("cuda"))


class Step(NamedTuple):
    op: Arrange | Slice | Expand | Reshape
    shape: Shape
    """Of its result."""


Steps = tuple[Step, ...]
"""What leads from the whole of a memory to one view of it."""


def extended(steps: Steps, step: Step, rank: int) -> Steps:
    """With one more step, and with successive arrangements as one. `rank` is the memory's."""
    op, last = step.op, steps[-1].op if steps else None
    if isinstance(op, Arrange) and isinstance(last, Arrange):
        op, steps = Arrange(tuple(None if dim is None else last.dims[dim] for dim in op.dims)), steps[:-1]
    is_identity = isinstance(op, Arrange) and op.dims == tuple(range(len(steps[-1].shape) if steps else rank))
    return steps if is_identity else (*steps, Step(op, step.shape))


def plus(a: Expression, b: Expression) -> Expression:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return b if a == 0 else a if b == 0 else Arithmetic("add", a, b)


def minus(a: Expression, b: Expression) -> Expression:
    return 0 if a == b else plus(a, -b) if isinstance(b, int) else Arithmetic("sub", a, b)


def running_sums(sizes: Iterable[Expression]) -> list[Expression]:
    """From 0 to their total."""
    sums: list[Expression] = [0]
    for size in sizes:
        sums.append(plus(sums[-1], size))
    return sums


def with_size(shape: Shape, dim: int, size: Expression) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def product_of(sizes: Iterable[Expression]) -> Expression:
    factors = [size for size in sizes if size != 1] or [1]
    return functools.reduce(functools.partial(Arithmetic, "mul"), factors)


def packed_stride_sizes(shape: Shape) -> Shape:
    return tuple(product_of(shape[dim + 1 :]) for dim in range(len(shape)))


class Memory:
    """What values that would share memory have in common, so that a change in place reaches all of them."""

    def __init__(self, recording: Recording, node: int, strides: Shape | None = None, parameter: str = "") -> None:
        self._recording, self._strides, self.parameter = recording, strides, parameter
        self.shape = recording.nodes[node].shape
        self._contents = node
        self.version = 0
        self.doubles: list[Memory] = []
        """Those that on real tensors may or may not be this very memory."""
        self._is_lost = False
        self.is_detached = False
        """Whether one of its views has no gradient."""

    def note_use(self) -> None:
        if self._recording.is_differentiated and not self._recording.torch.is_grad_enabled():
            self._recording.object_to_gradients(
                "This runs under `no_grad` or in a `torch.autograd.Function`, whose gradient tracing cannot see. Write"
                " it with `detach`, as in `x + (x.round() - x).detach()`."
            )
        if self.parameter:
            self._recording.uses[self.parameter] = len(self._recording.written)

    def read(self, steps: Steps) -> int:
        if self._is_lost:
            raise EpilogueError(
                "This value was changed in place through another view of it, which cannot be fused. Write that"
                " step as `y = y + z` in place of `y += z`."
            )
        node = self._contents
        for op, shape in steps:
            node = self._viewed(node, op, shape)
        return node

    def _viewed(self, node: int, op: Op, shape: Shape) -> int:
        whole = self._recording.nodes[node]
        if isinstance(op, Slice) and isinstance(whole.op, Cat) and op.dim == whole.op.dim and op.part in whole.op.parts:
            return whole.inputs[whole.op.parts.index(op.part)]
        return self._recording.add(op, (node,), shape, whole.dtype)

    def _with_slice(self, whole: int, op: Slice, node: int) -> int:
        """`whole`, with `node` in place of this slice."""
        (_, _, shape, dtype), dim, part = self._recording.nodes[whole], op.dim, op.part
        others: dict[Cut, Expression]
        if not isinstance(part, Span):
            others = {COMPLEMENTS[part]: self._recording.nodes[node].shape[dim]}
        elif part.step == 1:
            end = plus(part.start, part.length)
            spans = Span(0, part.start), Span(end, minus(shape[dim], end))
            others = {span: span.length for span in spans if not self._recording.are_equal(span.length, 0)}
        else:
            raise EpilogueError("A slice with a step cannot be changed in place. Write `x = where(mask, new, x)`.")
        kept = (self._viewed(whole, Slice(dim, cut), with_size(shape, dim, size)) for cut, size in others.items())
        return self._recording.add(Cat(dim, (part, *others)), (node, *kept), shape, dtype)

    def write(self, steps: Steps, node: int) -> None:
        """`node` has the view's shape and type."""
        recording = self._recording
        self.note_use()
        if self.is_detached:
            recording.object_to_gradients("This changes in place a value that was detached. `clone` it first.")
        while steps:
            (op, shape), steps, before = steps[-1], steps[:-1], steps[-2].shape if len(steps) > 1 else self.shape
            if isinstance(op, Slice):
                node = self._with_slice(self.read(steps), op, node)
                continue
            if not isinstance(op, Reshape):
                added = len(shape) - len(before)
                dims = op.dims if isinstance(op, Arrange) else (*[None] * added, *range(len(before)))
                for size, dim in zip(shape, dims, strict=True):
                    recording.require(size, 1 if dim is None else before[dim], _REPEATED)
                op = Arrange(dims).inverse(len(before))
            node = recording.add(op, (node,), before, recording.nodes[node].dtype)
        self._contents, self.version, recording.has_mutation = node, self.version + 1, True
        for double in self.doubles:
            double._is_lost, double.version = True, double.version + 1
        for memory in (self, *self.doubles):
            if memory.parameter and memory.parameter not in recording.written:
                recording.written.append(memory.parameter)

    def is_packed(self, steps: Steps) -> Expression | None:
        """Whether a view is contiguous, or None if that depends on how PyTorch lays out a computed value."""
        if (strides := self._strides) is None:
            return None
        shape = self.shape
        for op, after in steps:
            if isinstance(op, Arrange):
                strides = tuple(0 if dim is None else strides[dim] for dim in op.dims)
            elif isinstance(op, Expand):
                kept = zip(strides, shape, after[len(after) - len(shape) :], strict=True)
                added = (0,) * (len(after) - len(shape))
                strides = (*added, *(Arithmetic("mul", s, Arithmetic("eq", a, b)) for s, a, b in kept))
            elif isinstance(op, Reshape):
                return None
            elif (step := op.part.step if isinstance(op.part, Span) else 1 + (op.part in ("even", "odd"))) > 1:
                strides = with_size(strides, op.dim, Arithmetic("mul", strides[op.dim], step))
            shape = after
        return Arithmetic("is_packed", *shape, *strides)
