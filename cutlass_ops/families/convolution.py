"""A convolution with its epilogue, and the implicit matrix product that one launch computes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_ops.arguments.cutlass_structs import stride_setting
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.geometry import LETTERS, ConvKind, Window
from cutlass_ops.arguments.operands import KernelOperand, pixels_of
from cutlass_ops.arguments.symbolic import common_divisor, example, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View, packed
from cutlass_ops.emitter.kernels import GemmKernel
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.fusion import Fusion, operand_views
from cutlass_ops.families.problem import GemmProblem
from cutlass_ops.families.schedule import Launch, Schedule, kernel_workspace, launch_arguments, reduction_workspace

PIXELS, TAPS_AND_CHANNELS = (0, 1, 2), (1, 2, 3)

FEW_CHANNELS = 16
"""In bytes. Below it, fprop's iterators run over taps and channels together."""

_LAYOUTS: dict[str, tuple[Layout, Layout]] = {
    "fprop": ("row", "row"),
    "dgrad": ("row", "column"),
    "wgrad": ("column", "column"),
}
"""Of the product's operands. "row" is K-major."""


def even_stride(view: View, dims: Sequence[int]) -> int | None:
    """The one stride that runs through these axes in turn, if there is one."""
    axes = [(view.shape[dim], view.strides[dim]) for dim in reversed(dims) if view.shape[dim] > 1]
    stride = reach = axes[0][1] if axes else view.strides[dims[-1]]
    for extent, step in axes:
        if step != reach:
            return None
        reach *= extent
    return stride


def merged(view: View, dims: Sequence[int]) -> View | None:
    """With these adjacent axes as one."""
    if (stride := even_stride(view, dims)) is None:
        return None
    first, end = dims[0], dims[-1] + 1
    shape = (*view.shape[:first], math.prod(view.shape[first:end]), *view.shape[end:])
    return replace(view, shape=shape, strides=(*view.strides[:first], stride, *view.strides[end:]))


def turned(view: View, dims: Sequence[int]) -> View:
    """With these axes reversed."""
    for dim in dims:
        view = view.narrowed(dim, view.shape[dim] - 1, view.shape[dim], -1)
    return view


class Sweep(NamedTuple):
    """How the window moves over the gathered image, along one axis."""

    first: int
    stride: int
    taps: int
    dilation: int
    positions: int
    pixels: int


