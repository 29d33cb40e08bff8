"""When the next snapshot is due, on a clock that the test moves."""

import math
from unittest import mock

import pytest

from ddpwatch.probe.snapshots import schedule


@pytest.mark.parametrize(("next_s", "period_s"), [(math.inf, 1000), (0.08, 10)])
def test_work_that_is_done_once_does_not_put_off_the_next_snapshot(monkeypatch, next_s, period_s):
    clock = mock.Mock(return_value=0.0)
    monkeypatch.setattr(schedule, "monotonic", clock)
    planned = schedule.Schedule(mock.Mock(every_s=600), mock.Mock())
    planned._peers = mock.Mock(size=1)
    with planned.taking(is_slow=False, next_s=next_s):
        clock.return_value = 8.0
    assert planned._ready_at == pytest.approx(8 + period_s)
