"""Passes over a loader are counted wherever in its iterator the samples fall."""

import sys

import pytest

from ddpwatch.probe import frames
from ddpwatch.probe.stacks.empty_loader import LOADER_FILE, MIN_PASSES, EmptyLoaderWatch

ITERATOR = """
class Iterator:
    def __init__(self, sample, times, **fields):
        self.__dict__.update(fields, _index_sampler=None)
        for _ in range(times):
            sample()
"""


def last_finding(iterators, samples_each, **fields):
    watch, found, names = EmptyLoaderWatch(), [], {}
    exec(compile(ITERATOR, LOADER_FILE, "exec"), names)

    def sample():
        found.append(watch.sample(list(frames.walk(sys._getframe())), 0))

    for _ in range(iterators):
        names["Iterator"](sample, samples_each, **fields)
    return found[-1]


@pytest.mark.parametrize("fields", [{}, {"_base_seed": 7}], ids=["no seed yet", "the same seed"])
def test_each_new_iterator_is_a_pass(fields):
    assert last_finding(MIN_PASSES, 1, **fields) == {"kind": "empty loader", "name": ""}


def test_one_iterator_that_is_slow_to_start_is_one_pass():
    assert last_finding(1, 10 * MIN_PASSES) is None


def test_a_loader_that_has_yielded_is_not_empty():
    assert last_finding(10 * MIN_PASSES, 1, _num_yielded=1) is None