@dataclass(frozen=True)
class ConvProblem:
    """Every view has four axes, with the channels last. The epilogue's have the result's shape."""

    kind: ConvKind
    a: View
    b: View
    shape: tuple[int, ...]
    """Of the accumulator."""
    groups: int
    window: Window
    accumulator: DType
    fusion: Fusion

    @property
    def sizes(self) -> dict[str, int]:
        """By CUTLASS's letters. C and K are those of one group."""
        sizes: dict[str, int] = {}
        for letters, shape in zip(LETTERS[self.kind], (self.a.shape, self.b.shape, self.shape), strict=True):
            shared = "K" if letters == "KRSC" else letters[3]
            sizes |= {name: n // self.groups if name == shared else n for name, n in zip(letters, shape, strict=True)}
        return sizes

    @property
    def product(self) -> tuple[int, int, int]:
        """M, N and K of one group's matrix product."""
        n, h, w, c, p, q, k, r, s = map(self.sizes.__getitem__, "NHWCPQKRS")
        if self.kind == "wgrad":
            return k, r * s * c, n * p * q
        return (n * p * q, k, r * s * c) if self.kind == "fprop" else (n * h * w, c, r * s * k)

    @property
    def forward_sweeps(self) -> list[Sweep]:
        """Those of its fprop: down, and across."""
        sizes, window = self.sizes, self.window
        return [
            Sweep(
                -window.padding[axis],
                window.stride[axis],
                sizes[taps],
                window.dilation[axis],
                sizes[output],
                sizes[image],
            )
            for axis, (taps, output, image) in enumerate(zip("RS", "PQ", "HW", strict=True))
        ]

    @property
    def sweeps(self) -> list[Sweep]:
        """Over the operand that is gathered. In a dgrad, whose stride must be 1, that is the output's gradient."""
        if self.kind != "dgrad":
            return self.forward_sweeps
        return [
            Sweep(-first - (taps - 1) * dilation, stride, taps, dilation, pixels, positions)
            for first, stride, taps, dilation, positions, pixels in self.forward_sweeps
        ]

    @property
    def is_reversed(self) -> bool:
        """Whether the first tap of that window is the filter's last."""
        return (self.kind == "dgrad") != self.window.is_flipped

    def example(self) -> ConvProblem:
        a, b, fusion = self.a.example(), self.b.example(), self.fusion.example()
        if a is self.a and b is self.b and fusion is self.fusion:
            return self
        return replace(self, a=a, b=b, shape=tuple(map(example, self.shape)), fusion=fusion)

    @property
    def is_pointwise(self) -> bool:
        sizes, window = self.sizes, self.window
        is_one_tap = window.padding == (0, 0) and window.stride == (1, 1) == (sizes["R"], sizes["S"])
        return is_one_tap and (sizes["H"], sizes["W"]) == (sizes["P"], sizes["Q"])

    def first_group(self, operand: str) -> tuple[View, int]:
        """Its part of "A" or of "B", and the distance to the next group's."""
        view = self.a if operand == "A" else self.b
        dim = 0 if LETTERS[self.kind]["AB".index(operand)] == "KRSC" else 3
        extent = view.shape[dim] // self.groups
        return view.narrowed(dim, 0, extent), extent * view.strides[dim] if self.groups > 1 else 0

    @property
    def alignment(self) -> int:
        """In bytes, of every group of both operands."""
        groups = [self.first_group(operand) for operand in "AB"]
        each = (common_divisor(view.alignment("row"), step * view.dtype.bytes) for view, step in groups if view.size)
        return math.gcd(MAX_ALIGNMENT, *each)

    def as_matrices(self, view: View, batches: int) -> View | None:
        """One of the epilogue's views as the product's (batch, M, N), unless its strides are too uneven for that.

        The batches are the groups, once for each slice of parallel split-K.
        """
        flat = merged(view, TAPS_AND_CHANNELS if self.kind == "wgrad" else PIXELS)
        return flat and in_batches(flat, 0 if self.kind == "wgrad" else 1, batches)


def in_batches(matrix: View, dim: int, batches: int) -> View:
    """Cuts one axis into equal parts, which become a first axis."""
    part = matrix.narrowed(dim, 0, matrix.shape[dim] // batches)
    return replace(part, shape=(batches, *part.shape), strides=(part.shape[dim] * part.strides[dim], *part.strides))


def _is_addressable(view: View) -> bool:
    """By an im2col map."""
    steps = (stride * view.dtype.bytes for stride, extent in zip(view.strides, view.shape, strict=True) if extent > 1)
    return view.alignment("row") == MAX_ALIGNMENT and all(0 < step < 2**40 for step in steps)


@dataclass(frozen=True)
class ImplicitGemm:
    """One launch's matrix product."""

    conv: ConvProblem
    product: GemmProblem
    """A and B only have the types, layouts and alignment of the operands, and at least their sizes."""
    uneven: Mapping[str, View]
    """The operands whose pixels have no single stride. Their views in `product` have a row stride of 0."""
    is_beside: bool = False
    """Whether it may run at the same time as the launch before."""

    def example(self) -> ImplicitGemm:
        conv, product = self.conv.example(), self.product.example()
        if conv is self.conv and product is self.product:
            return self
        return ImplicitGemm(conv, product, {name: view.example() for name, view in self.uneven.items()}, self.is_beside)

    def fitted(self, visitor: Visitor) -> Visitor:
        def fit(operand: KernelOperand, kind: str) -> KernelOperand:
            if operand.name not in self.uneven:
                return operand
            if operand.kind == "line_store" and _is_addressable(self.uneven[operand.name]):  # It has a contiguous axis.
                return replace(operand, kind="tma_store", grouping="pixels")
            return replace(operand, kind="index" if operand.kind == "index" else kind, grouping="pixels")  # type: ignore[arg-type]

        inputs = tuple(fit(operand, "load") for operand in visitor.inputs)
        return replace(visitor, inputs=inputs, outputs=tuple(fit(operand, "store") for operand in visitor.outputs))


def fits_one_kernel(problem: ConvProblem) -> bool:
    """Whether a convolution's own kernel can apply this epilogue, if it is the only launch."""
    fusion, is_wgrad = problem.fusion, problem.kind == "wgrad"
    reductions = [output for output in fusion.outputs if output.reduction]
    if (
        fusion.pairing
        or (is_wgrad and reductions)
        or any(output.reduced[0] != output.reduced[1] for output in reductions)
    ):
        return False
    return all(problem.as_matrices(view, 1) for view in (fusion.views if is_wgrad else [s.view for s in reductions]))


def implicit_gemm(problem: ConvProblem, slices: int) -> ImplicitGemm:
    """With `slices` of parallel split-K, the epilogue's views have that many times the result's groups."""
    batches, (m, n, k) = slices * problem.groups, problem.product

    def matrices(view: View) -> View:
        even = problem.as_matrices(view, batches)
        return even or in_batches(replace(view, shape=(m, view.shape[3]), strides=(0, view.strides[3])), 1, batches)

    fusion = problem.fusion.with_views(matrices)
    # The groups lie along the channels, so a reduction runs over them if it runs over the columns.
    outputs = tuple(output._replace(reduced=(output.reduced[2], *output.reduced[1:])) for output in fusion.outputs)
    a, b = (
        replace(
            packed(
                view.buffer,
                view.dtype,
                (batches, round_up(rows, MAX_ALIGNMENT), round_up(k or 1, MAX_ALIGNMENT)),
                layout,
            ),
            base_alignment=problem.alignment,
        )
        for view, rows, layout in zip((problem.a, problem.b), (m, n), _LAYOUTS[problem.kind], strict=True)
    )
    uneven = {
        name: view for name, view in operand_views(problem.fusion).items() if not problem.as_matrices(view, batches)
    }
    return ImplicitGemm(problem, GemmProblem(a, b, problem.accumulator, replace(fusion, outputs=outputs)), uneven)


def _steps(view: View, letters: str) -> list[int]:
    """The strides. Where a filter's taps or a gradient's pixels are evenly spaced, iterators use only the last one."""
    steps = [stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True)]
    dims = {"KRSC": (1, 2), "NPQK": PIXELS}.get(letters)
    if dims and view.shape[2] == 1 and any(view.shape[dim] > 1 for dim in dims):
        steps[2] = even_stride(view, dims) or 0
    return steps


def add_conv_launch(
    schedule: Schedule,
    kernel: GemmKernel,
    gemm: ImplicitGemm,
    seen: GemmProblem,
    settings: dict[str, int],
    *,
    workspace: int = 0,
    tiles_n: int | None = None,
) -> None:
    """`seen` is the product as the kernel sees it. The keywords are those of `add_gemm_launches`."""
    conv, window = gemm.conv, gemm.conv.window
    shared = reduction_workspace(schedule, seen.fusion, kernel.visitor, (kernel.tile.m, kernel.output_n), tiles_n)
    shared = kernel_workspace(schedule, shared, workspace, seen.blocks(kernel.tile) if workspace else 0)
    views = {pixels_of(name): view for name, view in gemm.uneven.items()}
    settings |= {**conv.sizes, "groups": conv.groups, "mode": window.is_flipped, "first_batch": 0}
    for name, pair in (("pad", window.padding), ("stride", window.stride), ("dilation", window.dilation)):
        settings |= {f"{name}_h": pair[0], f"{name}_w": pair[1]}
    for operand, letters in zip("AB", LETTERS[conv.kind], strict=False):
        views[operand], settings[f"{operand}.per_group"] = conv.first_group(operand)
        settings |= {stride_setting(operand, dim): step for dim, step in enumerate(_steps(views[operand], letters))}
    schedule.launches.append(Launch(kernel, launch_arguments(seen.fusion, shared, views, **settings)))
