"""Every operation of the docs in each of its spellings, as lines of a random function.

`x`, `y` and `z` stand for tensors, `m` for a mask, `n` and `k` for numbers, and `o` for a tensor or a number. `E` is
`cutlass_ops.epilogues`.
"""

import re
from typing import NamedTuple

from cutlass_ops import epilogues


class Line(NamedTuple):
    kind: str
    """How its result is judged."""
    ours: str
    eager: str
    """The same for real tensors, which NumPy's functions do not take."""

    @property
    def is_in_place(self):
        return bool(re.search(r"^\{x\}(\[.*\])? ([-+*/%&|^]+|<<|>>)?= |\w_\(|inplace=True", self.ours))


def _lines(kind, *texts):
    """A pair is a spelling and its eager form."""
    return [Line(kind, *(text if isinstance(text, tuple) else (text, text))) for text in texts]


def _spelt(kind, names, arguments="", numpy=""):
    """As torch's function, a method, a method in place, ours, and NumPy's. `numpy` has NumPy's names in order."""
    lines = []
    for name, other in zip(names.split(), numpy.split() or "-" * len(names.split()), strict=True):
        tail = f", {arguments}" * bool(arguments)
        eager = f"torch.{name}({{x}}{tail})"
        lines += _lines(kind, eager, f"{{x}}.{name}({arguments})", f"{{x}}.{name}_({arguments})")
        lines += _lines(kind, (f"E.{name}({{x}}{tail})", eager)) * hasattr(epilogues, name)
        lines += _lines(kind, (f"np.{other}({{x}}{tail})", eager)) * (other != "-")
    return lines


def _operators(kind, symbols, in_place=True):
    forms = ["{{x}} {0} {{o}}", "{{x}} {0} {{o}}", *["{{x}} {0}= {{o}}"] * in_place]
    reflected = [] if kind == "division" else ["{{n}} {0} {{x}}"]
    return _lines(kind, *(form.format(symbol) for symbol in symbols.split() for form in forms + reflected))


def _activations(kind, names, arguments=""):
    lines = []
    for name in names.split():
        eager = f"F.{name}({{x}}{arguments})"
        lines += _lines(
            kind, eager, (f"E.{name}({{x}}{arguments})", eager), f"F.{name}({{x}}{arguments}, inplace=True)"
        )
    return lines


_TANH_FORM = "F.gelu({x}, approximate='tanh')"
_HALF = "{x}.shape[-1] // 2"
_PICKED = "torch.arange({x}.shape[-1], device={x}.device) * 3 % {x}.shape[-1]"

