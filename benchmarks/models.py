"""Unmodified models under `torch.compile`: with our backend, against Inductor in the same mode."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.results import Row
from benchmarks.training import check, peak_mib

ROUNDS, ROUND_MS, MIN_STEPS, MAX_STEPS = 7, 100, 3, 20
_SLEEP_CYCLES, _GPU_ROUNDS = 10**8, 3
BACKENDS = "cutlass_ops", "inductor"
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


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _prefill(model: Any, *shape: int) -> Work:
    return Work(model.eval(), lambda words: model(words, logits_to_keep=1).logits, (_words(*shape),))


def _training(model: Any, *shape: int) -> Work:
    return Work(model, lambda words: model(words, labels=words).loss, (_words(*shape),))


def _bert(is_training: bool, has_mask: bool = False) -> Work:
    """With a mask, the last 64 words of every second sequence are padding."""
    model, mask = _built("BertModel", "BertConfig").train(is_training), torch.ones_like(words := _words(32, 512))
    mask[::2, -64:] = 0

    def function(words: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        states = model(words, attention_mask=mask).last_hidden_state
        return states[..., :8].float().square().mean() if is_training else states

    return Work(model, function, (words, mask if has_mask else None))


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
    return Work(model, lambda images: model(images), (_normal(128, 224, 224, 3).permute(0, 3, 1, 2),))


def _qwen_prefill() -> Work:
    """Four layers of Qwen2 1.5B."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    return _prefill(_built("Qwen2ForCausalLM", "Qwen2Config", **sizes, num_hidden_layers=4, use_cache=False), 8, 1024)


def _gemma_training() -> Work:
    """Four layers of Gemma 2 2B."""
    return _training(_built("Gemma2ForCausalLM", "Gemma2Config", num_hidden_layers=4, use_cache=False), 4, 1024)


def _lora_training() -> Work:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return _training(peft.get_peft_model(_llama(), config).bfloat16(), 4, 2048)


def _vit_inference() -> Work:
    model = _built("ViTModel", "ViTConfig").eval()
    return Work(model, lambda images: model(images).last_hidden_state, (_normal(128, 3, 224, 224),))


def _t5_inference() -> Work:
    """T5 small."""
    model = _built("T5Model", "T5Config", use_cache=False).eval()
    given = _words(32, 512), _words(32, 128)
    return Work(model, lambda words, answer: model(words, decoder_input_ids=answer).last_hidden_state, given)


def _whisper_inference() -> Work:
    """Whisper tiny."""
    model = _built("WhisperModel", "WhisperConfig", use_cache=False).eval()
    given = _normal(32, 80, 3000), _words(32, 128)
    return Work(model, lambda sound, words: model(sound, decoder_input_ids=words).last_hidden_state, given)


WORK: dict[str, Callable[[], Work]] = {
    "BERT-base inference, 32 x 512": partial(_bert, False),
    "BERT-base training, 32 x 512": partial(_bert, True),
    "Llama prefill, 4 x 2048": lambda: _prefill(_llama(), 4, 2048),
    "Llama decode, batch 8": _llama_decode,
    "Llama training, 4 x 2048": lambda: _training(_llama(), 4, 2048),
    "ResNet-50 inference, batch 128": _resnet50,
    "Qwen2 prefill, 8 x 1024": _qwen_prefill,
    "Gemma 2 training, 4 x 1024": _gemma_training,
    "GPT-2 training, 8 x 1024": lambda: _training(_built("GPT2LMHeadModel", "GPT2Config", use_cache=False), 8, 1024),
    "Llama with LoRA training, 4 x 2048": _lora_training,
    "ViT-base inference, batch 128": _vit_inference,
    "T5 inference, 32 x (512 + 128)": _t5_inference,
    "Whisper inference, 32 x 30 s": _whisper_inference,
    "BERT-base inference with padding": partial(_bert, False, True),
    "BERT-base training with padding": partial(_bert, True, True),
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


def _gpu_milliseconds(step: Callable[[], object]) -> float:
    """The step is queued behind a sleeping kernel, so the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_SLEEP_CYCLES)
    start.record()
    step()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def compiled(work: Work, backend: str) -> Callable[[], torch.Tensor]:
    return partial(_step, work, torch.compile(work.function, backend=backend, mode=work.mode, dynamic=False))


def median_times(steps: Sequence[Callable[[], object]]) -> list[float]:
    """Of one call of each, in milliseconds. They take turns, and the last sets the length of a round."""
    for step in steps:
        _milliseconds(step, 3)
    count = min(max(round(ROUND_MS / _milliseconds(steps[-1], 1)), MIN_STEPS), MAX_STEPS)
    rounds = [[_milliseconds(step, count) for step in steps] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def gpu_times(steps: Sequence[Callable[[], object]]) -> list[float]:
    """As `median_times`, but of single steps, which are too short to reach the power limit."""
    return [statistics.median(_gpu_milliseconds(step) for _ in range(_GPU_ROUNDS)) for step in steps]


def measured(case: str) -> Row:
    torch.compiler.reset()
    work = WORK[case]()
    steps = [compiled(work, backend) for backend in BACKENDS]
    ours, peer = median_times(steps)
    if work.mode is None:  # Each step of decoding has another cache.
        check(case, *([step().float()] for step in steps))
    peaks = [peak_mib(step) for step in steps]
    gpu = gpu_times(steps)
    note = f"peak {peaks[0]:.0f} MiB, against {peaks[1]:.0f}; on the GPU {gpu[0]:.2f} ms, against {gpu[1]:.2f}"
    return Row("models", "torch.compile", case, ours, peer, "ms", note)


def rows() -> Iterator[Row]:
    return map(measured, WORK)


def first_step(case: str, backend: str) -> float:
    """Seconds, in a new process with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("CUTLASS_OPS", "TORCHINDUCTOR", "TRITON")}
        return float(subprocess.check_output([sys.executable, "-m", __name__, case, backend], env=os.environ | caches))


def first_steps() -> Iterator[Row]:
    for case in ("BERT-base inference with padding", "Llama training, 4 x 2048"):
        ours, peer = (first_step(case, backend) for backend in BACKENDS)
        yield Row("first step", "torch.compile", case, ours, peer, "s")


if __name__ == "__main__":
    print(_milliseconds(compiled(WORK[sys.argv[1]](), sys.argv[2]), 1) / 1000)
