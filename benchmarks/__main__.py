"""Runs the suites, and writes results.json and chart.svg. A ratio is peer time / our time, so above 1 is ours."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

import cutlass_ops as ops
from benchmarks import (
    architectures,
    chart,
    compiling,
    experts,
    heuristics,
    host,
    measuring,
    memory,
    models,
    ourselves,
    quantized,
    results,
    training,
)
from benchmarks.conv import CONV_SUITES
from benchmarks.grouped import GROUPED_SUITES
from benchmarks.suites import SUITES, Suite


def drawn_suites(seed: int) -> dict[str, Suite]:
    products = {
        f"drawn_{layout.lower()}": replace(
            SUITES["dense"], shapes=architectures.products(layout, 60, seed), layout=layout
        )
        for layout in ("NT", "NN", "TN")
    }
    shapes = architectures.convolutions(40, seed)
    return products | {
        f"drawn_{name}": replace(CONV_SUITES[name], shapes=shapes) for name in ("conv", "dgrad", "wgrad")
    }


SHAPED = SUITES | GROUPED_SUITES | CONV_SUITES | drawn_suites(0)
OTHERS: dict[str, Callable[[], Iterable[results.Row]]] = {
    **{"heuristics": heuristics.rows, "memory": memory.rows, "models": models.rows, "first_step": models.first_steps},
    **{"layers": training.layers, "cross_entropy": training.cross_entropy, "rows": training.row_kernels},
    **{"block_scaled": quantized.block_scaled, "fp8_mlp": quantized.gated_mlp, "weights": quantized.weights},
    **{"int4_decode": quantized.decode, "moe": functools.partial(experts.layers, "MoE forward", False)},
    **{"moe_training": functools.partial(experts.layers, "MoE training", True), "moe_decode": experts.decode},
    **{"training_host": training.host_time, "host": host.rows, "compile": compiling.rows},
    "odd_vocabulary": ourselves.odd_vocabulary,
}
EVERY = (*SHAPED, *OTHERS, "tuned")


def _run(chosen: Sequence[str], file: Path, seed: int) -> None:
    shaped = {name: suite for name, suite in (SHAPED | drawn_suites(seed)).items() if name in chosen}
    with measuring.own_tuning_records():
        ops.par_compile([suite.plan.lower(**suite.specs(shape)) for suite in shaped.values() for shape in suite.shapes])
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    rows: list[results.Row] = []
    others = OTHERS | {"tuned": lambda: ourselves.tuned(drawn_suites(seed), seed)}
    for name in chosen:
        with measuring.own_tuning_records():
            for row in measuring.rows(name, shaped[name]) if name in shaped else others[name]():
                if not rows or rows[-1][:2] != row[:2]:
                    print(f"\n{row.suite}, against {row.peer_name}")
                print(row, flush=True)
                rows.append(row)
                results.write(rows, file)  # A run that is cut short keeps what it has.
    print()
    for suite in results.summary(rows)["suites"]:
        print(f"{suite['geometric_mean']:.3f}, at least {suite['least']:.3f}: {suite['name']}, against {suite['peer']}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(EVERY)} (default: all)")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the operands, and of the `drawn_` suites' shapes")
    flags = parser.parse_args(argv)
    chosen = list(dict.fromkeys(flags.suites or EVERY))
    if unknown := set(chosen) - set(EVERY):
        parser.error(f"there is no suite called {unknown.pop()}")
    if chosen != ["compile"] and not torch.cuda.is_available():
        sys.exit("Every suite but `compile` needs a GPU and a CUDA build of PyTorch.")
    if "heuristics" in chosen and not find_spec("nvMatmulHeuristics"):
        sys.exit("The suite `heuristics` needs `pip install nvidia-matmul-heuristics`.")

    print(", ".join(f"{name}: {value}" for name, value in results.machine().items() if value))
    flags.output.mkdir(parents=True, exist_ok=True)
    _run(chosen, file := flags.output / "results.json", flags.seed)
    if not find_spec("matplotlib"):
        sys.exit(f"Wrote {file}. For its chart, install matplotlib and run `python -m benchmarks.chart`.")
    chart.draw(file, flags.output / "chart.svg")
    print(f"Wrote {file} and chart.svg beside it.")


if __name__ == "__main__":
    main()
