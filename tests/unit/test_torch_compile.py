"""A `jit` function in compiled and exported graphs. Without a GPU, `reference` stands in for the kernel."""

import enum
import gc
import itertools
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import cutlass_ops as ops
import cutlass_ops.nn  # It registers the operators.
from cutlass_ops.epilogues import define_operation
from tests.either_device import DEVICE, launches  # noqa: F401
from tests.layers import BF16, LAYERS, arguments, assert_trains_as_closely_as_eager, llama

X = torch.ones(4, device=DEVICE)


@pytest.fixture(autouse=True)
def fresh_compiler(launches):  # noqa: F811
    torch._dynamo.reset()


def test_a_change_of_what_the_function_reads_compiles_the_caller_again():
    config, counter = types.SimpleNamespace(scale=2.0, dtype=torch.float32), CompileCounter()
    scaled = ops.jit(lambda x: (x * config.scale).to(config.dtype))
    model = torch.compile(lambda x: scaled(x) + 1, backend=counter, fullgraph=True)
    for config.scale, config.dtype in (
        (2.0, torch.float32),
        (2.0, torch.float32),
        (5.0, torch.half),
        (2.0, torch.float32),
    ):
        torch.testing.assert_close(model(X), (X * config.scale + 1).to(config.dtype))
    assert counter.frame_count == 2


def test_a_branch_on_a_size_is_guarded_and_leaves_the_size_a_symbol():
    branching, counter = ops.jit(lambda x: x.half() if x.shape[0] > 16 else x.squeeze() * 2), CompileCounter()
    model = torch.compile(lambda x: branching(x), backend=counter, fullgraph=True, dynamic=True)
    assert [model(X.new_ones(size)).itemsize for size in (8, 12, 20, 24)] == [4, 4, 2, 2]
    assert counter.frame_count == 2


def test_a_value_that_changes_with_every_call_is_refused():
    counter = itertools.count()
    stepping = ops.jit(lambda x: x * next(counter))
    with pytest.raises(RuntimeError, match=r"reads counter, which changes with every call\. Pass it"):
        torch.compile(lambda x: stepping(x), backend="eager", fullgraph=True)(X)


class Layer(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    @ops.jit
    def tail(self, x):
        return x * self.scale + self.training

    def forward(self, x):
        return self.tail(x) - 1


def test_methods_follow_their_own_modules_and_do_not_keep_them():
    layers = [Layer(2.0), Layer(5.0)]
    compiled = [torch.compile(layer, backend="aot_eager", fullgraph=True) for layer in layers]
    assert [model(X)[0] for model in compiled] == [2, 5]
    assert [model.eval()(X)[0] for model in compiled] == [1, 4]
    references = [*map(weakref.ref, layers)]
    del layers, compiled
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_module_that_imports_another_when_it_is_looked_at(monkeypatch):
    """As the lazy ones of transformers do."""

    class Lazy:
        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"imported_{len(sys.modules)}", sys)
            return types.ModuleType

    model = torch.compile(lambda x: Settings.scaled(settings, x), backend="eager", fullgraph=True)
    settings = Settings(2.0)
    monkeypatch.setitem(sys.modules, "lazy", Lazy())
    assert model(X)[0] == 2


class Settings:
    def __init__(self, scale):
        self.scale = scale

    @ops.jit
    def scaled(self, x):
        return x * self.scale


def test_a_method_of_a_plain_object_follows_that_object():
    model = torch.compile(lambda settings, x: settings.scaled(x), backend="eager", fullgraph=True)
    first, second = Settings(2.0), Settings(3.0)
    assert [model(settings, X)[0] for settings in (first, second, first)] == [2, 3, 2]
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@ops.jit
def configured(x, tile, sign):
    return x * (tile.m + tile.cluster[0]) * (1 if sign is Sign.PLUS else -1)


def test_a_tile_and_an_enums_member_may_be_written_in_the_compiled_code():
    def model(x):
        first = configured(x, ops.Tile(64, 32, 64), Sign.MINUS)
        return first, configured(x, tile=ops.Tile(128, 32, 64, 4, (2, 1), "pingpong"), sign=Sign.PLUS)

    assert [y[0] for y in torch.compile(model, backend="eager", fullgraph=True)(X)] == [-65, 130]


