"""Whatever a function reads beside its operands is watched, and a plan keeps no argument alive."""

import collections
import contextvars
import copy
import dataclasses
import fractions
import functools
import gc
import itertools
import os
import pickle
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
import cutlass_ops.compat as cutlass_cppgen

ONE = torch.ones(1, 1)
SCALE = 2.0
SENTINELS = {value: object() for value in (2.0, 5.0, 7.0)}
STATE = types.SimpleNamespace()


class Settings:
    shared = 2.0

    def __init__(self, scale=2.0):
        self.scale = scale

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.scale

    @classmethod
    def of_class(cls, x):
        return x * cls.shared

    def __call__(self, x):
        return self.apply(x)


class Derived(Settings):
    def apply(self, x):
        return super().apply(x) + 1


class Slotted:
    __slots__ = ("scale",)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def scaled(x, settings):
    return x * settings.scale


def reads_a_global(x):
    return x * SCALE


def imports(x):
    from tests.unit.test_watching import SCALE

    return x * SCALE


def _attribute(reader, make=Settings):
    settings = make()
    settings.scale = 2.0
    return reader(settings), lambda value: setattr(settings, "scale", value)


def _item(reader, container, key):
    return reader(container), lambda value: container.__setitem__(key, value)


def _global(function):
    return function, lambda value: globals().update(SCALE=value)


def _captured():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: sum(x * scale for _ in range(1)), change


def _default():
    def function(x, scale=2.0):
        return x * scale

    return function, lambda value: setattr(function, "__defaults__", (value,))


def _keyword_default():
    def function(x, *, scale=2.0):
        return x * scale

    return function, lambda value: function.__kwdefaults__.update(scale=value)


def _layer():
    layers = torch.nn.Sequential(torch.nn.Identity(), torch.nn.LeakyReLU(2.0))
    return lambda x: layers(-x), lambda value: setattr(layers[1], "negative_slope", value)


def _replaced_helper():
    STATE.helper = lambda x: x * 2
    return lambda x: STATE.helper(x), lambda value: setattr(STATE, "helper", lambda x: x * value)


def _context():
    variable = contextvars.ContextVar("scale", default=2.0)
    variable.set(2.0)
    return lambda x: x * variable.get(), variable.set


def _wrapped(wrap, function):
    STATE.value = wrap(2.0)
    return function, lambda value: setattr(STATE, "value", wrap(value))


def _caching(settings, size):
    made = [settings]
    get = functools.lru_cache(size)(lambda: made.pop())
    return lambda x: x * get().scale


def _through_containers(settings):
    tree = {"a": [Forwarding(settings)]}
    return lambda x: x * tree["a"][0].inner.scale


def _through_a_local(settings):
    def function(x):
        chosen = settings if x.ndim else None
        return x * chosen.scale

    return function


