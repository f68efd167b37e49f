"""`Quantized`: a matrix of 8 or 4 bits with a scale for each block. docs/quantized.md has the formats."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from cutlass_ops.arguments import codes as nibbles
from cutlass_ops.arguments.arrays import cast, counting, element_of, last_axis_outermost, library_of, stable_order
from cutlass_ops.arguments.dtypes import E4M3, I8, U8, as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.views import TensorSpec, packed_strides

ROW_BLOCK = (1, 128)
"""The block to which a kernel can quantise its results."""

_MAX_WHOLE_ZERO = 127
"""The kernel puts it into a bf16's mantissa."""


class Format(NamedTuple):
    """All about a `Quantized` but its tensors."""

    block: tuple[int, int]
    parts: tuple[str, ...] = ("scale",)
    """Its tensors beside the data. A 4-bit one may also have a "zero" and an "order"."""
    packed_axis: int = 0
    """-1 or -2, if each byte along that axis holds two 4-bit codes."""
    padding: int = 0
    """The codes past that axis's end."""

    def shape_of(self, data: Sequence[Any]) -> tuple[Any, ...]:
        """From that of the data."""
        shape = [*data]
        if self.packed_axis:
            shape[self.packed_axis] = 2 * shape[self.packed_axis] - self.padding
        return tuple(shape)


def scale_ranks(rank: int) -> tuple[int, ...]:
    """As `dense` takes them. A kernel reads the scales of many rows for one block of K at a time."""
    return (*range(rank - 1), -1)


def read_block(block: Any) -> tuple[int, int]:
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not is_pair or any(isinstance(side, bool) or not hasattr(side, "__index__") or side < 1 for side in block):
        raise OperandError(f"block is {block!r}, but must be two positive integers, such as (1, 128).")
    return operator.index(block[0]), operator.index(block[1])


