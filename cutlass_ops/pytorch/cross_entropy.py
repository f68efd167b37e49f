"""A linear layer with its cross entropy, a chunk of the tokens at a time, so that only that chunk's logits are held.

The gradients of a chunk are made while its logits are there. For a mean or a sum that is in the forward pass, and the
backward pass only scales them. Otherwise the backward pass computes the logits again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.api.jit import jit
from cutlass_ops.arguments.symbolic import ceil_div, round_up
from cutlass_ops.epilogues.graph import Spill
from cutlass_ops.epilogues.normalising import softmax_statistics
from cutlass_ops.frameworks.torch_autograd import has_saving_hooks, may_overwrite_saved, refuse_second_derivative
from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.pytorch.layers import allows_tf32
from cutlass_ops.pytorch.operators import COLLECTOR, is_watched

_CHUNKS = 4
"""Each rounds the weight's gradient once more. With more of them than this, it is summed in f32."""
_GRANULE, _USUAL_ROWS = 128, 2048
MIN_ROWS = 2048
"""Of a chunk. Each moves the weight and its gradient, which takes longer than the products of far fewer rows."""


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None


def _own_weights(target: Any, weight: Any, ignore_index: int) -> Any:
    return torch.where(
        target.long() != ignore_index, 1.0 if weight is None else weight.index_select(0, target).float(), 0.0
    ).float()


def _chunk(
    x: Any,
    w: Any,
    bias: Any,
    target: Any,
    weight: Any,
    scale: Any,
    losses: Any,
    dx: Any,
    dw: Any,
    db: Any,
    settings: Settings,
    adds: bool,
) -> None:
    """`scale` is the gradient of each loss. Outputs that are None are left out."""
    x.recording.ignores_autocast = True
    _, ignore_index, smoothing, softcap = settings
    product, classes = F.linear(x, w, bias).to(x.dtype), w.shape[0]

    def capped(value: Any) -> Any:
        return value.float() if softcap is None else softcap * (value.float() * (1 / softcap)).tanh()

    top, total = softmax_statistics(logits := capped(product))
    is_counted = (target.long() != ignore_index)[:, None]
    own = (_own_weights(target, weight, ignore_index) * (1 - smoothing))[:, None]
    own = torch.where(is_counted & ((target < 0) | (target.long() >= classes))[:, None], math.nan, own)
    is_target = torch.arange(classes, dtype=torch.int32) == target.int()[:, None]
    spread = (smoothing / classes) * (1.0 if weight is None else weight.float())
    all_spread = smoothing if weight is None or not smoothing else spread.sum()
    if losses is not None:
        loss = own * (top - torch.where(is_target, logits, 0.0).sum(-1, keepdim=True) + total.log())
        if smoothing:
            loss = loss + (all_spread * (top + total.log()) - (logits * spread).sum(-1, keepdim=True))
        losses[...] = torch.where(is_counted, loss, 0.0)[:, 0]
    if scale is None:
        return
    logits = capped(product.derived(Spill(), product.sizes, product.element))
    shares = torch.where(is_target, own, 0.0)
    gradient = (logits - top).exp() * ((own + all_spread) / total) - (shares + spread if smoothing else shares)
    gradient = gradient * torch.where(is_counted, scale[..., None], 0.0)
    gradient = (gradient if softcap is None else gradient * (1 - (logits * (1 / softcap)) ** 2)).to(x.dtype)
    if dx is not None:
        dx[...] = gradient @ w
    if dw is not None:
        dw[...] = gradient.T @ x + dw if adds else gradient.T @ x
    if db is not None:
        db[...] = gradient.to(db.dtype).sum(0) + db if adds else gradient.to(db.dtype).sum(0)


_CHUNK = {allow_tf32: jit(_chunk, allow_tf32=allow_tf32) for allow_tf32 in (False, True)}


@jit
def _share(target: Any, weight: Any, ignore_index: int, out: Any) -> None:
    """Of each loss in their mean."""
    out[...] = 1 / _own_weights(target, weight, ignore_index).sum()


@jit
def _total(losses: Any, share: Any, out: Any) -> None:
    out[...] = losses.sum() if share is None else losses.sum() * share


@jit
def _scale(x: Any, factor: Any, out: Any) -> None:
    out[...] = x if factor is None else x * factor


@jit
def _scale_in_place(x: Any, factor: Any) -> None:
    x *= factor


def _launch(function: Any, *args: Any) -> None:
    """Without data it only has the call lowered."""
    if (collect := COLLECTOR.get()) is None:
        function(*args)
    else:
        collect(lambda given: [function.lower(*given)], args)


