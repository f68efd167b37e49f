"""Over 10,000 seeded calls against PyTorch in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_ops import compat
from tests import building
from tests.building import Exported, build, needs_nvcc
from tests.drawn_calls import FAMILIES, Call, Drawing, seeded
from tests.exports import called, export
from tests.gpu.marks import sweep
from tests.gpu.support import DEVICE, require_hopper

pytestmark = pytest.mark.timeout(600, method="thread")
CASES_OF_A_FAMILY = 350


def largest(tensor):
    return tensor.nan_to_num(0).abs().max().item() if tensor.numel() else 0


def assert_as_good_as_the_peer(call):
    """Within four times its error, and one rounding for a peer that happens to be exact."""
    for found, exact, peer in zip(call.results, call.exact(), call.peer(), strict=True):
        allowed = 4 * largest(peer - exact) + torch.finfo(found.dtype).eps * largest(exact)
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=allowed, equal_nan=True)
        assert found._base.isnan().logical_not().sum() == exact.isnan().logical_not().sum(), "written outside it"


@pytest.mark.parametrize("family", FAMILIES)
@seeded(CASES_OF_A_FAMILY)
@given(data=st.data())
def test_plans(family, data):
    if FAMILIES[family].api == 3:
        require_hopper()
    call = FAMILIES[family].draw(data, DEVICE)
    called(call.plan, call.operands)
    assert_as_good_as_the_peer(call)


def matrices(data, weights):
    d = Drawing(data, DEVICE, is_aligned=True)
    m, n, k = d.size(), d.line(), d.line()
    return d, d.input(m, k), d.matrices(d.input, k, n, letter=weights), d.input(m, n), d.output(m, n)


def test_compat():
    plan = compat.op.Gemm(element=torch.float16, layout=compat.LayoutType.RowMajor, cc=80)

    @seeded(CASES_OF_A_FAMILY)
    @given(st.data())
    def check(data):
        _, A, B, C, D = matrices(data, "N")
        plan.run(A, B, C, D, alpha=0.5, beta=2.0)
        assert_as_good_as_the_peer(Call(plan, {}, [D], lambda to: [0.5 * (to(A) @ to(B)) + 2 * to(C)]))

    check()


@needs_nvcc
@pytest.mark.parametrize("case", [sweep("gemm_3x"), "gemm_2x"])
def test_exports(tmp_path, case):
    if case == "gemm_3x":
        require_hopper()
    build(export(case, tmp_path))
    library = Exported(tmp_path, case)

    @seeded(CASES_OF_A_FAMILY)
    @given(st.data())
    def check(data):
        d, A, B, C, D = matrices(data, "T")
        bias, beta = d.input(B.shape[1], dtype=torch.float32), d.among(0.0, 2.0)
        launch = library.bind({"A": A, "B": B, "C": C, "D": D, "bias": bias, "alpha": 0.5, "beta": beta})
        assert launch() == building.SUCCESS, library.text("last_error")
        call = Call(None, {}, [D], lambda to: [(0.5 * (to(A) @ to(B)) + beta * to(C) + bias).relu()])
        assert_as_good_as_the_peer(call)

    check()
