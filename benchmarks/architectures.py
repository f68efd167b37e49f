"""The products and convolutions of real architectures, from which `--seed` draws shapes that nobody has chosen."""

from __future__ import annotations

import random
from collections.abc import Callable

from benchmarks.layers import Layers, Shape, transformer

_MAX_ELEMENTS = 2**29
"""Of one matrix or one batch of images."""

LANGUAGE: Layers = [
    *transformer(768, 3072, vocabulary=50257),  # GPT-2
    *transformer(1024, 4096, vocabulary=30522),  # BERT large
    *transformer(1536, 8960, qkv=2048, is_gated=True, vocabulary=151936),  # Qwen2 1.5B
    *transformer(2048, 8192, qkv=3072, is_gated=True, vocabulary=128256),  # Llama 3.2 1B
    *transformer(2560, 10240, vocabulary=50304),  # Pythia 2.8B
    *transformer(4096, 11008, is_gated=True, vocabulary=32000),  # Llama 2 7B
    *transformer(4544, 18176, qkv=4672, vocabulary=65024),  # Falcon 7B
    *transformer(1280, 5120, vocabulary=51865),  # Whisper large's decoder
]
"""Any number of tokens may pass through these."""

OTHERS: list[tuple[int, Layers]] = [
    (197, transformer(768, 3072)),  # ViT base
    (257, transformer(1024, 4096)),  # ViT large, with patches of 14
    (1500, transformer(512, 2048)),  # Whisper base's encoder
    (1500, transformer(1280, 5120)),  # Whisper large's
    *((side**2, transformer(c, 4 * c, is_gated=True)) for side, c in ((64, 320), (32, 640), (16, 1280))),  # A U-Net
    *((side**2, transformer(c, 4 * c)[2:]) for side, c in ((56, 128), (28, 256), (14, 512))),  # ConvNeXt base
]
"""Each with the tokens of one sample."""


def _convolution(side: int, channels: int, filters: int, taps: int, stride: int = 1, groups: int = 1) -> Shape:
    return side, channels, filters, taps, stride, groups


def _stages(side: int, *widths: int) -> list[Shape]:
    """Each has 3x3 layers of its width, and a strided one that leads to the next."""
    same = [_convolution(side >> n, width, width, 3) for n, width in enumerate(widths)]
    return same + [_convolution(side >> n, *widths[n : n + 2], 3, 2) for n in range(len(widths) - 1)]


_RESNET = [
    _convolution(224, 3, 64, 7, 2),
    *_stages(56, 64, 128, 256, 512),
    *(_convolution(56 >> n, *pair, 1) for n in range(4) for pair in ((64 << n, 256 << n), (256 << n, 64 << n))),
]
_YOLO = [_convolution(640, 3, 48, 3, 2), *_stages(320, 48, 96, 192, 384, 576), _convolution(40, 960, 384, 1)]
_CONVNEXT = [
    _convolution(224, 3, 96, 4, 4),
    *(_convolution(56 >> n, 96 << n, 96 << n, 7, groups=96 << n) for n in range(4)),
    *(_convolution(56 >> n, 96 << n, 192 << n, 2, 2) for n in range(3)),
]
_U_NET = [
    *(_convolution(*layer, 3) for layer in ((64, 4, 320), (64, 320, 320), (32, 320, 640), (32, 640, 640))),
    *(_convolution(*layer, 3) for layer in ((16, 1280, 1280), (16, 2560, 1280), (32, 1920, 640), (64, 960, 320))),
    _convolution(64, 320, 320, 3, 2),
]
_VAE = [_convolution(*layer, 3) for layer in ((512, 3, 128), (512, 128, 128), (256, 256, 256), (128, 512, 512))]

IMAGES: list[tuple[tuple[int, ...], list[Shape]]] = [
    ((32, 64, 128, 256), _RESNET),
    ((8, 16, 32), _YOLO),
    ((32, 64, 128), _CONVNEXT),
    ((2, 4, 8, 16), _U_NET),
    ((1, 2, 4), _VAE),
]
"""Each with its usual batch sizes. The U-Net and the VAE are Stable Diffusion's."""


def _distinct(count: int, draw: Callable[[], Shape | None]) -> tuple[Shape, ...]:
    shapes: set[Shape] = set()
    while len(shapes) < count:
        shapes.update(filter(None, [draw()]))
    return tuple(sorted(shapes))


def products(layout: str, count: int, seed: int) -> tuple[Shape, ...]:
    """NT is a linear layer, NN the gradient of its input, and TN that of its weight. Only the first also decodes."""
    generator = random.Random(f"{layout} {seed}")

    def draw() -> Shape | None:
        if generator.random() < 0.6:
            tokens, (n, k) = round(2 ** generator.uniform(0 if layout == "NT" else 9, 14)), generator.choice(LANGUAGE)
            tokens = tokens if tokens <= 8 else -(-tokens // 8) * 8
        else:
            length, layers = generator.choice(OTHERS)
            tokens, (n, k) = length * 2 ** generator.randint(0, 6), generator.choice(layers)
        shape = {"NT": (tokens, n, k), "NN": (tokens, k, n), "TN": (n, k, tokens)}[layout]
        return shape if max(tokens * n, tokens * k, n * k) <= _MAX_ELEMENTS else None

    return _distinct(count, draw)


def convolutions(count: int, seed: int) -> tuple[Shape, ...]:
    """One is always depthwise, and one has three channels."""
    generator = random.Random(seed)
    needed = [_CONVNEXT[1:5], [_RESNET[0], _YOLO[0], _CONVNEXT[0]]]

    def draw() -> Shape:
        batches, layers = ((32,), needed.pop()) if needed else generator.choice(IMAGES)
        return generator.choice(batches), *generator.choice(layers)

    return _distinct(count, draw)
