"""Samples the ranks' steps and stacks, and raises `slowdown_detected` once for the job."""

from dataclasses import replace

from ddpwatch.diagnose.alarms import slow_lines, slowdowns
from ddpwatch.diagnose.alarms.slowdowns import SlowdownFinder
from ddpwatch.model.trends import CpuUse, Slowdown
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.observe.resources.cpu_waits import CpuMeter
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node


class SlowdownAlarm(Alarm):
    """It times the steps of the node's first rank."""

    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._finder = SlowdownFinder(self._read_cpu)
        self._meter = CpuMeter()
        self._loop: tuple[int, int] | None = None  # the timed rank, and its loop
        self._sampled: dict[int, Heartbeat] = {}
        self._pids: list[int] = []
        self._raised = False

    def check(self, job: WholeJob | None) -> None:
        node = self.node
        beats, self._pids = node.training()
        if self._raised or not beats:
            return
        self._sample(node, beats)
        client = self.node.cluster
        found = self._finder.found
        if client and client.status.slowdown is not found:
            client.post(replace(client.status, slowdown=found))
        if found and (agreed := slowdowns.for_job(self._findings(found))):
            self._raised = True
            self.context.emit(slowdowns.event(agreed))

    def _sample(self, node: Node, beats: dict[int, Heartbeat]) -> None:
        first = min(beats)
        timed = beats[first]
        last = self._sampled.get(first)
        if timed.stepped_at is None or (last and last.at == timed.at):
            return
        if self._loop != (first, timed.loop):
            self._loop = (first, timed.loop)
            self._finder = SlowdownFinder(self._read_cpu)
        stacks: list[slow_lines.StackSample] = []
        all_steps = 0
        paused = False
        for rank, beat in beats.items():
            all_steps += beat.steps
            paused = paused or beat.paused
            old = self._sampled.get(rank, beat)
            if beat.samples > old.samples:
                waiting = (beat.wait_samples - old.wait_samples) / (beat.samples - old.samples)
                age_s = max(0.0, beat.at - (beat.stepped_at or 0.0))
                for thread in beat.threads:
                    if thread.training and thread.frames:
                        stacks.append(slow_lines.take(rank, thread.frames, waiting, age_s))
        self._sampled = beats
        times = self._finder.times
        if paused:
            times.skip()
        elif times.add(timed.steps, timed.stepped_at, timed.last_step_s, all_steps, stacks):
            self._finder.after_block(
                timed.steps, lambda: slowdowns.gpu_trouble(node.ranks, node.snapshot.gpus)
            )

    def _read_cpu(self) -> CpuUse:
        on_gpu = any(beat.cuda for beat in self._sampled.values())
        return self._meter.read(self._pids, on_gpu=on_gpu)

    def _findings(self, own: Slowdown) -> list[Slowdown | None]:
        """Returns those of all nodes, on the node that speaks for the job; none on any other."""
        client = self.node.cluster
        if client and client.connection.rounds:
            others = [member.status.slowdown for member in client.view.present]
            return [own, *others] if client.leads else []
        return [] if all(beat.rank for beat in self._sampled.values()) else [own]
