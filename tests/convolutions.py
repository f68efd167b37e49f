"""Convolution geometries, and PyTorch's answers for them in float64."""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F

KINDS = ("fprop", "dgrad", "wgrad")


class Geometry(NamedTuple):
    images: int
    channels: int
    filters: int
    size: tuple
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1

    def shapes(self, kind):
        """Of A, B and the result, in NCHW."""
        axes = zip(self.size, self.taps, self.stride, self.padding, self.dilation, strict=True)
        positions = [(size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pad, gap in axes]
        x = (self.images, self.channels, *self.size)
        w = (self.filters, self.channels // self.groups, *self.taps)
        y = (self.images, self.filters, *positions)
        return {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[kind]

    @property
    def keywords(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def in_torch(self, kind, a, b):
        if kind == "wgrad":
            return torch.nn.grad.conv2d_weight(b, self.shapes(kind)[2], a, **self.keywords)
        if kind == "dgrad":
            return torch.nn.grad.conv2d_input(self.shapes(kind)[2], b, a, **self.keywords)
        return F.conv2d(a, b, **self.keywords)

    def exact(self, kind, A, B, *, is_flipped=False):
        a, b, flip = A.double().contiguous(), B.double().contiguous(), (2, 3) if is_flipped else ()
        # PyTorch's own kernels start at once on a new shape, and only add products.
        with torch.backends.cudnn.flags(enabled=False) if a.is_cuda else contextlib.nullcontext():
            return self.in_torch(kind, a, b).flip(flip) if kind == "wgrad" else self.in_torch(kind, a, b.flip(flip))


def random_geometry(rng, channels, filters, groups=(1,)):
    """The channels and filters of one group, and the groups, are drawn from those given."""

    def pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    while True:
        count = rng.choice(groups)
        geometry = Geometry(
            rng.randint(1, 5),
            count * rng.choice(channels),
            count * rng.choice(filters),
            pair(*range(1, 24)),
            pair(1, 2, 3, 3, 5),
            pair(1, 1, 2, 3),
            pair(0, 1, 2, 4),
            pair(1, 1, 2, 3),
            count,
        )
        if min(geometry.shapes("fprop")[2]) > 0:
            return geometry


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
