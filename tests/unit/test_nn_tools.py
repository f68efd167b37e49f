"""`ops.nn` with the libraries that save, adapt and shard models. Without a GPU, `reference` stands in for kernels."""

import copy
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import cutlass_ops as ops
from examples.llama_mlp import swap_mlps
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401

pytestmark = pytest.mark.usefixtures("launches")
ROOT = Path(__file__).parents[2]


def llamas(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes, **settings)).to(DEVICE)
    return theirs, swap_mlps(copy.deepcopy(theirs)), torch.randint(64, (2, 12), device=DEVICE)


def layers():
    model = torch.nn.Sequential(ops.nn.GatedMLP(16, 24, bias=True), ops.nn.Linear(16, 24, activation="gelu"))
    return model.to(DEVICE)


def assert_same_training(ours, theirs, tokens):
    outputs = [model(tokens, labels=tokens) for model in (ours, theirs)]
    assert_close(*(each.logits for each in outputs))
    sum(each.loss for each in outputs).backward()
    assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)))


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    dist.destroy_process_group()


def test_accelerate_and_safetensors_save_every_weight(tmp_path):
    model = layers()
    Accelerator().save_model(model, tmp_path)
    safetensors.torch.save_model(model, tmp_path / "direct.safetensors")
    for name in ("model", "direct"):
        safetensors.torch.load_model(loaded := layers(), tmp_path / f"{name}.safetensors")
        assert_close(loaded.state_dict(), model.state_dict(), 0)


def test_a_saved_llama_opens_as_a_stock_one(tmp_path):
    theirs, ours, _ = llamas(mlp_bias=True)
    ours.save_pretrained(tmp_path)
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict(), theirs.state_dict(), 0)


def test_fsdp_trains_it_and_a_distributed_checkpoint_keeps_it(one_rank, tmp_path, launches):  # noqa: F811
    plain, x = layers(), torch.randn(40, 16, device=DEVICE)
    sharded = copy.deepcopy(plain)
    for each in (*sharded, sharded):
        fully_shard(each, mesh=one_rank)
    sharded(x).square().sum().backward()
    count = len(launches)
    plain(x).square().sum().backward()
    assert len(launches) == 2 * count
    assert_close([p.grad.full_tensor() for p in sharded.parameters()], [p.grad for p in plain.parameters()])

    checkpoint.save(get_model_state_dict(sharded), checkpoint_id=tmp_path)
    checkpoint.load(state := get_model_state_dict(loaded := layers()), checkpoint_id=tmp_path)
    set_model_state_dict(loaded, state)
    assert_close(loaded.state_dict(), plain.state_dict(), 0)


@pytest.mark.parametrize("targets", ["all-linear", ["up_proj"], ["down_proj"]], ids=str)
def test_lora_on_a_llama_matches_the_stock_model(targets, launches):  # noqa: F811
    *models, tokens = llamas()
    theirs, ours = (get_peft_model(m, LoraConfig(target_modules=targets, init_lora_weights=False)) for m in models)
    ours.load_state_dict(theirs.state_dict())
    assert_same_training(ours, theirs, tokens)
    adapted, merged = theirs(tokens).logits, ours.merge_and_unload()
    launches.clear()
    assert_close(merged(tokens).logits, adapted)
    assert len(launches) == 2  # One call for each MLP


def test_lora_adapts_a_plain_linear_and_leaves_an_activated_one_alone():
    model = torch.nn.Sequential(ops.nn.Linear(16, 24, activation="gelu"), ops.nn.Linear(24, 16)).to(DEVICE)
    assert all(isinstance(layer, ops.nn.Linear) for layer in model)
    with pytest.raises(ValueError, match="not supported"):
        get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["0"]))
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert {name.split(".")[2] for name, _ in adapted.named_parameters() if "lora" in name} == {"1"}
    before = adapted(x := torch.randn(40, 16, device=DEVICE))
    assert_close(adapted.merge_and_unload()(x), before)


def test_a_linear_that_gains_an_activation_stops_passing_for_an_affine_one():
    class Derived(ops.nn.Linear):
        pass

    layer = ops.nn.Linear(4, 4)
    for layer.activation, is_affine in ((torch.nn.GELU(), False), ("relu", False), (None, True)):
        assert isinstance(layer, torch.nn.Linear) == isinstance(copy.deepcopy(layer), torch.nn.Linear) == is_affine
    with pytest.raises(ops.UnsupportedError, match="ActivatedLinear"):
        Derived(4, 4, activation="relu")


