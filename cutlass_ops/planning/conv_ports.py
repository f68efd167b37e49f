"""A convolution's epilogue as that of its matrix product, and the arguments of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cutlass_ops.arguments.conv import LETTERS, stride_setting
from cutlass_ops.arguments.ports import KernelOperand, pixels_of
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View, packed
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.conv_problem import PIXELS, ConvProblem, even_stride, in_batches
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.routing import launch_arguments, operand_views

_LAYOUTS: dict[str, tuple[Layout, Layout]] = {
    "fprop": ("row", "row"),
    "dgrad": ("row", "column"),
    "wgrad": ("column", "column"),
}
"""Of the product's operands. "row" is K-major."""


@dataclass(frozen=True)
class Implicit:
    """One launch's matrix product."""

    conv: ConvProblem
    product: GemmProblem
    """A and B only have the types, layouts and alignment of the operands, and at least their sizes."""
    uneven: Mapping[str, View]
    """The operands whose pixels have no single stride. Their views in `product` have a row stride of 0."""

    def fitted(self, visitor: Visitor) -> Visitor:
        def fit(operand: KernelOperand, kind: str) -> KernelOperand:
            if operand.name not in self.uneven:
                return operand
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


def implicit(problem: ConvProblem, slices: int) -> Implicit:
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
    return Implicit(problem, GemmProblem(a, b, problem.accumulator, replace(fusion, outputs=outputs)), uneven)


def _steps(view: View, letters: str) -> list[int]:
    """The strides. Where a filter's taps or a gradient's pixels are evenly spaced, iterators use only the last one."""
    steps = [stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True)]
    dims = {"KRSC": (1, 2), "NPQK": PIXELS}.get(letters)
    if dims and view.shape[2] == 1 and any(view.shape[dim] > 1 for dim in dims):
        steps[2] = even_stride(view, dims) or 0
    return steps


def conv_arguments(launch: Implicit, fusion: Fusion, shared: LaunchArguments, **settings: int) -> LaunchArguments:
    """`fusion` is the product's, as the kernel sees it."""
    conv, window = launch.conv, launch.conv.window
    views = {pixels_of(name): view for name, view in launch.uneven.items()}
    settings |= {**conv.sizes, "groups": conv.groups, "mode": window.is_flipped, "first_batch": 0}
    for name, pair in (("pad", window.padding), ("stride", window.stride), ("dilation", window.dilation)):
        settings |= {f"{name}_h": pair[0], f"{name}_w": pair[1]}
    for operand, letters in zip("AB", LETTERS[conv.kind], strict=False):
        views[operand], settings[f"{operand}.per_group"] = conv.first_group(operand)
        settings |= {stride_setting(operand, dim): step for dim, step in enumerate(_steps(views[operand], letters))}
    return launch_arguments(fusion, shared, views, **settings)