LINES = [
    *_operators("exact", "+ - * & | ^ << >>") * 2,
    *_operators("exact", "< <= > >= == !=", in_place=False),
    *_operators("approximate", "/ **"),
    *_operators("division", "// %") * 2,
    *_lines("exact", "-{x}", "abs({x})", "~{x}", "{x} * {n} + 0", "{x} ** 2"),
    *_spelt("exact", "add sub mul", "{o}", "add subtract multiply"),
    *_spelt("exact", "lt le gt ge eq ne", "{o}", "less less_equal greater greater_equal equal not_equal"),
    *_spelt("exact", "logical_and logical_or logical_xor", "{y}", "logical_and logical_or logical_xor"),
    *_spelt("exact", "bitwise_and bitwise_or bitwise_xor", "{o}", "bitwise_and bitwise_or bitwise_xor"),
    *_spelt("exact", "bitwise_left_shift bitwise_right_shift", "{o}", "left_shift right_shift"),
    *_spelt("exact", "neg abs square logical_not bitwise_not", "", "negative absolute square logical_not invert"),
    *_spelt("exact", "round floor ceil trunc isnan isinf isfinite", "", "rint floor ceil trunc isnan isinf isfinite"),
    *_spelt("exact", "nan_to_num tril triu", "", "nan_to_num tril triu"),
    *_lines("exact", "{x}.nan_to_num({n}, 2.0, neginf={k})", "{x}.tril(1)", "torch.triu({x}, diagonal=-1)"),
    *_spelt("division", "floor_divide remainder fmod", "{o}", "floor_divide remainder fmod"),
    *_spelt("division", "div", "{o}, rounding_mode='floor'")[:3],
    *_spelt("division", "div", "{o}, rounding_mode='trunc'")[:3],
    *_spelt("approximate", "div pow", "{o}", "divide power"),
    *_lines("approximate", *(f"{{x}} ** {power}" for power in (3, 4, 0.5, -0.5, -1, -2, 2.0)), "{x}.round(decimals=0)"),
    *_spelt("approximate", "reciprocal sqrt rsqrt erf tanh sin cos", "", "- sqrt - - tanh sin cos"),
    *_spelt("approximate", "exp exp2 expm1 log log2 log10 log1p", "", "exp exp2 expm1 log log2 log10 log1p"),
    *_spelt("fused", "add sub", "{y}, alpha={n}")[:6],
    *_spelt("fused", "lerp", "{y}, {o}"),
    *_spelt("fused", "addcmul", "{y}, {z}"),
    *_spelt("fused", "addcmul", "{y}, {z}, value={n}"),
    *_spelt("extremum", "maximum minimum", "{y}", "maximum minimum"),
    *_spelt("extremum", "sign relu", "", "sign -"),
    *_spelt("extremum", "clamp", "{n}, {k}", "clip"),
    *_spelt("extremum", "clamp", "min={o}"),
    *_spelt("extremum", "clamp", "{y}, {z}"),
    *_lines("extremum", "{x}.clamp_max({n})", "torch.max({x}, {y})", "{x}.min({y})"),
    *_activations("extremum", "relu relu6 hardtanh"),
    *_activations("extremum", "hardtanh", ", -2, {n}"),
    *_activations("exact", "threshold", ", 0.5, {k}"),
    *_lines("exact", "torch.where({m}, {x}, {o})", "torch.where({m}, {n}, {o})", "{x}.where({m}, {y})") * 3,
    *_lines("exact", "torch.where(condition={m}, input={x}, other={y})"),
    *_lines("exact", *((f"{name}.where({{m}}, {{x}}, {{o}})", "torch.where({m}, {x}, {o})") for name in ("np", "E"))),
    *_spelt("exact", "masked_fill", "{m}, {n}") * 2,
    *_lines(
        "exact", "{x}.masked_fill({m}, torch.finfo({x}.dtype).min)", "{x}.clamp(max=torch.iinfo({x}.dtype).max - 1)"
    ),
    *_activations("activation", "silu hardsigmoid hardswish mish elu leaky_relu softplus gelu"),
    *_activations("activation", "leaky_relu elu", ", 0.25"),
    *_spelt("activation", "sigmoid"),
    *_lines("activation", _TANH_FORM, *((f"E.gelu_{form}({{x}})", _TANH_FORM) for form in ("tanh", "fast", "new"))),
    *_lines(
        "activation",
        "F.softplus({x}, 2, 5)",
        ("E.gelu_quick({x})", "{x} * torch.sigmoid(1.702 * {x}.double()).to((1.0 * {x}).dtype)"),
    ),
    *_lines("constant", "torch.zeros_like({x})", "torch.ones_like({x}, dtype={dtype})", "torch.full_like({x}, {n})"),
    *_lines(
        "constant", ("torch.empty_like({x})", "torch.zeros_like({x})"), ("np.ones_like({x})", "torch.ones_like({x})")
    ),
    *_lines("constant", "torch.tensor({n}, device={x}.device)", "{x}.new_full((), {n})", "{x}.new_ones({x}.shape)"),
    *_lines("constant", "torch.arange({x}.shape[-1], device={x}.device)", "E.row_index({x})", "E.column_index({x})"),
    *_lines("constant", "torch.zeros((), device={x}.device)", "torch.ones({x}.shape, device={x}.device)"),
    *_lines("constant", "torch.full({x}.shape, {n}, device={x}.device)", "{x}.new_zeros((), dtype={dtype})"),
    *_lines("activation", "F.glu({x})"),
    *_lines("constant", "{x}.fill_({n})", "{x}.zero_()", "{x}[...] = {n}"),
    *_lines("cast", "{x}.to({dtype})", ("{x}.astype({dtype})", "{x}.to({dtype}, copy=True)"), "{x}.type({dtype})") * 3,
    *_lines(
        "cast",
        *(
            f"{{x}}.{name}()"
            for name in ["half", "bfloat16", "float", "double", "int", "long", "bool", "short", "char", "byte"]
        ),
    ),
    *_lines("cast", "{x}.to({y}.dtype)", "{x}.type_as({y})", "{x}.copy_({y})", "{x}[...] = {y}"),
    *_lines("copy", "{x}.clone()", "{x}.contiguous()", ("np.copy({x})", "{x}.clone()")) * 3,
    *_lines("view", "{x}.T", "{x}.mT", "{x}.t()", "{x}.transpose(0, -1)", "{x}.permute(1, 0)", "{x}.movedim(0, -1)"),
    *_lines("view", "{x}.unsqueeze(0)", "{x}.squeeze()", "{x}.squeeze(-1)", "{x}[:, None]", "{x}[...]", "{x}.detach()"),
    *_lines("view", "{x}.view(1, *{x}.shape)", "{x}.reshape(*{x}.shape, 1)", "{x}.expand_as({y})", "{x}.expand(4, -1)"),
    *_lines("view", "{x}.chunk(2, -1)[0]", "{x}.chunk(2, dim=-1)[1]", f"{{x}}[..., {_HALF}:]", f"{{x}}[..., :{_HALF}]"),
    *_lines("view", "{x}[..., 0::2]", "{x}[..., 1::2]", f"{{x}}.split({_HALF}, -1)[1]"),
    *_lines("view", ("np.transpose({x})", "{x}.T"), ("np.expand_dims({x}, 0)", "{x}[None]")),
    *_lines("view", "{x}[..., 1:3]", "{x}[1:]", "{x}[..., ::3]", "{x}.select(-1, 1)", "{x}.narrow(0, 1, 2)"),
    *_lines("view", "{x}.flatten()", "{x}.reshape(-1, 2)", "{x}.unflatten(-1, (2, -1))", "{x}.unbind()[-1]"),
    *_lines("move", "torch.cat(({x}[..., 2:], {x}[..., :2]), -1)", "torch.stack(({x}, {x}))", "{x}.repeat(1, 2)"),
    *_lines("move", f"{{x}}[..., {_PICKED}]", f"{{x}}.index_select(-1, {_PICKED})", f"F.embedding({_PICKED}, {{x}}.T)"),
    *_lines("move", f"{{x}}.gather(-1, ({_PICKED}).expand({{x}}.shape))", "{x}.repeat_interleave(2, -1)"),
]

REDUCTIONS = [
    *_lines(
        "approximate", *(f"{{x}}.{name}({dim})" for name in ("sum", "mean", "amax", "amin") for dim in ("0", "-1"))
    ),
    *_lines("approximate", "{x}.sum()", "torch.amax({x}, dim=(0, 1), keepdim=True)", "{x}.min()"),
    *_lines("approximate", ("np.sum({x}, axis=1)", "{x}.sum(1)"), ("np.max({x}, axis=0)", "{x}.amax(0)")),
    *_lines("approximate", "{x}.argmax(-1)", "torch.argmin({x}, 0)"),
    *_lines("activation", "{x}.logsumexp(-1)", "torch.logsumexp({x}, 0, keepdim=True)"),
]
