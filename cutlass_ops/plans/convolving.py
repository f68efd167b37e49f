"""A convolution and its gradients with NumPy, for `reference`."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from cutlass_ops.planning.conv_problem import ConvProblem


def convolve(problem: ConvProblem, a: Any, b: Any) -> Any:
    """The accumulator in float64. All arrays have the channels last."""
    sizes, window, groups = problem.sizes, problem.window, problem.groups
    result = np.zeros(problem.shape)
    a, b = a.astype(np.float64), b.astype(np.float64)
    image, weight, output = {"fprop": (a, b, result), "dgrad": (result, b, a), "wgrad": (b, result, a)}[problem.kind]
    weight = weight[:, ::-1, ::-1] if window.is_flipped else weight

    def meeting(axis: int, tap: int) -> tuple[slice, slice]:
        """The output's positions at which this tap lies inside the image, and where it lies."""
        stride, first = window.stride[axis], tap * window.dilation[axis] - window.padding[axis]
        start = max(-(first // stride), 0)
        stop = max(min((sizes["HW"[axis]] - 1 - first) // stride + 1, sizes["PQ"[axis]]), start)
        return slice(start, stop), slice(first + start * stride, first + stop * stride, stride)

    with np.errstate(all="ignore"):
        for r, s, group in itertools.product(range(sizes["R"]), range(sizes["S"]), range(groups)):
            (p, h), (q, w) = meeting(0, r), meeting(1, s)
            c, k = (slice(group * sizes[name], (group + 1) * sizes[name]) for name in "CK")
            x, y, taps = image[:, h, w, c], output[:, p, q, k], weight[k, r, s]
            if problem.kind == "fprop":
                y += x @ taps.T
            elif problem.kind == "dgrad":
                x += y @ taps
            else:
                taps += np.tensordot(y, x, axes=((0, 1, 2), (0, 1, 2)))
    return result
