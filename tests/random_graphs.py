"""Seeded random epilogues, as plain functions that also run on real tensors."""

import random

import torch
import torch.nn.functional as F

# Each step keeps values near 1 and has a bounded slope, so that rounding errors cannot grow.
_STEPS = (
    lambda a, b: (a + b) / 2,
    lambda a, b: 0.7 * a - 0.3 * b,
    lambda a, b: torch.tanh(a) * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.minimum(a, 1 - b),
    lambda a, b: F.gelu(a) - F.relu(b),
    lambda a, b: F.silu(a) * torch.sigmoid(b),
    lambda a, b: torch.sin(a) + torch.cos(b) / 3,
    lambda a, b: torch.log1p(a.abs()) - b.clamp(-1, 0.5),
    lambda a, b: (a * a + 1).rsqrt() * b,
    lambda a, b: torch.exp(-(a**2)) + torch.erf(b),
    lambda a, b: torch.where(a > b, a, b) - F.leaky_relu(a, 0.1),
)
_ENDINGS = (
    lambda x: x,
    lambda x: x.mT,
    lambda x: x.sum(-1),
    lambda x: x.abs().sum(-2, keepdim=True),
    lambda x: x.amax((-2, -1)),
    lambda x: x.amin(-2),
)


def random_epilogue(seed, steps=14, outputs=4):
    """A function of (accum, C, row, column, matrix, device_scalar, number) that uses them all."""
    generator = random.Random(seed)
    program = [(generator.choice(_STEPS), generator.randrange(7 + i)) for i in range(steps)]
    results = [(generator.choice(_ENDINGS), generator.randrange(7, 7 + steps)) for _ in range(outputs - 1)]

    def epilogue(accum, C, row, column, matrix, device_scalar, number):
        values = [accum / 4, C, row, column, matrix, device_scalar * accum / 8, number + C]
        for index, (step, other) in enumerate(program):
            # The first steps take in each operand, and every step goes on from the one before.
            values.append(step(values[-1] if index else values[0], values[index + 1 if index < 6 else other]))
        return {
            "D": values[-1],
            **{f"out{i}": ending(values[index]) for i, (ending, index) in enumerate(results)},
        }

    return epilogue


def random_operands(make, batch, m, n):
    return {
        "C": make(*batch, m, n),
        "row": make(n),
        "column": make(*batch, m, 1),
        "matrix": make(n, m).T,
        "device_scalar": make(),
        "number": 0.375,
    }
