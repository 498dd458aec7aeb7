"""Cases that only `make test-all` runs."""

from itertools import product

import pytest


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def grid(*axes):
    """Return every combination. `make test` runs a diagonal, which holds each value of each axis at least once."""
    axes = [list(axis) for axis in axes]
    diagonal = {tuple(step % len(axis) for axis in axes) for step in range(max(map(len, axes)))}
    cells = product(*(range(len(axis)) for axis in axes))
    return [
        (pytest.param if cell in diagonal else exhaustive)(*(axis[at] for axis, at in zip(axes, cell, strict=True)))
        for cell in cells
    ]
