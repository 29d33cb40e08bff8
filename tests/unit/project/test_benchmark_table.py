"""The benchmark calls a missed target missed."""

from collections import defaultdict

import pytest

from benchmarks.peers import table


@pytest.mark.parametrize(
    ("ours", "met"),
    [([100.4] * 4, True), ([101] * 4, False), ([97, 105, 99, 103], True), ([109, 111] * 2, False)],
)
def test_a_slower_step_is_excused_only_by_noise(ours, met):
    assert table.step_time(ours, [100] * 4)[2] is met


def test_each_row_is_held_against_its_own_target():
    readings = defaultdict(lambda: defaultdict(list, torchrun=[2.0], ddpwatch=[2.0], warm=[2.0]))
    readings["launch"]["ddpwatch"] = [2.2, 2.0, 2.3]
    readings["cold"]["ddpwatch"] = [2.15]
    readings["warm"]["ddpwatch"] = [0.6]
    rows = [line.split(" | ") for line in table.render(readings).splitlines()]
    assert [row[-2] for row in rows if "missed" in row[-1]] == ["1.10×", "0.30×"]
