"""Writes random functions line by line, running each line in eager PyTorch to learn what the function must give.

We do not round between operations and PyTorch does, so each element carries how far it can be trusted: EXACT if no
rounding led to it, ROUNDED if only its last operation rounded, and otherwise UNKNOWN. Inputs are drawn so that most
elements stay exact.
"""

import math
import random
import re
import warnings
from dataclasses import dataclass

import hypothesis
import numpy as np
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import epilogues
from tests.drawn_calls import seeded
from tests.spellings import LINES, REDUCTIONS

EXACT, ROUNDED, UNKNOWN = range(3)
ROWS, COLUMNS = 4, 8
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*FLOATS, *FLOATS, *INTEGERS, torch.bool, *FP8)
NUMBERS = (0, 1, 2, 3, -1, -2, 4, 7, 127, 255, 300, -129, 2**31, 2**40 + 1, True, False)
NUMBERS += (
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    2.0,
    0.1,
    0.99999999,
    2.5,
    -1e4,
    1e-8,
    65504.0,
    1e9,
    math.inf,
    -math.inf,
    math.nan,
)
INEXACT = ("approximate", "fused", "activation")
"""The kinds of line that are not one correctly rounded operation."""
NAMES = {"torch": torch, "F": F, "np": np, "E": epilogues, "math": math, "inf": math.inf, "nan": math.nan}
MORE_THAN_ONE_KERNEL = (
    "results have one shape|also read at other positions|changed in place through another view|through a view of a part"
    "|transposed copy|differ in width|split only once|one of the two|enlarge|repeats the accumulator"
    "|does not depend on the accumulator|does not broadcast to the|A fused reduction runs over|its product reads"
    "|is odd and cannot be split|has an extent of|Only the epilogue of a product can reduce"
    "|does not fit in (float16|int32)|must have the shape|An index of shape|A slice with a step cannot"
    "|does not broadcast against|may or may not be"
)
"""The refusals that a valid function may get."""


def _values(rng, dtype, shape):
    if dtype is torch.bool:
        pool = [False, True]
    elif dtype.is_floating_point:
        limits = torch.finfo(dtype)
        pool = [*range(-4, 5), 0.5, -1.5, 2.5, 0.25, 0.1, -0.0, 21.0, -100.0] * 2
        pool += [math.nan, math.inf, -math.inf, limits.max, limits.min, limits.tiny, max(limits.min, -1e4)]
    else:
        limits = torch.iinfo(dtype)
        pool = [n for n in (*range(-4, 9), 26, 100, -100, 2049, 2**24 + 1) if limits.min <= n <= limits.max]
        pool += [limits.max, limits.min, limits.max - 1]
    values = torch.tensor(rng.choices(pool, k=math.prod(shape)), dtype=torch.float64 if dtype in FP8 else dtype)
    return _saturated(values, dtype).view(shape)


def _saturated(x, dtype):
    """Our cast: PyTorch's, except into 8 bits and where C++ leaves a float's conversion undefined."""
    if dtype in FP8:
        return x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    if dtype not in INTEGERS or not (dtype.itemsize == 1 or x.is_floating_point()):
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    if not x.is_floating_point():
        return x.long().clamp(limits.min, limits.max).to(dtype)
    x = x.double().nan_to_num(0, math.inf, -math.inf)
    return torch.where(x >= limits.max, limits.max, x.clamp(limits.min, min(limits.max, 2.0**63 - 1024)).long()).to(
        dtype
    )


def _is_close(a, b, dtype, line):
    limits = torch.finfo(dtype)
    steps = {"activation": 64, "approximate": 16, "fused": 16}.get(line.kind, 2)
    rtol = limits.eps + steps * min(limits.eps, 2**-23 if dtype is not torch.float64 else 2**-50)
    if "hards" in line.ours:  # On a GPU, PyTorch's 1/6 is an f32 even among f64.
        rtol = max(rtol, 2**-24)
    atol = (
        1e-5
        if line.kind == "activation"
        else 1e-12
        if line.kind == "fused"
        else limits.tiny * (1 if line.kind == "approximate" else limits.eps)
    )
    return torch.isclose(a.double(), b.double(), rtol=rtol, atol=atol, equal_nan=True)


def _per_result(marks, line):
    """From marks on an input's elements to marks on the results that depend on them."""
    return torch.logical_or(*marks.chunk(2, -1)) if "glu" in line.ours else marks


