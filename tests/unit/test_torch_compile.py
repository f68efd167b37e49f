"""What torch.compile guards on for a `jit` function. `reference` stands in for the kernel."""

import enum
import gc
import itertools
import types
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import cutlass_ops as ops

X = torch.ones(4)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    def run(self, objects, stream, key, form):
        objects["result[0]"].copy_(self._reference(self._read(objects, form)))

    monkeypatch.setattr(type(ops.jit(lambda x: x)), "_run", run)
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
    assert [model(torch.ones(size)).itemsize for size in (8, 12, 20, 24)] == [4, 4, 2, 2]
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


def test_a_graph_that_another_process_would_misread_is_not_exported():
    class Model(torch.nn.Module):
        def forward(self, x):
            return doubled(x)

    doubled = ops.jit(lambda x: x * 2)
    with pytest.raises(Exception, match="key that another process"):
        torch.export.export(Model(), (X,), strict=True)
