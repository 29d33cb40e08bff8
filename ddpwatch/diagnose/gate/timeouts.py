"""Principle 5: a wait that torch's timeout will end is left to it, as the script may catch that."""

from ddpwatch import text
from ddpwatch.diagnose import crashes
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.findings import Finding
from ddpwatch.diagnose.verdicts import has_failed
from ddpwatch.model import Snapshot, State, Tier, Verdict

TORCH_TIMEOUT_S = 600.0  # torch's shortest default; a script that sets less may expect it to fire


def objection(finding: Finding, ranks: Ranks) -> str | None:
    verdict = finding.verdict
    if verdict.tier is Tier.SILENT and verdict.timeout_s is not None:
        return f"torch's timeout of {text.duration(verdict.timeout_s)} will fire"
    # Which group an unrecorded wait is in, or another thread's, is not known.
    short = {
        rank
        for wait in finding.waits
        if not wait.recorded or (wait.timeout_s or TORCH_TIMEOUT_S) < TORCH_TIMEOUT_S
        for rank in wait.waiters
    }
    for rank in ranks.values():
        limit_s = rank.call.timeout_s if rank.call else None
        if rank.init and rank.init.catches and (limit_s or 0) < TORCH_TIMEOUT_S:
            return f"rank {rank.rank} waits with a short timeout, which its script catches"
        for thread in rank.threads:
            if thread.catches and (rank.rank in short or thread.awaits_work or not thread.training):
                return f"rank {rank.rank} waits with a short timeout, which its script catches"
    return None


def explains(saved: Verdict, before: Snapshot, failed: Snapshot) -> bool:
    """Says whether the verdict that was saved just before the timeout explains this failure."""
    steps = {rank.rank: (rank.steps, rank.heartbeats) for rank in before.ranks}
    seen = {r.rank: r for r in failed.ranks if r.state is not State.UNREACHABLE}
    if any(steps.get(n) != (r.steps, r.heartbeats) for n, r in seen.items() if r.reporting):
        return False  # the script caught it, and trained on
    waiters = {*saved.waiting, *saved.suspects}
    exits = [r for r in seen.values() if has_failed(r)]
    return crashes.only_victims(seen) or (bool(exits) and all(r.rank in waiters for r in exits))
