"""A gated epilogue as two plain products, for the kernels that cannot pair columns."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.planning.fusion import Product, storing_accumulator
from cutlass_ops.planning.problem import GemmProblem


def branch(problem: GemmProblem, index: int) -> View:
    """The rows of B that make one branch of each pair."""
    assert problem.fusion.pairing is not None
    if problem.second_b:
        return (problem.b, problem.second_b)[index]
    return problem.b.part(-2, PARTS[problem.fusion.pairing][index])


def in_halves(problem: GemmProblem) -> GemmProblem:
    """With each branch as a matrix of its own."""
    return replace(problem, b=branch(problem, 0), second_b=branch(problem, 1))


def unpaired(problem: GemmProblem, left: View | Product, right: View) -> GemmProblem:
    """The product with B's first branches, whose epilogue finds the pairs where it is told to."""
    origins: dict[object, View | Product] = {"left": left, "right": right}
    inputs = (s._replace(origin=origins[s.origin]) if isinstance(s.origin, str) else s for s in problem.fusion.inputs)
    fusion = replace(problem.fusion, inputs=tuple(inputs), pairing=None)
    return replace(problem, b=branch(problem, 0), second_b=None, fusion=fusion)


def in_two(problem: GemmProblem, seconds: View) -> tuple[GemmProblem, GemmProblem]:
    """The first product leaves the second branches in `seconds`, and the other reads them as an operand."""
    first = replace(problem, b=branch(problem, 1), second_b=None, fusion=storing_accumulator(seconds))
    return first, unpaired(problem, "accumulator", seconds)
