"""`@ops.jit` functions and the activations' operators under torch.compile and in CUDA graphs."""

import enum
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import cutlass_ops as ops
from tests.gpu.support import DEVICE, assert_matches, product, quarters

M, N = ops.dynamic("M"), ops.const("N")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def floats(*shape):
    return quarters(*shape, dtype=torch.float32)


def compiled(function, backend="aot_eager", **options):
    """Inductor takes seconds for each graph, so only the tests that are about its handling of buffers ask for it."""
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@ops.jit
def layer(x, w, bias, scale=1.0):
    return F.relu(scale * (x @ w.T) + bias)


@ops.jit
def update(total, x, rate):
    total += rate * x
    return {"total": total, "is_positive": total > 0}


def test_a_product_between_other_operations():
    def model(x, w, bias):
        return layer(x + 1, w, bias, scale=0.5) * 2

    w, bias, counter = floats(24, 16), floats(24), CompileCounterWithBackend("inductor")
    fused = compiled(model, counter, dynamic=True)
    for rows in (40, 72, 9):
        x = floats(rows, 16)
        assert_matches(fused(x, w, bias), F.relu(0.5 * product(x + 1, w.T) + bias) * 2)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_written_arguments_and_changing_floats(backend):
    def step(totals, x, rate):
        before = totals * 1
        return before, update(totals[1], x, rate)

    fused, totals, x = compiled(step, backend), floats(3, 8, 16), floats(8, 16)
    for rate in (0.5, 0.25, 2.0, 0.5):
        old, new = totals.clone(), totals.clone()
        new[1] += rate * x
        before, out = fused(totals, x, rate)
        assert torch.equal(before, old) and torch.equal(totals, new) and list(out) == ["total", "is_positive"]
        assert torch.equal(out["total"], new[1]) and torch.equal(out["is_positive"], new[1] > 0)


def test_each_form_of_result_in_one_graph():
    @ops.jit
    def pair(x):
        return x + 1, (x * 2).half()

    @ops.jit
    def listed(x):
        return [x.T]

    @ops.jit
    def into(x, out):
        out[...] = -x

    x, out = floats(8, 16), floats(8, 16)
    first, second, third = compiled(lambda x, out: (pair(x), listed(x), into(x, out=out)), "inductor")(x, out)
    torch.testing.assert_close(first, (x + 1, (x * 2).half()))
    assert type(first) is tuple and type(second) is list and third is None
    assert torch.equal(second[0], x.T) and second[0].is_contiguous() and torch.equal(out, -x)
    torch.testing.assert_close(compiled(pair)(x), first)


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


def test_constants_specialise_the_graph():
    @ops.jit
    def apply(x, function, count, dtype, sign=Sign.PLUS, tile=None):
        return (sign.value * function(x) * count + (0 if tile is None else tile.m)).to(dtype)

    fused, x = compiled(lambda x, *constants: apply(x, *constants)), floats(8, 16)
    for constants in [
        (F.relu, 2, torch.float16),
        (torch.abs, 2, torch.float16),
        (torch.abs, 3, torch.float16),
        (torch.abs, 4, torch.float32, Sign.MINUS),
        (torch.abs, 4, torch.float32, Sign.PLUS, ops.Tile(64, 64, 32)),
        (torch.abs, 4, torch.float32, Sign.PLUS, ops.Tile(128, 64, 32)),
    ]:
        torch.testing.assert_close(fused(x, *constants), apply.__wrapped__(x, *constants))


def test_sizes_that_the_body_reads_are_guarded_and_others_stay_symbols():
    @ops.jit
    def annotated(x: ops.Tensor[[M, N]]):
        return x.half() if N > 16 else x * 2

    @ops.jit
    def branching(x):
        return x.half() if x.shape[1] > 16 else x * 2

    for function in (annotated, branching):
        counter = CompileCounterWithBackend("aot_eager")
        fused = compiled(lambda x, f=function: f(x), counter, dynamic=True)
        for shape in ((8, 16), (12, 16), (8, 32), (12, 32)):
            x = floats(*shape)
            torch.testing.assert_close(fused(x), x.half() if shape[1] > 16 else x * 2)
        assert counter.frame_count == 2


def test_symbolic_shapes_of_a_gated_batch_with_a_reduction():
    def gated(x, w):
        gate, up = (x @ w.T).chunk(2, dim=-1)
        return gate * up, (gate * up).sum(-1)

    kernel, counter = ops.jit(gated), CompileCounterWithBackend("aot_eager")
    fused = compiled(lambda x, w: kernel(x, w), counter, dynamic=True)
    for batch, rows, columns in ((3, 20, 48), (2, 12, 64)):
        x, w = floats(batch, rows, 16), floats(columns, 16)
        torch.testing.assert_close(fused(x, w), tuple(each.float() for each in gated(x.double(), w.double())))
    assert counter.frame_count == 1


