"""Swaps the MLP of a Hugging Face Llama for `ops.nn.GatedMLP`, checks logits and gradients, and times it.

The model is one layer of Llama-3-8B with a small vocabulary and random weights, so nothing is downloaded.
"""

import copy
import statistics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import cutlass_ops as ops

DEVICE, BATCH, LENGTH, HIDDEN, INTERMEDIATE = "cuda", 4, 2048, 4096, 14336
ROUNDS, CALLS = 11, 4


def swap_mlps(model):
    for layer in model.model.layers:
        old = layer.mlp
        layer.mlp = new = ops.nn.GatedMLP(
            old.hidden_size, old.intermediate_size, device="meta", activation=old.config.hidden_act
        ).train(old.training)
        new.gate_proj, new.up_proj, new.down_proj = old.gate_proj, old.up_proj, old.down_proj
    return model


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def logits_and_gradients(model, tokens):
    out = model(tokens, labels=tokens, use_cache=False)
    out.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return out.logits.detach(), gradients


def compare(theirs, ours, tokens):
    (expected_logits, expected), (logits, gradients) = (logits_and_gradients(m, tokens) for m in (theirs, ours))
    assert gradients.keys() == expected.keys()
    errors = relative_error(logits, expected_logits), max(relative_error(gradients[n], expected[n]) for n in expected)
    print("relative error: logits {:.1e}, worst gradient {:.1e}".format(*errors))
    assert errors[0] < 2e-2 and errors[1] < 5e-2  # Both sides round to bf16, at different points.


def peak_mebibytes(step):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def milliseconds(steps):
    """CUDA graphs replayed in turn, because a GPU slows down as it heats up."""
    graphs, times = {name: torch.cuda.CUDAGraph() for name in steps}, {name: [] for name in steps}
    for name, step in steps.items():
        with torch.cuda.graph(graphs[name], stream=torch.cuda.current_stream()):
            for _ in range(CALLS):
                step()
    for name in list(steps) * (ROUNDS + 2):
        times[name].append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        times[name][-1][0].record()
        graphs[name].replay()
        times[name][-1][1].record()
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs[2:]) / CALLS for name, pairs in times.items()}


def report(title, steps):
    for step in steps.values():  # Compiles, and lets each library make its workspaces.
        step()
    memory = {name: peak_mebibytes(step) for name, step in steps.items()}
    times = milliseconds(steps)
    print(title)
    for name, time in times.items():
        print(f"  {name:14} {time:6.2f} ms  {time / times['ops.nn']:.2f} of ours  peak {memory[name]:5.0f} MiB")


def main():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=LENGTH,
    )
    with torch.device(DEVICE):
        theirs = LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
        x, gradient = torch.randn(2, BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16)
    ours = swap_mlps(copy.deepcopy(theirs))
    eager, fused = theirs.model.layers[0].mlp, ours.model.layers[0].mlp
    x = x.clone().requires_grad_()

    with torch.no_grad():
        inference = ops.nn.lower(fused, x)
    ops.par_compile([*inference, *ops.nn.lower(fused, x)])
    compare(theirs, ours, tokens)

    def forward(mlp):
        return torch.no_grad()(lambda: mlp(x))

    def both(mlp):
        return lambda: torch.autograd.grad(mlp(x), [x, *mlp.parameters()], gradient)

    mlps = {"eager": eager, "torch.compile": torch.compile(eager), "ops.nn": fused}
    print(
        f"{BATCH * LENGTH} tokens, {HIDDEN} x {INTERMEDIATE}, {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    report("forward", {name: forward(mlp) for name, mlp in mlps.items()})
    report("forward and backward", {name: both(mlp) for name, mlp in mlps.items()})


if __name__ == "__main__":
    # A backward pass returns to the stream of its forward pass, and a graph cannot capture the default one.
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
