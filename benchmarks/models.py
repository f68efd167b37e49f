"""Unmodified models under `torch.compile`: with our backend, against Inductor in the same mode."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.results import Row
from benchmarks.training import check, peak_mib

ROUNDS, STEPS = 7, 3
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
"""Llama 3 8B's."""


class Work(NamedTuple):
    model: torch.nn.Module
    function: Callable[..., torch.Tensor]
    """It calls the model, and is what gets compiled. In training it returns the loss."""
    args: tuple[Any, ...]
    mode: str | None = None


def _built(name: str, config: str, **sizes: Any) -> Any:
    """With random weights."""
    import transformers

    with torch.device("cuda"):
        return getattr(transformers, name)(getattr(transformers, config)(**sizes)).bfloat16()


def _llama() -> Any:
    return _built("LlamaForCausalLM", "LlamaConfig", **_LLAMA, num_hidden_layers=4, use_cache=False)


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(1, 30000, shape, device="cuda")


def _bert_inference() -> Work:
    model = _built("BertModel", "BertConfig").eval()
    return Work(model, lambda words: model(words).last_hidden_state, (_words(32, 512),))


def _bert_training() -> Work:
    model = _built("BertModel", "BertConfig")
    return Work(
        model, lambda words: model(words).last_hidden_state[..., :8].float().square().mean(), (_words(32, 512),)
    )


def _llama_prefill() -> Work:
    model = _llama().eval()
    return Work(model, lambda words: model(words, logits_to_keep=1).logits, (_words(4, 2048),))


def _llama_training() -> Work:
    model = _llama()
    return Work(model, lambda words: model(words, labels=words).loss, (_words(4, 2048),))


def _llama_decode() -> Work:
    """One token for each of 8 sequences. The cache fills as it is timed, and attention reads all of it each time."""
    from transformers import StaticCache

    model = _llama().eval()
    cache = StaticCache(config=model.config, max_cache_len=512)
    with torch.no_grad():
        model(_words(8, 16), past_key_values=cache, use_cache=True)
    return Work(
        model,
        lambda words: model(words, past_key_values=cache, use_cache=True).logits,
        (_words(8, 1),),
        "reduce-overhead",
    )


def _resnet50() -> Work:
    import torchvision

    model = torchvision.models.resnet50().to("cuda", torch.bfloat16, memory_format=torch.channels_last).eval()
    images = torch.randn(128, 224, 224, 3, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    return Work(model, lambda images: model(images), (images,))


WORK = {
    "BERT-base inference, 32 x 512": _bert_inference,
    "BERT-base training, 32 x 512": _bert_training,
    "Llama prefill, 4 x 2048": _llama_prefill,
    "Llama decode, batch 8": _llama_decode,
    "Llama training, 4 x 2048": _llama_training,
    "ResNet-50 inference, batch 128": _resnet50,
}


def _step(work: Work, function: Callable[..., torch.Tensor]) -> torch.Tensor:
    with torch.set_grad_enabled(work.model.training):
        result = function(*work.args)
    if work.model.training:
        result.backward()
        work.model.zero_grad()
    return result.detach()


def _milliseconds(step: Callable[[], object], count: int) -> float:
    """By the wall clock, so that the host's time counts."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / count


def measured(case: str) -> Row:
    torch.compiler.reset()
    work = WORK[case]()
    steps = [
        partial(_step, work, torch.compile(work.function, backend=backend, mode=work.mode, dynamic=False))
        for backend in ("cutlass_ops", "inductor")
    ]
    for step in steps:
        _milliseconds(step, 3)
    if work.mode is None:  # Each step of decoding has another cache.
        check(case, *([step().float()] for step in steps))
    peaks = [peak_mib(step) for step in steps]
    rounds = [[_milliseconds(step, STEPS) for step in steps] for _ in range(ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return Row("models", "torch.compile", case, ours, peer, "ms", f"peak {peaks[0]:.0f} MiB, against {peaks[1]:.0f}")


def rows() -> Iterator[Row]:
    return map(measured, WORK)
