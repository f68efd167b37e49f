"""What runs under compute-sanitizer: `python -m tests.gpu.sanitized CASE`."""

import sys

import torch

import cutlass_ops as ops
from tests.exports import CASES, called
from tests.gpu.support import normal, ones


def overrun():
    """D is said to have 64 rows more than were allocated. A and B lie before it, so that it overlaps neither."""
    a, b, D = ones(1088 * 8 + 8 * 1024 + 1024 * 1024).split((1088 * 8, 8 * 1024, 1024 * 1024))
    A, B = a.view(1088, 8), b.view(8, 1024)
    ops.Gemm(api=2).run(A, B, D=ops.from_pointer(D.data_ptr(), (1088, 1024), "f16"))
    torch.cuda.synchronize()


def every_size(case):
    plan, operands, every = CASES[case]
    for sizes in every:
        called(plan, operands(normal, *sizes))
        torch.cuda.synchronize()


if __name__ == "__main__":
    overrun() if sys.argv[1] == "overrun" else every_size(sys.argv[1])
