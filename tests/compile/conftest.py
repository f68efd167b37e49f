import pytest

from tests import stand_in


@pytest.fixture
def driver():
    with stand_in.installed() as bindings:
        yield bindings
