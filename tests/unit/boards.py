"""A real board in a real folder, on a clock that the test moves."""

import contextlib
import types
from dataclasses import replace

from ddpwatch.model import RankSample, Snapshot, State, Tier, Verdict
from ddpwatch.report import board
from ddpwatch.report.events import Events
from ddpwatch.report.runs import RunFolder
from ddpwatch.settings import Settings

SILENT = Verdict(
    Tier.SILENT, "holdout_blocked", (1,), waiting=(0,), summary="rank 1 is standing still"
)


class Stage:
    def __init__(self, stack, folder, monkeypatch, **settings):
        self.now, self.steps, self.heard = 1000.0, 0, []
        monkeypatch.setattr(board, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        settings = Settings(dir=folder, **settings)
        self.run = stack.enter_context(contextlib.closing(RunFolder(folder)))
        self.events = Events(self.run.path, self.run.id, settings)
        stack.callback(self.events.close)
        self.events.listeners.append(self.heard.append)
        self.board = board.Board(self.run, self.events, settings)
        stack.callback(self.board.close)

    def named(self, name):
        return [event for event in self.heard if event["event"] == name]

    def start(self, attempt=0):
        self.events.attempt, self.steps = attempt, 0
        self.events.emit("job_started", "info", "watching", hold=True)

    def tick(self, after_s, *, steps=0, verdict=None, pause=None, ranks=2, gpus=(), **more):
        self.now += after_s
        self.steps += steps
        sample = RankSample(0, State.RUNNING, reporting=True, steps=self.steps, **more)
        samples = tuple(replace(sample, rank=n) for n in range(ranks))
        self.board.show(Snapshot(samples, gpus), verdict, pause)

    def train(self, seconds, **more):
        for _ in range(seconds):
            self.tick(1, steps=1, **more)

    def stall(self, seconds, verdict=SILENT, **more):
        self.tick(seconds, verdict=replace(verdict, stalled_s=seconds, quiet_s=seconds), **more)

    def judge(self, event, action, tier="silent", culprits=(1,), file="/job/train.py", words="…"):
        fields = {"tier": tier, "cause": "why", "culprits": culprits, "file": file, "line": 7}
        self.events.emit(event, "error", f"{tier}: {words}", hold=True, action=action, **fields)

    def finish(self, code=0):
        """The closing summary, if there is one."""
        self.board.summarize()
        self.events.emit("job_finished", "info", "finished", hold=True, exit_code=code)
        assert not self.named("watchdog_error")
        return next(iter(self.named("job_summary")), None)


@contextlib.contextmanager
def staged(folder, monkeypatch, **settings):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, folder, monkeypatch, **settings)
