"""Whole numbers of tiles, waves and granules."""

from cutlass_ops.arguments.symbolic import combine


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor) if type(value) is type(divisor) is int else combine("ceil_div", value, divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
