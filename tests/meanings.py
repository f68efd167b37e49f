"""Small functions that a tracer easily gets wrong, each with the calls to make, in order, on one plan."""

import collections
import enum
import math
import numbers

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import cutlass_ops as ops

f16, bf16, i8, i64 = torch.float16, torch.bfloat16, torch.int8, torch.int64
Mode = enum.IntEnum("Mode", "OFF ON")
Pair = collections.namedtuple("Pair", "low high")


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


ONE, MASK, GRID = tensor([1.0]), tensor([True, False], torch.bool), tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
HALVES = tensor([1.0, 2.0], f16)


def double(x):
    return x * 2


def masked(x, m):
    s = x * 0.125
    return s.masked_fill(m, torch.finfo(s.dtype).min)


def changes_its_contiguous_form(x):
    y = x.contiguous()
    y += 1
    return y, x


def changes_a_transpose(x):
    y = x.T
    y += 1
    return x * 2


def changes_a_cast_to_its_own_type(x):
    y = x.float()
    y *= 3
    return x


def changes_a_copy(x):
    y, z = x.half(), x.clone()
    y += 1
    z += 2
    return y + z + x


def narrows_in_place(q, wide):
    q += wide
    return q // 2


def by_match(x, s):
    match s:
        case True:
            return x + 1
        case float():
            return x + 2
    return x + 3


