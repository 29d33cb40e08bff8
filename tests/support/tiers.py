"""Divides a test's cases between `make test` and `make test-long`."""

import pytest


def long_except(names, *quick):
    assert set(quick) <= set(names)
    return [pytest.param(n, marks=() if n in quick else pytest.mark.long) for n in names]
