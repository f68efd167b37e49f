"""Whole layers with their backward passes, against `torch.compile` on the same function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.host import alternating
from benchmarks.results import Row
from benchmarks.timing import CALLS, microseconds, rotating

Layer = Callable[..., Any]


def bert(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, scale: Any, shift: Any, p: float = 0.1) -> Any:
    return F.layer_norm(x + F.dropout(F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2), p), x.shape[-1:], scale, shift)


def llama(x: Any, norm: Any, gate: Any, up: Any, down: Any) -> Any:
    h = F.rms_norm(x, x.shape[-1:], norm, 1e-5)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def lora(x: Any, w: Any, a: Any, b: Any) -> Any:
    return x @ w.T + (x @ a.T) @ b.T * 2.0


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def qkv(x: Any, w: Any, cos: Any, sin: Any) -> Any:
    q, k, v = F.linear(x, w).unflatten(-1, (-1, 128)).transpose(1, 2).split([32, 8, 8], 1)
    return _rotated(q, cos, sin), _rotated(k, cos, sin), v


def _tensors(*shapes: Sequence[int], frozen: Sequence[int] = ()) -> list[torch.Tensor]:
    """The first is the input, and later matrices are weights."""
    found = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    scaled = (each * each.shape[-1] ** -0.5 if n and each.ndim == 2 else each for n, each in enumerate(found))
    return [each.requires_grad_(n not in frozen) for n, each in enumerate(scaled)]


def step(layer: Layer, given: Sequence[torch.Tensor], incoming: torch.Tensor | None) -> Sequence[torch.Tensor]:
    """The results, and any gradients."""
    wanted, result = [each for each in given if each.requires_grad], layer(*given)
    return (result.detach(), *torch.autograd.grad(result, wanted, incoming)) if wanted else result


def check(name: str, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        if not torch.dist(ours, theirs) < 0.03 * theirs.norm():
            sys.exit(f"Wrong result of {name}.")


def peak_mib(call: Callable[[], object]) -> float:
    """Above what was allocated before."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def compared(suite: str, case: str, ours: Callable[[], object], peer: Callable[[], object], calls: int) -> Row:
    note = f"peak {peak_mib(ours):.0f} MiB, against {peak_mib(peer):.0f}"
    times = microseconds({"ours": ours, "peer": peer}, [{}] * calls)
    return Row(suite, "torch.compile", case, times["ours"], times["peer"], note=note)


def layer_cases() -> Iterator[tuple[str, Layer, list[torch.Tensor]]]:
    yield "BERT 16384x768x3072", bert, _tensors((32, 512, 768), (3072, 768), (3072,), (768, 3072), *[(768,)] * 3)
    weights = (14336, 4096), (14336, 4096), (4096, 14336)
    yield "Llama MLP 8192x4096x14336", llama, _tensors((4, 2048, 4096), (4096,), *weights)
    yield "LoRA 8192x4096x4096, rank 16", lora, _tensors((8192, 4096), (4096, 4096), (16, 4096), (4096, 16), frozen=[1])
    tables = [(2048, 128)] * 2
    yield "QKV with RoPE 8192x6144x4096", qkv, _tensors((4, 2048, 4096), (6144, 4096), *tables, frozen=range(4))


def layers() -> Iterator[Row]:
    for case, layer, given in layer_cases():
        ours, peer, incoming = ops.jit(layer), torch.compile(layer, dynamic=False), torch.randn_like(given[0])
        steady = {"p": 0.0} if layer is bert else {}
        check(case, *(step(partial(each, **steady), given, incoming) for each in (ours, layer)))
        yield compared("layers", case, *(partial(step, each, given, incoming) for each in (ours, peer)), calls=CALLS)  # type: ignore[call-arg]


def _unfused_loss(x: Any, w: Any, target: Any) -> Any:
    return F.cross_entropy(F.linear(x, w).float(), target)


def cross_entropy() -> Iterator[Row]:
    for hidden, classes in ((4096, 128256), (2048, 50257)):
        given = [*_tensors((8192, hidden), (classes, hidden)), torch.randint(classes, (8192,), device="cuda")]
        each = (ops.nn.linear_cross_entropy, torch.compile(_unfused_loss, dynamic=False))
        ours, peer = (partial(step, loss, given, None) for loss in each)
        check(case := f"8192x{hidden}x{classes}", ours(), peer())
        yield compared("cross entropy", case, ours, peer, calls=1)


def _norm_backward(g: Any, x: Any, scale: Any, mean: Any, deviation: Any) -> Any:
    g, normal = g.float(), (x.float() - mean) * deviation
    scaled = g * scale
    dx = (scaled - scaled.mean(-1, True) - normal * (scaled * normal).mean(-1, True)) * deviation
    return dx.to(x.dtype), (g * normal).sum(0).to(x.dtype), g.sum(0).to(x.dtype)


ROW_KERNELS: dict[str, Layer] = {
    "layer norm": lambda x, scale, shift: F.layer_norm(x, scale.shape, scale, shift),
    "RMS norm": lambda x, scale: F.rms_norm(x, scale.shape, scale, 1e-5),
    "softmax": lambda x: x.softmax(-1),
    "column sums": lambda x: x.sum(0),
    "layer norm's gradients": _norm_backward,
}


def _row_kernel(name: str, rows: int, columns: int) -> Row:
    function = ROW_KERNELS[name]
    shapes = {"scale": (columns,), "shift": (columns,), "mean": (rows, 1), "deviation": (rows, 1)}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    calls = rotating(lambda: {n: torch.randn(shapes.get(n, (rows, columns)), device="cuda").bfloat16() for n in names})
    ours = ops.jit(function)
    found, expected = (
        each if isinstance(each, tuple) else (each,) for each in (f(**calls[0]) for f in (ours, function))
    )
    check(name, found, expected)
    moved = sum(each.nbytes for each in (*calls[0].values(), *found))
    for call in calls:
        call["source"] = torch.randn(moved // 8, device="cuda")
    contenders = {"ours": lambda source, **given: ours(**given), "copy": lambda source, **_: source.clone()}
    times = microseconds(contenders | {"kernel": lambda source, **_: source.neg()}, calls)
    note = f"{moved / times['ours'] / 1e6:.2f} TB/s"
    return Row(
        "rows",
        "a device copy",
        f"{name} {rows}x{columns}",
        times["ours"],
        min(times["copy"], times["kernel"]),
        note=note,
    )


def row_kernels() -> Iterator[Row]:
    """The copy moves as many bytes. It is the driver's or an elementwise kernel's, whichever is faster."""
    shapes = (65536, 768), (16384, 3072), (8192, 4096), (4096, 12288)
    return (_row_kernel(name, *shape) for name in ROW_KERNELS for shape in shapes)


def host_time() -> Iterator[Row]:
    """Of a forward and a backward pass, at sizes where the GPU keeps up."""
    x, first, second = (4, 32, 256), (512, 256), (256, 512)
    cases = {
        bert: _tensors(x, first, (512,), second, *[(256,)] * 3),
        llama: _tensors(x, (256,), first, first, second),
        lora: _tensors(x, (256, 256), (16, 256), (256, 16), frozen=[1]),
    }
    for layer, given in cases.items():
        steps = {"ours": ops.jit(layer), "peer": layer}
        times = alternating({n: partial(step, each, given, given[0].detach()) for n, each in steps.items()}, 20)
        yield Row("host time of training", "eager PyTorch", layer.__name__, times["ours"], times["peer"])