CASES = {
    "a function by identity": (
        lambda x, act: x * 2 if act == double else x * 3,
        (ONE, double),
        (GRID, double),
        (ONE, abs),
    ),
    "the truth of a tensor of shape () beside a narrower one": (
        lambda x, y: torch.logical_and(x, y),
        (HALVES, tensor(1e-30)),
        (tensor([1, 0], i8), tensor(256, i64)),
    ),
    "is_tensor": (lambda x, b: x + b if torch.is_tensor(b) else x, (ONE, tensor([10.0])), (ONE, 10.0)),
    "isinstance of a tensor": (lambda x, b: x + b if isinstance(b, torch.Tensor) else x, (ONE, ONE), (ONE, 2.0)),
    "a parameter": (
        lambda x: x + isinstance(x, torch.nn.Parameter),
        *((ONE,), (torch.nn.Parameter(ONE, requires_grad=False),), (ONE,)),
    ),
    "isinstance of a number": (lambda x, s: x * s if isinstance(s, float) else x, (ONE, 2.0), (ONE, 2), (ONE, ONE * 5)),
    "an abstract number": (lambda x, s: x * 2 if isinstance(s, numbers.Integral) else x, (ONE, 2.0), (ONE, 2)),
    "type of a number": (lambda x, s: x * s if type(s) is float else -x, (ONE, 2.0), (ONE, 3.0), (ONE, 3)),
    "a flag by identity": (lambda x, flag: x * 2 if flag is True else x, (ONE, True), (ONE, False), (ONE, 1)),
    "an enum by identity": (lambda x, mode: x * 2 if mode is Mode.ON else x, (ONE, Mode.ON), (ONE, Mode.OFF)),
    "match": (by_match, (ONE, True), (ONE, False), (ONE, 2.0), (ONE, 1)),
    "one tensor twice": (lambda x, y: x + y * (2 if x is y else 3), (ONE, ONE), (ONE, ONE.clone()), (ONE, ONE)),
    "sizes are ints": (lambda x: x + isinstance(x.shape[0], int) + 2 * isinstance(x.shape, torch.Size), (GRID,)),
    "a branch on a number": (lambda x, s: x * s if s > 0 else x - s, (ONE, 2.0), (ONE, -3.0), (ONE, 4.0)),
    "math on a number": (lambda x, s: x * math.sqrt(s), (ONE, 4.0), (ONE, 9.0), (ONE, 16.0), (ONE, 4.0)),
    "a dtype by identity": (lambda x: x * 2 if x.dtype is torch.half else x, (HALVES,), (ONE,)),
    "a dtype as a key": (lambda x: x * {f16: 2, torch.float32: 3}[(x + 1).dtype], (HALVES,), (ONE,)),
    "a dtype's text": (lambda x: x * len(str(x.dtype)) * x.dtype.itemsize, (HALVES,)),
    "nan_to_num": (lambda x, y: torch.nan_to_num(x / y), (HALVES, HALVES * 0)),
    "nan_to_num of an overflow": (lambda x: (x * x).nan_to_num(), (tensor([300.0, -2.0], f16),)),
    "isinf of an overflow": (lambda x: (x * x).isinf(), (tensor([300.0, -2.0], f16),)),
    "finfo of a computed value": (masked, (HALVES, MASK)),
    "a mask times a number": (lambda x, m: x + m * -1e9, (HALVES, MASK)),
    "equal to a number": (lambda m: m == -1e4, (tensor([-1e4, 1.0], bf16),)),
    "equal to a passed number": (lambda m, s: m == s, (tensor([0.1, -1e4], bf16), -1e4), (tensor([0.1, 1], bf16), 0.1)),
    "equal to what filled it": (lambda x, m: x.masked_fill(m, -1e4) == -1e4, (HALVES.to(bf16), MASK)),
    "equal after a product": (lambda m: m * -1e4 == -1e4, (MASK.to(bf16),)),
    "int8 wraps": (lambda q: (q << 4) >> 4, (tensor([0x1A], i8),)),
    "uint8 wraps": (lambda q: (q - 1) // 2, (tensor([0], torch.uint8),)),
    "int64 wraps": (lambda q: q + 1 > q, (tensor([2**63 - 1, 0], i64),)),
    "a long shift": (lambda q, n: (q << n) + (q >> n), (tensor([-5, 5], i64), tensor([64, 70], i64))),
    "wrapping in place": (narrows_in_place, (tensor([100], i8), tensor([100], torch.int32))),
    "numbers in Python's precision": (lambda g, beta: g * (1 - beta), (ONE, 0.99999999), (ONE, 0.5), (ONE, 1.0)),
    "a power of ints": (lambda x, bits: x % 2**bits, (tensor([123456789], i64), 8), (tensor([123456789], i64), 40)),
    "a power of ints that is a float": (lambda x, n: x * 2**n, (tensor([4], i64), 1), (tensor([4], i64), -1)),
    "ints past 64 bits": (lambda x, n: x * (2**n // 2 ** (n - 1)), (ONE, 100)),
    "a passed root": (lambda x, p: x**p, (tensor([-math.inf, 4.0]), 0.5), (tensor([-2.0, 4.0]), 2.0)),
    "lerp": (lambda a, b: torch.lerp(a, b, 1.0), (tensor([1e9]), ONE)),
    "lerp by a tensor": (torch.lerp, (tensor([1e9, 1.0]), tensor([1.0, 1e9]), tensor([1.0, 0.0]))),
    "a truncating division": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), (ONE, ONE * 0)),
    "log10 of its powers": (lambda x: x.log10().floor(), (tensor([1e3, 1e6, 1e9]),)),
    "contiguous": (changes_its_contiguous_form, (GRID.T,), (GRID,), (GRID.T,)),
    "a change through a transpose": (changes_a_transpose, (GRID,)),
    "a change through a cast": (changes_a_cast_to_its_own_type, (GRID,)),
    "a change of a copy": (changes_a_copy, (GRID,)),
    "dropout that is off": (lambda x: F.dropout(x, 0.5, training=False) + 1, (GRID,)),
    "constants that it makes": (
        lambda x: torch.maximum(x, torch.tensor(2.5, device=x.device)) + torch.zeros((), dtype=torch.float64),
        (GRID,),
    ),
    "a constant that it reads": (lambda x: x * torch.tensor(4.0).sqrt().item(), (GRID,)),
    "a named tuple": (lambda x: Pair(x - 1, x + 1), (GRID,)),
    "a half of one column": (lambda x: x.chunk(2, -1)[1].squeeze(-1) * 1, (GRID.T.contiguous(),)),
}


def _moved(args, device):
    """Copies with the same strides and classes, in which one tensor that is passed twice stays one."""
    copies = {}
    for each in filter(torch.is_tensor, args):
        copy = torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device).copy_(each)
        copies[id(each)] = torch.nn.Parameter(copy, False) if type(each) is torch.nn.Parameter else copy
    return [copies.get(id(each), each) for each in args]


def check_case(name, device):
    """On the GPU it runs kernels, and otherwise `reference`."""
    function, *calls = CASES[name]
    plans = [ops.Elementwise(function)] * all(not callable(arg) for args in calls for arg in args)
    for plan in plans if function is torch.lerp else [*plans, ops.jit(function)]:
        for args in calls * 2:
            ours, theirs = _moved(args, device), _moved(args, device)
            found, expected = (
                (plan.reference if device == "cpu" else getattr(plan, "run", plan))(*ours),
                function(*theirs),
            )
            assert type(found) is type(expected)
            tree_map(lambda a, b: torch.testing.assert_close(a, b, rtol=1e-6, atol=0, equal_nan=True), found, expected)
            if device != "cpu":  # Only a `jit` function writes its arguments.
                after = _moved(args, device) if isinstance(plan, ops.Elementwise) else theirs
                assert all(torch.equal(a, b) for a, b in zip(ours, after, strict=True) if torch.is_tensor(a))