def test_symbolic_shapes_of_a_convolution():
    def conv(x, w):
        return F.conv2d(x, w, stride=2, padding=1)

    kernel, counter = ops.jit(conv), CompileCounterWithBackend("aot_eager")
    fused, w = compiled(lambda x, w: kernel(x, w), counter, dynamic=True), floats(12, 3, 3, 8).permute(0, 3, 1, 2)
    for height, width in ((9, 14), (16, 11)):
        x = floats(2, height, width, 8).permute(0, 3, 1, 2)
        assert_matches(y := fused(x, w), conv(x.double(), w.double()))
        assert y.is_contiguous(memory_format=torch.channels_last)
    assert counter.frame_count == 1


def test_pointers_take_tensors_and_no_addresses():
    @ops.jit
    def double(x: ops.ptr, count):
        return ops.make_tensor(x, (count,), "f32") * 2

    x, fused = floats(8, 16), compiled(lambda x, count: double(x, count))
    assert torch.equal(fused(x, 24), 2 * x.flatten()[:24])
    with pytest.raises(RuntimeError, match=r"x is memory that torch\.compile cannot see"):
        fused(x.data_ptr(), 24)


def test_cuda_graphs():
    def step(total, x, w, bias):
        return update(total, layer(x, w, bias), 0.5)["is_positive"]

    fused = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    total, w, bias = floats(40, 24), floats(24, 16), floats(24)
    torch._dynamo.mark_static_address(total)
    for _ in range(4):  # A warm-up, the capture, and replays
        x = floats(40, 16)
        expected = total + 0.5 * F.relu(product(x, w.T) + bias)
        assert torch.equal(fused(total, x, w, bias), expected > 0)
        assert_matches(total, expected)


def test_the_operator_passes_opcheck():
    calls, x = [], floats(8, 16)

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([(operator, args)] if operator.namespace == "cutlass_ops" else [])
            return operator(*args, **kwargs or {})

    def recording(graph, _):
        def run(*args):
            with Recording():
                return graph(*args)

        return run

    compiled(lambda x, total: update(total, x, 0.5), recording)(x, floats(8, 16))
    ((operator, args),) = calls
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_gradients_are_refused_and_never_cut():
    x, w, bias = floats(40, 16), floats(24, 16).requires_grad_(), floats(24)
    refusal = r"requires a gradient, but this call is not differentiable\. Use `@ops\.jit` or `ops\.nn`"
    with pytest.raises(ops.OperandError, match=refusal):
        ops.Gemm().run(x, w.T)
    assert layer(x, w, bias).requires_grad
    fused = compiled(lambda x, w, bias: layer(x, w, bias))
    with torch.no_grad():
        assert_matches(fused(x, w, bias), F.relu(product(x, w.T) + bias))
    assert fused(x, w, bias).requires_grad
    with pytest.raises(RuntimeError, match=f"x {refusal}"):
        compiled(lambda out, x: ops.activation.ops.gelu_new(out, x))(torch.empty_like(w), w)


def test_other_refusals_keep_their_messages():
    x, slope = floats(8, 16), 0.5
    with pytest.raises(RuntimeError, match="runs on the current stream"):
        compiled(lambda x: update(x, x, 0.5, stream=0))(x)
    with pytest.raises(RuntimeError, match="needs the argument 'rate'"):
        compiled(lambda x: update(x, x))(x)
    apply = ops.jit(lambda x, function: function(x))
    with pytest.raises(RuntimeError, match="tells functions apart only by their code"):
        compiled(lambda x, function: apply(x, function))(x, lambda x: x * slope)


FIRST_USE = """
import cutlass_ops as ops

@ops.jit
def shifted(x, by):
    return x + by

import torch
import torch.nn.functional as F

@torch.compile(fullgraph=True, backend="aot_eager")
def model(x, w):
    wide = ops.nn.linear(shifted(x, 0.5), w)
    out = torch.empty_like(wide[:, :12])
    ops.activation.ops.silu_and_mul(out, wide)
    return out

x, w = torch.randn(40, 16, device=DEVICE), torch.randn(24, 16, device=DEVICE)
gate, up = ((x.double() + 0.5) @ w.double().T).chunk(2, dim=-1)
torch.testing.assert_close(model(x, w), (F.silu(gate) * up).float(), atol=1e-3, rtol=1e-4)
"""


def test_first_use_inside_the_compiled_function():
    done = subprocess.run([sys.executable, "-c", f"DEVICE = {DEVICE!r}{FIRST_USE}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