def test_the_function_sees_torch_tensors_as_it_does_eagerly():
    def function(a, b, c):
        answers = np.abs(a).dtype is torch.float32, a is b, a is c, isinstance(c, torch.nn.Parameter)
        return a * sum(answer << bit for bit, answer in enumerate(answers))

    fused, weight = ops.jit(function), torch.nn.Parameter(X, requires_grad=False)
    model = torch.compile(lambda *given: fused(*given), backend="aot_eager", fullgraph=True)
    assert [model(*given)[0] for given in ((X, X, weight), (X, X + 1, X))] == [0b1011, 0b0101]


class Calling(torch.nn.Module):
    def __init__(self, function, *parameters):
        super().__init__()
        self.function, self.weights = lambda *given: function(*given), torch.nn.ParameterList(parameters)

    def forward(self, x):
        return self.function(x, *self.parameters())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_takes_other_sizes_and_trains(strict):
    x, *weights = arguments(LAYERS[llama][1:])
    tokens = [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Calling(ops.jit(llama), *weights), (x,), dynamic_shapes=tokens, strict=strict)
    model = program.module()

    def exported(x, *weights):
        return torch.func.functional_call(model, {f"weights.{n}": each for n, each in enumerate(weights)}, (x,))

    shorter = x[:, :24].contiguous()
    assert_trains_as_closely_as_eager(
        lambda *weights: llama(shorter.to(weights[0]), *weights), weights, lambda *weights: exported(shorter, *weights)
    )
    with pytest.raises(ops.OperandError, match="x requires a gradient"):
        model(x.requires_grad_())


def accumulate(total, x):
    total += x
    return x.contiguous().mul_(2) if x.shape[0] > 2 else x


def test_an_exported_function_writes_its_argument_and_keeps_to_its_branch():
    class Model(torch.nn.Module):
        def forward(self, total, x):
            return fused(total, x + 1)

    fused, total = ops.jit(accumulate), X * 3
    program = torch.export.export(Model(), (total.clone(), X))
    for model in (program.module(), program.run_decompositions().module()):
        assert model(ours := total.clone(), X).tolist() == [4] * 4 and ours.tolist() == [5] * 4
    (call,) = (node for node in program.graph.nodes if node.target is torch.ops.cutlass_ops.call.default)
    with pytest.raises(ops.OperandError, match="was traced where"):
        call.target(*call.args[:2], [], [X[:2] * 1, X[:2] * 1], [])


def text_of(function):
    program = torch.export.export(Calling(ops.jit(function), X.to(BF16).repeat(2, 1)), (X.to(BF16),))
    return next(node.args[0] for node in program.graph.nodes if node.target is torch.ops.cutlass_ops.call.default)


def test_the_operator_is_named_by_what_the_function_computes():
    texts = [text_of(lambda x, w, scale=scale: (w @ x).softmax(-1) * scale) for scale in (2, 2, 3)]
    assert texts[0] == texts[1] != texts[2]


ELSEWHERE = """
import sys, torch
import cutlass_ops.nn
from tests import either_device as here
if here.DEVICE == "cpu":
    here.Plan._run = here._by_reference
torch.set_grad_enabled(False)
print(torch.export.load(sys.argv[1]).module()(torch.ones(4, device=here.DEVICE)).tolist())
"""


def test_another_process_runs_a_saved_program(tmp_path):
    """With an operation that it has not defined, where that need not go through `reference`."""
    halve = define_operation("halve", "{0} / 2", lambda x: x / 2) if DEVICE == "cuda" else lambda x: x / 2
    with torch.no_grad():
        program = torch.export.export(Calling(ops.jit(lambda x, w: halve(x * w)), X * 3), (X,))
    torch.export.save(program, path := tmp_path / "model.pt2")
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", ELSEWHERE, path], cwd=root, text=True) == f"{[1.5] * 4}\n"


def test_the_text_that_format_version_1_wrote_still_runs():
    """tests/data has the operator's first two arguments for `llama`, with its backward pass."""
    text, labels = (Path(__file__).parents[1] / "data" / "exported_llama.txt").read_text().splitlines()
    given = arguments(LAYERS[llama][1:])
    assert_trains_as_closely_as_eager(
        llama, given, lambda *given: torch.ops.cutlass_ops.call(text, labels, given, [], [])[0]
    )
