"""Dropout. Its mask is a hash of the call's seed and each element's position, so a backward pass need not store it."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import I64
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Argument
from cutlass_ops.epilogues.applying import apply, converted
from cutlass_ops.epilogues.functions import counting, where
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS, Reshape, Scalar
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.recording import product_of
from cutlass_ops.epilogues.values import Traced, as_scalar, computed

_GOLDEN, _MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""SplitMix64's, by Steele, Lea and Flood, with David Stafford's mixing constants."""
_NEXT_MASK = 0xD1B54A32D192ED03
"""What sets the masks of one function apart."""


def _random_bits(seed: Any, position: Any) -> Any:
    state = np.asarray(seed).astype(np.uint64) + np.asarray(position).astype(np.uint64) * np.uint64(_GOLDEN)
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(multiplier)
    return (state >> np.uint64(32)).astype(np.int64)


_RANDOM_BITS = Operation("random_bits", 2, "cutlass_ops::random_bits({0}, {1})", _random_bits, cost=14)
_SEED = Operation("seed", 2, "cutlass_ops::seed({0}, {1})", lambda number, address: number)
"""`reference` is never given an address."""


def dropout(x: Traced, p: Any = 0.5, training: Any = True, train: Any = True) -> Traced:
    if (share := as_scalar(p)) is None or not (share >= 0) & (share <= 1):
        raise EpilogueError(f"The probability of dropout is {p!r}, but must be a number from 0 to 1.")
    if not (training and train) or share == 0:
        return x
    if x.element.kind != "float":
        raise EpilogueError(f"Dropout needs floats, but got {x.element}. Convert it with `.float()`.")
    if share == 1:
        return apply("mul", x, 0.0)
    recording = x.recording
    seed, address = (
        Traced.of(recording, recording.add(Scalar(Argument(name, "int")), (), (), I64)) for name in (SEED, SEED_ADDRESS)
    )
    own = apply("add", seed.derived(_SEED, (), I64, [address]), recording.dropouts * _NEXT_MASK % 2**63)
    recording.dropouts += 1
    positions = counting(recording, product_of(x.sizes)).viewed(Reshape(), x.sizes)
    is_kept = apply("ge", own.derived(_RANDOM_BITS, x.sizes, I64, [positions]), computed("int", share * 2**32))
    # By a product, since in PyTorch a dropped NaN or infinity gives NaN.
    return converted(
        recording,
        apply("mul", x, where(is_kept, *(converted(recording, each, x.element) for each in (1 / (1 - share), 0.0)))),
        x.element,
    )
