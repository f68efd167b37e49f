"""The commands that take a call: emit, compile, export and tune."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass_ops as ops
from cutlass_ops.cli.problem import EXAMPLES, add_flags, lowered
from cutlass_ops.compiler.cache import Cache


def _emit(flags: argparse.Namespace) -> None:
    source = lowered(flags).source
    if flags.output:
        flags.output.write_text(source, encoding="utf-8")
    else:
        print(source, end="")


def _compile(flags: argparse.Namespace) -> None:
    start, (program,) = time.monotonic(), ops.par_compile([lowered(flags)], flags.workers)
    for kernel in program.kernels:
        print(f"{kernel.name} for {kernel.arch}")
    print(f"Ready after {time.monotonic() - start:.1f} s, in {Cache.current().folder}")


def _export(flags: argparse.Namespace) -> None:
    folder = lowered(flags).export(flags.directory, flags.name, flags.target, flags.overwrite)
    print(f"Wrote {folder}. Its README.md says how to build it.")


def _tune(flags: argparse.Namespace) -> None:
    for timing in lowered(flags).tune(flags.budget):
        notes = [f"cluster {timing.tile.cluster}"] if timing.tile else []
        notes += ["swizzle {}, raster {}".format(*timing.order)] if timing.order else []
        notes += [f"width {timing.width}"] if timing.width else []
        notes += ["the default"] * timing.is_default
        print(f"{timing.microseconds:10.1f} us  {' + '.join(dict.fromkeys(timing.kernels))}  {'; '.join(notes)}")


def add_commands(commands: Any) -> None:
    def command(run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., Any]:
        parser = commands.add_parser(
            run.__name__.lstrip("_"),
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(command=run)
        add_flags(parser)
        return parser.add_argument

    add = command(_emit, "print the C++ of a call's kernels")
    add("-o", "--output", type=Path, metavar="FILE", help="write it to a file")
    add = command(_compile, "build a call's kernels into the cache, which needs no GPU")
    add("--workers", type=int, metavar="N", help="compilers at once (default: as cores and memory allow)")
    add = command(_export, "write a CMake project or a PyTorch extension")
    add("directory", help="the folder to write")
    add("--name", required=True, help="of the library and its functions")
    add("--target", choices=("cmake", "torch"), default="cmake", help="default: cmake")
    add("--overwrite", action="store_true", help="also replace files that were edited, or are not an export's")
    add = command(_tune, "time candidates on the GPU, and keep the winner")
    add("--budget", type=float, default=60, metavar="SECONDS", help="default: 60")
