"""Turns frozen kernel descriptions into C++ text. It needs no compiler and no GPU."""

from pathlib import Path

INCLUDE_DIRECTORY = Path(__file__).parent / "include"
"""The headers that emitted source includes as "cutlass_ops/..."."""
