"""A verdict as a few lines of text, and stacks grouped by likeness."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ddpwatch import text
from ddpwatch.model import Frame, RankSample, Retry, Site, Thread, Verdict

MOST_SITES = 6
_RETRY = {Retry.NO: " A restart is unlikely to help.", Retry.ELSEWHERE: " Restart on another node."}


def short_path(file: str) -> str:
    with contextlib.suppress(OSError):  # the working directory may have been deleted
        file = file.removeprefix(os.getcwd() + os.sep) if os.getcwd() != os.sep else file
    return file.rpartition("site-packages/")[2]


def _site(site: Site, verdict: Verdict) -> str:
    where = site.where
    line = (
        f"{short_path(where.file)}:{where.line}  {text.shorten(where.code or where.function, 70)}"
        if where
        else "(no stack)"
    )
    if site.waiting:
        return (
            f"{line}  (waiting for {text.duration(verdict.stalled_s)})"
            if verdict.stalled_s
            else f"{line}  (victim)"
        )
    return f"{line}  ({where.phase})" if where else line


def verdict_lines(verdict: Verdict, *rows: tuple[str, str]) -> list[str]:
    table = [
        (text.name_ranks(site.ranks, 3), _site(site, verdict))
        for site in verdict.sites[:MOST_SITES]
    ]
    if rest := verdict.sites[MOST_SITES:]:
        table.append(("others", f"at {text.count(len(rest), 'more place')}; see stacks.txt"))
    if verdict.suspects:
        table.append(
            ("suspects", f"{text.name_ranks(verdict.suspects)}: the evidence names no one culprit")
        )
    optional = [("gpu", verdict.gpu), ("unseen", verdict.unseen)]
    table += [(label, value) for label, value in optional if value]
    table += [("likely", verdict.advice + _RETRY.get(verdict.retry, "")), *rows]
    width = max(len(label) for label, _ in table)
    lines = [
        f"{verdict.tier}: {verdict.summary}",
        *(f"  {label:{width}}  {value}" for label, value in table),
    ]
    return [text.printable(line) for line in lines]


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


def _likeness(threads: Sequence[Thread]) -> object:
    return tuple(sorted((t.training, tuple((f.file, f.line) for f in t.frames)) for t in threads))


def stacks_text(ranks: Sequence[RankSample], first: Sequence[int] = ()) -> str:
    """Identical stacks once each: those of the ranks in `first`, then the rarest."""
    groups: dict[object, list[RankSample]] = defaultdict(list)
    odd = set(first)
    for rank in ranks:
        children = frozenset(_likeness(child.threads) for child in rank.children)
        raised = rank.failure and (rank.failure.type, rank.failure.frames)
        groups[rank.rank in odd, rank.alive, raised, _likeness(rank.threads), children].append(rank)
    lines = ["Innermost frames come first."]
    for group in sorted(groups.values(), key=lambda g: (g[0].rank not in odd, len(g), g[0].rank)):
        shown = max(group, key=lambda rank: any(thread.native for thread in rank.threads))
        states = ", ".join(sorted({str(rank.state) for rank in group}))
        lines += [
            "",
            (
                f"=== {text.name_ranks([r.rank for r in group], 64)} ({states}; rank {shown.rank}"
                f" is pid {shown.pid})"
            ),
        ]
        if failure := shown.failure:
            lines += [
                f"  exception {failure.type}",
                *(f"    {line}" for line in failure.message.splitlines()),
            ]
            lines += _frame_lines(failure.frames, "    ")
        lines += (
            _thread_lines(shown.threads, "  ")
            if shown.threads or not shown.alive
            else ["  no stack could be read"]
        )
        alike = defaultdict(list)
        for child in shown.children:
            alike[child.name, _likeness(child.threads)].append(child)
        for same in sorted(alike.values(), key=len):
            lines.append(f"  child {same[0].name} (pid {text.ranges(child.pid for child in same)})")
            lines += _thread_lines(same[0].threads, "    ")
    return "".join(text.printable(line) + "\n" for line in lines)
