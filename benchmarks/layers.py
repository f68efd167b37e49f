"""Seeded shapes from further layers than those of `architectures`, so that the cost model is not fitted to these."""

from __future__ import annotations

import random

Shape = tuple[int, ...]
Layers = list[tuple[int, int]]
"""N and K"""


def transformer(hidden: int, inner: int, *, qkv: int = 0, is_gated: bool = False, vocabulary: int = 0) -> Layers:
    layers = [(qkv or 3 * hidden, hidden), (hidden, hidden), (inner * (1 + is_gated), hidden), (hidden, inner)]
    return layers + [(vocabulary, hidden)] * bool(vocabulary)


def _bottlenecks(*channels: int) -> Layers:
    """The two 1x1 convolutions of a block that widens fourfold."""
    return [layer for narrow in channels for layer in ((narrow, 4 * narrow), (4 * narrow, narrow))]


OTHERS = [
    *transformer(768, 3072),  # BERT base
    *transformer(1280, 5120),  # GPT-2 large
    *transformer(2048, 5632, qkv=2560, is_gated=True, vocabulary=32000),  # TinyLlama
    *transformer(4096, 14336, qkv=6144, is_gated=True),  # Llama 3 8B
    *transformer(5120, 13824, is_gated=True),  # Llama 2 13B
    *transformer(384, 1536),  # ViT small
    *_bottlenecks(64, 128, 256, 512),  # ResNet-50
    *transformer(1152, 4304),  # SigLIP So400m
    *transformer(1600, 6400),  # GPT-2 XL
    *transformer(896, 4864, qkv=1152, is_gated=True),  # Qwen2 0.5B
    *transformer(3584, 18944, qkv=4608, is_gated=True),  # Qwen2 7B
    *transformer(3072, 8192, is_gated=True, vocabulary=32064),  # Phi-3 mini
    *((10240, 8192), (28672, 8192), (8192, 28672)),  # Llama 3 70B, without the square layer that `dense` has
    *_bottlenecks(96, 192),  # ConvNeXt tiny's first stages
    (1280, 320),  # MobileNetV2
]


def drawn(layers: Layers, count: int, seed: int) -> tuple[Shape, ...]:
    """M is even on a logarithmic scale from 1 to 16384. Above 8 it is a multiple of 8, as servers pad it."""
    generator = random.Random(seed)
    rows = [round(2 ** (14 * (index + generator.random()) / count)) for index in range(count)]
    shapes: list[Shape] = []
    for m in (m if m <= 8 else -(-m // 8) * 8 for m in rows):
        shapes.append(generator.choice([(m, *layer) for layer in layers if (m, *layer) not in shapes]))
    return tuple(shapes)


def drawn_convolutions(count: int, seed: int) -> tuple[Shape, ...]:
    """With the usual sides and channels in any combination, and 2^30 to 2^37 multiplications."""
    generator, shapes = random.Random(seed), list[Shape]()
    while len(shapes) < count:
        images, side = 2 ** generator.randint(0, 8), generator.choice((8, 14, 19, 28, 38, 56, 80, 112, 200))
        channels = generator.choice((32, 64, 80, 128, 160, 256, 320, 448, 512, 768, 1024))
        filters, stride = channels * generator.choice((1, 1, 2)), generator.choice((1, 1, 1, 2))
        taps = generator.choice((3, 3, 3, 5))
        if 2**30 <= images * (side // stride * taps) ** 2 * channels * filters <= 2**37:
            shapes.append((images, side, channels, filters, taps, stride, 1))
    return tuple(shapes)
