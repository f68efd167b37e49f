import os
from pathlib import Path

# Kernels built by the tests stay in the checkout, where later runs find them.
os.environ.setdefault("CUTLASS_OPS_CACHE_DIR", str(Path(__file__).parent.parent / ".kernels"))