@dataclass
class Shadow:
    """For each element of some memory."""

    trust: torch.Tensor
    wide: torch.Tensor
    """What its last operation gives in float64."""
    line: object = None


class RandomFunction:
    """`kind` is "jit", "elementwise", "epilogue", or "product" for a `jit` function that starts with one."""

    def __init__(self, rng, kind, device):
        self.rng, self.kind, self.device = rng, kind, device
        self.arguments, self.tensors, self.lines, self.used, self._shadows, self._kept = {}, {}, [], [], {}, []
        self.numbers = {name: rng.choice(NUMBERS) for name in "st"[: rng.randint(0, 2)]}
        full = (ROWS, COLUMNS)
        for name in "abc"[: rng.randint(1, 3)]:
            shape = full if name == "a" else rng.choice([full, full, (), (), (COLUMNS,), (ROWS, 1)])
            self.arguments[name] = self._tensor(rng.choice(DTYPES), shape)
        self.tensors = {name: self._copy(tensor) for name, tensor in self.arguments.items()}
        if kind in ("epilogue", "product"):
            self._start_with_a_product()
        for tensor in self.tensors.values():
            self._shade(tensor, torch.zeros((), dtype=torch.int8, device=device), tensor.double(), None)
        self.dtypes, wanted = [], rng.randint(1, 5)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(40):
                if len(self.dtypes) < wanted:
                    self._try(rng.choice(LINES))
        self._finish()

    def _tensor(self, dtype, shape):
        is_transposed = len(shape) == 2 and self.rng.random() < 0.3
        tensor = _values(self.rng, dtype, shape[::-1] if is_transposed else shape).to(self.device)
        return tensor.T if is_transposed else tensor

    @staticmethod
    def _copy(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )

    def _start_with_a_product(self):
        left = torch.tensor(self.rng.choices([*range(-4, 5), 0.5, 100], k=ROWS * COLUMNS)).view(ROWS, COLUMNS)
        dtype = self.rng.choice([torch.float16, torch.bfloat16] + [torch.int8] * (self.kind == "epilogue"))
        A, B = left.to(self.device, dtype), torch.eye(COLUMNS, device=self.device).to(dtype)
        del self.arguments["a"]
        self.arguments |= {"A": A, "B": B.T}
        self.tensors["a"] = A.to(
            A.dtype if self.kind == "product" else torch.int32 if dtype is torch.int8 else torch.float32, copy=True
        )
        self.lines += [self.rng.choice(["a = A @ B", "a = F.linear(A, B.T)", "a = torch.mm(A, B)"])] * (
            self.kind == "product"
        )

    def _shadow(self, tensor):
        shadow = self._shadows[tensor.untyped_storage().data_ptr()]
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Shadow(shadow.trust.as_strided(*layout), shadow.wide.as_strided(*layout), shadow.line)

    def _shade(self, tensor, trust, wide, line):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._shadows:
            self._kept.append(tensor)
            blank = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.float64, device=self.device)
            self._shadows[storage.data_ptr()] = Shadow(blank.to(torch.int8), blank)
        whole, own = self._shadows[storage.data_ptr()], self._shadow(tensor)
        whole.line = line if whole.line is None or line.kind in INEXACT else whole.line
        own.trust[...], own.wide[...] = trust, wide

    def _number(self):
        rng, names = self.rng, [*self.numbers, "a.shape[-1]"]
        if rng.random() < 0.5:
            return f"({rng.choice(NUMBERS)!r})"
        forms = ["{0}"] * 6 + [
            "(1 - {0})",
            "({0} * {1})",
            "(2 ** ({0} % 9))",
            "({0} / 3)",
            "(-{0})",
            "({0} // 2 + {1})",
        ]
        forms += ["max({0}, 1)", "({0} > 1)", "math.sqrt(abs({0}))", "({0} if isinstance({0}, float) else 2)"]
        return rng.choice(forms).format(rng.choice(names), rng.choice(names))

    def _fields(self, line):
        rng, names = self.rng, [*self.tensors]
        if line.kind not in ("view", "copy", "cast"):
            names = [name for name in names if self.tensors[name].dtype not in FP8]
        masks = [name for name in names if self.tensors[name].dtype is torch.bool]

        def tensor():
            return names[-1] if rng.random() < 0.4 else rng.choice(names)

        choices = {"x": tensor, "y": tensor, "z": tensor, "n": self._number, "k": self._number}
        choices |= {"m": lambda: rng.choice(masks), "dtype": lambda: str(rng.choice(DTYPES))}
        choices["o"] = lambda: tensor() if rng.random() < 0.6 else self._number()
        return {field: choices[field]() for field in dict.fromkeys(re.findall(r"\{(\w+)\}", line.ours))}

    def _run(self, text, tensors):
        scope = {**NAMES, **self.numbers, **tensors}
        exec(text, scope)
        return scope["result"]

    def _statement(self, text, fields, name="result"):
        text = text.format(**fields)
        return (
            f"{text}; {name} = {fields['x']}"
            if re.match(r"\w+(\[.*\])? ([-+*/%&|^]+|<<|>>)?= ", text)
            else f"{name} = {text}"
        )

    def _try(self, line):
        try:
            fields = self._fields(line)
            inputs = {name: self.tensors[name] for name in fields.values() if name in self.tensors}
            text = self._statement(line.eager, fields)
            copies = {name: tensor.clone() for name, tensor in self.tensors.items()}
            zeros = self._zero_divisors(line, fields)
            safe = {} if zeros is None else {"divisor": torch.where(zeros, 1, self.tensors[fields["o"]])}
            text = self._statement(line.eager, fields | {"o": "divisor"}) if safe else text
            if not torch.is_tensor(trial := self._run(text, {n: t.clone() for n, t in copies.items()} | safe)):
                return
            before = {name: self._shadow(tensor) for name, tensor in inputs.items()}
            before = {name: Shadow(each.trust.clone(), each.wide.clone(), each.line) for name, each in before.items()}
            is_view = line.kind == "view"
            if not 0 < trial.numel() <= 512 or (not is_view and self._is_undefined(line, fields, trial)):
                return
            result = self._run(text, self.tensors | safe)
        except (RuntimeError, TypeError, ValueError, IndexError, ArithmeticError, AttributeError, ops.Error):
            return  # PyTorch refuses it.
        is_in_place = line.is_in_place
        if is_in_place or result.untyped_storage().data_ptr() not in self._shadows:
            if zeros is not None:
                result.masked_fill_(zeros, 0)
            self._judge(line, text, fields, {**copies, **safe}, before, result)
        name = f"v{len(self.dtypes)}"
        self.tensors[name] = result
        self.lines += [self._statement(line.ours, fields, name), f"seen.append({name}.dtype)"]
        self.dtypes.append(result.dtype)
        self.used.append(line)

    def _zero_divisors(self, line, fields):
        """Where an integer is divided by zero, which PyTorch does not define."""
        if line.kind != "division":
            return None
        x, divisor = self.tensors[fields["x"]], self._run(f"result = {fields['o']}", self.tensors)
        if (dtype := torch.result_type(x, divisor)).is_floating_point:
            return None
        wrapped = torch.as_tensor(divisor, device=self.device).to(dtype)
        if dtype is torch.bool or ((wrapped == -1).any() and (x == torch.iinfo(dtype).min).any()):
            raise ArithmeticError("It would trap on the CPU.")
        if not (wrapped == 0).any():
            return None
        if not torch.is_tensor(divisor) or divisor.dtype is torch.bool:
            raise ArithmeticError("Only a tensor's zeros can be replaced.")
        return wrapped == 0

    def _is_undefined(self, line, fields, result):
        """An operation in place that reads its own memory at other positions."""
        if not line.is_in_place:
            return False
        target = self.tensors[fields["x"]]
        others = [self.tensors[name] for name in fields.values() if name in self.tensors]
        overlaps = any(each is not target and each.untyped_storage() is target.untyped_storage() for each in others)
        return overlaps or 0 in target.stride() or (target._is_view() and 0 in target._base.stride())

    def _judge(self, line, text, fields, inputs, before, result):
        """Works out the new elements' trust. `inputs` are as they were before the line."""
        source = fields.get("y" if line.is_in_place else "x")
        if line.kind == "cast" and not (line.is_in_place and "y" not in fields):
            result[...] = _saturated(inputs[source], result.dtype)
        if line.kind in ("view", "move"):
            moved = (self._run(text, {source: each}) for each in (before[source].trust, before[source].wide))
            return self._shade(result, *moved, before[source].line)
        if line.kind == "copy":
            return self._shade(result, before[source].trust, before[source].wide, before[source].line)
        read = [] if line.kind == "constant" else [before[source]] if line.kind == "cast" else before.values()
        trust = torch.zeros(result.shape, dtype=torch.int8, device=self.device)
        for each in read:
            trust = torch.where(_per_result(each.trust > EXACT, line), UNKNOWN, trust)
        wide = result.double()
        if result.is_floating_point() and line.kind not in ("cast", "constant"):
            try:
                wide, single = (self._in_floats(text, inputs, dtype) for dtype in (torch.float64, torch.float32))
            except (RuntimeError, TypeError):
                return self._shade(result, torch.full_like(trust, UNKNOWN), wide, line)
            trust = torch.maximum(trust, (~self._is_exact(line, fields, result.double(), wide)).to(torch.int8))
            is_unknown = self._is_unsettled(line, fields, [inputs[name].double() for name in before], result.double())
            if result.dtype is not torch.float64:  # It is ill-conditioned.
                is_unknown = is_unknown | ~_is_close(single, wide.float(), torch.float32, line)
            trust = torch.where(is_unknown, UNKNOWN, trust)
        return self._shade(result, trust, wide, line)

    def _numbers_in(self, fields):
        values = [self._run(f"result = {text}", self.tensors) for field, text in fields.items() if field in "nko"]
        return [each for each in values if not torch.is_tensor(each)]

    def _is_exact(self, line, fields, found, wide):
        is_exact = (found == wide) & (found.float() == found) & (found.signbit() == wide.signbit())
        if line.kind in INEXACT or any(float(np.float32(n)) != n for n in self._numbers_in(fields)):
            is_exact &= found.isinf()
        if line.kind == "extremum":  # Which of two zeros is the larger is not defined.
            is_exact &= found != 0
        return is_exact | (found.isnan() & wide.isnan())

    def _is_unsettled(self, line, fields, inputs, found):
        """Where the result depends on the order of a line's steps, or PyTorch's CPU differs from its GPU."""
        is_unsettled = torch.zeros_like(found, dtype=torch.bool)
        if line.kind == "fused" or (line.kind in ("activation", "division") and self.device == "cpu"):
            for each in inputs:
                is_extreme = (each.abs() > 1e18) | ((each.abs() < 1e-18) & (each != 0))
                is_unsettled |= _per_result(is_extreme & (each.isfinite() | (line.kind == "activation")), line)
        if re.search(r"\*\*|pow", line.ours) and self.device == "cpu":  # There an exponent stays a double.
            is_odd_only_there = 2**40 + 1 in self._numbers_in(fields)  # In f32, as on a GPU, it is even.
            is_unsettled |= (found.isnan() | is_odd_only_there) & (inputs[0] < 0)
        if "trunc" in line.ours and self.device == "cpu":  # There a quotient by one number is not rounded first.
            is_unsettled |= len(inputs) > 1 and inputs[-1].numel() == 1
        return is_unsettled

    def _in_floats(self, text, inputs, dtype):
        converted = {name: t.clone() if t.dtype is torch.bool else t.to(dtype, copy=True) for name, t in inputs.items()}
        default = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return self._run(text, converted).double()
        finally:
            torch.set_default_dtype(default)

    def _finish(self):
        last = self.tensors[[*self.tensors][-1]]
        names = [name for name, tensor in self.tensors.items() if tensor.shape == last.shape]
        self.expected = {name: self.tensors[name] for name in names}
        is_epilogue = self.kind == "epilogue"
        results = {name: f"{name}.to({name}.dtype)" if is_epilogue else name for name in names}
        if self.kind in ("epilogue", "product") and last.ndim == 2 and last.dtype not in FP8:
            self._reduce(names[-1], results)
        parameters = ["a"] * is_epilogue + [n for n in self.arguments if not (is_epilogue and n in "AB")]
        looks = [f"{name}.ndim" for name in parameters] + [f"isinstance({name}, int)" for name in self.numbers]
        returned = ", ".join(f"{name!r}: {text}" for name, text in results.items())
        body = [", ".join(looks), *self.lines, f"return {{{returned}}}"]
        self.source = f"def function({', '.join([*parameters, *self.numbers])}):\n" + "".join(
            f"    {s}\n" for s in body
        )

    def _reduce(self, name, results):
        line, value = self.rng.choice(REDUCTIONS), self.tensors[name]
        text = self._statement(line.eager, {"x": name})
        is_mild = (self._shadow(value).trust == EXACT).all() and (value.double().nan_to_num(0, 0, 0).abs() < 1e3).all()
        is_defined = value.is_floating_point() or not re.search(
            "mean|arg" if value.dtype is torch.bool else "mean", text
        )
        if is_mild and is_defined and (value.double() * 4).frac().nan_to_num().eq(0).all():
            result = self.expected["r"] = self._run(text, self.tensors)
            self._shade(
                result,
                torch.tensor(int(result.is_floating_point())),
                self._in_floats(text, {name: value}, torch.float64),
                line,
            )
            self.lines += [self._statement(line.ours, {"x": name}, "r"), "seen.append(r.dtype)"]
            self.dtypes.append(result.dtype)
            results["r"] = "r.to(r.dtype)"

    def check(self, method):
        """`method` is "reference" or "run". Returns how many elements were compared, which is 0 after a refusal."""
        scope = {**NAMES, "seen": (seen := [])}
        exec(self.source, scope)
        make = {"epilogue": lambda f: ops.Gemm(epilogue=f, api=2), "elementwise": ops.Elementwise}
        plan = make.get(self.kind, ops.jit(api=2) if self.kind == "product" else ops.jit)(scope["function"])
        given = {name: self._copy(tensor) for name, tensor in self.arguments.items()}
        try:
            found = getattr(plan, method, plan)(**given, **self.numbers)
        except ops.Error as error:
            is_for_jit = self.kind in make and "use `@ops.jit`" in str(error).lower()
            assert is_for_jit or re.search(MORE_THAN_ONE_KERNEL, str(error)), f"{error}\n{self}"
            return 0
        assert seen == self.dtypes, f"the dtypes are {seen}, and not {self.dtypes}\n{self}"
        count = sum(self._compare(name, found[name], expected) for name, expected in self.expected.items())
        for name in given.keys() & self.tensors.keys() if method == "run" else ():
            if self.kind in ("jit", "product"):
                self._compare(f"the argument {name}", given[name], self.tensors[name])
            else:
                torch.testing.assert_close(
                    given[name].double(), self.arguments[name].double(), rtol=0, atol=0, equal_nan=True
                )
        return count

    def _compare(self, name, found, expected):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{name}\n{self}"
        shadow = self._shadow(expected)
        if not found.is_floating_point():
            is_right = found == expected
        else:
            is_right = (found.double() == expected.double()) | (found.double().isnan() & expected.double().isnan())
            for target in (expected, _saturated(shadow.wide, found.dtype)) if shadow.line else ():
                is_right |= (shadow.trust == ROUNDED) & _is_close(found, target, found.dtype, shadow.line)
        for index in map(tuple, (~is_right & (shadow.trust < UNKNOWN)).nonzero().tolist()):
            every = self.arguments | {f"final {name}": tensor for name, tensor in self.tensors.items()}
            fitting = ((), found.shape, found.shape[-1:], (*found.shape[:1], 1)[: found.ndim])
            there = {name: t.expand(found.shape)[index].item() for name, t in every.items() if t.shape in fitting}
            raise AssertionError(f"{name}{[*index]} is {found[index]}, not {expected[index]}, with {there}\n{self}")
        return int((shadow.trust < UNKNOWN).sum())

    def __str__(self):
        tensors = {
            name: (tensor.dtype, tuple(tensor.shape), tensor.stride()) for name, tensor in self.arguments.items()
        }
        return f"{self.kind}: {tensors} {self.numbers}\n{self.source}"


def check_random_functions(seed, count, kinds, device, method):
    compared = []

    # Shrinking is left out, as a function has five lines at most and a failure prints them.
    @hypothesis.seed(seed)
    @hypothesis.settings(seeded(count), derandomize=False, phases=[hypothesis.Phase.generate])
    @hypothesis.given(hypothesis.strategies.integers(0, 2**64).map(lambda drawn: random.Random(f"{seed} {drawn}")))
    def check(rng):
        compared.append(RandomFunction(rng, rng.choice(kinds), device).check(method))

    check()
    assert len(compared) == count and compared.count(0) < 0.1 * count + 5
