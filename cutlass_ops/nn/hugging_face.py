"""`moe` as an `experts_implementation` of Hugging Face's transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.nn.functional import moe

_KINDS = (
    ("has_bias", True, "biases"),
    ("has_gate", False, "no gate"),
    ("is_concatenated", False, "interleaved rows for the gate and the up projection"),
    ("has_post_expert_norm", True, "a norm after each expert"),
)
"""Those that `moe` does not compute, by the attribute that transformers gives each."""


def _objection(experts: Any) -> str | None:
    from transformers.integrations.moe import _default_apply_gate

    for attribute, value, description in _KINDS:
        if getattr(experts, attribute, not value) == value:
            return description
    is_usual = type(experts)._apply_gate is _default_apply_gate and "_apply_gate" not in experts.__dict__
    return None if is_usual else "a gate of their own, in `_apply_gate`"


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if objection := _objection(self):
        raise UnsupportedError(
            f"The experts of {type(self).__name__} have {objection}, which `ops.nn.moe` does not compute. Use another"
            ' `experts_implementation`, such as "grouped_mm".'
        )
    gate_up, down = self.gate_up_proj, self.down_proj
    if self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return moe(hidden_states, gate_up, down, top_k_index, top_k_weights, self.act_fn).to(hidden_states.dtype)


def register_experts() -> None:
    """Makes "cutlass_ops" an `experts_implementation`, which a config or `from_pretrained` can then name."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("cutlass_ops", _forward)
