"""`reference` against the function itself on float64 tensors, which tests the tracer and the evaluator."""

import functools
import math
import time
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import epilogues
from cutlass_ops.epilogues.operations import OPERATIONS
from tests.random_graphs import random_epilogue, random_operands
from tests.vocabulary import FLOAT_CASES, INTEGER_CASES, NAMED_ACTIVATIONS, SPECIAL_VALUES

M, N = 6, 10


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_as_on_tensors(function, batch=(), oracle=None, **operands):
    A, B = normal(*batch, M, 3), normal(3, N)
    found = ops.Gemm(epilogue=function).reference(A, B, **operands)
    copies = {name: value.clone() if torch.is_tensor(value) else value for name, value in operands.items()}
    torch.testing.assert_close(found, (oracle or function)(A @ B, **copies), check_dtype=False, equal_nan=True)


def on_grid(case, values, dtype):
    y = torch.tensor(values, dtype=dtype)
    x = y[:, None].expand(-1, len(y))
    zeros = torch.zeros(len(y), 1, dtype=torch.float64)
    plan = ops.Gemm(epilogue=lambda accum, x, y: torch.where(accum == 0, case(x, y), x + y), element_D=dtype)
    return plan.reference(zeros, zeros.T, x=x, y=y), case(x, y).to(dtype).expand_as(x)


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_float_vocabulary(name):
    # PyTorch's CPU and CUDA forms of these disagree at infinity; the GPU tests hold us to the latter.
    values = [v for v in SPECIAL_VALUES if not (math.isinf(v) and name in ("gelu", "mish"))]
    torch.testing.assert_close(*on_grid(FLOAT_CASES[name], values, torch.float64), equal_nan=True)


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integer_vocabulary(name):
    assert torch.equal(*on_grid(INTEGER_CASES[name], [1, -1, 2, -7, 30, 2**24 + 1, -(2**31)], torch.int64))


def test_the_vocabulary_cases_reach_every_operation():
    reached = set()
    for cases, dtype in ((FLOAT_CASES, "f32"), (INTEGER_CASES, "int64")):
        for case in cases.values():
            spec = ops.TensorSpec((M, N), dtype)
            graph = epilogues.trace(lambda accum, x, y, f=case: accum + x + y + f(x, y), x=spec, y=spec)
            reached |= {getattr(node.op, "name", None) for node in graph.nodes}
    assert reached >= set(OPERATIONS)


@pytest.mark.parametrize("name", sorted(set(epilogues.__all__) - {"trace", "define_operation"}))
def test_our_functions_agree_on_traces_tensors_and_arrays(name):
    function = getattr(epilogues, name)

    def epilogue(x):
        further = {"where": (x, 2.0), "clamp": (-1, 1), "threshold": (0.5, 3.0), "pow": (3,)}
        further |= {"lerp": (x * x, 0.3), "addcmul": (x, x), "masked_fill": (x > 0, 2.0)}
        usual = (0.25,) * (OPERATIONS[name].arity - 1) if name in OPERATIONS else ()
        return x + function(x > 0 if name == "where" else x, *further.get(name, usual))

    assert_same_as_on_tensors(epilogue)
    x = normal(M, N)
    np.testing.assert_allclose(epilogue(x.numpy()), epilogue(x).numpy(), rtol=1e-7)


@pytest.mark.parametrize("activation", NAMED_ACTIVATIONS)
def test_default_epilogue(activation):
    settings = {"leaky_relu": (0.2,), "threshold": (0.5, 3.0)}.get(activation, ())
    A, B, C, bias = normal(M, 3), normal(3, N), normal(M, N), normal(N)
    found = ops.Gemm(activation=(activation, *settings)).reference(A, B, C, alpha=2, beta=0.5, bias=bias)
    x = 2 * A @ B + 0.5 * C + bias
    tanh_form = F.gelu(x, approximate="tanh")
    others = {
        "gelu_quick": x * torch.sigmoid(1.702 * x),
        "gelu_tanh": tanh_form,
        "gelu_fast": tanh_form,
        "gelu_new": tanh_form,
    }
    torch.testing.assert_close(
        found, others[activation] if activation in others else getattr(F, activation)(x, *settings)
    )


