"""Random functions' kernels give what the functions give in eager PyTorch on the GPU."""

import pytest

from tests.gpu.marks import only
from tests.random_functions import check_random_functions

KINDS = ["jit"] * 30 + ["elementwise"] * 20 + ["epilogue", "product"]
"""A kernel with a product takes ten times as long to build."""


@pytest.mark.parametrize("seed", only(range(4), range(80)))
def test_kernels_give_eager_pytorchs_result(seed):
    check_random_functions(seed, 25, KINDS, "cuda", "run")
