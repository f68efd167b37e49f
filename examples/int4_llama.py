"""Quantises a Hugging Face Llama to 4 bits with one call, and decodes with it. Its weights are random."""

import copy
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import cutlass_ops as ops

BATCH, STEPS = 8, 100


def linear_mib(model):
    layers = [each for each in model.modules() if isinstance(each, (torch.nn.Linear, ops.nn.QuantizedLinear))]
    return sum(tensor.nbytes for layer in layers for tensor in (*layer.parameters(), *layer.buffers())) / 2**20


def milliseconds_per_token(model, prompt):
    cache = StaticCache(config=model.config, max_cache_len=512)
    model(prompt, past_key_values=cache)
    step = torch.compile(lambda words: model(words, past_key_values=cache).logits.argmax(-1), mode="reduce-overhead")
    words = prompt[:, -1:].clone()
    for count in (3, STEPS):  # The first round compiles.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            words.copy_(step(words))
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / STEPS


config = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, num_hidden_layers=4)
with torch.device("cuda"), torch.no_grad():
    wide, prompt = LlamaForCausalLM(config).bfloat16().eval(), torch.randint(30000, (BATCH, 16))

narrow = ops.nn.quantize_(copy.deepcopy(wide), "int4")

with torch.no_grad():
    for name, layer in narrow.named_modules():  # The bf16 model gets the same values, so that the two must agree.
        if isinstance(layer, ops.nn.QuantizedLinear):
            wide.get_submodule(name).weight.copy_(layer.weight.dequantize())
    found, expected = narrow(prompt).logits.float(), wide(prompt).logits.float()
    assert torch.dist(found, expected) < 0.05 * expected.norm()
    for name, model in (("bf16", wide), ("int4", narrow)):
        print(
            f"{name}: {milliseconds_per_token(model, prompt):.2f} ms a token, {linear_mib(model):.0f} MiB of linear"
            f" layers"
        )