def test_beta_of_zero_hides_nan_in_c():
    A, B, C = normal(M, 3), normal(3, N), normal(M, N) * math.nan
    for beta in (0, 0.0, torch.zeros(())):
        torch.testing.assert_close(ops.Gemm().reference(A, B, C, beta=beta), A @ B)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    batch = (2,) if seed % 2 else ()
    assert_same_as_on_tensors(random_epilogue(seed), batch, **random_operands(normal, batch, M, N))


def helper(x, times=3):
    for i in range(times):
        x = x + i * 0.5
    return x


def in_place(accum, bias, scale):
    alias, before = accum, scale
    accum += bias
    accum *= 2
    scale += 1
    accum.clamp_(min=-1).mul_(scale)
    F.relu(accum, inplace=True)
    return alias - before


def in_place_on_halves(accum):
    gate, up = accum.chunk(2, -1)
    gate += 1
    up *= gate
    return gate - up


def sum_before_a_change(accum):
    total = accum.sum(-1)
    accum += 1
    return {"D": accum, "total": total}


ORDINARY = {
    "operators": (lambda x: (1 - x) ** 2 / -x + +x - abs(x) + 2 / (x * x + 1) + x // 0.3 + x % 0.7, {}),
    "helper": (lambda x: helper(helper(x), times=2), {}),
    "partial": (functools.partial(helper, times=5), {}),
    "module": (torch.nn.Sequential(torch.nn.GELU(), torch.nn.LeakyReLU(0.3)), {}),
    "builtin": (torch.relu, {}),
    "in place": (in_place, {"bias": normal(N), "scale": 0.5}),
    "in place on halves": (in_place_on_halves, {}),
    "sum before a change": (sum_before_a_change, {}),
    "methods": (lambda x: x.abs().sqrt().neg().exp().clamp(max=0.5).where(x > 0, x.tanh()), {}),
    "keywords": (
        lambda x: torch.add(input=x, other=x, alpha=2) + torch.where(x > 0, input=x, other=x * 2),
        {},
    ),
    "default": (lambda x, bias=None, s=3.0: x * s if bias is None else x + bias, {}),
    "None passed": (lambda x, bias: x if bias is None else x + bias, {"bias": None}),
    "string passed": (lambda x, form: F.gelu(x, approximate=form), {"form": "tanh"}),
    "any keywords": (lambda x, **more: x + more["p"] * more["q"], {"q": 2, "p": normal(N)}),
    "type of another": (lambda x, C: x.to(C.dtype) + (x.dtype == torch.float64), {"C": normal(M, N)}),
    "like": (lambda x: torch.where(x > 0, torch.zeros_like(x), torch.full_like(x, 3)), {}),
    "sizes as numbers": (lambda x: x / x.shape[-1] ** 0.5 + x.size(0) * 2 - x.numel(), {}),
    "size forced": (lambda x: x / math.sqrt(x.shape[-1]) if len(x) > 2 else x, {}),
    "size divided": (lambda x: x[:, : int(x.shape[-1] / 2)] * (2 if x.shape[0] / 4 > 1 else 3), {}),
    "limits of a type": (lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).to(x.device, x.dtype), {}),
    "negative power of ints": (lambda x, s: x * 2**s, {"s": -1}),
    "sum of bools": (lambda x, s, t: x * (s + t), {"s": True, "t": True}),
    "arange": (lambda x: x.masked_fill(torch.arange(x.shape[1]) > torch.arange(x.shape[0])[:, None], 0), {}),
    "new axes": (
        lambda x, u, v: x + u.view(1, -1) * v.unsqueeze(1) - v[:, None],
        {"u": normal(N), "v": normal(M)},
    ),
    "dropped axis": (lambda x, u: x + u.squeeze() + u.reshape(-1), {"u": normal(N, 1)}),
    "expanded": (lambda x, u: {"D": x, "E": u.expand_as(x) * 2}, {"u": normal(N)}),
    "transposed": (lambda x, R: (x.T + R).T * R.t() + R.transpose(0, 1), {"R": normal(N, M)}),
    "transposed output": (lambda x, u: x.T + u, {"u": normal(M)}),
    "chunk": (lambda x, b: F.glu(x + b), {"b": normal(N)}),
    "slices": (lambda x: x[..., : N // 2] * x[:, N // 2 :] + x[:, -(N // 2) :] - x[:, N // 2 : N], {}),
    "split": (lambda x: math.prod(x.split(x.shape[-1] // 2, dim=1)), {}),
    "interleaved": (lambda x, s: (x * s)[..., ::2] * x[..., 1::2], {"s": normal(M, 1)}),
    "reductions": (
        lambda x: {"a": x.T.sum(0), "b": x.amin(dim=0, keepdim=True), "c": x.max(), "d": x.mean(-1)},
        {},
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_python_means_what_it_does_on_tensors(name):
    function, operands = ORDINARY[name]
    assert_same_as_on_tensors(function, **operands)


def test_numpy_spellings():
    def epilogue(x):
        gate, up = np.split(x, 2, axis=-1)
        y = np.where(np.float32(0.5) < gate, np.exp(gate), np.clip(up, -1, 1)) + np.maximum(up, 0) * np.sqrt(np.abs(up))
        return {
            "D": np.transpose(y).astype(np.float64),
            "s": np.sum(y, axis=0),
            "m": np.max(y, axis=-1, keepdims=True),
        }

    assert_same_as_on_tensors(epilogue, oracle=lambda x: {k: torch.tensor(v) for k, v in epilogue(x.numpy()).items()})


def test_a_function_typed_at_the_prompt():
    scope = {}
    exec("def typed(accum):\n    return accum * 2 + 1", scope)
    assert_same_as_on_tensors(scope["typed"])


def test_an_operation_of_the_users_own():
    softsign = epilogues.define_operation("softsign", "{0} / (1 + fabs({0}))", lambda x: x / (1 + np.abs(x)))
    assert_same_as_on_tensors(lambda x: softsign(x), oracle=F.softsign)
    torch.testing.assert_close(softsign(normal(3)), F.softsign(normal(3)))


def test_casts_round_where_they_stand():
    A, B = torch.tensor([[257.0], [1e6], [-3.7]]), torch.ones(1, 1)
    outputs = ops.Gemm(
        epilogue=lambda x: {
            "bf16": x.bfloat16() + 1,
            "fp8": x.to(torch.float8_e4m3fn),
            "int8": x.to(torch.int8),
        }
    ).reference(A, B)
    assert outputs["bf16"][0] == 257
    assert outputs["fp8"].float().flatten().tolist() == [256, 448, -3.75]
    assert outputs["int8"].flatten().tolist() == [127, 127, -3]


def test_symbolic_sizes_trace_once_and_forced_ones_again():
    calls = []

    def symbolic(accum):
        calls.append(1)
        return accum[:, : accum.shape[-1] // 2] / accum.shape[0]

    plans = ops.Gemm(epilogue=symbolic), ops.Gemm(epilogue=lambda accum: accum * int(accum.shape[-1]))
    for n in (4, 8, 4):
        A, B = torch.ones(n, 1), torch.ones(1, n)
        assert [plan.reference(A, B)[0, 0] for plan in plans] == [1 / n, n]
    assert len(calls) == 1


def test_heavy_sharing_stays_linear():
    def epilogue(accum):
        for _ in range(2000):
            accum = accum * accum + accum
        gate, up = accum.chunk(2, -1)
        return (gate * up).T

    start = time.perf_counter()
    source = ops.Gemm(epilogue=epilogue).lower(ops.TensorSpec((64, 64), "f16"), ops.TensorSpec((64, 64), "f16")).source
    assert source.count(" const v") == 8001
    assert time.perf_counter() - start < 20


def layer(accum, bias, scale):
    gate, up = (accum + bias).chunk(2, -1)
    y = F.silu(gate) * up * scale
    return {"D": y.half(), "a<b": y.abs().amax(-1)}


def test_a_graph_prints_as_python():
    assert str(epilogues.trace(layer, bias=ops.TensorSpec(("N",), "f16"), scale=0.5)) == (
        "def layer(accum, bias, scale):\n"
        "    t0 = accum[..., :half] + bias[:half]\n"
        "    t1 = silu(t0)\n"
        "    t2 = accum[..., half:] + bias[half:]\n"
        "    t3 = t1 * t2\n"
        "    t4 = t3 * scale\n"
        "    t5 = t4.to(float16)\n"
        "    t6 = abs(t4)\n"
        "    return {'D': t5, 'a<b': t6.amax(-1)}"
    )


def test_a_graph_draws_itself():
    svg = ElementTree.fromstring(epilogues.trace(layer, bias=torch.ones(4), scale=0.5)._repr_svg_())
    labels = [element.text for element in svg if element.tag.endswith("text")]
    assert {"silu", "scale", "D", "a<b: amax(-1)"} <= set(labels)
    assert sum(element.tag.endswith("path") for element in svg) == 13
