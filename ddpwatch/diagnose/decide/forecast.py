"""For a stall that is only reported: when it will be ended, and how to end it sooner."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose.decide import policy
from ddpwatch.model import RankSample, Tier, Verdict
from ddpwatch.settings import Settings

HORIZON_S = 365 * 86400


def _ends_in_s(verdict: Verdict, ranks: Sequence[RankSample], settings: Settings) -> int | None:
    """Asks the policy itself, so that the forecast can't differ from what will happen."""

    def is_ended(after_s: int) -> bool:
        later = replace(
            verdict, stalled_s=verdict.stalled_s + after_s, quiet_s=verdict.quiet_s + after_s
        )
        return policy.due(later, ranks, settings, after_s) is policy.Due.END

    return bisect_left(range(HORIZON_S), True, key=is_ended) if is_ended(HORIZON_S) else None


def forecast(verdict: Verdict, ranks: Sequence[RankSample], settings: Settings) -> str:
    own_s = None if settings.on_hang == "report" else _ends_in_s(verdict, ranks, settings)
    torchs_s = verdict.timeout_left_s
    if torchs_s is not None and (own_s is None or torchs_s < own_s):
        when = f"torch's timeout fires in {text.duration(max(0.0, torchs_s))}"
    elif own_s is not None:
        when = f"ddpwatch ends the job in {text.duration(own_s)}"
    else:
        when = "nothing ends the job"
    if settings.on_hang == "report":
        how = "--on-hang is report, so --hang-timeout ends nothing"
    elif _ends_in_s(verdict, ranks, Settings(hang_timeout_s=1)) is not None:
        how = "To end it sooner, start it with " + (
            "a shorter --hang-timeout" if settings.hang_timeout_s else "--hang-timeout, such as 2m"
        )
    else:
        spared = "works" if verdict.tier is Tier.WORKING else "can't be seen"
        how = f"--max-stall sets a limit; --hang-timeout spares a rank that {spared}"
    return f"if nothing changes, {when}. {how}."
