"""Marks for the cases that `make test` leaves to `make sweep`, because each takes a build of its own."""

import pytest


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def only(usual, every):
    """All the values of a parameter, of which just `usual` run in `make test`."""
    assert set(usual) <= set(every)
    return [value if value in usual else sweep(value) for value in every]


hopper_in_sweep = pytest.mark.parametrize("api", [2, sweep(3)], ids=["2x", "3x"], indirect=True)
