"""A convolution's epilogue as that of its matrix product, and the bindings of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cutlass_ops.arguments.conv import LETTERS, step_of
from cutlass_ops.arguments.ports import Port, pixels_of
from cutlass_ops.arguments.sources import Bindings
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View, packed
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.conv_problem import PIXELS, ConvProblem, even_stride, in_batches
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.rounding import round_up
from cutlass_ops.planning.routing import bind_ports, port_views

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
    """The ports whose pixels have no single stride. Their views in `product` have a row stride of 0."""

    def fitted(self, visitor: Visitor) -> Visitor:
        def fit(port: Port, route: str) -> Port:
            if port.name not in self.uneven:
                return port
            return replace(port, route="index" if port.route == "index" else route, grouping="pixels")  # type: ignore[arg-type]

        inputs = tuple(fit(port, "load") for port in visitor.inputs)
        return replace(visitor, inputs=inputs, outputs=tuple(fit(port, "store") for port in visitor.outputs))


def fits_one_kernel(problem: ConvProblem) -> bool:
    """Whether a convolution's own kernel can apply this epilogue, if it is the only launch."""
    fusion, is_wgrad = problem.fusion, problem.kind == "wgrad"
    reductions = [sink for sink in fusion.sinks if sink.reduction]
    if fusion.pairing or (is_wgrad and reductions) or any(sink.reduced[0] != sink.reduced[1] for sink in reductions):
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
    sinks = tuple(sink._replace(reduced=(sink.reduced[2], *sink.reduced[1:])) for sink in fusion.sinks)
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
    uneven = {name: view for name, view in port_views(problem.fusion).items() if not problem.as_matrices(view, batches)}
    return Implicit(problem, GemmProblem(a, b, problem.accumulator, replace(fusion, sinks=sinks)), uneven)


def _steps(view: View, letters: str) -> list[int]:
    """The strides. Where a filter's taps or a gradient's pixels are evenly spaced, iterators use only the last one."""
    steps = [stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True)]
    dims = {"KRSC": (1, 2), "NPQK": PIXELS}.get(letters)
    if dims and view.shape[2] == 1 and any(view.shape[dim] > 1 for dim in dims):
        steps[2] = even_stride(view, dims) or 0
    return steps


def bind_conv(launch: Implicit, fusion: Fusion, shared: Bindings, **settings: int) -> Bindings:
    """`fusion` is the product's, as the kernel sees it."""
    conv, window = launch.conv, launch.conv.window
    views = {pixels_of(name): view for name, view in launch.uneven.items()}
    settings |= {**conv.sizes, "groups": conv.groups, "mode": window.is_flipped, "first_batch": 0}
    for name, pair in (("pad", window.padding), ("stride", window.stride), ("dilation", window.dilation)):
        settings |= {f"{name}_h": pair[0], f"{name}_w": pair[1]}
    for port, letters in zip("AB", LETTERS[conv.kind], strict=False):
        views[port], settings[f"{port}.per_group"] = conv.first_group(port)
        settings |= {step_of(port, dim): step for dim, step in enumerate(_steps(views[port], letters))}
    return bind_ports(fusion, shared, views, **settings)