READERS = {
    "a global": lambda: _global(reads_a_global),
    "a helper's global": lambda: _global(lambda x: reads_a_global(x) + 1),
    "a jit helper's global": lambda: _global(lambda x, helper=ops.jit(reads_a_global): helper(x)),  # noqa: B008
    "a decorated helper's global": lambda: _global(lambda x, f=torch.no_grad()(reads_a_global): f(x)),  # noqa: B008
    "an import": lambda: _global(imports),
    "a module's attribute": lambda: _global(lambda x, module=sys.modules[__name__]: x * module.SCALE),
    "globals()": lambda: _global(lambda x: x * globals()["SCALE"]),
    "a captured value": _captured,
    "a default": _default,
    "a keyword's default": _keyword_default,
    "an attribute": lambda: _attribute(lambda s: lambda x: x * s.scale),
    "a deep attribute": lambda: _attribute(_through_containers),
    "a local's attribute": lambda: _attribute(_through_a_local),
    "a helper's argument": lambda: _attribute(lambda s: lambda x: scaled(x, s)),
    "a result's attribute": lambda: _attribute(lambda s: lambda x: x * Forwarding(s).inner.scale),
    "a loop": lambda: _attribute(lambda s: lambda x: sum(x * each.scale for each in [s])),
    "a property": lambda: _attribute(lambda s: lambda x: x * s.doubled),
    "a method": lambda: _attribute(lambda s: s.apply),
    "super": lambda: _attribute(lambda s: lambda x: s.apply(x), Derived),
    "a callable object": lambda: _attribute(lambda s: s),
    "a partial": lambda: _attribute(lambda s: lambda x, f=functools.partial(scaled, settings=s): f(x)),  # noqa: B008
    "__getattr__": lambda: _attribute(lambda s: lambda x, f=Forwarding(s): x * f.scale),  # noqa: B008
    "getattr": lambda: _attribute(lambda s: lambda x: x * getattr(s, "scale", 1)),
    "a computed name": lambda: _attribute(lambda s: lambda x: x * getattr(s, "elacs"[::-1])),
    "vars": lambda: _attribute(lambda s: lambda x: x * sum(vars(s).values())),
    "slots": lambda: _attribute(lambda s: lambda x: x * s.scale, Slotted),
    "a thread's own": lambda: _attribute(lambda s: lambda x: x * s.scale, threading.local),
    "a weak reference": lambda: _attribute(lambda s: lambda x, r=weakref.ref(s): x * r().scale),  # noqa: B008
    "a class's attribute": lambda: (lambda x: Settings.of_class(x), lambda value: setattr(Settings, "shared", value)),
    "an item": lambda: _item(lambda d: lambda x: x * d["scale"], {"scale": 2.0}, "scale"),
    "a missing item": lambda: _item(lambda d: lambda x: x * d.get("scale", 2.0), {}, "scale"),
    "a computed key": lambda: _item(lambda d: lambda x: x * d[x.ndim], {2: 2.0}, 2),
    "all items": lambda: _item(lambda d: lambda x: x * sum(d.values()), collections.OrderedDict(a=2.0), "b"),
    "a list": lambda: _item(lambda items: lambda x: x * sum(items), [1.0, 2.0], 1),
    "a UserDict": lambda: _item(lambda d: lambda x: x * d["a"], collections.UserDict(a=2.0), "a"),
    "an array": lambda: _item(lambda array: lambda x: x * float(array[1]), np.array([1.0, 2.0]), 1),
    "a fraction": lambda: _wrapped(fractions.Fraction, lambda x: x * float(STATE.value)),
    "a slice": lambda: _wrapped(lambda n: slice(int(n)), lambda x: x * len(range(9)[STATE.value])),
    "a sentinel": lambda: _wrapped(
        SENTINELS.get, lambda x: x * next(n for n in SENTINELS if SENTINELS[n] is STATE.value)
    ),
    "a cached object": lambda: _attribute(lambda s: _caching(s, None)),
    "an object in a bounded cache": lambda: _attribute(lambda s: _caching(s, 4)),
    "a layer's setting": _layer,
    "a replaced helper": _replaced_helper,
    "a context variable": _context,
}
PLANS = {
    "jit": lambda f: ops.jit(f).reference,
    "elementwise": lambda f: ops.Elementwise(f).reference,
    "epilogue": lambda f: functools.partial(ops.Gemm(epilogue=f).reference, B=ONE),
}


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    monkeypatch.setattr(Settings, "shared", 2.0)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("reader", READERS)
def test_a_change_reaches_the_next_call(reader, plan):
    function, change = READERS[reader]()
    call, results = PLANS[plan](function), []
    for value in (5.0, 7.0, 2.0, None):
        results.append(call(ONE).item())
        assert results[-1] == (reads_a_global if "jit" in reader else function)(ONE).item()
        value and change(value)
    assert len(set(results)) >= 3


