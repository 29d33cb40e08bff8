"""A status, laid out for a terminal. Text from the job is never taken for markup."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ddpwatch import text
from ddpwatch.model import EventName, Level, Phase, State
from ddpwatch.report.console import short_path, work_at_risk
from ddpwatch.report.status import history, summary
from ddpwatch.report.status.schema import GpuStatus, RankStatus, Role, RunState, RunStatus

UNKNOWN = "-"
MAX_ATTEMPTS = 3
MIN_EVENTS = 3
MAX_EVENTS = 8
_GOOD = "green"
_POOR = "yellow"
_BAD = "bold red"
_STATES = {RunState.RUNNING: _GOOD, RunState.STALLED: _BAD, RunState.HUNG: _BAD}
_LEVELS = {"warning": _POOR, "error": _BAD}
_NEEDS_WIDTH = {"collective": 76, "step time": 64, "phase": 52}  # so that no number is cut
_ALARMS = {EventName.GPU_UNRESPONSIVE.value: "silent"}


def _line(words: str, style: str = "") -> Text:
    return Text(text.printable(words), style, no_wrap=True, overflow="ellipsis")


def _time(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds:.1f} s" if seconds < 10 else text.duration(seconds)


def _step_time(seconds: float | None) -> str:
    if seconds is None or seconds >= 1:
        return _time(seconds)
    return "<1 ms" if seconds < 0.001 else text.duration(seconds)


def _clock(timestamp: str) -> str:
    try:
        return f"{datetime.fromisoformat(timestamp.replace('Z', '+00:00')).astimezone():%H:%M:%S}"
    except (ValueError, OverflowError):
        return UNKNOWN


def _heading(status: RunStatus, live: bool, silent: bool) -> Iterator[Text]:
    state = str(status.state)
    style = _STATES.get(status.state, _POOR)
    detail = ""
    if status.state is RunState.FINISHED:
        style = _BAD if status.exit_code else _POOR if status.alarms else _GOOD
        detail = "" if status.exit_code is None else f"exit code {status.exit_code}"
    elif not live or silent:
        state = "not answering" if live else "killed"
        style = _BAD
        detail = f"ddpwatch (pid {status.pid}) last wrote at {_clock(status.timestamp)}"
    elif status.pause:
        detail = status.pause
    elif status.verdict and status.stalled_s is not None:
        detail = f"no progress for {_time(status.stalled_s)}"
    badge = _line(f" {state.upper()} ", f"{style} bold reverse")
    yield _line("").append(badge).append(_line(f" {detail}" if detail else ""))
    name = f" ({text.shorten(status.job.title, 40)})" if status.job.title else ""
    yield _line(f"run {status.run_id}{name} on {status.node}, attempt {status.attempt}")
    yield _line(summary.time_spent(status.totals))
    if status.at_risk:
        yield _line(f"at risk: {work_at_risk(status.at_risk)}")


def _wrapped(words: str, style: str, console: Console, most: int) -> list[Text]:
    lines = Text(text.printable(words), style).wrap(console, console.width)
    if len(lines) > most:
        lines[most - 1].truncate(console.width - 1)
        lines[most - 1].append("…")
    return list(lines[:most])


def _verdict(status: RunStatus, console: Console, height: int | None) -> Iterator[Text]:
    most = 3 if height else 12
    if verdict := status.verdict:
        yield from _wrapped(f"{verdict.tier}: {verdict.summary}", "bold", console, most)
        if verdict.divergence and (height is None or height >= 18):
            yield from _wrapped(f"stacks part {verdict.divergence}", "", console, most)
        if verdict.file and verdict.culprits:
            yield _path("  at        ", f"{short_path(verdict.file)}:{verdict.line}", console)
        if verdict.incident:
            yield _path("  evidence  ", short_path(verdict.incident), console)


def _alarms(status: RunStatus, console: Console, room: int | None) -> Iterator[Text]:
    """Errors first. With less `room` than a line for each, they are only named."""
    alarms = sorted(status.alarms, key=lambda alarm: alarm.level != Level.ERROR)
    if alarms and room is not None and room < len(alarms):
        names = ", ".join(alarm.event for alarm in alarms)
        yield _line(f"{text.count(len(alarms), 'alarm')}: {names}", _BAD)
        return
    for alarm in alarms:
        words = f"{alarm.event} at {_clock(alarm.timestamp)}: {alarm.message}"
        most = len(words) if room is None else room // len(alarms)
        yield from _wrapped(words, _LEVELS.get(alarm.level, _POOR), console, most)


def _path(label: str, path: str, console: Console) -> Text:
    """A path that is too long loses its start, since its end says the most."""
    path = text.printable(path)
    room = max(2, console.width - len(label))
    return _line(label + (path if len(path) <= room else "…" + path[1 - room :]))


def _gpu_trouble(gpu: GpuStatus) -> str:
    names = {_ALARMS.get(alarm, alarm.removeprefix("gpu_")) for alarm in gpu.alarms}
    return ", ".join(sorted(names | {"throttling"} if gpu.throttled else names))


def _gpu(gpu: GpuStatus | None) -> Text:
    if gpu is None:
        return _line(UNKNOWN)
    degrees = UNKNOWN if gpu.temperature_c is None else f"{gpu.temperature_c} °C"
    trouble = _gpu_trouble(gpu)
    return _line(f"{gpu.index}: {degrees} {trouble}".rstrip(), _BAD if trouble else "")


def _severity(rank: RankStatus, gpu: GpuStatus | None) -> tuple[int, str, str]:
    """Says how bad it is, from 0 for the worst; a word for it; and a style."""
    if rank.role in (Role.CULPRIT, Role.SUSPECT):
        return 0, str(rank.role), _BAD
    if rank.state == State.EXITED:
        word = "exited" if not rank.exit_code else f"exit {rank.exit_code}"
        return (6, word, "dim") if rank.exit_code == 0 else (1, word, _BAD)
    if rank.state in (State.STOPPED, State.UNREACHABLE):
        return 1, rank.state, _BAD
    if rank.role is Role.WORKING:
        return 2, str(rank.role), _POOR
    gpu_in_trouble = gpu is not None and bool(_gpu_trouble(gpu))
    if rank.role is Role.WAITING:
        return 3 if gpu_in_trouble else 4, str(rank.role), _POOR
    return 3 if gpu_in_trouble else 5, "", ""


def _cells(rank: RankStatus, word: str, style: str, gpu: GpuStatus | None) -> dict[str, Text]:
    return {
        "rank": _line(str(rank.rank), style),
        "": _line(word, style),
        "step": _line(UNKNOWN if rank.step is None else str(rank.step)),
        "step time": _line(_step_time(rank.step_s)),
        "phase": _line("to device" if rank.phase == Phase.HOST_TO_DEVICE else rank.phase),
        "collective": _line(UNKNOWN if rank.last_collective is None else str(rank.last_collective)),
        "idle": _line(_time(rank.idle_s)),
        "GPU": _gpu(gpu),
    }


def _ranks(status: RunStatus, width: int, room: int) -> Iterator[RenderableType]:
    """Draws them in at most `room` lines, with trouble first."""
    if not status.ranks:
        yield _line("no ranks are running", "dim")
        return
    gpus: dict[int | None, GpuStatus] = {gpu.index: gpu for gpu in status.gpus}
    rows = sorted(
        ((_severity(rank, gpus.get(rank.gpu)), rank) for rank in status.ranks),
        # Healthy ranks idle for moments, which must not shuffle the rows.
        key=lambda row: (row[0][0], -((row[1].idle_s or 0) // 5), row[1].rank),
    )
    shown = rows if len(rows) < room else rows[: max(1, room - 2)]
    cells = [_cells(rank, word, style, gpus.get(rank.gpu)) for (_, word, style), rank in shown]
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold underline")
    titles = [title for title in cells[0] if width >= _NEEDS_WIDTH.get(title, 0)]
    for title in titles:
        left = title in ("", "phase", "GPU")
        table.add_column(title, justify="left" if left else "right", no_wrap=title != "GPU")
    for row in cells:
        table.add_row(*(row[title] for title in titles))
    yield table
    if hidden := len(rows) - len(shown):
        yield _line(f"and {text.count(hidden, 'more rank')}; `ddpwatch status` lists all", "dim")


def _other_gpus(status: RunStatus) -> Iterator[Text]:
    """Until ranks have touched their GPUs, no row shows them."""
    used = {rank.gpu for rank in status.ranks}
    if others := [gpu for gpu in status.gpus if gpu.index not in used]:
        others.sort(key=lambda gpu: not _gpu_trouble(gpu))
        yield _line("  ").join([_line("GPU"), *map(_gpu, others)])


def _attempts(status: RunStatus, most: int) -> Iterator[Text]:
    for attempt in status.attempts[-most:]:
        steps = f", {text.count(attempt.steps, 'step')}" if attempt.steps else ""
        why = history.describe(attempt.verdict) if attempt.verdict else attempt.outcome
        lasted = text.duration(attempt.duration_s)
        yield _line(f"attempt {attempt.attempt}  {lasted}{steps}: {why}")


def _events(status: RunStatus, most: int) -> Iterator[Text]:
    for event in status.events[-most:]:
        yield _line(f"{_clock(event.timestamp)}  {event.message}", _LEVELS.get(event.level, ""))


def render(
    status: RunStatus, console: Console, *, live: bool, silent: bool, height: int | None = None
) -> Group:
    """With a `height`, fits that many lines, by dropping events and attempts before ranks."""
    top: list[Text] = [*_heading(status, live, silent)]
    if height:
        top[1].append("; q quits", "dim")
    top += _verdict(status, console, height)
    top += _alarms(status, console, height and (height - len(top) - 4) // 2)
    gpus = list(_other_gpus(status))
    attempts = list(_attempts(status, MAX_ATTEMPTS if height else len(status.attempts)))
    events = list(_events(status, MAX_EVENTS))
    needed = room = len(status.ranks) + 2
    if height:
        free = height - len(top) - len(gpus) - 1
        events = events[-max(MIN_EVENTS, free - needed - len(attempts) - 1) :]
        for section in (events, attempts):
            while section and free - _lines(attempts, events) < min(needed - 1, 6):
                del section[0]
        room = free - _lines(attempts, events)
    below = [line for section in (attempts, events) if section for line in (Text(), *section)]
    return Group(*top, Text(), *_ranks(status, console.width, room), *gpus, *below)


def _lines(*sections: Sequence[Text]) -> int:
    return sum(len(section) + 1 for section in sections if section)
