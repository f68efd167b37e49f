"""Softmax, cross entropy, variances and norms, written with reductions whose results are used further."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes

from cutlass_ops.arguments.dtypes import F32, F64, I64, DType, computable, promoted_type
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.epilogues import functions, indexing, shaping, tensors
from cutlass_ops.epilogues.applying import apply, as_traced, converted, exactly, with_derivative
from cutlass_ops.epilogues.graph import Reduce
from cutlass_ops.epilogues.online import PAIRED, TOP, TOTAL
from cutlass_ops.epilogues.recording import with_size
from cutlass_ops.epilogues.values import Traced, as_number, computed, number


def _widened(x: Traced) -> Traced:
    """In f32 or f64, as PyTorch's kernels compute. It is rounded first, so that every pass sees the same values."""
    if x.element.kind != "float":
        raise EpilogueError(f"This needs floats, but got {x.element}. Convert it with `.float()`.")
    return converted(x.recording, exactly(x.recording, x, x.element), F64 if x.element is F64 else F32)


def _result_type(x: Traced) -> DType:
    """Of those that autocast runs in f32."""
    return F32 if x.element is not F64 and x.recording.autocast_type() else computable(x.element)


def _shifted(x: Traced, dim: Any, dtype: Any) -> tuple[Traced, DType]:
    """Less its maximum, so that `exp` cannot overflow; and the type of the result."""
    if dim is None:
        raise EpilogueError("Say which axis to normalise, as in `softmax(x, dim=-1)`.")
    x = x if dtype is None else tensors.cast(x, dtype)
    wide, result = _widened(x), _result_type(x) if dtype is None else x.element
    return apply("sub", wide, tensors.detach(tensors.reduce("max", wide, dim, True))), result


def softmax(x: Traced, dim: Any = None, dtype: Any = None, *, _stacklevel: Any = None) -> Traced:
    shifted, result = _shifted(x, dim, dtype)
    powers = apply("exp", shifted)
    share = functions.reciprocal(tensors.reduce("sum", powers, dim, True))
    return converted(x.recording, apply("mul", powers, share), result)


def log_softmax(x: Traced, dim: Any = None, dtype: Any = None, *, _stacklevel: Any = None) -> Traced:
    shifted, result = _shifted(x, dim, dtype)
    total = tensors.reduce("sum", apply("exp", shifted), dim, True)
    return converted(x.recording, apply("sub", shifted, apply("log", total)), result)


def _without(x: Traced, dim: Any, keepdim: bool) -> Traced:
    """Drops the axes that a reduction has kept."""
    return x if keepdim or not x.sizes else shaping.squeeze(x, sorted(tensors.reduced_axes(x, dim)))


def softmax_statistics(x: Traced) -> tuple[Traced, Traced]:
    """In a product's epilogue: each row's maximum, and the sum of `exp` of each value less that."""
    rows = with_size(x.sizes, last := len(x.sizes) - 1, 1)
    pairs = x.derived(PAIRED, x.sizes, I64).derived(Reduce("powers", frozenset([last]), True), rows, I64)
    return pairs.derived(TOP, rows, F32), pairs.derived(TOTAL, rows, F32)


def _online_logsumexp(x: Traced, dim: Any, keepdim: bool) -> Traced:
    """In one pass, for a plan's epilogue."""
    if x.element is F64:
        raise EpilogueError("An epilogue's `logsumexp` is computed in f32. Convert it, or use `@ops.jit`.")
    over = tensors.reduced_axes(x, dim)
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.sizes) if keepdim or axis not in over)
    pairs = x.derived(PAIRED, x.sizes, I64)
    return pairs.derived(Reduce("logsumexp", over, bool(keepdim)), shape, _result_type(x))


def logsumexp(x: Traced, dim: Any, keepdim: bool = False) -> Traced:
    x = x if x.element.kind == "float" else converted(x.recording, x, x.recording.default_float())
    if x.recording.named_sizes is None:
        return _online_logsumexp(x, dim, keepdim)
    wide = _widened(x)
    top = tensors.detach(tensors.reduce("max", wide, dim, True))
    top = functions.where(functions.isinf(top), 0.0, top)  # Infinity less itself would be NaN.
    total = tensors.reduce("sum", apply("exp", apply("sub", wide, top)), dim, True)
    return converted(x.recording, _without(apply("add", apply("log", total), top), dim, keepdim), _result_type(x))


