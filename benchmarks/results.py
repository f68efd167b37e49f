"""What the suites measure, and the JSON file that keeps it."""

from __future__ import annotations

import json
import os
import platform
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

import cutlass_ops as ops

FORMAT_VERSION = 1


class Row(NamedTuple):
    suite: str
    peer_name: str
    case: str
    ours: float
    peer: float
    unit: str = "us"
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    def __str__(self) -> str:
        times = f"{self.ours:8.2f} {self.unit}  peer {self.peer:8.2f} {self.unit}"
        return f"  {self.case:<36} {times}  {self.ratio:.3f}  {self.note}".rstrip()


def machine() -> dict[str, Any]:
    versions = {"cutlass-ops": ops.__version__, "Python": platform.python_version(), "PyTorch": torch.__version__}
    for title, name in (("cuBLAS", "nvidia-cublas"), ("NVRTC", "nvidia-cuda-nvrtc")):
        versions[title] = next((each.version for each in metadata.distributions(name=name)), None)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"card": card, "cores": len(os.sched_getaffinity(0)), **versions, "cuDNN": torch.backends.cudnn.version()}


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    suites = []
    for name, peer in dict.fromkeys(row[:2] for row in rows):
        own = [row for row in rows if row[:2] == (name, peer)]
        ratios = [row.ratio for row in own]
        cases = [{key: getattr(row, key) for key in (*Row._fields[2:], "ratio")} for row in own]
        means = {"geometric_mean": statistics.geometric_mean(ratios), "least": min(ratios)}
        suites.append({"name": name, "peer": peer, **means, "cases": cases})
    return {"version": FORMAT_VERSION, "machine": machine(), "suites": suites}


def write(rows: Sequence[Row], file: Path) -> None:
    file.write_text(json.dumps(summary(rows), indent=1) + "\n")
