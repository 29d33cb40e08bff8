import pytest

from ddpwatch.diagnose.decide.forecast import forecast
from ddpwatch.model import Cause, Tier, Verdict
from ddpwatch.settings import Settings
from tests.support.samples import rank

TORCH = {"timeout_s": 600, "timeout_left_s": 590, "unless": "torch's timeout will fire"}


@pytest.mark.parametrize(
    ("tier", "facts", "settings", "when", "how"),
    [
        (Tier.SILENT, TORCH, {}, "torch's timeout fires in 10 min", "--hang-timeout, such as"),
        (Tier.SILENT, TORCH, {"hang_timeout_s": 60}, "ends the job in 50 s", "a shorter --hang-t"),
        (Tier.SILENT, TORCH, {"hang_timeout_s": 900}, "torch's timeout", "a shorter --hang-t"),
        (Tier.SILENT, {}, {}, "ddpwatch ends the job in 30 min", "--hang-timeout"),
        (Tier.SILENT, {"unless": "rank 0 may wake"}, {}, "nothing ends", "--hang-timeout"),
        (Tier.STUCK, {}, {}, "ends the job in 50 s", "--hang-timeout"),
        (Tier.STUCK, {}, {"on_hang": "report"}, "nothing ends", "--on-hang is report"),
        (Tier.WORKING, {}, {"hang_timeout_s": 5}, "nothing ends", "--max-stall sets a limit"),
        (Tier.WORKING, {}, {"max_stall_s": 100}, "ends the job in 90 s", "--max-stall"),
    ],
)
def test_a_stall_of_10_s(tier, facts, settings, when, how):
    verdict = Verdict(tier, Cause.HOLDOUT_BLOCKED, (0,), stalled_s=10, quiet_s=10, **facts)
    said = forecast(verdict, [rank(0)], Settings(**settings)).partition(". ")
    assert when in said[0] and how in said[2]