def test_the_environment_is_watched(monkeypatch):
    plans = [
        ops.jit(lambda x: x * float(os.environ.get("GAIN", 1))),
        ops.jit(lambda x: x * float(os.getenv("GAIN", "1"))),
    ]
    for value in (2, 3):
        monkeypatch.setenv("GAIN", str(value))
        assert [plan.reference(ONE) for plan in plans] == [value, value]


def test_a_value_that_only_equals_the_old_one_is_a_change():
    plan, x = ops.jit(lambda x: 1 / (x * STATE.factor) if STATE.factor == 0 else x * STATE.factor), ONE.int()
    for STATE.factor in (1, 1.0, True, 0.0, -0.0):
        torch.testing.assert_close(plan.reference(x), plan.__wrapped__(x))


def test_a_function_with_state_of_its_own_runs_once_for_each_call():
    counter, state = itertools.count(1), Settings(0.0)

    def stepping(x):
        state.scale += 1
        return x * state.scale

    for function in (stepping, lambda x: x * next(counter)):
        plan = ops.jit(function)
        assert [plan.reference(ONE).item() for _ in range(4)] == [1, 2, 3, 4]
    noisy = ops.jit(lambda x: x * random.random())
    assert len({noisy.reference(ONE).item() for _ in range(3)}) == 3


def test_what_is_only_written_or_never_read_traces_nothing_again():
    calls, counts, settings, table, total = [], {"calls": 0}, Settings(), {"used": 1.0, "other": 0}, 0

    def function(x):
        nonlocal total
        calls.append(1)
        total += 1
        counts["calls"] += 1
        settings.calls += 1
        return x * settings.scale * table["used"]

    settings.calls, plan = 0, ops.jit(function)
    for settings.step in range(3):
        table["other"] += 1
        assert plan.reference(ONE) == 2
    assert (len(calls), total, counts["calls"], settings.calls) == (1, 1, 1, 1)


def test_a_captured_tensors_data_is_refused_and_its_facts_are_watched():
    STATE.weight = torch.ones(2)
    for function in (lambda x: x * STATE.weight[0].item(), lambda x: x * float(STATE.weight.sum())):
        with pytest.raises(ops.EpilogueError, match="Make it a parameter"):
            ops.jit(function).reference(ONE)
    plan = ops.jit(lambda x: x.to(STATE.weight.dtype) * len(STATE.weight))
    for STATE.weight in (torch.ones(2), torch.ones(3).half()):
        torch.testing.assert_close(plan.reference(ONE), plan.__wrapped__(ONE))


@pytest.mark.parametrize(
    "function", [lambda x: x * SCALE + 2, lambda x: x / SCALE, lambda x: x.clamp(max=SCALE) > SCALE]
)
def test_a_number_that_keeps_changing_is_passed_to_one_kernel(function):
    plan, sources = ops.jit(function), []
    for step in range(3, 40):
        globals()["SCALE"] = step / 4
        sources.append(plan.lower(ONE).source)
        torch.testing.assert_close(plan.reference(ONE * 3), function(ONE * 3))
    assert len(set(sources)) <= 3 and len(set(sources[10:])) == 1


def test_a_value_that_keeps_changing_the_operations_is_refused():
    plan = ops.jit(lambda x: functools.reduce(lambda y, _: y.sin(), range(STATE.depth), x))
    with pytest.raises(ops.EpilogueError, match=r"STATE\.depth, which keeps changing.*Pass the value"):
        for STATE.depth in range(1, 40):
            plan.lower(ONE)


def test_a_program_stays_as_it_was_lowered(tmp_path):
    program = ops.jit(reads_a_global).lower(ops.TensorSpec((64,), "f32"))
    globals()["SCALE"] = 5.0
    assert "* 2.0f" in (program.export(tmp_path, "scaled") / "src" / "kernel_0.cu").read_text()


