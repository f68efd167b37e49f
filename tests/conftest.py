import os
from pathlib import Path

import pytest

from benchmarks.measuring import own_tuning_records
from cutlass_ops.compiler.cache import Cache

pytest.register_assert_rewrite("tests.gpu.support")

# Kernels built by the tests stay in the checkout, where later runs find them.
os.environ.setdefault("CUTLASS_OPS_CACHE_DIR", str(Path(__file__).parent.parent / ".kernels"))


@pytest.fixture
def tuning_cache(monkeypatch):
    """It shares the usual cache's kernels, and keeps its records to itself. Short lists are cut to three."""
    monkeypatch.setattr("cutlass_ops.tuning.shortlist._MAX_KERNELS", 3)
    with own_tuning_records():
        yield Cache.current()
