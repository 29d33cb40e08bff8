"""Imported by a test's script as `faults`. It plants a fault once there is a snapshot to lose.

$FAULTS has a word for each, such as `kill:1`: what befalls which rank. They fire in turn, once in a
folder. A word may end in `@N`, and then fires no sooner than step N. After a `!`, as in
`kill!:1`, it does not wait for a snapshot.
"""

import hashlib
import os
import signal
import sys
import time

import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
_FAULTS = os.environ.get("FAULTS", "").split()
_fired = sum(os.path.exists(f"fired-{n}") for n in range(len(_FAULTS)))
if os.environ.get("FIRED_AS"):  # one for each attempt, since nodes share no folder
    _fired = int(os.environ["DDPWATCH_ATTEMPT"])


def report():
    """What this rank tells the watchdog of its snapshots."""
    probe = getattr(sys.modules.get("_ddpwatch_probe"), "_probe", None)
    return probe.recovery.describe() if probe and probe.recovery else {}


def point(step):
    """Call it in each step. Steps last $STEP_S, and longer while a fault is still to come."""
    os.write(1, f"rank {RANK} step {step}\n".encode())
    time.sleep(float(os.environ.get("STEP_S", 0)))
    if _fired >= len(_FAULTS) or os.path.exists(f"fired-{_fired}"):
        time.sleep(0.05 * (_fired < len(_FAULTS)))
        return
    time.sleep(0.05)
    kind, _, place = _FAULTS[_fired].partition(":")
    rank, _, least = place.partition("@")
    is_ready = report().get("whole") or report().get("refusal") or kind.endswith("!")
    if int(rank) == RANK and step >= int(least or 0) and is_ready:
        os.mkdir(f"fired-{_fired}")
        _fire(kind.rstrip("!"))


def _fire(kind):
    if kind == "raise":
        raise OSError("a passing failure")
    if kind == "exit":
        sys.exit(0)
    if kind == "deadlock":
        dist.barrier()
    elif kind == "hang":
        time.sleep(600)
    elif kind in ("preempt", "warn"):
        os.kill(os.getppid(), signal.SIGTERM if kind == "preempt" else signal.SIGUSR1)
    elif kind != "nothing":
        os.kill(os.getpid(), getattr(signal, f"SIG{kind.upper()}"))


def _plain(value):
    if hasattr(value, "state_dict"):
        return _plain(value.state_dict())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    return value.tolist() if hasattr(value, "tolist") else value


def result(*values):
    digest = hashlib.sha256(repr(_plain(values)).encode()).hexdigest()[:12]
    os.write(1, f"rank {RANK} result {digest}\n".encode())
