"""RoPE in a projection's own kernel, on a GPU if there is one and otherwise through `reference`."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests import stand_in
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.layers import (
    BF16,
    F64,
    arguments,
    assert_as_close_as_eager,
    assert_trains_as_closely_as_eager,
    launch_count,
    normal,
)
from tests.unit.test_properties import assert_stays_inside_its_memory

pytestmark = pytest.mark.usefixtures("launches")


def by_halves(x, cos, sin):
    """As Llama has it."""
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * torch.cat((cos, cos), -1) + torch.cat((-second, first), -1) * torch.cat((sin, sin), -1)


def by_chunks(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def interleaved(x, cos, sin):
    """As GPT-J has it."""
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def by_pairs(x, cos, sin):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def projection(rope, head, is_per_head):
    def rotated(x, cos, sin):
        turning = 2 * cos.shape[-1]
        if turning == head:
            return rope(x, cos, sin)
        return torch.cat((rope(x[..., :turning], cos, sin), x[..., turning:]), -1)

    def layer(x, w, bias, cos, sin):
        batch, tokens, _ = x.shape
        projected = F.linear(x, w, bias)
        if is_per_head:  # As GPT-NeoX has it
            q, k, v = projected.view(batch, tokens, -1, 3 * head).transpose(1, 2).chunk(3, -1)
        else:
            parts = projected.split([4 * head, head, head], -1)
            q, k, v = (each.view(batch, tokens, -1, head).transpose(1, 2) for each in parts)
        return rotated(q, cos[:tokens], sin[:tokens]), rotated(k, cos[:tokens], sin[:tokens]), v

    return layer


def operands(head, turning, dtype=BF16, tokens=150):
    angles = normal(400, turning // 2, dtype=F64)
    return [
        *arguments([(2, tokens, 64), (6 * head, 64), (6 * head,)], dtype),
        angles.cos().to(dtype),
        angles.sin().to(dtype),
    ]


@pytest.mark.parametrize(
    ("rope", "head", "turning", "is_per_head"),
    [
        (by_halves, 128, 128, False),
        (by_chunks, 64, 64, False),
        (by_halves, 80, 20, False),
        (by_chunks, 96, 24, True),
        (by_halves, 256, 256, False),
        (by_halves, 12, 6, False),
        (interleaved, 64, 64, False),
        (interleaved, 256, 64, True),
        (by_pairs, 128, 128, False),
    ],
)
def test_a_projection_with_rope_is_one_kernel(rope, head, turning, is_per_head):
    layer, given = projection(rope, head, is_per_head), operands(head, turning)
    assert launch_count(layer, *given) == 1
    assert_as_close_as_eager(layer, given, found := ops.jit(layer)(*given))
    assert all(each.is_contiguous() for each in found)
    if DEVICE == "cpu":
        with stand_in.installed() as driver:
            assert_stays_inside_its_memory(ops.jit(layer).lower(*given)._spec, driver)


@pytest.mark.parametrize("rope", [by_halves, by_pairs])
def test_its_gradients(rope):
    layer, (*given, cos, sin) = projection(rope, 64, False), operands(64, 32)
    fused = ops.jit(layer)
    ours = lambda *given: fused(*given, cos, sin)  # noqa: E731
    assert_trains_as_closely_as_eager(lambda *given: layer(*given, cos.to(given[0]), sin.to(given[0])), given, ours)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(F64, {}), (BF16, {"api": 2}), (BF16, {"tile": ops.Tile(128, 96, 64)}), (BF16, {"scheduler": "stream_k"})],
    ids=str,
)
def test_with_other_kernels(dtype, options):
    layer, given = projection(by_halves, 64, False), operands(64, 32, dtype)
    assert_as_close_as_eager(layer, given, ops.jit(layer, **options)(*given))


def test_with_a_norm_before_it_and_positions_from_a_table():
    def layer(x, w, positions, cos, sin):
        q = F.linear(F.rms_norm(x, (64,), eps=1e-6), w).unflatten(-1, (-1, 32))
        return by_halves(q, cos[positions][:, None], sin[positions][:, None]).flatten(1)

    x, w, cos, sin = arguments([(3000, 64), (1024, 64), (50, 16), (50, 16)])
    given = x, w, torch.randint(50, (3000,), device=DEVICE), cos, sin
    assert launch_count(layer, *given) == 2
    assert_as_close_as_eager(layer, given, ops.jit(layer)(*given))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_in_the_epilogue_of_a_plan(dtype):
    def epilogue(accum, cos, sin):
        heads = accum.unflatten(-1, (-1, 8))
        return torch.cat((by_halves(heads[..., :4], cos, sin), heads[..., 4:]), -1).flatten(-2)

    a, cos = torch.arange(1, 9, device=DEVICE).to(dtype)[None], torch.zeros(2, device=DEVICE)
    found = ops.Gemm(epilogue=epilogue).run(a, torch.eye(8, device=DEVICE, dtype=dtype), cos=cos, sin=cos + 1)
    assert found.tolist() == [[-3, -4, 1, 2, 5, 6, 7, 8]]
