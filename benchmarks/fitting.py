"""Fits the cost model to what `benchmarks.calibration` measured, and prints the constants for `families/timing.py`.

`python -m benchmarks.fitting times.jsonl`. It needs no GPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

from benchmarks.calibration import config_of, planner
from cutlass_ops.families import timing
from cutlass_ops.families.timing import FITTED, Constants, Usage

_BANDWIDTH = 4200
"""In GB/s, between an H100's and an H200's. A card's times count as if its operands were so much smaller or larger."""
_FROM_MEMORY = ("read_bytes", "tail_bytes", "written_bytes")
_MAX_ERROR = 0.02
"""Of a result. A kernel that is further off is reported, and not fitted."""
_COMMON_SHARE = 0.8
"""Of an error that all of a shape's kernels have. It changes no choice, and so is left out."""
_THROTTLING = 2e5
"""In nanoseconds. The times of longer kernels scatter, as the card keeps to its power limit."""
_INERTIA = 0.006
"""Against the root of the number of samples. It holds a constant that the samples say little about."""
_NOISE = 0.04
"""In logarithms. Larger errors count less and less."""


class Sample(NamedTuple):
    case: int
    nanoseconds: float
    usage: Usage
    reduced: tuple[float, float]
    """The bytes and the parts that a second kernel adds up."""


def samples(number: int, measured: dict[str, Any]) -> Iterator[Sample]:
    """Of the calls that are one Hopper kernel, and perhaps a reduction."""
    plan = planner((measured["suite"], tuple(measured["shape"])))
    slowness = _BANDWIDTH / measured["bandwidth"]
    for setup, microseconds, error in measured["setups"]:
        if not error < _MAX_ERROR:
            print(f"Wrong result: {measured['suite']} {measured['shape']} {setup}")
            continue
        with (
            mock.patch.object(timing, "time_of", wraps=timing.time_of) as products,
            mock.patch.object(timing, "reduce_time", wraps=timing.reduce_time) as reductions,
        ):
            launches = len(plan(config_of(measured["suite"], setup)).launches)
        if products.call_count == 1 and launches == 1 + reductions.call_count:
            usage = products.call_args[0][0]
            if usage.is_split and usage.wide.waves > 1:  # The model is never asked about these.
                continue
            usage = usage._replace(**{name: getattr(usage, name) * slowness for name in _FROM_MEMORY})
            yield Sample(number, 1000 * microseconds, usage, reductions.call_args[0] if launches > 1 else (0, 0))


def _columns(rows: Sequence[Any]) -> Any:
    """A tuple of arrays, from tuples of numbers."""
    if not isinstance(rows[0], tuple):
        return np.array(rows, dtype=float)
    columns = [_columns(column) for column in zip(*rows, strict=True)]
    return type(rows[0])(*columns) if hasattr(rows[0], "_fields") else tuple(columns)


class Fit:
    def __init__(self, every: Sequence[Sample]) -> None:
        cases, self.measured, self._usage, self._reduced = _columns(every)
        _, self._cases = np.unique(cases, return_inverse=True)
        self._groups = [np.flatnonzero(self._cases == case) for case in range(self._cases.max() + 1)]
        self._best = np.array([self.measured[group].min() for group in self._groups])
        self._weights = (self._best[self._cases] / self.measured) ** 6  # Only a fast kernel can be chosen.
        self._weights /= 1 + self._best[self._cases] / _THROTTLING

    def predicted(self, constants: Constants) -> Any:
        reducing = (self._reduced[1] > 0) * timing.reduce_time(*self._reduced, constants)
        return timing.time_of(self._usage, constants) + reducing

    def errors(self, constants: Constants) -> Any:
        return np.log(self.predicted(constants) / self.measured)

    def _residuals(self, logarithms: Any) -> Any:
        errors = self.errors(Constants(*np.exp(logarithms)))
        common = np.bincount(self._cases, errors * self._weights) / np.bincount(self._cases, self._weights)
        own = (errors - _COMMON_SHARE * common[self._cases]) * np.sqrt(self._weights)
        return np.concatenate([own, _INERTIA * len(own) ** 0.5 * (logarithms - np.log(FITTED))])

    def solve(self) -> Constants:
        start = np.log(FITTED)
        found = least_squares(
            self._residuals, start, bounds=(start - 3, start + 3), loss="soft_l1", f_scale=_NOISE, max_nfev=40
        )
        return Constants(*(float(f"{value:.3g}") for value in np.exp(found.x)))

    def regrets(self, constants: Constants) -> list[float]:
        """For each shape: the time of the kernel that it would choose, over that of the best."""
        predicted = self.predicted(constants)
        return [self.measured[group[predicted[group].argmin()]] / self.measured[group].min() for group in self._groups]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting", description=__doc__)
    parser.add_argument("times", type=Path, nargs="+")
    cases = (json.loads(line) for file in parser.parse_args().times for line in file.read_text().splitlines())
    fit = Fit([sample for number, case in enumerate(cases) for sample in samples(number, case)])
    for title, constants in (("Now", FITTED), ("Fitted", found := fit.solve())):
        error, regret = np.median(abs(fit.errors(constants))), statistics.geometric_mean(fit.regrets(constants))
        print(f"{title}: the median error is {error:.1%}, and a choice takes {regret:.3f} of the best one's time.")
    print(found)


if __name__ == "__main__":
    main()
