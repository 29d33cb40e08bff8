"""A real StatusPublisher in a real folder, on a clock that the test moves."""

import contextlib
import time
import types
from dataclasses import replace

from ddpwatch.model import EventName, FinishEvent, RankSample, Snapshot, State, Tier, Verdict
from ddpwatch.report.job_label import JobLabel
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.report.status import publisher
from ddpwatch.settings import Settings
from tests.support.events import event, event_log, listen, verdict_event

SILENT = Verdict(
    Tier.SILENT, "holdout_blocked", (1,), waiting=(0,), summary="rank 1 is standing still"
)


class Stage:
    def __init__(self, stack, folder, monkeypatch, **settings):
        self.now, self.steps = 1000.0, 0
        monkeypatch.setattr(publisher, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        settings = Settings(dir=folder, **settings)
        job = JobLabel(settings.name, ("python", "train.py"))
        self.run = stack.enter_context(contextlib.closing(RunFolder(folder)))
        self.events = event_log(self.run.path, settings, self.run.id)
        stack.callback(self.events.close)
        self.heard = listen(self.events)
        self.publisher = publisher.StatusPublisher(self.run, self.events, settings, job)
        stack.callback(self.publisher.close)

    def named(self, name):
        return [event for event in self.heard if event["event"] == name]

    def start(self, attempt=0):
        self.events.identity.attempt, self.steps = attempt, 0
        self.events.emit(event("job_started", "watching"), hold=True)

    def tick(self, after_s, *, steps=0, verdict=None, pause=None, ranks=2, gpus=(), **more):
        self.now += after_s
        self.steps += steps
        sample = RankSample(0, State.RUNNING, reporting=True, steps=self.steps, **more)
        samples = tuple(replace(sample, rank=n) for n in range(ranks))
        self.publisher.show(Snapshot(samples, gpus), verdict, pause)

    def train(self, seconds, **more):
        for _ in range(seconds):
            self.tick(1, steps=1, **more)

    def stall(self, seconds, verdict=SILENT, **more):
        self.tick(seconds, verdict=replace(verdict, stalled_s=seconds, quiet_s=seconds), **more)

    def judge(self, name, action, **more):
        self.events.emit(verdict_event(name, action, **more), hold=True)

    def finish(self, code=0):
        """The closing summary, if there is one."""
        self.publisher.summarize()
        self.events.emit(FinishEvent(EventName.JOB_FINISHED, "finished", exit_code=code), hold=True)
        self.events._stderr.flush(time.monotonic() + 60)  # while pytest still captures it
        assert not self.named("watchdog_error")
        return next(iter(self.named("job_summary")), None)


@contextlib.contextmanager
def staged(folder, monkeypatch, **settings):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, folder, monkeypatch, **settings)
