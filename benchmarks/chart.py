"""Draws a results file: `python -m benchmarks.chart results.json chart.svg`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks.results import FORMAT_VERSION


def draw(results: Path, picture: Path) -> None:
    """A bar for each suite's geometric mean, and a dot for each of its cases, so that losses show."""
    from matplotlib.figure import Figure  # The machine that measures need not have it.
    from matplotlib.ticker import FixedLocator

    report = json.loads(results.read_text())
    if report["version"] != FORMAT_VERSION:
        sys.exit(f"{results} has format {report['version']}, and this release reads {FORMAT_VERSION}.")
    suites, machine = report["suites"][::-1], report["machine"]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(suites)), layout="constrained")
    axes = figure.subplots()
    for place, suite in enumerate(suites):
        mean, ratios = suite["geometric_mean"], [case["ratio"] for case in suite["cases"]]
        axes.barh(place, mean - 1, left=1, color="#4c9f70" if mean >= 1 else "#d1603d")
        axes.plot(ratios, [place] * len(ratios), ".", color="#222222", markersize=4)
    labels = [f"{suite['name']}, against {suite['peer']}: {suite['geometric_mean']:.2f}" for suite in suites]
    axes.set_yticks(range(len(suites)), labels)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(FixedLocator((0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8, 16)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Peer time / our time")
    figure.suptitle(f"{machine['card'] or 'No GPU'}, PyTorch {machine['PyTorch']}")
    figure.savefig(picture)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(*map(Path, sys.argv[1:]))