def _centred(wide: Traced, dim: Any) -> Traced:
    """The variance takes a pass of its own over these, since the mean of squares would lose it to cancellation."""
    total, count = tensors.reduce("sum", wide, dim, True), _count(wide, dim)
    # A division is exact for equal values, but its gradient can do with a multiplication.
    share = _share(count)
    return apply("sub", wide, with_derivative(apply("div", total, count), _of_mean, total, share))


def _of_mean(gradient: Any, y: Any, total: Any, share: Any) -> Any:
    return gradient * share, None


def _share(count: Any) -> Any:
    """Of each in a mean. The host works it out."""
    return 1 / computed("maximum", count, 1)


def _count(x: Traced, dim: Any) -> Any:
    return number(x.recording, tensors.reduced_count(x, dim))


def _mean_square(x: Traced, dim: Any, correction: Any = 0) -> Traced:
    count = _count(x, dim) if as_number(correction) == 0 else computed("maximum", _count(x, dim) - correction, 0)
    return apply("div", tensors.reduce("sum", apply("mul", x, x), dim, True), count)


def _of_root(gradient: Any, y: Any, x: Any) -> Any:
    return [(gradient / (2 * y)).where(y != 0, 0.0)]


def _root(x: Traced) -> Traced:
    """Of a sum of squares. Where that is 0, PyTorch passes no gradient."""
    return with_derivative(apply("sqrt", x), _of_root, x)


def _spread(finish: Callable[[Traced], Traced]) -> Callable[..., Traced]:
    def function(
        x: Traced, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
    ) -> Traced:
        if type(dim) is bool:  # `x.var(False)`
            dim, unbiased = None, dim
        variance = _mean_square(_centred(_widened(x), dim), dim, int(unbiased) if correction is None else correction)
        return converted(x.recording, _without(finish(variance), dim, keepdim), computable(x.element))

    return function


def _normalised_axes(x: Traced, normalized_shape: Any, *parameters: Any) -> list[int]:
    sizes: list[Any] = [*map(shaping.size_expression, shaping.spread((normalized_shape,)))]
    shapes = [x.sizes[len(x.sizes) - len(sizes) :], *(as_traced(each).sizes for each in parameters if each is not None)]
    if not 0 < len(sizes) <= len(x.sizes) or None in sizes or any(len(shape) != len(sizes) for shape in shapes):
        raise OperandError(
            "normalized_shape must be the last sizes of the input, and the shape of any weight and bias."
        )
    message = "normalized_shape has an extent of {left}, where the input, the weight or the bias has {right}."
    for shape in shapes:
        for size, extent in zip(sizes, shape, strict=True):
            x.recording.require(size, extent, message, OperandError)
    return [*range(-len(sizes), 0)]


def _scaled(wide: Traced, axes: list[int], eps: Any, weight: Any) -> Traced:
    mean_square = apply("mul", tensors.reduce("sum", apply("mul", wide, wide), axes, True), _share(_count(wide, axes)))
    y = apply("mul", wide, apply("rsqrt", apply("add", mean_square, eps)))
    return y if weight is None else apply("mul", y, weight)


def layer_norm(
    x: Traced, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enable: Any = None
) -> Traced:
    axes = _normalised_axes(x, normalized_shape, weight, bias)
    y = _scaled(_centred(_widened(x), axes), axes, eps, weight)
    return converted(x.recording, y if bias is None else apply("add", y, bias), _result_type(x))


