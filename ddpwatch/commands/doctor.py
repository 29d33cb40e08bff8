"""`ddpwatch doctor`: what can be observed on this machine, and whether it is fit to train."""

import os
import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ddpwatch.doctor.checks import Check, CheckStatus, has_problem
from ddpwatch.doctor.machine import examine
from ddpwatch.doctor.stress import Result, plan, run_stage
from ddpwatch.model import SCHEMA, Exit, UsageError, encode
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.settings import Settings, parse_duration
from ddpwatch.text import count, printable

_STYLES = {
    CheckStatus.OK: "green",
    CheckStatus.SKIPPED: "dim",
    CheckStatus.WARNING: "yellow",
    CheckStatus.PROBLEM: "bold red",
}


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Turn the first signal into an exception, so that whatever doctor started is stopped."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        if not received:  # a second Ctrl+C must not cut the cleaning short
            received.append(number)
            raise _Signalled(number)

    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    previous = {n: signal.signal(n, interrupt) for n in (numbers[:2] if nohup else numbers)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def show(checks: Sequence[Check], console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(width=7)
    table.add_column(width=15)
    table.add_column(overflow="fold")
    for check in checks:
        detail = Text(printable(check.detail))
        if check.advice:
            detail.append(f"\n{printable(check.advice)}", style="italic")
        table.add_row(Text(check.status.value, _STYLES[check.status]), Text(check.name), detail)
    # A log has no width to wrap to, and a wrapped path can't be copied.
    width = console.width if console.is_terminal else 2000
    for line in console.render_lines(table, console.options.update_width(width), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def summary(checks: Sequence[Check]) -> str:
    statuses = [check.status for check in checks]
    problems = statuses.count(CheckStatus.PROBLEM)
    warnings = statuses.count(CheckStatus.WARNING)
    found = count(problems, "problem") if problems else "No problems"
    return f"{found}, {count(warnings, 'warning')}." if warnings else f"{found}."


def _diagnose(stress_s: float | None, json: bool, settings: Settings) -> list[Check]:
    out = Console(quiet=json)
    errors = Console(stderr=True)
    results: list[Result] = []
    with closing(GpuMonitor(os.environ)) as monitor:
        checks, facts = examine(monitor)
        show(checks, out)
        if stress_s and facts and facts.complete and facts.distributed:
            for stage in plan(len(facts.gpus), stress_s):
                result, findings = run_stage(stage, settings, monitor, errors)
                show(findings, out)
                results.append(result)
                checks += findings
        elif stress_s:
            checks.append(Check("stress", CheckStatus.PROBLEM, "not run: this torch can't run it"))
            show(checks[-1:], out)
    out.print(Text(f"\n{summary(checks)}"))
    if json:
        report = {"ok": not has_problem(checks), "checks": checks, "stress": results}
        print(encode({"schema": SCHEMA, **report}).decode())
    return checks


def main(arguments: Namespace, settings: Settings) -> int:
    try:
        stress_s = None if arguments.stress is None else parse_duration(arguments.stress)
    except ValueError as error:
        raise UsageError(f"--stress: {error}") from None
    try:
        with _unwind_on_signals():
            checks = _diagnose(stress_s, arguments.json, settings)
            return Exit.FAILED if has_problem(checks) else Exit.SUCCESS
    except _Signalled as interruption:
        return 128 + interruption.number
