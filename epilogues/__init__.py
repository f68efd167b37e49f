"""Epilogues: a Python function traced to an expression graph, and the functions that it may call.

Each function here takes traced values, torch tensors or NumPy arrays, so an epilogue written with them
also runs on real data.
"""

from cutlass_ops.epilogues.functions import FUNCTIONS as _FUNCTIONS
from cutlass_ops.epilogues.functions import define_operation
from cutlass_ops.epilogues.inspecting import trace

abs = _FUNCTIONS["abs"]
ceil = _FUNCTIONS["ceil"]
clamp = _FUNCTIONS["clamp"]
column_index = _FUNCTIONS["column_index"]
cos = _FUNCTIONS["cos"]
elu = _FUNCTIONS["elu"]
erf = _FUNCTIONS["erf"]
exp = _FUNCTIONS["exp"]
exp2 = _FUNCTIONS["exp2"]
expm1 = _FUNCTIONS["expm1"]
floor = _FUNCTIONS["floor"]
gelu = _FUNCTIONS["gelu"]
gelu_fast = _FUNCTIONS["gelu_fast"]
gelu_new = _FUNCTIONS["gelu_new"]
gelu_quick = _FUNCTIONS["gelu_quick"]
gelu_tanh = _FUNCTIONS["gelu_tanh"]
hardsigmoid = _FUNCTIONS["hardsigmoid"]
hardswish = _FUNCTIONS["hardswish"]
hardtanh = _FUNCTIONS["hardtanh"]
isfinite = _FUNCTIONS["isfinite"]
isinf = _FUNCTIONS["isinf"]
isnan = _FUNCTIONS["isnan"]
leaky_relu = _FUNCTIONS["leaky_relu"]
log = _FUNCTIONS["log"]
log1p = _FUNCTIONS["log1p"]
log10 = _FUNCTIONS["log10"]
log2 = _FUNCTIONS["log2"]
logical_and = _FUNCTIONS["logical_and"]
logical_not = _FUNCTIONS["logical_not"]
logical_or = _FUNCTIONS["logical_or"]
logical_xor = _FUNCTIONS["logical_xor"]
maximum = _FUNCTIONS["maximum"]
minimum = _FUNCTIONS["minimum"]
mish = _FUNCTIONS["mish"]
pow = _FUNCTIONS["pow"]
reciprocal = _FUNCTIONS["reciprocal"]
relu = _FUNCTIONS["relu"]
relu6 = _FUNCTIONS["relu6"]
round = _FUNCTIONS["round"]
row_index = _FUNCTIONS["row_index"]
rsqrt = _FUNCTIONS["rsqrt"]
sigmoid = _FUNCTIONS["sigmoid"]
sign = _FUNCTIONS["sign"]
silu = _FUNCTIONS["silu"]
sin = _FUNCTIONS["sin"]
softplus = _FUNCTIONS["softplus"]
sqrt = _FUNCTIONS["sqrt"]
square = _FUNCTIONS["square"]
tanh = _FUNCTIONS["tanh"]
threshold = _FUNCTIONS["threshold"]
tril = _FUNCTIONS["tril"]
triu = _FUNCTIONS["triu"]
trunc = _FUNCTIONS["trunc"]
where = _FUNCTIONS["where"]

__all__ = [
    "abs",
    "ceil",
    "clamp",
    "column_index",
    "cos",
    "define_operation",
    "elu",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "gelu",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "isfinite",
    "isinf",
    "isnan",
    "leaky_relu",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "mish",
    "pow",
    "reciprocal",
    "relu",
    "relu6",
    "round",
    "row_index",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "square",
    "tanh",
    "threshold",
    "trace",
    "tril",
    "triu",
    "trunc",
    "where",
]
