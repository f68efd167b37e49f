"""What runs under compute-sanitizer: `python -m tests.gpu.sanitized CASE`."""

import sys

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.experts import experts, with_gradients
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


def training():
    """Row kernels that hold their rows and that stream them, column sums, and indices out of range."""

    @ops.jit
    def layer(table, rows, scale):
        return F.dropout(F.layer_norm(F.embedding(rows, table), scale.shape, scale))

    rows = torch.arange(-3, 1200, device="cuda") % 47 - 1
    for width in (24, 1001, 20003):
        table, scale = normal(45, width).requires_grad_(), normal(width).requires_grad_()
        (result := layer(table, rows[: 9 if width > 2000 else None], scale)).backward(result)
    x, w = normal(4300, 64).bfloat16().requires_grad_(), normal(43, 64).bfloat16().requires_grad_()
    ops.nn.linear_cross_entropy(x, w, rows.repeat(4)[:4300], weight=normal(43)).backward()
    torch.cuda.synchronize()


def mixture():
    """Ids out of range, with plain and with quantised experts."""
    for sizes in ((333, 5, 3, 136, 200), (2, 40, 6, 50, 21)):
        x, gate_up, down, ids, weights = experts(*sizes)
        ids.random_(-3, len(down) + 3)[0, 0] = 2**40
        with_gradients(lambda *args, ids=ids: ops.nn.moe(*args[:3], ids, args[3]), [x, gate_up, down, weights])
        ops.nn.moe(x, *(ops.quantize(each, "int4", (1, 128)) for each in (gate_up, down)), ids, weights)
    torch.cuda.synchronize()


if __name__ == "__main__":
    {"overrun": overrun, "training": training, "mixture": mixture}.get(sys.argv[1], lambda: every_size(sys.argv[1]))()
