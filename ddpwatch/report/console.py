"""A verdict as a few lines of text, and the ranks' stacks with identical ones grouped."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from ddpwatch import masking, text
from ddpwatch.model import (
    Child,
    Frame,
    Incident,
    RankSample,
    Retry,
    Site,
    State,
    Thread,
    Verdict,
    Where,
    WorkAtRisk,
)

MAX_SITES = 6
MAX_CHARACTERS = 480  # of a row: six lines of a narrow terminal
_LOCATION = attrgetter("file", "line")
_RETRY = {Retry.NO: " A restart is unlikely to help.", Retry.ELSEWHERE: " Restart on another node."}


def short_path(file: str) -> str:
    with contextlib.suppress(OSError):  # the working directory may have been deleted
        file = file.removeprefix(os.getcwd() + os.sep) if os.getcwd() != os.sep else file
    return file.rpartition("site-packages/")[2]


def moment(timestamp: str) -> str:
    """Shortens one of our timestamps to the second."""
    return f"{timestamp[:19].replace('T', ' ')} UTC" if timestamp else ""


def advice(verdict: Verdict) -> str:
    return verdict.advice + _RETRY.get(verdict.retry, "")


def hosts_of(ranks: Sequence[RankSample]) -> dict[int, str]:
    """Returns the name of each rank's node; nothing if they all share one."""
    hosts = {rank.rank: rank.host for rank in ranks if rank.host}
    numbered = [rank for rank in ranks if rank.node is not None]
    # Containers on the host's network share its name.
    if len({rank.node for rank in numbered}) > len({rank.host for rank in numbered}):
        hosts.update({rank.rank: f"{rank.host} node {rank.node}".strip() for rank in numbered})
    return hosts if len(set(hosts.values())) > 1 else {}


def on_hosts(numbers: Iterable[int], hosts: Mapping[int, str], most: int = 2) -> str:
    """`on a, b`, `on 9 nodes`, or nothing."""
    names = list(dict.fromkeys(hosts[number] for number in numbers if number in hosts))
    if len(names) > most:
        return f"on {len(names)} nodes"
    return "on " + ", ".join(text.shorten(name, 64) for name in names) if names else ""


def source_line(place: Where | Frame) -> str:
    code = text.shorten(place.code or place.function, 100)
    return f"{short_path(place.file)}:{place.line}  {code}"


def _site(site: Site, verdict: Verdict) -> str:
    where = site.where
    line = "(no stack)"
    if where:
        line = source_line(where)
    if site.waiting:
        note = f"waiting for {text.duration(verdict.stalled_s)}" if verdict.stalled_s else "victim"
        return f"{line}  ({note})"
    return f"{line}  ({where.phase})" if where else line


def _earlier_call(verdict: Verdict) -> Where | None:
    """Returns the call at which the ranks first differed, if they have gone on since."""
    first = verdict.where[0] if verdict.where and verdict.divergence else None
    shown = {(site.where.file, site.where.line) for site in verdict.sites if site.where}
    return first if first and shown and (first.file, first.line) not in shown else None


