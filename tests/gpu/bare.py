"""One call of each kind, for a process that has no host compiler."""

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.convolutions import channels_last
from tests.gpu.support import DEVICE, assert_matches, product, quarters
from tests.unit.test_manual import test_readme

test_readme()

A, B = quarters(300, 2048), quarters(2, 256, 2048).mT
assert_matches(ops.Gemm(scheduler="stream_k").run(A, B[0]), product(A, B[0]))
expected = [product(A[:100], B[0]), product(A[100:], B[1])]
offsets = torch.tensor([100, 300], dtype=torch.int32, device=DEVICE)
assert_matches(ops.GroupedGemm().run(A, B, offsets=offsets), torch.cat(expected))
assert_matches(torch.cat(ops.GroupedGemm().run([A[:100], A[100:]], [*B])), torch.cat(expected))

x, w = channels_last(quarters(4, 64, 14, 14)), channels_last(quarters(64, 64, 3, 3))
assert_matches(ops.Conv2d().run(x, w, padding=1), F.conv2d(x.double(), w.double(), padding=1))

keywords = {"bias": True, "device": DEVICE, "dtype": torch.bfloat16}
model = torch.nn.Sequential(
    ops.nn.Linear(256, 512, activation="gelu", **keywords), ops.nn.GatedMLP(512, 768, **keywords)
)
model(quarters(200, 256, dtype=torch.bfloat16)).sum().backward()
assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters())
