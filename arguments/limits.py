"""The most that a call may ask for. Each is far above real use, and is checked before any work that grows with it."""

from cutlass_ops.arguments.errors import UnsupportedError

MAX_RANK = 16
MAX_EXTENT = 2**31 - 2**14
"""Kernels count in int32, and round an extent up to whole tiles and clusters."""
MAX_OPERATIONS = 10_000
"""In one trace."""
MAX_NODES = 40_000
"""Also counts the constants, the casts and the views."""
MAX_COPIED_NODES = 20_000
"""An operation that is used through several slices or transposes is computed once for each."""
MAX_SIZE_TERMS = 256
"""In one number that a function computes from sizes and other numbers, with each use of a shared part counted."""
MAX_INT8_TERMS = 2**17 - 1
"""In one sum of int8 products, each of which may be 2^14."""
MAX_VARIANTS = 16
"""Formulas that one function gives for the same operands, as the globals and attributes that it reads change."""
MAX_OPERANDS = 128
"""A formula's inputs and outputs together."""
MAX_GROUPS = 65_536
MAX_LAUNCHES = 16_384
"""For one product or copy."""
MAX_KERNELS = 16_384
"""That one process loads. None is unloaded, as a captured CUDA graph may launch it at any later time."""


def check_limit(count: int, most: int, what: str, remedy: str) -> None:
    if count > most:
        raise UnsupportedError(f"This needs {count} {what}, but the limit is {most}. {remedy}")


def check_outputs(count: int) -> None:
    check_limit(count, MAX_OPERANDS, "outputs", "Cut the function.")


def check_groups(count: int) -> None:
    check_limit(count, MAX_GROUPS, "groups", "Split the call.")


def check_rank(rank: int, name: str) -> None:
    check_limit(rank, MAX_RANK, f"axes for {name}", "Merge some with `reshape`.")
