"""Runs inside a generated loop's ranks: it plants the faults, and prints the result."""

import hashlib
import importlib
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
FAULTS = json.loads(os.environ.get("FAULTS", "[]"))
WATCHED = "_ddpwatch_probe" in sys.modules
_visits = {}


def _snapshots(name):
    return importlib.import_module(f"_ddpwatch_probe.snapshots.{name}")


def point(place="loop"):
    """The faults come in turn, each at its own visit to its place in one attempt."""
    _visits[place] = _visits.get(place, 0) + 1
    fired = sum(name.startswith("fired-") for name in os.listdir()) if FAULTS else 0
    if fired != _visits.setdefault("fired", fired) or fired >= len(FAULTS):
        return
    kind, rank, where, visit = FAULTS[fired]
    if (rank, where, visit) != (RANK, place, _visits[place]):
        return
    os.mkdir(f"fired-{fired}")
    if kind == "raise":
        raise OSError("a passing failure")
    if kind == "deadlock":
        dist.barrier()
    elif kind == "preempt":
        os.kill(os.getppid(), signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGABRT)


def rest():
    time.sleep(float(os.environ.get("STEP_S", 0)))


def _bytes(value):
    if hasattr(value, "state_dict"):
        return _bytes(value.state_dict())
    if isinstance(value, dict):
        return b"".join(repr(key).encode() + _bytes(item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return b",".join(map(_bytes, value))
    if hasattr(value, "to_local"):
        value = value.to_local()
    return repr(value.tolist() if hasattr(value, "tolist") else value).encode()


def result(label, *values):
    digests = [hashlib.sha256(_bytes(value)).hexdigest()[:8] for value in values]
    os.write(1, f"rank {RANK} result {label} {' '.join(digests)}\n".encode())


def _with_point(owner, name, place):
    original = getattr(owner, name)

    def call(*arguments, **keywords):
        point(place)
        return original(*arguments, **keywords)

    setattr(owner, name, call)


def _use_one_slot():
    """Writes over the last whole part, whose head then names bytes of two snapshots."""
    writer = _snapshots("storage.writer").Writer
    writer._turn = property(lambda _: 0, lambda *_: None)


# What each safeguard's absence looks like. The generator must notice every one.
SAFEGUARDS = {
    "generators": lambda: setattr(
        _snapshots("state.generators"), "restore_globals", lambda _: None
    ),
    "gradients": lambda: setattr(
        _snapshots("state.training").Gradients, "are_spent", lambda *_: True
    ),
    "loaders": lambda: setattr(_snapshots("state.generators"), "restore_loader", lambda *_: None),
    "frozen": lambda: setattr(_snapshots("storage.writer"), "_checksums", lambda _: torch.zeros(1)),
    "identity": lambda: (
        setattr(
            _snapshots("recovery").Recovery,
            "_counted",
            lambda *_: {"site": "", "variables": "", "repeat": 0, "nth": 0},
        )
        or setattr(_snapshots("job").JobFolder, "mark_finished", lambda *_, **__: None)
    ),
    "slots": _use_one_slot,
}

if WATCHED:
    # Snapshots come as often as they can, so that a short loop has many.
    _schedule = _snapshots("schedule")
    _schedule.POLL_S, _schedule.LEAD_S, _schedule.MIN_PERIOD_S = 0.01, 0.02, 0.02
    _schedule.MAX_SHARE, _schedule.RANKS_A_SECOND = 0.5, 1000
    _snapshots("storage.writer").LARGE_BYTES = 256
    _with_point(_snapshots("storage.writer")._Slot, "fill", "snapshot")
    _with_point(_snapshots("storage.writer").Writer, "commit", "snapshot")
    _with_point(_snapshots("state.objects").Restorer, "restore", "restore")
    if without := os.environ.get("WITHOUT"):
        SAFEGUARDS[without]()