def rms_norm(x: Traced, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Traced:
    axes, wide = _normalised_axes(x, normalized_shape, weight), _widened(x)
    eps = float(ml_dtypes.finfo(wide.element.numpy).eps) if eps is None else eps
    torch = x.recording.torch  # Only its later releases have autocast widen this one.
    is_widened = torch and torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
    result = _result_type(x) if is_widened else computable(x.element)
    return converted(x.recording, _scaled(wide, axes, eps, weight), result)


def normalize(x: Traced, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Traced:
    if p not in (1, 2, float("inf")):
        raise EpilogueError(f"p is {p}. Use 1, 2 or infinity, or write the norm with `pow` and `sum`.")
    wide = _widened(x)
    norm = tensors.reduce(
        "sum" if p <= 2 else "max", apply("mul", wide, wide) if p == 2 else apply("abs", wide), dim, True
    )
    norm = exactly(x.recording, functions.clamp(_root(norm) if p == 2 else norm, eps), _result_type(x))
    return converted(x.recording, apply("div", wide, norm), _result_type(x))


def _class_losses(
    shifted: Traced, log_total: Traced, target: Traced, weight: Any, ignore_index: Any, smoothing: Any
) -> tuple[Traced, Traced]:
    """With the classes last: each row's loss and its weight, which keep an axis of 1 there."""
    recording, last, target = shifted.recording, len(shifted.sizes) - 1, shaping.unsqueeze(target, -1)
    is_counted = apply("ne", converted(recording, target, I64), ignore_index)
    target = functions.where(is_counted, target, 0)
    own = converted(recording, 1.0 if weight is None else indexing.take(weight, 0, target), shifted.element)
    losses = apply("mul", apply("sub", log_total, indexing.picked(shifted, last, target)), own)
    if smoothing != 0:
        logs = apply("sub", shifted, log_total)
        every = tensors.reduce("sum", logs if weight is None else apply("mul", logs, weight), last, True)
        losses = functions.sub(apply("mul", losses, 1 - smoothing), every, alpha=smoothing / _count(logs, last))
    return functions.where(is_counted, losses, 0.0), functions.where(is_counted, own, 0.0)


def _of_weights(gradient: Any, y: Any, weight: Any) -> Any:
    raise EpilogueError("the weights of cross entropy have none, as in PyTorch. `detach` them.")


def cross_entropy(
    x: Traced,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Traced:
    recording, target, result = x.recording, as_traced(target), _result_type(x)
    if reduction not in ("none", "mean", "sum") or size_average is not None or reduce is not None:
        raise EpilogueError(
            f'reduction is {reduction!r}. Use "none", "mean" or "sum", and no `size_average` or `reduce`.'
        )
    if not (label_smoothing >= 0) & (label_smoothing <= 1):
        raise EpilogueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1.")
    axis, has_shares = min(len(x.sizes) - 1, 1), target.element.kind == "float"
    wanted = x.sizes if has_shares else (*x.sizes[:axis], *x.sizes[axis + 1 :])
    weight = None if weight is None else with_derivative(as_traced(weight), _of_weights, weight)
    if not x.sizes or len(target.sizes) != len(wanted) or (weight is not None and len(weight.sizes) != 1):
        raise OperandError(
            "Cross entropy needs a class for each row, or a probability for each logit, and one weight a class."
        )
    message = "The target or the weight has an extent of {left}, where the logits have {right}."
    for size, extent in zip(
        (*target.sizes, *(weight.sizes if weight is not None else ())), (*wanted, x.sizes[axis]), strict=False
    ):
        recording.require(size, extent, message, OperandError)

    shifted, _ = _shifted(shaping.movedim(x, axis, -1), -1, None)
    log_total = apply("log", tensors.reduce("sum", apply("exp", shifted), -1, True))
    if has_shares:
        logs = apply("sub", shifted, log_total)
        shares = shaping.movedim(converted(recording, target, logs.element), axis, -1)
        if label_smoothing != 0:
            shares = apply("add", apply("mul", shares, 1 - label_smoothing), label_smoothing / _count(logs, -1))
        terms = apply("mul", logs, shares if weight is None else apply("mul", shares, weight))
        losses = apply("neg", tensors.reduce("sum", terms, -1, True))
        weights, result = tensors.full_like(losses, 1.0), promoted_type(result, target.element)
    else:
        losses, weights = _class_losses(shifted, log_total, target, weight, ignore_index, label_smoothing)
    if reduction == "none":
        return converted(recording, shaping.arranged(losses, range(len(losses.sizes) - 1)), result)
    total = tensors.reduce("sum", losses)
    if reduction == "mean":
        total = apply("div", total, tensors.reduce("sum", shaping.expanded(weights, losses.sizes)))
    return converted(recording, total, result)


NORMALISING: dict[str, Callable[..., Traced]] = {
    **{each.__name__: each for each in (softmax, log_softmax, logsumexp, layer_norm, rms_norm, normalize)},
    "cross_entropy": cross_entropy,
    "var": _spread(lambda variance: variance),
    "std": _spread(_root),
}
