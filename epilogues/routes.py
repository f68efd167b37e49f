"""Moving values from tokens to rows that are sorted by expert, and back. Each way is the other's derivative.

`tokens` has each row's token, and `rows` (T, k) each route's row. Both have -1 for a route that is skipped.
"""

from __future__ import annotations

from typing import Any

from cutlass_ops.epilogues.graph import Product
from cutlass_ops.epilogues.indexing import gathered, taken, with_derivative
from cutlass_ops.epilogues.values import Traced


def dispatch(x: Traced, tokens: Traced, rows: Traced) -> Traced:
    def derivative(gradient: Traced, y: Traced, x: Traced, *tables: Traced) -> Any:
        return combine(gradient, *tables), None, None

    return with_derivative(gathered(x, tokens), derivative, x, tokens, rows)


def combine(x: Traced, tokens: Traced, rows: Traced) -> Traced:
    def derivative(gradient: Traced, y: Traced, x: Traced, *tables: Traced) -> Any:
        return dispatch(gradient, *tables), None, None

    total = rows.derived(Product(combines=True), (rows.sizes[0], x.sizes[1]), x.element, [x])
    return with_derivative(total, derivative, x, tokens, rows)


def as_sorted(by_row: Traced, weights: Traced, rows: Traced) -> Traced:
    """`by_row`, which the routing kernel has made of the (T, k) weights, as a function of those."""

    def derivative(gradient: Traced, y: Traced, weights: Traced, rows: Any) -> Any:
        return taken(gradient, 0, rows).where(rows >= 0, 0.0), None

    return with_derivative(by_row, derivative, weights, rows)
