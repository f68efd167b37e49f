"""Suites whose peer is this library: on a friendlier shape, and after tuning."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Mapping
from functools import partial
from unittest import mock

from benchmarks.layers import Shape
from benchmarks.measuring import check
from benchmarks.results import Row
from benchmarks.suites import SUITES, Suite
from benchmarks.timing import Operands, microseconds, rotating

ODD_VOCABULARIES = tuple(
    (m, n, k) for n, k in ((50257, 768), (50257, 2048), (30522, 1024), (51865, 1280)) for m in (8, 512, 4096)
)
_TUNED, _MAX_TUNED_ELEMENTS = 5, 2**24
"""Shapes of each suite, and their largest matrix. Tuning draws its operands on the host."""


def odd_vocabulary() -> Iterator[Row]:
    suite = SUITES["dense"]
    contenders = {"ours": lambda even, **odd: suite.plan.run(**odd), "peer": lambda even, **_: suite.plan.run(**even)}
    for m, n, k in ODD_VOCABULARIES:

        def both(m: int = m, n: int = n, k: int = k) -> Operands:
            return {**suite.operands((m, n, k)), "even": suite.operands((m, -(-n // 64) * 64, k))}

        calls = rotating(both)
        check(suite, {name: calls[0][name] for name in "ABD"})
        times = microseconds(contenders, calls)
        yield Row("odd_vocabulary", "ours at the next multiple of 64", f"{m}x{n}x{k}", times["ours"], times["peer"])


def tuned_cases(suites: Mapping[str, Suite], seed: int) -> Iterator[tuple[str, Shape]]:
    for name in ("drawn_nt", "drawn_nn", "drawn_tn"):
        small = [(m, n, k) for m, n, k in suites[name].shapes if max(m * n, m * k, n * k) <= _MAX_TUNED_ELEMENTS]
        yield from ((name, shape) for shape in random.Random(seed).sample(small, _TUNED))


def tuned(suites: Mapping[str, Suite], seed: int) -> Iterator[Row]:
    """Both are timed again. By `tune`'s own times the winner, as the least of many, looks better than it is."""
    for name, shape in tuned_cases(suites, seed):
        suite, untuned = suites[name], copy.copy(suites[name].plan)
        timings, calls = suite.plan.lower(**suite.specs(shape)).tune(), rotating(partial(suite.operands, shape))
        with mock.patch.object(untuned, "_tuned", return_value=None):
            times = microseconds({"ours": untuned.run, "peer": suite.plan.run}, calls)
        own = timings[0].microseconds / next(each for each in timings if each.is_default).microseconds
        case, note = "x".join(map(str, shape)), f"{' + '.join(timings[0].kernels)}, {own:.3f} by tune's own times"
        yield Row("tuned", "what tune finds", f"{suite.layout} {case}", times["ours"], times["peer"], note=note)