def check_blocks(name: str, found: Sequence[Any], shape: Sequence[Any], block: tuple[int, int]) -> None:
    """That a tensor of the shape `found` has a value for each block."""
    wanted = (*shape[:-2], (shape[-2] + block[0] - 1) // block[0], (shape[-1] + block[1] - 1) // block[1])
    if tuple(found) != wanted:
        raise OperandError(
            f"{name} has shape {tuple(found)}, but a matrix of shape {tuple(shape)} in blocks of {block} needs"
            f" {wanted}."
        )


def _swapped(part: Any) -> Any:
    if not isinstance(part, TensorSpec):
        return part.swapaxes(-1, -2)
    shape: Any = part.shape
    strides = part.strides or ((shape[1], 1) if len(shape) == 2 else packed_strides((1, *shape[1:])))
    return TensorSpec(
        (*shape[:-2], shape[-1], shape[-2]), part.dtype, (*strides[:-2], strides[-1], strides[-2]), part.alignment
    )


def _as_zero(zero: Any, scale: Any) -> Any:
    """None for the usual one, int32 if the kernel can take it from the codes, and otherwise f32."""
    if zero is None or (isinstance(zero, Real) and zero == nibbles.USUAL_ZERO):
        return None
    if isinstance(zero, Real):
        zero = library_of(scale).full_like(scale, zero)
    element_of(zero, "zero")
    if tuple(zero.shape) not in ((), tuple(scale.shape)):
        raise OperandError(f"zero has shape {tuple(zero.shape)}, but must be a number or have {tuple(scale.shape)}.")
    zero = library_of(scale).zeros_like(scale) + cast(zero, "float32")
    if (zero == nibbles.USUAL_ZERO).all():
        return None
    is_whole = ((zero == zero.round()) & (zero >= 0) & (zero <= _MAX_WHOLE_ZERO)).all()
    return last_axis_outermost(cast(zero, "int32") if is_whole else zero)


class Quantized:
    """`data * scale`, for e4m3 or int8 data and a scale for each block of its last two axes.

    It holds the very tensors that it is given. 4-bit weights come from `from_codes`, `from_gptq` and `from_awq`.
    """

    data: Any
    scale: Any
    zero: Any
    order: Any
    """If the columns of a 4-bit weight were sorted into their groups: the one that each was before."""
    format: Format

    def __init__(self, data: Any, scale: Any, block: Sequence[int]) -> None:
        for name, part in (("data", data), ("scale", scale)):
            if not (hasattr(part, "shape") and hasattr(part, "dtype")):
                raise OperandError(f"{name} is a {type(part).__name__}, but must be a tensor.")
        if as_dtype(data.dtype, "data's dtype") not in (E4M3, I8) or len(data.shape) < 2:
            raise OperandError(
                f"data is {data.dtype} of shape {tuple(data.shape)}, but must be a matrix of float8_e4m3fn or int8. Use"
                " `ops.quantize` for floats, and `Quantized.from_codes` for 4 bits."
            )
        if as_dtype(scale.dtype, "scale's dtype").kind != "float":
            raise OperandError(f"scale is {scale.dtype}, but must be of a float type.")
        self.data, self.scale, self.zero, self.order, self.format = data, scale, None, None, Format(read_block(block))
        if all(type(size) is int for size in (*data.shape, *scale.shape)):  # Otherwise the call checks them.
            check_blocks("scale", scale.shape, data.shape, self.block)

    @staticmethod
    def of_parts(parts: Sequence[Any], format: Format) -> Quantized:
        """The inverse of `parts`. It checks nothing."""
        named, made = dict(zip(format.parts, parts[1:], strict=True)), object.__new__(Quantized)
        made.data, made.scale, made.zero, made.order = parts[0], named["scale"], named.get("zero"), named.get("order")
        made.format = format
        return made

    @staticmethod
    def from_codes(
        codes: Any, scale: Any, zero: Any = nibbles.USUAL_ZERO, *, group: int | None = None, order: Any = None
    ) -> Quantized:
        """The 4-bit weight `(codes - zero) * scale`, from uint8 codes (N, K) in 0 to 15, which it packs anew.

        `scale`, and `zero` if it is a tensor, are (N, K / group). The group is 32, 64, 128 or K, and is needed only if
        the shapes leave it open. `order` has, for each column of the codes, the column of the weight that it is.
        """
        if element_of(codes, "codes") is not U8 or codes.ndim < 2:
            raise OperandError(
                f"codes is {codes.dtype} of shape {tuple(codes.shape)}, but must be uint8 of the shape (N, K), with one"
                " code from 0 to 15 in each. For a checkpoint's packed words, use `from_gptq` or `from_awq`."
            )
        if (codes > 15).any():
            raise OperandError(
                f"codes holds {int(codes.max())}, but a code is from 0 to 15. If each byte holds two, unpack them."
            )
        if element_of(scale, "scale").kind != "float" or tuple(scale.shape[:-1]) != tuple(codes.shape[:-1]):
            raise OperandError(
                f"scale is {scale.dtype} of shape {tuple(scale.shape)}, but codes {tuple(codes.shape)} need floats of"
                f" the shape ({', '.join(map(str, codes.shape[:-1]))}, {codes.shape[-1]} / group)."
            )
        block = 1, nibbles.group_of(codes.shape[-1], scale.shape[-1], group)
        check_blocks("scale", scale.shape, codes.shape, block)
        if order is not None:
            k, is_whole = codes.shape[-1], element_of(order, "order").kind == "int"
            if not is_whole or tuple(order.shape) != (k,) or (order[stable_order(order)] != counting(k, order)).any():
                raise OperandError(f"order must be a vector with each integer from 0 to {k - 1} once.")
            order = cast(order, "int32")
        return packed_codes(codes, scale, block[1], _as_zero(zero, cast(scale, "float32")), order)

    @staticmethod
    def from_gptq(qweight: Any, scales: Any, qzeros: Any, g_idx: Any = None, *, group: int | None = None) -> Quantized:
        """The (N, K) weight of a 4-bit GPTQ layer, from its tensors as they are saved."""
        return _of_checkpoint(nibbles.read_gptq(qweight, scales, qzeros, g_idx, group))

    @staticmethod
    def from_awq(qweight: Any, scales: Any, qzeros: Any, *, group: int | None = None) -> Quantized:
        """The (N, K) weight of a 4-bit AWQ layer in the GEMM version, from its tensors as they are saved."""
        return _of_checkpoint(nibbles.read_awq(qweight, scales, qzeros, group))

    @property
    def parts(self) -> list[Any]:
        """The data, and the tensors that the format names."""
        return [self.data, *[getattr(self, name) for name in self.format.parts]]

    @property
    def block(self) -> tuple[int, int]:
        return self.format.block

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.format.shape_of(self.data.shape)

    @property
    def mT(self) -> Quantized:
        block, names, axis, padding = self.format
        parts = [
            part if name == "order" else _swapped(part) for name, part in zip(("", *names), self.parts, strict=True)
        ]
        return Quantized.of_parts(parts, Format((block[1], block[0]), names, -3 - axis if axis else 0, padding))

    @property
    def T(self) -> Quantized:
        if len(self.data.shape) != 2:
            raise OperandError(f"`.T` is for one matrix, but this has {len(self.data.shape)} axes. Write `.mT`.")
        return self.mT

    def to(self, device: Any) -> Quantized:
        """Of torch tensors."""
        if not isinstance(device, (str, int)) and type(device).__name__ != "device":
            raise OperandError(f"`to` takes a device, but got {device!r}. For a float tensor, use `dequantize`.")
        return Quantized.of_parts([part.to(device) for part in self.parts], self.format)

    def dequantize(self, dtype: Any = "float32") -> Any:
        """As a tensor of the library that it is held in. It is computed in f32 or f64, and rounded once."""
        if self.format.packed_axis == -2:
            return self.mT.dequantize(dtype).swapaxes(-1, -2)
        element_of(self.data, "data")
        if self.format.packed_axis and hasattr(self.data, "recording"):
            raise OperandError("A traced function can only multiply a 4-bit weight. `dequantize` it outside.")
        if (target := as_dtype(dtype)).kind != "float":
            raise OperandError(f"dtype is {dtype!r}, but must be a float type.")
        real, block = "float64" if target.bytes == 8 else "float32", self.block
        rows, columns = (counting(n, self.scale) // side for n, side in zip(self.shape[-2:], block, strict=True))

        def spread(part: Any) -> Any:
            return cast(part, real)[..., rows, :][..., columns]

        if self.format.packed_axis:
            codes = cast(nibbles.unpack(self.data, self.format.padding), real)
            values = (codes - (nibbles.USUAL_ZERO if self.zero is None else spread(self.zero))) * spread(self.scale)
        else:
            values = cast(self.data, real) * spread(self.scale)
        return cast(values if self.order is None else values[..., stable_order(self.order)], target.storage.name)

    def __matmul__(self, other: Any) -> Any:
        if (recording := getattr(self.data, "recording", None)) is None:
            raise OperandError(
                "A `Quantized` has no `@` outside `@ops.jit`. Use that or `ops.Gemm`, or `dequantize` it."
            )
        return recording.vocabulary.call("matmul", self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, `F.linear` and its like let one through to a trace."""
        raise OperandError(
            f"PyTorch's `{getattr(function, '__name__', function)}` takes no `Quantized`. Use `ops.Gemm` or `@ops.jit`,"
            " or `dequantize` it."
        )

    def __repr__(self) -> str:
        dtype = "int4" if self.format.packed_axis else str(self.data.dtype).removeprefix("torch.")
        return f"Quantized({dtype}, shape={self.shape}, block={self.block})"


def packed_codes(codes: Any, scale: Any, group: int, zero: Any = None, order: Any = None) -> Quantized:
    """From parts that are known to be right."""
    named = {"scale": last_axis_outermost(cast(scale, "float32")), "zero": zero, "order": order}
    names = tuple(name for name, part in named.items() if part is not None)
    format = Format((1, group), names, -1, -codes.shape[-1] % nibbles.UNIT)
    return Quantized.of_parts([nibbles.pack(codes), *(named[name] for name in names)], format)


def _of_checkpoint(layer: nibbles.Checkpoint) -> Quantized:
    check_blocks("scales, transposed,", layer.scale.shape, layer.codes.shape, (1, layer.group))
    zero = _as_zero(layer.zero, cast(layer.scale, "float32"))
    return packed_codes(layer.codes, layer.scale, layer.group, zero, layer.order)
