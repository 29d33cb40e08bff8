"""`ddpwatch dump PID`: the stacks of a job that is hung right now and was started without us."""

import sys
from argparse import Namespace

import psutil

from ddpwatch import text
from ddpwatch.diagnose.evidence import stack_split
from ddpwatch.diagnose.evidence.outliers import find_outliers
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe import stacks
from ddpwatch.observe.processes import unwatched
from ddpwatch.report import console
from ddpwatch.report.incidents import incident_file
from ddpwatch.settings import Settings


def main(arguments: Namespace, _settings: Settings) -> int:
    if not arguments.operand.isdecimal() or not 0 < int(arguments.operand) < 1 << 22:
        raise UsageError("dump takes the pid of a job's launcher or of one of its ranks")
    pid = int(arguments.operand)
    try:
        found = unwatched.find(pid)
    except psutil.Error:
        raise UsageError(f"there is no process {pid}; find the job's pid with ps") from None
    if not found.ranks:
        raise UsageError(
            f"no Python process can be seen at or below pid {pid}; check the pid, and run as the"
            " job's user"
        )
    if found.error:
        advice = f"ptrace is denied: {stacks.PTRACE_ADVICE}" if found.denied else found.error
        print(text.printable(f"ddpwatch: stacks can't be read: {advice}"), file=sys.stderr)
    if not any(rank.threads for rank in found.ranks):
        return Exit.FAILED

    ranks = [incident_file.scrub(rank) for rank in found.ranks]
    odd, sites = find_outliers(ranks)
    print(console.stacks_text(ranks, odd))
    order = "" if found.numbered else ", numbered in the order in which they started"
    lines = [f"{text.count(len(ranks), 'rank')}{order}:"]
    for site in sites:
        at = console.source_line(site.where) if site.where else "(no stack)"
        lines.append(f"  {text.name_ranks(site.ranks)}  {at}")
    if parting := stack_split.describe(stack_split.find(ranks)):
        lines.append(f"stacks part {parting}")
    if len(ranks) > 1:
        lines.append(f"odd one out: {text.name_ranks(odd)}" if odd else "no rank stands out")
    print("\n".join(map(text.printable, lines)))
    return Exit.SUCCESS
