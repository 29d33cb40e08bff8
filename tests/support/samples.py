"""Constructed samples of ranks, as the observer would give them in a stall."""

from dataclasses import replace

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.model import Activity, Frame, Group, Op, RankSample, Snapshot, State, Thread
from ddpwatch.probe.recorder.reader import spans

TORCH = "/venv/lib/python3.11/site-packages/torch"
COLLECTIVE = Frame(f"{TORCH}/distributed/distributed_c10d.py", 3000, "all_reduce", "work.wait()")
ENGINE = Frame(f"{TORCH}/autograd/graph.py", 900, "_engine_run_backward")
BUSY = Activity(cpu=1.0, socket_io=0)


def line(number, code="step()"):
    return Frame("/job/train.py", number, "<module>", code)


def group(members, *ops, name="0", backend="gloo", **more):
    return Group(name, tuple(map(tuple, spans(members))), name == "0", backend, ops, **more)


def op(seq, name="all_reduce", done=False, **more):
    return Op(seq, name, done, **{"numel": 9, "dtype": "Float", "timeout_s": 1800, **more})


def rank(number, *frames, groups=(), for_s=20.0, **more):
    """A rank that has stood still for `for_s`, at `frames`, innermost first."""
    waiting = any(not o.done for g in groups or () for o in g.ops or ())
    sample = RankSample(
        number,
        State.SLEEPING,
        pid=1000 + number,
        reporting=True,
        fresh=True,
        distributed=True,
        steps=10,
        collectives=10,
        idle_s=for_s,
        quiet_s=for_s,
        still_s=for_s,
        phase_s=for_s,
        waiting_s=for_s if waiting else None,
        threads=(Thread("MainThread", frames or (line(1, "time.sleep(9)"),), training=True),),
        groups=None if groups is None else tuple(groups),
        activity=Activity(socket_io=0),
    )
    return replace(sample, **more)


def working(sample):
    return replace(sample, activity=BUSY, still_s=0.0, quiet_s=0.0, worked_s=0.0)


def verdict_of(*ranks, **more):
    return diagnose(Snapshot(tuple(ranks), **more))


def blame(verdict):
    return verdict.tier, verdict.culprits, verdict.suspects
