"""The layout of `top` and `status`."""

import io
import re
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from ddpwatch.report.status import screen
from ddpwatch.report.status.schema import (
    AlarmStatus,
    AttemptStatus,
    GpuStatus,
    RankStatus,
    RecentEvent,
    Role,
    RunState,
    RunStatus,
    VerdictStatus,
    as_json,
)

NOW = "2026-01-02T03:04:05.678Z"


def status(ranks=(), words="rank 1 is standing still " * 20, **more):
    verdict = VerdictStatus(
        "silent", words, words, (1,), file=words, line=3, incident=words, divergence=words
    )
    whole = RunStatus(
        *(1, words, words, 9, NOW, RunState.STALLED),
        verdict=verdict,
        ranks=tuple(ranks),
        attempts=tuple(AttemptStatus(n, 60, 5, "hung", verdict) for n in range(9)),
        events=(RecentEvent(NOW, "error", "x", words),) * 20,
    )
    return replace(whole, **more)


def lines(status, width=80, height=24, live=True, silent=False):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(screen.render(status, console, live=live, silent=silent, height=height))
    return console.file.getvalue().split("\n")[:-1]


def rank(number, state="running", **more):
    return RankStatus(number, state, "forward", **more)


def test_trouble_sorts_first_and_the_rest_are_counted():
    ranks = [rank(n) for n in range(60)] + [
        rank(60, role=Role.WAITING),
        rank(61, gpu=0),
        rank(62, "exited", exit_code=-9),
        rank(63, role=Role.CULPRIT),
    ]
    shown = lines(status(ranks, gpus=(GpuStatus(0, alarms=("gpu_hot",)),), verdict=None))
    numbers = [int(line.split()[0]) for line in shown if "forward" in line]
    assert numbers[:5] == [63, 62, 61, 60, 0]
    assert f"and {64 - len(numbers)} more ranks" in "".join(shown)
    assert sum("forward" in line for line in lines(status(ranks), height=None)) == 64


def test_the_widest_row_keeps_its_numbers_in_80_columns():
    wide = RankStatus(16383, "running", "host-to-device copy", 1, Role.CULPRIT, 1234567, 0.125)
    wide = replace(wide, last_collective=123456789, idle_s=3000, gpu=7)
    gpus = (GpuStatus(7, temperature_c=101, throttled=True, alarms=("gpu_hot",)),)
    row = "16383 culprit 1234567 125 ms to device 123456789 50 min 7: 101 °C"
    assert any(" ".join(line.split()).startswith(row) for line in lines(status([wide], gpus=gpus)))


def test_eight_healthy_ranks_fit_beside_attempts_and_events():
    shown = lines(status(map(rank, range(8)), verdict=None))
    assert sum("forward" in line for line in shown) == 8
    assert any(line.startswith("attempt 8") for line in shown)
    assert re.match(r"\d\d:\d\d:05  rank 1", shown[-1])


def test_an_old_status_does_not_pass_for_a_live_one():
    assert "NOT ANSWERING" in lines(status(), silent=True)[0]
    assert "KILLED" in lines(status(), live=False)[0]


@settings(max_examples=40)
@given(st.integers(0, 40), st.integers(20, 150), st.integers(14, 60), st.integers(0, 6))
def test_it_fits_the_terminal(ranks, width, height, alarms):
    raised = (AlarmStatus(NOW, "error", "nan", "words " * 100),) * alarms
    whole = status(map(rank, range(ranks)), gpus=(GpuStatus(0),), alarms=raised)
    shown = lines(whole, width, height)
    assert ("nan" in "".join(shown)) == bool(alarms)
    assert len(shown) <= height
    assert max(map(len, shown)) <= width


def test_the_jobs_text_stays_text():
    words = "[/bold] [red]x :smile: \x1b]0;t\x07 \x9b2J \u202e \udcff\nend"
    odd = status([rank(0)], words, pause=words)
    shown = "".join(lines(odd, 300))
    assert r"[/bold] [red]x :smile: \x1b]0;t\x07 \x9b2J \u202e \udcff\nend" in shown
    assert shown.isprintable()
    assert as_json(odd).strip().isprintable()


def test_it_shows_where_the_stacks_part():
    assert "stacks part in `fit`" in lines(status([rank(0)], words="in `fit`"))
