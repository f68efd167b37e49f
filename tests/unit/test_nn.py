"""What can be known of `ops.nn` without a GPU: formulas, shapes, state dicts and refusals."""

import functools

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.either_device import DEVICE, launches  # noqa: F401
from tests.vocabulary import NAMED_ACTIVATIONS

ACTIVATIONS = [
    *(name for name in NAMED_ACTIVATIONS if name != "threshold"),
    *[("threshold", 0.5, 2.0), ("leaky_relu", 0.2), ("elu", 0.5), ("hardtanh", -2.0, 3.0), ("softplus", 2.0, 5.0)],
]
_TANH_FORM = functools.partial(F.gelu, approximate="tanh")
_NOT_IN_TORCH = {
    None: lambda x: x,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    **dict.fromkeys(["gelu_tanh", "gelu_fast", "gelu_new"], _TANH_FORM),
}


def in_torch(activation):
    name, *settings = activation if isinstance(activation, tuple) else (activation,)
    return _NOT_IN_TORCH.get(name) or (lambda x: getattr(F, name)(x, *settings))


def gated(x, activation=F.silu):
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


class Llama(torch.nn.Module):
    def __init__(self, hidden, intermediate, bias):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(hidden, intermediate, bias) for _ in range(2))
        self.down_proj = torch.nn.Linear(intermediate, hidden, bias)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.usefixtures("launches")
def test_the_gated_backward_epilogue_agrees_with_autograd(activation):
    mlp = ops.nn.GatedMLP(8, 8, True, DEVICE, torch.float64, activation=activation)
    torch.nn.init.eye_(mlp.gate_proj.weight), torch.nn.init.zeros_(mlp.gate_proj.bias)
    x = torch.arange(-8, 8, 0.25, dtype=torch.float64, device=DEVICE).view(8, 8)  # With the kinks,
    x = (x + (2**-10 if activation == "hardswish" else 0)).requires_grad_()  # where PyTorch's versions agree
    found, expected = mlp(x), mlp.down_proj(in_torch(activation)(mlp.gate_proj(x)) * mlp.up_proj(x))
    gradient, inputs = torch.randn_like(x), (x, *mlp.parameters())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, gradient) for y in (found, expected)))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_state_dicts_are_those_of_torch(bias, device):
    theirs = torch.nn.Sequential(Llama(8, 12, bias), torch.nn.Linear(8, 4, bias))
    ours = torch.nn.Sequential(ops.nn.GatedMLP(8, 12, bias, device), ops.nn.Linear(8, 4, bias, device))
    ours.load_state_dict(theirs.state_dict(), assign=device == "meta")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in ours.parameters())


def test_lowering_finds_both_passes_and_leaves_the_model_alone():
    mlp, x = ops.nn.GatedMLP(64, 128), meta(2, 32, 64, dtype=torch.float32).requires_grad_()
    with torch.no_grad():
        assert {kernel.api for program in ops.nn.lower(mlp, x) for kernel in program.kernels} == {2}
    programs = ops.nn.lower(mlp.bfloat16(), x.bfloat16())
    assert [[kernel.api for kernel in program.kernels] for program in programs] == [[3] * 2, [3] * 3]
    assert mlp.down_proj.weight.grad is None and not mlp.down_proj.weight.is_meta


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_f32_has_the_precision_that_torch_is_set_to(precision, request):
    request.addfinalizer(functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision(precision)
    (program,) = ops.nn.lower(ops.nn.linear, meta(64, 64, dtype=torch.float32), meta(64, 64, dtype=torch.float32))
    assert ("tf32" in program.kernels[0].name) == (precision == "high")


def test_training_keeps_only_the_input_and_the_projections():
    mlp, shapes = ops.nn.GatedMLP(8, 12, device="meta", dtype=torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape) or tensor, lambda t: t):
        assert mlp(meta(5, 7, 8)).shape == (5, 7, 8)
    assert sorted(shape[1] for shape in shapes if shape[0] == 35) == [8, 12, 12]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.nn.linear(meta(4, 8), meta(8, 6)), r"weight has shape \(8, 6\)"),
        (lambda: ops.nn.linear(meta(4, 8), meta(6, 8), meta(4, 6)), r"bias has shape \(4, 6\)"),
        (lambda: ops.nn.linear(meta(4, 8), meta(6, 8, dtype=torch.float32)), "torch.autocast"),
        (lambda: ops.nn.linear(meta(4, 8, dtype=torch.int8), meta(6, 8)), "x is torch.int8"),
        (lambda: ops.nn.linear(meta(), meta(6, 8)), "no axes"),
        (lambda: ops.nn.linear([1.0], meta(6, 1)), "x is a list"),
        (lambda: ops.nn.linear(meta(4, 8), None), "weight is a NoneType"),
        (lambda: ops.nn.linear(torch.ones(4, 8).bfloat16(), meta(6, 8)), "weight is on meta"),
        (lambda: ops.nn.linear(torch.ones(4, 8), torch.ones(6, 8)), "x is not on a GPU"),
        (lambda: ops.nn.GatedMLP(8, 4)(torch.ones(4, 8)), "x is not on a GPU"),
        (lambda: ops.nn.gated_linear(meta(4, 8), meta(7, 8)), "7 rows"),
        (lambda: ops.nn.linear(meta(4, 8), meta(6, 8), activation="swiss"), "Use one of"),
        (lambda: ops.nn.Linear(4, 8, activation=3), "Give None, a function"),
        (lambda: ops.nn.Linear(4, 8, activation=("relu", 1)), "no settings"),
        (lambda: ops.nn.GatedMLP(4, 8.5), "intermediate_size is 8.5"),
        (lambda: ops.nn.lower(meta(4, 8)), "Pass a module or a function"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ops.Error, match=message):
        call()