def aligned(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max(len(label) for label, _ in rows)
    return [f"  {label:{width}}  {value}" for label, value in rows]


def verdict_lines(
    verdict: Verdict, *rows: tuple[str, str], ranks: Sequence[RankSample] = ()
) -> list[str]:
    hosts = hosts_of(ranks)
    table = []
    for site in verdict.sites[:MAX_SITES]:
        line = f"{_site(site, verdict)}  {on_hosts(site.ranks, hosts)}".rstrip()
        table.append((text.name_ranks(site.ranks, 3), line))
        if len(table) <= MAX_SITES:
            table += [("", f"  called from {source_line(caller)}") for caller in site.callers]
    if rest := verdict.sites[MAX_SITES:]:
        table.append(("others", f"at {text.count(len(rest), 'more place')}; see stacks.txt"))
    if earlier := _earlier_call(verdict):
        table.append(("before that", f"rank {earlier.rank} was at {source_line(earlier)}"))
    if verdict.divergence:
        table.append(("stacks part", verdict.divergence))
    if verdict.suspects:
        suspects = text.name_ranks(verdict.suspects)
        table.append(("suspects", f"{suspects}: the cause is likely there, but this is not proved"))
    for field in ("unless", "nodes", "gpu", "link", "unseen"):
        if value := getattr(verdict, field):
            table.append((field, value))
    table.append(("likely", advice(verdict)))
    table = [*((label, text.shorten(value, MAX_CHARACTERS)) for label, value in table), *rows]
    lines = [f"{verdict.tier}: {text.shorten(verdict.summary, MAX_CHARACTERS)}", *aligned(table)]
    return [text.printable(line) for line in lines]


def whole_is_elsewhere(incident: Incident) -> str | None:
    note = "this is one node's part; the whole incident is in the run's folder on"
    return None if incident.leader is None else f"{note} {incident.leader}"


def work_at_risk(work: WorkAtRisk) -> str:
    amount = f"{text.count(work.steps, 'step')} ({text.duration(work.training_s)})"
    if work.rescuable:
        return f"{amount} since the last snapshot"
    if work.checkpoint is None:
        return f"{amount}, and no checkpoint has been seen"
    path = short_path(work.checkpoint)
    age = text.duration(work.age_s or 0)
    return f"{amount} since the last checkpoint, {path}, {age} ago"


def incident_lines(incident: Incident, evidence: str) -> list[str]:
    rows = [("at risk", work_at_risk(incident.at_risk))] if incident.at_risk else []
    rows.append(("action", incident.outcome or str(incident.action)))
    rows += [("next", incident.forecast)] if incident.forecast else []
    rows.append(("evidence", evidence))
    if elsewhere := whole_is_elsewhere(incident):
        rows.append(("note", elsewhere))
    return verdict_lines(incident.verdict, *rows, ranks=incident.ranks)


def alarm_lines(name: str, message: str) -> list[str]:
    return [f"alarm: {text.printable(name)}", f"  {text.printable(masking.redact(message))}"]


def _frame_lines(frames: Sequence[Frame], indent: str) -> Iterator[str]:
    for frame in frames:
        yield f"{indent}{frame.file}:{frame.line} in {frame.function}"
        if frame.code:
            yield f"{indent}    {frame.code}"


def _thread_lines(threads: Sequence[Thread], indent: str) -> Iterator[str]:
    for thread in sorted(threads, key=lambda t: (not t.training, t.name)):
        yield f"{indent}thread {thread.name}"
        yield from (f"{indent}  [native] {function}" for function in thread.native)
        yield from _frame_lines(thread.frames, indent + "  ")


def _stack_key(threads: Sequence[Thread]) -> object:
    return tuple(sorted([(t.training, *map(_LOCATION, t.frames)) for t in threads]))


def alike_ranks(ranks: Sequence[RankSample], first: Collection[int]) -> list[list[RankSample]]:
    """Groups the ranks that have identical stacks.

    Groups with a rank in `first` lead, and then come the smallest. Each group starts with the rank
    whose stacks are to be shown.
    """
    groups: dict[object, list[RankSample]] = defaultdict(list)
    leading = set(first)
    for rank in ranks:
        children = frozenset([_stack_key(child.threads) for child in rank.children])
        raised = rank.failure and (rank.failure.type, *map(_LOCATION, rank.failure.frames))
        state = rank.alive or rank.state
        groups[rank.rank in leading, state, raised, _stack_key(rank.threads), children].append(rank)
    ordered = sorted(groups.values(), key=lambda g: (g[0].rank not in leading, len(g), g[0].rank))
    for group in ordered:
        group.sort(key=lambda rank: not any(thread.native for thread in rank.threads))
    return ordered


def alike_children(rank: RankSample) -> list[list[Child]]:
    """Groups child processes by name and stacks, the smallest group first."""
    groups = defaultdict(list)
    for child in rank.children:
        groups[child.name, _stack_key(child.threads)].append(child)
    return sorted(groups.values(), key=len)


def about_group(group: Sequence[RankSample], hosts: Mapping[int, str]) -> str:
    """Returns the hosts, states and pid for the heading of a group's stacks."""
    shown = group[0]
    facts = ", ".join(sorted({str(rank.state) for rank in group}))
    if shown.pid is not None:
        spread = len({hosts.get(rank.rank) for rank in group}) > 1
        host = on_hosts([shown.rank], hosts) if spread else ""
        facts += f"; rank {shown.rank} is pid {shown.pid} {host}".rstrip()
    return f"{on_hosts((rank.rank for rank in group), hosts, 4)} ({facts})".lstrip()


def why_no_stack(rank: RankSample) -> str | None:
    if rank.threads or rank.state is State.EXITED:
        return None
    gone = ": its node has left" if rank.left else ": its node does not answer"
    return "no stack could be read" + ("" if rank.alive else gone)


def _group_lines(group: Sequence[RankSample], hosts: Mapping[int, str]) -> Iterator[str]:
    shown = group[0]
    yield ""
    yield f"=== {text.name_ranks([r.rank for r in group], 64)} {about_group(group, hosts)}"
    if failure := shown.failure:
        yield f"  exception {failure.type}"
        yield from (f"    {line}" for line in failure.message.splitlines())
        yield from _frame_lines(failure.frames, "    ")
    if reason := why_no_stack(shown):
        yield f"  {reason}"
    yield from _thread_lines(shown.threads, "  ")
    for same in alike_children(shown):
        yield f"  child {same[0].name} (pid {text.ranges(child.pid for child in same)})"
        yield from _thread_lines(same[0].threads, "    ")


def stacks_pieces(ranks: Sequence[RankSample], first: Sequence[int] = ()) -> Iterator[str]:
    """Identical stacks once each, a piece for each group of ranks."""
    hosts = hosts_of(ranks)
    yield "Innermost frames come first.\n"
    for group in alike_ranks(ranks, first):
        yield "".join(text.printable(line) + "\n" for line in _group_lines(group, hosts))


def stacks_text(ranks: Sequence[RankSample], first: Sequence[int] = ()) -> str:
    return "".join(stacks_pieces(ranks, first))