def _in_chunks(
    tensors: Sequence[Any], settings: Settings, scale: Tensor | None, losses: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor]:
    """Fills any `losses`, and returns the wanted gradients of the input, the weight and the bias."""
    x, w, bias, target, weight = tensors
    (tokens, hidden), wide = x.shape, torch.promote_types(x.dtype, torch.float32)
    rows = round_up(max(ceil_div(tokens, _CHUNKS), MIN_ROWS), _GRANULE)
    if is_long := rows > max(3 * hidden, _USUAL_ROWS):  # A sum in f32 then takes less memory than so many logits.
        rows = round_up(max(hidden, _USUAL_ROWS), _GRANULE)
    types = (x.dtype, wide if is_long else x.dtype, wide)
    dx, dw, db = sums = [
        x.new_empty(like.shape, dtype=dtype) if is_wanted else None
        for like, dtype, is_wanted in zip(tensors, types, wanted, strict=False)
    ]
    for start in range(0, max(tokens, 1), rows):
        own = [
            each[start : start + rows] if each is not None and each.ndim else each
            for each in (x, target, scale, losses, dx)
        ]
        _launch(_CHUNK[allows_tf32(x)], own[0], w, bias, own[1], weight, *own[2:], dw, db, settings, start > 0)
    return [each if each.dtype is x.dtype else _scaled(each, None, x.dtype) for each in sums if each is not None]


def _scaled(x: Tensor, factor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    _launch(_scale, x, factor, out := torch.empty_like(x, dtype=dtype))
    return out


def _forward(*args: Any) -> list[Tensor]:
    """The loss, and then the wanted gradients for an incoming one of 1."""
    tensors, settings, wanted = args[:5], Settings(*args[5:9]), args[9]
    x, _, _, target, weight = tensors
    losses, share = x.new_empty(x.shape[:1], dtype=torch.float32), None
    if settings.reduction == "mean":
        _launch(_share, target, weight, settings.ignore_index, share := losses.new_empty(()))
    scale = None if not any(wanted) else losses.new_ones(()) if share is None else share
    gradients = _in_chunks(tensors, settings._replace(reduction=""), scale, losses, wanted)
    if settings.reduction == "none":
        return [losses, *gradients]
    _launch(_total, losses, share, loss := losses.new_empty(()))
    return [loss, *gradients]


def _again(*args: Any) -> list[Tensor]:
    """The wanted gradients for an incoming one."""
    tensors, settings, wanted, scale = args[:5], Settings(*args[5:9]), args[9], args[10]
    if settings.reduction == "mean":
        _launch(_share, tensors[3], tensors[4], settings.ignore_index, share := scale.new_empty(()))
        scale = _scaled(scale, share)
    return _in_chunks(tensors, settings._replace(reduction=""), scale, None, wanted)


def _without_data(function: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    if COLLECTOR.get() is not None:
        return function(*args)
    x, gradients = args[0], [each.new_empty(each.shape) for each in itertools.compress(args, args[9])]
    loss = x.new_empty(x.shape[:1] if args[5] == "none" else (), dtype=torch.float32)
    return [loss, *gradients] if function is _forward else gradients


_PARAMETERS = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, str reduction,"
    " int ignore_index, float label_smoothing, float? softcap, bool[] wanted"
)
LOSS = define("linear_cross_entropy", f"({_PARAMETERS}) -> Tensor[]", _forward, partial(_without_data, _forward))
_AGAIN = define(
    "linear_cross_entropy_backward",
    f"({_PARAMETERS}, Tensor gradient) -> Tensor[]",
    _again,
    partial(_without_data, _again),
)
_SCALED = define("scaled", "(Tensor x, Tensor factor) -> Tensor", _scaled, lambda x, factor: torch.empty_like(x))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings, ctx.is_ready, ctx.is_shared = inputs[5:9], any(inputs[9]), has_saving_hooks()
    ctx.wanted = inputs[9] if ctx.is_ready else [each is not None and each.requires_grad for each in inputs[:3]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(output[1:] if ctx.is_ready else inputs[:5]))


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative("`linear_cross_entropy`")
    gradient, found = gradients[0], ctx.saved_tensors
    if gradient is None:
        found = ()
    elif not ctx.is_ready:
        found = _AGAIN(*found, *ctx.settings, ctx.wanted, gradient.contiguous())
    elif is_watched(found) or ctx.is_shared or not may_overwrite_saved():
        found = [_SCALED(each, gradient) for each in found]
    else:
        found = [each.detach() for each in found]
        for each in found:
            _scale_in_place(each, gradient)
    each = iter(found)
    return *(next(each, None) if is_wanted else None for is_wanted in ctx.wanted), *[None] * 7


torch.library.register_autograd(LOSS, _backward, setup_context=_setup_context)


def run_cross_entropy(
    x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, settings: Settings
) -> Tensor:
    """On a matrix of tokens. In f16, gradients underflow without the loss scale, which only backward is given."""
    is_early = torch.is_grad_enabled() and settings.reduction != "none" and x.dtype is not torch.float16
    wanted = [is_early and each is not None and each.requires_grad for each in (x, w, bias)]
    return LOSS(x, w, bias, target, weight, *settings, wanted)[0]
