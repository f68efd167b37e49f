import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.gpu.support")

# Kernels built by the tests stay in the checkout, where later runs find them.
os.environ.setdefault("CUTLASS_OPS_CACHE_DIR", str(Path(__file__).parent.parent / ".kernels"))
