"""The commands and their exit codes: 0, 1 for a failure, and 2 for flags that cannot be read."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

import cutlass_ops as ops
from cutlass_ops.cli import caching, doctor, kernels


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cutlass-ops",
        description="CUTLASS kernels with a Python function fused in as the epilogue.",
        epilog="Each command has a --help of its own.",
    )
    parser.add_argument("--version", action="version", version=f"cutlass-ops {ops.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (doctor, kernels, caching):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            status = arguments.command(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `emit | head`. Python would report it again when it closes the stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ops.Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
