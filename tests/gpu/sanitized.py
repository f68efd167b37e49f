"""What runs under compute-sanitizer: `python -m tests.gpu.sanitized CASE`."""

import sys

import torch

import cutlass_ops as ops
from tests.exports import CASES, called
from tests.gpu.support import DEVICE, normal, ones


def overrun():
    """D is said to have 64 rows more than were allocated."""
    D = torch.empty(1024, 1024, dtype=torch.float16, device=DEVICE)
    ops.Gemm(api=2).run(ones(1088, 8), ones(8, 1024), D=ops.from_pointer(D.data_ptr(), (1088, 1024), "f16"))
    torch.cuda.synchronize()


def every_size(case):
    plan, operands, every = CASES[case]
    for sizes in every:
        called(plan, operands(normal, *sizes))
        torch.cuda.synchronize()


if __name__ == "__main__":
    overrun() if sys.argv[1] == "overrun" else every_size(sys.argv[1])