ADAPTATIONS = {
    "forward hook": lambda m: m.gate_proj.register_forward_hook(lambda _, args, y: y + 1),
    "pre-hook": lambda m: m.down_proj.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "backward hook": lambda m: m.down_proj.register_full_backward_hook(lambda _, before, after: (before[0] * 3,)),
    "own forward": lambda m: setattr(m.up_proj, "forward", lambda x: F.linear(x, m.up_proj.weight).tanh()),
    "wrapped": lambda m: setattr(m, "up_proj", torch.nn.Sequential(m.up_proj, torch.nn.Tanh())),
    "parametrized": lambda m: torch.nn.utils.parametrize.register_parametrization(m.up_proj, "weight", torch.nn.Tanh()),
    "one bias": lambda m: setattr(m.up_proj, "bias", torch.nn.Parameter(torch.ones(48, device=DEVICE))),
    "frozen gate": lambda m: m.gate_proj.requires_grad_(False),
    "frozen up": lambda m: m.up_proj.requires_grad_(False),
    "tied": lambda m: setattr(m.up_proj, "weight", m.gate_proj.weight),
}


@pytest.mark.parametrize("adapt", ADAPTATIONS.values(), ids=ADAPTATIONS)
def test_a_changed_projection_gives_what_calling_it_gives(adapt):
    theirs, ours, tokens = llamas()
    for model in (theirs, ours):
        adapt(model.model.layers[0].mlp)
    assert_same_training(ours, theirs, tokens)


def test_swapping_keeps_what_is_frozen_and_the_activation():
    theirs, _, tokens = llamas(hidden_act="gelu_pytorch_tanh")
    theirs.model.layers[0].mlp.requires_grad_(False)
    ours = swap_mlps(copy.deepcopy(theirs))
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in theirs.parameters()]
    assert_same_training(ours, theirs, tokens)


def test_lowering_a_model_that_branches_on_its_mask():
    _, ours, tokens = llamas()
    mask = torch.ones_like(tokens).triu(2)
    programs = ops.nn.lower(ours.bfloat16(), tokens, attention_mask=mask, labels=tokens)
    alone = ops.nn.lower(ours.model.layers[0].mlp, torch.empty(2, 12, 32, device=DEVICE).bfloat16().requires_grad_())
    assert [each.source for each in programs] == [each.source for each in alone]


def test_lowering_refuses_a_branch_on_a_layers_result():
    class Branching(ops.nn.GatedMLP):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else -x

    with pytest.raises(ops.OperandError, match="computed from its weights"):
        ops.nn.lower(Branching(16, 24), torch.ones(4, 16))


@pytest.fixture
def stored():
    """Commit 763343d trained this model for two steps and saved it. Its results are from PyTorch's operations."""
    return torch.load(ROOT / "tests/data/nn_0.1.0.pt", DEVICE, weights_only=False)


def as_stored():
    mlps = ops.nn.GatedMLP(8, 16, bias=True), ops.nn.GatedMLP(8, 16, activation=("leaky_relu", 0.2))
    return torch.nn.Sequential(mlps[0], ops.nn.Linear(8, 8, activation="gelu"), mlps[1], ops.nn.Linear(8, 8)).to(DEVICE)


@pytest.mark.parametrize("how", ["pickled", "copied", "assigned"])
def test_what_the_first_release_stored_opens_whole(stored, how, tmp_path):
    model = stored["module"] if how == "pickled" else as_stored()
    if how == "pickled":
        frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        assert frozen == ["2.gate_proj.weight", "2.up_proj.weight"]
    else:
        model.load_state_dict(stored["state"], assign=how == "assigned")
    assert [isinstance(layer, torch.nn.Linear) for layer in model] == [False, False, False, True]
    assert_close(model(stored["x"]), stored["y"])
    Accelerator().save_model(model, tmp_path)
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors", DEVICE), dict(stored["state"]), 0)


def test_the_changelogs_lines_split_an_optimizers_state(stored):
    model = stored["module"]
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.ndim == rank]} for rank in (2, 1)])
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)
    exec(lines, {"ops": ops, "model": model, "optimizer": optimizer, "saved": stored["optimizer"]})
    model(stored["x"]).square().sum().backward()
    optimizer.step()
    assert_close(model(stored["x"]), stored["y after a step"])
