"""The values of `swizzling_functor`. Only stream-K changes the kernel; the others leave the order of tiles to it."""

from typing import Any

from cutlass_ops.compat.enums import SwizzlingFunctor

ThreadblockSwizzleStreamK = SwizzlingFunctor.StreamK
HorizontalSwizzle, StridedDgradHorizontalSwizzle = SwizzlingFunctor.Horizontal, SwizzlingFunctor.StridedDgradHorizontal
IdentitySwizzle1, IdentitySwizzle2, IdentitySwizzle4, IdentitySwizzle8 = (
    SwizzlingFunctor[f"Identity{width}"] for width in (1, 2, 4, 8)
)
StridedDgradIdentitySwizzle1, StridedDgradIdentitySwizzle4 = (
    SwizzlingFunctor[f"StridedDgradIdentity{width}"] for width in (1, 4)
)


def get_swizzling_functors() -> list[Any]:
    return list(SwizzlingFunctor)
