"""A gated epilogue as two plain products, for the kernels that cannot pair columns."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.planning.fusion import Product, storing_accumulator
from cutlass_ops.planning.problem import GemmProblem


def member(problem: GemmProblem, index: int) -> View:
    """The rows of B that make one member of each pair."""
    assert problem.fusion.pairing is not None
    return problem.b.part(-2, PARTS[problem.fusion.pairing][index])


def unpaired(problem: GemmProblem, left: View | Product, right: View) -> GemmProblem:
    """The product with B's first members, whose epilogue finds the pairs where it is told to."""
    origins: dict[object, View | Product] = {"left": left, "right": right}
    sources = (replace(s, origin=origins[s.origin]) if isinstance(s.origin, str) else s for s in problem.fusion.sources)
    fusion = replace(problem.fusion, sources=tuple(sources), pairing=None)
    return replace(problem, b=member(problem, 0), fusion=fusion)


def in_two(problem: GemmProblem, seconds: View) -> tuple[GemmProblem, GemmProblem]:
    """The first product leaves the second members in `seconds`, and the other reads them as an operand."""
    first = replace(problem, b=member(problem, 1), fusion=storing_accumulator(seconds))
    return first, unpaired(problem, "accumulator", seconds)
