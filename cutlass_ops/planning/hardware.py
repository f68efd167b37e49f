"""What kernel choice knows about a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.symbolic import largest
from cutlass_ops.emitter.family import capability_of

HOPPER = "sm_90a"
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_SMS_IN_A_GPC = 18
_USUAL_SM_COUNT = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}


def as_arch(value: Any) -> str:
    """Reads "sm_80", "sm_90a" and the like. Hopper's own instructions need the "a", so it always has it."""
    found = re.fullmatch(r"sm_?(\d+)[af]?", value) if isinstance(value, str) else None
    if found is None:
        raise OperandError(f'arch is {value!r}. Use a name such as "sm_80", "sm_89" or "sm_90a".')
    if int(found[1]) < 80:
        raise UnsupportedError(f"There are no kernels for {value}. They need sm_80 or later.")
    return HOPPER if found[1] == "90" else f"sm_{found[1]}"


@dataclass(frozen=True)
class Gpu:
    arch: str
    sm_count: int
    index: int = 0
    model: str = ""
    """As the driver names it, if there is a device."""
    runs_on: str | None = None
    """The device's own architecture, if `arch` may be an earlier one."""

    @staticmethod
    def typical(arch: str) -> Gpu:
        """Stands in where there is no device to ask."""
        return Gpu(arch, _USUAL_SM_COUNT.get(capability_of(arch), 100))

    @property
    def capability(self) -> int:
        return capability_of(self.arch)

    def resident_blocks(self, cluster: int) -> int:
        """Of a Hopper kernel, which takes a whole SM. A cluster lies within one GPC."""
        whole, rest = divmod(self.sm_count, _SMS_IN_A_GPC)
        return largest(whole * (_SMS_IN_A_GPC // cluster) + rest // cluster, 1) * cluster

    @property
    def shared_bytes(self) -> int:
        """For one block. A later GPU may have less."""
        return min(_SHARED_KIB.get(capability_of(arch), 99) for arch in (self.arch, self.runs_on or self.arch)) * 1024
