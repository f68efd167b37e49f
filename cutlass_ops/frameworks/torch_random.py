"""Draws dropout's seeds from PyTorch's generators."""

from __future__ import annotations

from typing import Any

import torch

from cutlass_ops.arguments.locks import Lock
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.frameworks.callees import SEED_TENSOR
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.torch_tensors import TORCH
from cutlass_ops.runtime.driver import Device

_lock = Lock()
_PHILOX_STEP = 4
"""A generator's offset is a multiple of it."""


def draw_seed(device: int) -> int:
    """It launches nothing."""
    if device == HOST or not torch.cuda.is_available():
        return int(torch.randint(2**62, ()))
    torch.cuda.init()
    generator = torch.cuda.default_generators[device]
    with _lock:
        generator.set_offset((offset := generator.get_offset()) + _PHILOX_STEP)
    return hash((*divmod(generator.initial_seed(), 2**32), offset))


def seed_tensor(device: Any) -> Any:
    """For a CUDA graph or a compiled one, which draws it anew whenever it runs."""
    return torch.randint(2**62, (1,), device=device)


def draw(objects: dict[str, Any], device: Device, stream: int) -> tuple[int, int]:
    """The seed and its address. They are also added to `objects`, with any tensor at that address."""
    if not device.is_capturing(stream):
        objects[SEED], objects[SEED_ADDRESS] = numbers = draw_seed(device.index), 0
        return numbers
    with TORCH.on_stream(device.index, stream):
        objects[SEED_TENSOR] = tensor = seed_tensor(device.index)
    objects[SEED], objects[SEED_ADDRESS] = numbers = 0, tensor.data_ptr()
    return numbers
