"""Runs convolutions into guarded buffers, and checks them against PyTorch in float64."""

import torch

import cutlass_ops as ops
from cutlass_ops import Tile
from tests.convolutions import channels_last
from tests.gpu.support import Guarded, assert_matches, launched, quarters, widened


def fixed(kind, api, **options):
    """A fixed tile, so that all sizes share one kernel."""
    tile = Tile(128, 128, 64, schedule="pingpong") if api == 3 else Tile(64, 64, 32)
    return ops.Conv2d(kind, **{"api": api, "tile": tile, **options})


def tensor(shape, dtype=torch.float16):
    return channels_last(quarters(*shape, dtype=dtype))


def guarded(shape, dtype=torch.float32):
    """Channels-last, if it has four axes."""
    if len(shape) != 4:
        return Guarded(shape, dtype)
    buffer = Guarded((shape[0], *shape[2:], shape[1]), dtype)
    buffer.tensor = buffer.tensor.permute(0, 3, 1, 2)
    return buffer


def families(call):
    """Such as "conv_3x" and "reduce"."""
    words = [name.split("_") for name in launched(call)]
    return {"_".join(word[2:4]) if word[2] in ("conv", "gemm") else word[2] for word in words}


def check_conv(
    plan, kind, geometry, function=lambda accum: accum, *, dtype=torch.float16, is_flipped=False, ab=None, **operands
):
    """Returns the families of the kernels that ran. Outputs are f32, or int32 for integers."""
    A, B = ab or (tensor(shape, dtype) for shape in geometry.shapes(kind)[:2])
    exact = geometry.exact(kind, A, B, is_flipped=is_flipped)
    expected = function(exact, **{name: widened(value) for name, value in operands.items()})
    expected = expected if isinstance(expected, dict) else {"D": expected}
    output_type = torch.float32 if dtype.is_floating_point else torch.int32
    buffers = {name: guarded(value.shape, output_type) for name, value in expected.items()}
    keywords = {**geometry.keywords, "output_shape": exact.shape, **operands}
    ran = families(lambda: plan.run(A, B, out={name: buffer.tensor for name, buffer in buffers.items()}, **keywords))
    for name, buffer in buffers.items():
        try:
            assert_matches(buffer.tensor, expected[name])
            buffer.assert_intact()
        except AssertionError as error:
            raise AssertionError(f"output {name!r} of {kind} for {geometry} by {ran}: {error}") from None
    return ran
