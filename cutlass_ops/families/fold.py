"""The kernel that folds the rows of each window of an image into its channels, and its transpose."""

from __future__ import annotations

import math
from ctypes import c_int32, c_int64
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.mirror import Field, Struct, struct
from cutlass_ops.arguments.operands import divisor, divisor_settings, pointer, setting
from cutlass_ops.arguments.sources import Extent, LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.families.convolution import Sweep
from cutlass_ops.families.elementwise import tensor_member
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import Launch, Schedule


@dataclass(frozen=True)
class Fold(DirectKernel):
    element_bytes: int
    sizes: tuple[int, ...]
    """The window's rows, the channels, the elements of a folded pixel, and the stride and the dilation downwards."""
    is_transposed: bool

    namespace = "elementwise"
    threads = 256
    uses_cutlass = False
    waits_for_predecessor = True

    @property
    def headers(self) -> tuple[str, ...]:
        return ("common/fold.hpp",)

    @property
    def name(self) -> str:
        return "cutlass_ops_unfold" if self.is_transposed else "cutlass_ops_fold"

    def mirror(self) -> Struct:
        return struct(
            "Fold",
            source=pointer("source") if self.is_transposed else tensor_member("source", 4),
            target=pointer("target"),
            down=divisor("down"),
            across=divisor("across"),
            pixels=setting("pixels", c_int64),
            lines=Field(c_int32, Extent("source", 1)),
            positions=Field(c_int32, Extent("source", 2)),
            first_line=setting("first_line"),
            first_position=setting("first_position"),
        )

    def types(self) -> str:
        if self.is_transposed:
            return f"using Arguments = {template('Unfold', self.sizes)};"
        vector = math.gcd(self.sizes[2], MAX_ALIGNMENT // self.element_bytes)
        return f"using Arguments = {template('Fold', (*self.sizes, f's{8 * self.element_bytes}', vector))};"

    def body(self) -> str:
        return "arguments.run();"


class FoldProblem(NamedTuple):
    """`folded[n, p, q, r * C + c]` is `image[n, down.first + p * down.stride + r * down.dilation, first + q, c]`."""

    image: View
    folded: View
    """Packed."""
    down: Sweep
    first: int
    is_transposed: bool = False
    """Whether it adds up the folded one into the image, which is then packed too. Both are f32."""

    def example(self) -> FoldProblem:
        """There is nothing to choose."""
        return self


class FoldFamily(Family[FoldProblem]):
    def kernel(self, config: Config) -> Fold:
        image, folded, down, _, is_transposed = self.problem
        sizes = (down.taps, image.shape[3], folded.shape[3], down.stride, down.dilation)
        return Fold(self.gpu.arch, image.dtype.bytes, tuple(map(int, sizes)), is_transposed)

    def launches(self, schedule: Schedule, config: Config) -> None:
        (image, folded, down, first, is_transposed), kernel = self.problem, self.kernel(config)
        source, target = (folded, image) if is_transposed else (image, folded)
        pixels = math.prod(target.shape[:3])
        settings = {"pixels": pixels, "first_line": down.first, "first_position": first}
        settings |= divisor_settings("down", target.shape[1]) | divisor_settings("across", target.shape[2])
        settings[BLOCKS] = ceil_div(target.size if is_transposed else pixels, kernel.threads)
        schedule.launches.append(Launch(kernel, LaunchArguments(settings, {"source": source, "target": target})))
