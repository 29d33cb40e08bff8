"""A job on a simulated clock, sampled about once a second as the watchdog samples a real one."""

import random

from ddpwatch.diagnose.alarms import slow_lines, slowdowns
from ddpwatch.diagnose.alarms.slowdowns import SlowdownFinder
from ddpwatch.model import Frame
from ddpwatch.model.trends import CpuUse

READ, COMPUTE, WAIT, EVALUATE, LOADER, QUEUED = 10, 20, 30, 40, 50, 60
_INSIDE = {
    WAIT: Frame("/env/site-packages/torch/autograd/graph.py", 1, "_engine_run_backward"),
    LOADER: Frame("/env/site-packages/torch/utils/data/dataloader.py", 1, "_next_data"),
}


def stack(line):
    own = Frame("/job/train.py", COMPUTE if line == QUEUED else line, "main")
    return (_INSIDE[line], own) if line in _INSIDE else (own,)


def _line_at(parts, offset_s):
    for line, seconds in parts.items():
        if (offset_s := offset_s - seconds) < 0:
            return line
    return WAIT


def simulate(step, for_s, seed=0, ranks=1, gpu=None, cpu_bound=False):
    """`step(n, now, rank)` gives the seconds at each line. Returns the alarm and its time.

    Time at QUEUED is spent in a run queue. A rank waits at WAIT for the slowest.
    """
    chance, now, sample_at, n, used = random.Random(seed), 0.0, 1.0, 0, [0.0, 0.0]

    def read_cpu():
        found, used[:] = CpuUse(*used), (0.0, 0.0)
        return found

    finder, last_s = SlowdownFinder(read_cpu), 0.0
    while now < for_s:
        parts = [step(n, now, rank) for rank in range(ranks)]
        took_s = max(sum(own.values()) for own in parts)
        while sample_at < now + took_s:
            age_s = sample_at - now
            lines = enumerate(_line_at(own, age_s) for own in parts)
            stacks = [slow_lines.take(r, stack(at), at == WAIT, age_s) for r, at in lines]
            if n and finder.times.add(n, now, last_s, n * ranks, stacks):
                finder.after_block(n, lambda: gpu)
                if found := slowdowns.for_job([finder.found]):
                    return slowdowns.event(found), now
            sample_at += chance.uniform(0.8, 1.2)
        used[0] += parts[0].get(COMPUTE, 0.0) * cpu_bound
        used[1] += parts[0].get(QUEUED, 0.0)
        now, n, last_s = now + took_s, n + 1, took_s
    return None, now
