"""The commands that take a call from their flags: emit, compile, export and tune."""

from __future__ import annotations

import argparse
import inspect
import re
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.views import dense
from cutlass_ops.compiler.cache import Cache

_EXAMPLES = """\
sizes are numbers, or names for those that are only known at run time. For example:
  -m M -n 4096 -k 1024 --dtype bf16 --activation gelu --operand bias=bf16[4096]
  -m 512 -n 8192 -k 2048 --epilogue mlp.py:swiglu
  --plan grouped --operand A=f16[T,512] --operand B=f16[8,512,256] --operand offsets=int32[8]
  --plan fprop --operand A=f16[N,56,56,64] --operand B=f16[64,3,3,64] --padding 1
  --plan elementwise --epilogue ops.py:scale --operand x=f32[M,1024] --operand s=0.5"""
_CONVOLUTIONS = ("fprop", "dgrad", "wgrad")
_WINDOW = ("stride", "padding", "dilation", "groups", "output_shape")


def _size(text: str) -> int | str:
    if not re.fullmatch(r"\d+|[A-Za-z_]\w*", text := text.strip(), re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a size nor a name")
    return int(text) if text.isdigit() else text


def _sizes(text: str) -> list[int | str]:
    return [_size(each) for each in re.split(r",|(?<=\d)x(?=\d)", text) if text.strip()]


def _tensor(name: str, dtype: str, shape: list[int | str], is_column_major: bool) -> ops.TensorSpec:
    spec = ops.TensorSpec(shape, dtype)
    if not is_column_major or len(shape) < 2:
        return spec
    if len(shape) == 2:
        return ops.TensorSpec(shape, dtype, (1, shape[0]))
    if any(isinstance(size, str) for size in shape[1:]):
        raise ops.OperandError(f"{name} is a column-major batch, so only its first size can be a name.")
    order = [*range(len(shape) - 2), len(shape), len(shape) - 1]
    return ops.TensorSpec(shape, dtype, dense(name, spec.dtype, [1, *shape[1:]], order).strides)  # type: ignore[list-item]


def _operand(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        if found := re.fullmatch(r"(\w+)\[(.*)\](?::(row|column))?", value):
            return name, _tensor(name, found[1], _sizes(found[2]), found[3] == "column")
        return name, int(value) if re.fullmatch(r"-?\d+", value) else float(value)
    except ops.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=DTYPE[SIZES] nor NAME=NUMBER") from None


def _with_numbers(text: str) -> tuple[Any, ...]:
    """As in "leaky_relu:0.1" and "parallel:4"."""
    return tuple(int(p) if p.isdigit() else float(p) if re.match(r"[-\d.]", p) else p for p in text.split(":"))


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the call").add_argument
    add(
        "--plan",
        choices=("gemm", "grouped", *_CONVOLUTIONS, "reduce", "elementwise"),
        default="gemm",
        help="default: gemm",
    )
    for letter, meaning in (("m", "rows of A"), ("n", "columns of B"), ("k", "columns of A and rows of B")):
        add(f"-{letter}", type=_size, help=f"a GEMM's {meaning}")
    add("--batch", type=_size, metavar="B", help="a GEMM's number of products")
    add("--dtype", default="bf16", help="of a GEMM's A and B (default: bf16)")
    add("--layout", type=str.upper, choices=("NT", "NN", "TN", "TT"), default="NT",
        help="of a GEMM's A and B, where N is row-major and T column-major (default: NT, as for x @ w.T)")  # fmt: skip
    add("--operand", type=_operand, action="append", default=[], metavar="NAME=VALUE",
        help="any argument of `run`: a number, DTYPE[SIZES] or DTYPE[SIZES]:column; may be repeated")  # fmt: skip
    add("--epilogue", metavar="FILE.py:FUNCTION", help="the function to fuse; the file is run to find it")
    add("--activation", type=_with_numbers, help="in place of an epilogue, such as gelu or leaky_relu:0.1")
    add("--out-dtype", metavar="DTYPE", help="of D")
    add = parser.add_argument_group("convolutions, whose tensors are NHWC and KRSC").add_argument
    for name in _WINDOW:
        add(
            f"--{name.replace('_', '-')}", type=_sizes, metavar="N" if name == "groups" else "N,...", help="as in `run`"
        )
    add = parser.add_argument_group("the kernel, which the library chooses by default").add_argument
    add("--arch", help="such as sm_80 (default: sm_90a)")
    add("--api", type=int, choices=(2, 3), help="the CUTLASS generation")
    add("--tile", type=_sizes, metavar="MxNxK", help="such as 128x128x64")
    add("--cluster", type=_sizes, metavar="MxN", help="of the tile")
    add("--stages", type=int, help="of the tile")
    add("--schedule", choices=("pingpong", "cooperative"), help="of the tile")
    add("--scheduler", choices=("auto", "data_parallel", "stream_k"), help="how K may be split")
    add("--split-k", type=_with_numbers, metavar="[parallel:]N", help="split K in N parts")
    add("--allow-tf32", action="store_true", default=None, help="round f32 operands to tf32")
    add("--fast-accum", action="store_true", default=None, help="sum fp8 products in less precision")


def _function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    if not file or not Path(file).is_file():
        raise ops.EpilogueError(f"--epilogue is {reference!r}, but must name a file that exists, as in mlp.py:swiglu.")
    sys.path.insert(0, str(Path(file).resolve().parent))  # As for a script, which may import its neighbours.
    try:
        found = runpy.run_path(file)
    except (Exception, SystemExit) as error:
        raise ops.EpilogueError(f"Running {file} failed with {type(error).__name__}: {error}") from None
    if not callable(found.get(name)):
        names = ", ".join(key for key, value in found.items() if inspect.isfunction(value)) or "none"
        raise ops.EpilogueError(f"{file} has no function {name!r}. Its functions: {names}.")
    return found[name]


def _factors(flags: argparse.Namespace) -> dict[str, ops.TensorSpec]:
    sizes = flags.m, flags.n, flags.k, flags.batch
    if all(size is None for size in sizes):
        return {}
    if None in sizes[:3] or flags.plan != "gemm":
        raise ops.OperandError("-m, -n and -k describe a GEMM, and go together. Other plans take --operand.")
    batch = [] if flags.batch is None else [flags.batch]
    shapes = {"A": [*batch, flags.m, flags.k], "B": [*batch, flags.k, flags.n]}
    return {
        name: _tensor(name, flags.dtype, shapes[name], letter == "T")
        for name, letter in zip(shapes, flags.layout, strict=True)
    }


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    names = ("arch", "api", "scheduler", "allow_tf32", "fast_accum", "activation", "split_k")
    options = {name: getattr(flags, name) for name in names} | {"element_D": flags.out_dtype}
    if flags.split_k and len(flags.split_k) == 1:
        options["split_k"] = flags.split_k[0]
    if flags.tile or flags.cluster or flags.stages or flags.schedule:
        if len(flags.tile or ()) != 3:
            raise ops.OperandError(
                "--tile needs three sizes, as in 128x128x64. --cluster, --stages and --schedule need it."
            )
        m, n, k = flags.tile
        options["tile"] = ops.Tile(m, n, k, flags.stages, flags.cluster or (1, 1), flags.schedule)
    return {name: value for name, value in options.items() if value is not None}


def _lowered(flags: argparse.Namespace) -> ops.Program:
    operands, options = _factors(flags) | dict(flags.operand), _options(flags)
    function = _function(flags.epilogue) if flags.epilogue else None
    window = {name: sizes[0] if len(sizes) == 1 else sizes for name in _WINDOW if (sizes := getattr(flags, name))}
    if window and flags.plan not in _CONVOLUTIONS:
        raise ops.OperandError(f"--{next(iter(window))} is for a convolution. Give --plan fprop, dgrad or wgrad.")
    if flags.plan == "elementwise":
        if function is None or options.keys() - {"arch"}:
            raise ops.OperandError(
                "--plan elementwise needs --epilogue, and takes only --operand and --arch beside it."
            )
        return ops.Elementwise(function, **options).lower(**operands)
    for name in ("partials",) if flags.plan == "reduce" else ("A", "B"):
        if name not in operands:
            sizes = "-m, -n and -k, or " if flags.plan == "gemm" else ""
            raise ops.OperandError(f"The call has no {name}. Give {sizes}--operand {name}=DTYPE[SIZES].")
    if flags.plan in _CONVOLUTIONS:
        return ops.Conv2d(flags.plan, "NHWC", epilogue=function, **options).lower(**operands | window)
    plan: Any = {"gemm": ops.Gemm, "grouped": ops.GroupedGemm, "reduce": ops.Reduce}[flags.plan]
    return plan(epilogue=function, **options).lower(**operands)


def _emit(flags: argparse.Namespace) -> None:
    source = _lowered(flags).source
    if flags.output:
        flags.output.write_text(source, encoding="utf-8")
    else:
        print(source, end="")


def _compile(flags: argparse.Namespace) -> None:
    start, (program,) = time.monotonic(), ops.par_compile([_lowered(flags)], flags.workers)
    for kernel in program.kernels:
        print(f"{kernel.name} for {kernel.arch}")
    print(f"Ready after {time.monotonic() - start:.1f} s, in {Cache.current().folder}")


def _export(flags: argparse.Namespace) -> None:
    folder = _lowered(flags).export(flags.directory, flags.name, flags.target, flags.overwrite)
    print(f"Wrote {folder}. Its README.md says how to build it.")


def _tune(flags: argparse.Namespace) -> None:
    for timing in _lowered(flags).tune(flags.budget):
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
            epilog=_EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(command=run)
        _add_flags(parser)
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
