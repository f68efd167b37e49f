"""Random functions give what they give in eager PyTorch, in value and in dtype. tests/gpu has the same for kernels."""

import re
from pathlib import Path

import pytest

from tests.random_functions import check_random_functions
from tests.spellings import LINES, REDUCTIONS

KINDS = ["jit"] * 5 + ["elementwise"] * 3 + ["epilogue", "product"]


@pytest.mark.parametrize("seed", range(4))
def test_the_reference_is_eager_pytorchs_result(seed):
    check_random_functions(seed, 400, KINDS, "cpu", "reference")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(100, 150))
def test_100_000_functions(seed):
    check_random_functions(seed, 2000, KINDS, "cpu", "reference")


def test_every_operation_of_the_guide_is_drawn():
    guide = (Path(__file__).parents[2] / "docs" / "epilogues.md").read_text()
    table = guide[guide.index("| Group | Operations |") :].partition("\n\n")[0]
    names = set(re.findall(r"`(?:torch\.)?([A-Za-z]\w+)[`(]", table))
    drawn = " ".join(line.ours for line in (*LINES, *REDUCTIONS))
    assert len(names) > 90 and {name for name in names if not re.search(rf"\.{name}\b", drawn)} == set()
