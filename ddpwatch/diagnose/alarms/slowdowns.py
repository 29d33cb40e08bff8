"""Decides whether slow steps are the job's own trouble, and tells the story."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import quantiles

from ddpwatch import masking, text
from ddpwatch.diagnose import gpu_health
from ddpwatch.diagnose.alarms import slow_lines
from ddpwatch.diagnose.alarms.step_times import SLOWER, SlowRun, StepTimes, step_time
from ddpwatch.model import AlarmEvent, EventName, GpuSample, RankSample
from ddpwatch.model.trends import CpuUse, Slowdown

# Neighbours that share a core, a cache or the memory bus slow code down without making it wait.
SHARED_CPU_LOSS = 0.4
SUSPICION_S = 8.0
ROUND_S = 20.0
MAX_ROUNDS = 3  # spent on more samples, while the line is not known
MAX_MESSAGE = 600


class SlowdownFinder:
    """For one training loop. It judges slow steps in rounds, each between two calls of `read_cpu`.

    That gives the use since its last call, and is called only on suspicion.
    """

    def __init__(self, read_cpu: Callable[[], CpuUse]) -> None:
        self.times = StepTimes()
        self._read_cpu = read_cpu
        self.found: Slowdown | None = None
        self._began_at_step: int | None = None
        self._judge_at_s = 0.0

    def after_block(self, steps: int, gpu: Callable[[], str | None]) -> None:
        times = self.times
        if not times.slow_s:
            self.found = self._began_at_step = None
        elif self._began_at_step is None:
            if times.slow_s >= SUSPICION_S:
                self._read_cpu()
                self._began_at_step = steps
                self._judge_at_s = times.slow_s + ROUND_S
        elif times.slow_s >= self._judge_at_s and (run := times.slow_run()):
            rounds = self.found.rounds + 1 if self.found and not self.found.excused else 1
            if run.beyond_noise:
                since = self._began_at_step
                self._began_at_step = steps
                self.found = _judge(run, self._read_cpu(), range(since, steps), rounds, gpu())
                if self.found.excused:
                    times.forget_slow_run()
            # Rounds grow longer on a node that does not lead, and so never raises the alarm.
            self._judge_at_s = times.slow_s + max(ROUND_S, times.slow_s / 4)


def _judge(run: SlowRun, cpu: CpuUse, steps: range, rounds: int, gpu: str | None) -> Slowdown:
    """`cpu` is what was used during `steps`."""
    before_s = step_time(run.before)
    after_s = step_time(run.after)
    old, new = (
        [stack for interval in part for stacks in interval.samples for stack in stacks]
        for part in (run.before, run.after)
    )
    line = slow_lines.find(old, new, before_s, after_s, patient=rounds < MAX_ROUNDS)
    measured = [interval.step_s for interval in run.after if interval.last_step > steps.start]
    low_s = quantiles(measured, n=4, method="inclusive")[0] if len(measured) > 1 else 0.0
    own_s = low_s - (cpu.denied_s + SHARED_CPU_LOSS * cpu.running_s) / len(steps)
    # A DataLoader that can't keep up gives its batches in bursts.
    breaks = run.has_breaks and not line.loader and not gpu
    excused = own_s < SLOWER * before_s or breaks or not run.on_all_ranks
    now_s = step_time(run.after[-9:]) if run.creeping else after_s
    return Slowdown(before_s, now_s, run.step, run.creeping, line, excused, rounds, gpu)


def gpu_trouble(ranks: Sequence[RankSample], gpus: Sequence[GpuSample]) -> str | None:
    """Returns the first of the job's GPUs that is throttled or hot."""
    for gpu in gpu_health.gpus_used(ranks, gpus):
        if gpu.throttled or gpu_health.is_hot(gpu):
            state = f"throttling ({gpu_health.name_throttle(gpu)})" if gpu.throttled else "hot"
            heat = f" at {gpu.temperature_c} °C" if gpu.temperature_c is not None else ""
            return f"{gpu_health.name_gpu(gpu, ranks)} is {state}{heat}"
    return None


def for_job(nodes: Sequence[Slowdown | None]) -> Slowdown | None:
    """Returns the finding of the node that waits least, once all agree that the job is slow."""
    found = [node for node in nodes if node]
    rounds = max((node.rounds for node in found), default=0)
    if len(found) * 2 <= len(nodes) or (len(found) < len(nodes) and rounds < 2):
        return None
    if any(node.excused for node in found):
        return None  # the others may only be waiting for that node
    best = min(found, key=lambda node: (not node.gpu, node.line.waiting))
    if not (best.line.frame or best.gpu or rounds >= MAX_ROUNDS):
        return None
    ranks = (r for node in found if node.line.frame == best.line.frame for r in node.line.ranks)
    return replace(best, line=replace(best.line, ranks=tuple(ranks)))


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _advice(slowdown: Slowdown) -> str:
    if slowdown.gpu:
        return f"Meanwhile {text.shorten(slowdown.gpu, 120)}: check its cooling and power"
    if slowdown.line.loader:
        return "Data arrives too slowly: check the storage, or raise num_workers"
    if slowdown.line.waiting > 0.5:
        return "Every rank mostly waits for collectives: check the network"
    if slowdown.creeping:
        return "Look for a list, a cache or an autograd graph that grows with each step"
    return "Look at what the script does differently since that step, and at what it reads"


def event(slowdown: Slowdown) -> AlarmEvent:
    line = slowdown.line
    frame = slowdown.line.frame
    times = f"from {_time(slowdown.before_s)} to {_time(slowdown.after_s)}"
    how = f"crept {times}" if slowdown.creeping else f"slowed {times}"
    file = masking.redact(frame.file) if frame else None
    where = "No one line stands out"
    if frame and file:
        callee = "the DataLoader" if line.loader else line.inside
        part = "the" if line.share > 0.7 else f"about {round(line.share, 1):.0%} of the"
        where = (
            f"On {text.name_ranks(line.ranks, 4)}, {part} new time goes to"
            f" {file if len(file) <= 160 else '…' + file[-160:]}:{frame.line}"
            f" in {text.shorten(frame.function, 40)}"
        ) + (f", inside {text.shorten(callee, 40)}" if callee else "")
    message = f"steps have {how} since step {slowdown.step}. {where}. {_advice(slowdown)}"
    fields = {
        "before_s": round(slowdown.before_s, 6),
        "after_s": round(slowdown.after_s, 6),
        "step": slowdown.step,
        "file": file,
        "line": frame.line if frame else None,
    }
    return AlarmEvent(EventName.SLOWDOWN_DETECTED, text.shorten(message, MAX_MESSAGE), fields)
