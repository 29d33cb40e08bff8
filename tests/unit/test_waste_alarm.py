from types import SimpleNamespace

import pytest

from ddpwatch.diagnose.alarms.waste import share
from ddpwatch.model import Outcome
from ddpwatch.model.waste import RepeatedOrder, WasteReport
from ddpwatch.watchdog.alarms import waste

SOUND, REPEATED = WasteReport(), WasteReport(repeated=RepeatedOrder(step=45, epochs=3))


@pytest.mark.parametrize(
    ("seconds", "of_rank_0", "outcome", "named"),
    [
        (1, REPEATED, None, [[0, 1]]),
        (1, SOUND, None, []),
        (4, SOUND, None, [[1]]),
        (1, SOUND, Outcome.SUCCEEDED, [[1]]),
    ],
)
def test_the_first_rank_to_report_a_repeated_order_waits_for_its_peers(
    monkeypatch, seconds, of_rank_0, outcome, named
):
    events, summary = [], SimpleNamespace(outcome=None, clash=None)
    alarm = waste.WasteAlarm(None, SimpleNamespace(summary=summary))

    def tick(at, report):
        monkeypatch.setattr(waste, "time", SimpleNamespace(monotonic=lambda: 100 + at))
        summary.waste = share({0: report, 1: REPEATED})
        alarm.check(SimpleNamespace(gathered=[summary], emit=events.append))

    tick(0, SOUND)
    summary.outcome = outcome
    tick(seconds, of_rank_0)
    assert [event.fields["ranks"] for event in events] == named
