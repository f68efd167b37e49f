"""What `run` returns."""

from __future__ import annotations

from typing import Any

from cutlass_ops.compat.backend.settings import Call
from cutlass_ops.compat.tensors import wait_for


class Arguments:
    """A call that has been queued. It holds the operands, so that none is freed while another stream reads it."""

    def __init__(self, call: Call, stream: Any, sync: bool, print_module: bool) -> None:
        if print_module:
            print(call.lower().source)
        self._call, self.stream = call, stream
        self.launch()
        if sync:
            self.sync()

    def launch(self) -> None:
        self._call.run(self.stream)

    def sync(self) -> None:
        """Waits for the device."""
        first = self._call.arguments["A"]
        for tensor in first[:1] if isinstance(first, list) else [first]:
            wait_for(tensor)
