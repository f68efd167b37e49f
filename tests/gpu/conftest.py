import pytest
import torch

from tests import machine
from tests.gpu import support


@pytest.fixture(autouse=True)
def gpu():
    if not machine.has_gpu():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(params=[3, 2], ids=["3x", "2x"])
def api(request, gpu):
    """Each CUTLASS generation that this GPU has the hardware for."""
    if request.param == 3:
        support.require_hopper()
    return request.param