def test_a_visitor_is_watched():
    from cutlass_ops.compat.epilogue import relu, trace

    visitor = trace(lambda accum: relu(accum * SCALE), {"accum": ONE, "D": ONE})
    assert "* 2.0" in str(visitor)
    globals()["SCALE"] = 5.0
    epilogue, arguments = visitor.bind((1, 1), {"D": ONE.clone()})
    assert ops.Gemm(epilogue=epilogue).reference(ONE, ONE, **arguments)["D"] == 5


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.config, self.act = torch.nn.Parameter(torch.ones(1, 1)), Settings(), torch.nn.LeakyReLU(0.5)
        self.plans = [
            ops.Gemm(epilogue=self.tail),
            ops.Elementwise(self.tail),
            ops.jit(self.tail),
            ops.Gemm(activation="relu"),
        ]

    def tail(self, x):
        return x * self.config.scale

    @ops.jit
    def head(self, x, weight):
        y = self.act(-F.linear(x, weight)) * self.config.scale
        return y + 1 if self.training else y

    def results(self):
        gemm, elementwise, jitted, stock = self.plans
        found = gemm.reference(ONE, ONE), elementwise.reference(ONE), jitted.reference(ONE), stock.reference(ONE, ONE)
        return [each.item() for each in (*found, Block.head.reference(self, ONE, self.weight))]


def test_a_method_follows_its_module():
    block, other = Block(), Block()
    assert block.results()[-1] == 0 and block.eval().results()[-1] == -1 and other.results()[-1] == 0
    block.act = torch.nn.Identity()
    assert block.results()[-1] == -2 and block.train().results()[-1] == -1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_of_a_module_has_plans_of_its_own(duplicate):
    block = Block()
    assert block.results() == [2, 2, 2, 1, 0]
    twin = duplicate(block)
    twin.config.scale = 4.0
    assert twin.results() == [4, 4, 4, 1, -1] and block.results() == [2, 2, 2, 1, 0]
    assert duplicate(Block.head) is Block.head


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_every_plan_can_be_copied(duplicate):
    x, image = ONE * -2, ONE[None, None] * 3
    assert duplicate(ops.Conv2d(activation=("leaky_relu", 0.5))).reference(image, -image) == -4.5
    assert duplicate(ops.GroupedGemm(epilogue=reads_a_global, tile=ops.Tile(64, 64, 64))).reference([x], [x]) == [8]
    assert duplicate(ops.Reduce(epilogue=torch.relu)).reference(x[None]) == 0
    assert duplicate(ops.Elementwise(ops.epilogues.abs)).reference(x) == 2
    assert duplicate(ops.jit(reads_a_global, api=2)).reference(x) == -4
    plan = cutlass_cppgen.Gemm(element="f16", cc=80)
    plan.activation = cutlass_cppgen.epilogue.relu
    assert duplicate(plan).construct().rt_module.emit() == plan.construct().rt_module.emit()
    plan.epilogue_visitor = cutlass_cppgen.epilogue.trace(visited, {"accum": torch.ones(8, 8), "D": torch.ones(8, 8)})
    assert duplicate(plan).construct().rt_module.emit() == plan.construct().rt_module.emit()


def visited(accum):
    D = accum * 3
    return D


@dataclasses.dataclass(frozen=True)
class Holder:
    inner: object


def test_no_argument_is_kept_alive():
    plan, block, x, settings = ops.jit(lambda x, f, more: f(x) * more[0].inner.scale), Block(), ONE.clone(), Settings()
    block.results()
    assert plan.reference(x, block.tail, (Holder(settings),)) == 4
    references = [weakref.ref(each) for each in (block, block.weight, block.config, x, settings)]
    del block, x, settings
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_constants_in_a_tuple_are_told_apart_by_type():
    plan = ops.jit(lambda x, factors: x * factors[0])
    assert [plan.reference(ONE.int(), factors).dtype for factors in ((1,), (1.0,))] == [torch.int32, torch.float32]
