"""Everything that the probe changes in a process, and why. docs/probe.md prints this table.

A row with `install` is installed from here. Any other row names the file that makes the change.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any, Callable, NamedTuple

from . import torch_api
from .data.checks import DataChecks
from .hooks import ending, loaders, origins, reads, sigalrm
from .hooks.checkpoints import CheckpointLog
from .hooks.graphs import Graphs
from .weights.checks import WeightChecks


class Listeners(NamedTuple):
    """What the hooks call. Each runs on a thread of the script's, and never raises."""

    weights: WeightChecks
    data: DataChecks
    checkpoints: CheckpointLog
    graphs: Graphs
    compiled: torch_api.CompiledSteps
    notes_reads: bool
    stepped: torch_api.StepHook
    scaler_updates: Callable[[Any], None]
    world_begins: Callable[[], None]
    graph_replayed: Callable[[], None]
    capture_begins: Callable[[], None]
    exit_called: Callable[[object], None]
    alarm_set: Callable[[], None]
    script_ended: Callable[[], None]
    process_exits: Callable[[], None]
    forked: Callable[[], None]


class Change(NamedTuple):
    what: str
    why: str
    # It returns False if what it wraps is not defined yet, and is then tried after each import.
    install: Callable[[Listeners], object] | None = None
    needs_torch: bool = False
    lost: str = ""  # what is lost if a torch that has been imported still lacks what it wraps
    file: str = ""


def _register_handlers(to: Listeners) -> None:
    atexit.register(to.process_exits)
    # This one runs before Python joins the script's threads, and in forked children.
    getattr(threading, "_register_atexit", id)(to.script_ended)
    os.register_at_fork(after_in_child=to.forked)


def _wrap_graph(module: str, name: str) -> Callable[[Listeners], bool]:
    return lambda to: to.graphs.install(module, name, to.graph_replayed, to.capture_begins)


IN_PYTHON = (
    Change(
        "It starts one thread, which blocks signals and is absent from `threading.enumerate()`.",
        "That thread writes the heartbeat. A process with threads can't enter a user namespace,"
        " and Python 3.12 warns when it forks. So a rank's child gets the thread only once it"
        " imports torch or trains, unless it is a loader's worker or a rank of `mp.spawn`.",
        file="own_thread.py",
    ),
    Change(
        "It puts a finder on `sys.meta_path`.",
        "The finder adds the hooks below on the importing thread, once what they wrap is defined.",
        file="probe.py",
    ),
    Change(
        "It registers two exit handlers and a fork handler.",
        "They send the last report, and give a forked child a probe of its own.",
        _register_handlers,
    ),
    Change(
        "It wraps `sys.exit`.",
        "`mp.spawn` and many scripts catch an exception and then exit, which would hide it.",
        lambda to: setattr(sys, "exit", ending.NotingExit(to.exit_called)),
    ),
    Change(
        "It wraps `signal.alarm` and `signal.setitimer`.",
        "Nothing else shows that an alarm will cut a child's wait short.",
        lambda to: sigalrm.note_alarms(to.alarm_set),
    ),
    Change(
        "It wraps `Thread.start`, and each thread's private exception hook.",
        "That tells the script's threads from a library's, and says why a thread has died.",
        lambda _: origins.note_starts(),
    ),
    Change(
        "It wraps `atexit.register`.",
        "Python can't list exit handlers, and one of the script's may yet end a wait.",
        lambda _: origins.note_exit_handlers(),
    ),
    Change(
        "It wraps `Future.__init__` and `Future.add_done_callback`.",
        "A library's pool acts for the script while it runs the script's task.",
        lambda _: origins.note_tasks(),
        needs_torch=True,
    ),
    Change(
        "It wraps a private method of `subprocess.Popen`.",
        "That tells the script's child processes from a library's.",
        lambda _: origins.note_children(),
        needs_torch=True,
    ),
    Change(
        "With `--rescue`, it wraps `open`.",
        "A job whose config has been edited must not load the earlier job's rescue.",
        lambda to: reads.install() if to.notes_reads else None,
    ),
    Change(
        "It enables `faulthandler` unless that is on, takes SIGRTMIN+7, and keeps one file open.",
        "That gives the line of a segfault, and the stack of a rank that holds the GIL where"
        " ptrace is denied. The signal can crash a rank, so it is sent only just before a kill.",
        file="mailbox.py",
    ),
    Change(
        "It sets `PR_SET_PTRACER` to ddpwatch's process.",
        "py-spy can then read the rank under Yama.",
        file="system/libc.py",
    ),
    Change(
        "It sets `DDPWATCH_ATTEMPT` and `DDPWATCH_JOB`, and `TORCH_FR_BUFFER_SIZE` if it is unset.",
        "The second marks the job's processes. The recorder is off by default up to torch 2.10.",
        file="mailbox.py",
    ),
)
IN_TORCH = (
    Change(
        "It registers a global pre-hook and post-hook for optimizers.",
        "They count steps, and check the weights. In compiled code they only set a flag, which"
        " breaks no graph.",
        lambda to: torch_api.hook_optimizers(to.weights.before_step, to.stepped, to.compiled),
        needs_torch=True,
        lost="optimizer steps are not counted",
    ),
    Change(
        "It wraps a private function that `init_process_group` calls.",
        "That tells the recorder's entries of an earlier process group from those of the new one.",
        lambda to: torch_api.hook_worlds(to.world_begins),
        needs_torch=True,
    ),
    Change(
        "It wraps a private method of DDP.",
        "That tells which parameters must be equal on all ranks.",
        lambda to: to.weights.hook_wrappers(),
        needs_torch=True,
        lost="replicas are not compared",
    ),
    Change(
        "It wraps the private method with which DDP ends a forward pass.",
        "In 24 early steps, it reads a few elements of the model's inputs and outputs. That tells"
        " whether the ranks train on the same batches.",
        lambda to: to.data.hook_ddp(),
        needs_torch=True,
        lost="the ranks' batches are not compared",
    ),
    Change(
        "It wraps the same method of FSDP2.",
        "That does the same for a sharded model.",
        lambda to: to.data.hook_fsdp(),
        needs_torch=True,
    ),
    Change(
        "It wraps the private method with which a `DataLoader` draws its indices. In each epoch of"
        " a loader that shuffles, it reads a few elements of one batch.",
        "That tells whether the epochs repeat one order.",
        lambda to: to.data.hook_loaders(),
        needs_torch=True,
        lost="the order of epochs is not compared",
    ),
    Change(
        "It wraps a private method of `GradScaler`.",
        "That tells which steps are skipped.",
        lambda to: torch_api.hook_scalers(to.scaler_updates),
        needs_torch=True,
        lost="a scaler's skipped steps are not seen",
    ),
    Change(
        "It wraps a private method of `DataLoader`. If there are several loaders, it collects"
        " garbage once when a loop with snapshots begins.",
        "A snapshot holds the loaders' generators.",
        lambda _: loaders.hook(),
        needs_torch=True,
        lost="snapshots lack the loaders' generators",
    ),
    Change(
        "It wraps `capture_begin`, `capture_end` and `replay` of `torch.cuda.CUDAGraph`.",
        "A replay is progress, and reading the recorder or a tensor would spoil a capture.",
        _wrap_graph("torch.cuda.graphs", "CUDAGraph"),
        needs_torch=True,
    ),
    Change(
        "It wraps the same methods of `torch.accelerator.Graph`.",
        "That is a second way to capture a graph.",
        _wrap_graph("torch.accelerator.graphs", "Graph"),
        needs_torch=True,
    ),
    Change(
        "It wraps six private functions with which torch and safetensors open files.",
        "That shows the script's checkpoints. After a restart, a save may be held back while the"
        " checkpoint that it would replace is copied.",
        lambda to: to.checkpoints.hook(),
        needs_torch=True,
    ),
    Change(
        "About once a second, it reads 4,096 elements of the weights on the training thread.",
        "Those are the weight checks. To name a parameter, it may search the heap for modules.",
        file="weights/tracker.py",
    ),
    Change(
        "On any backend but gloo, it starts torch's worker server on a private Unix socket.",
        "The server has an idle thread for each core. It serves the recorder while the launch of"
        " a kernel holds the GIL.",
        file="recorder/server.py",
    ),
)
AT_TIMES = (
    Change(
        "During a stall, it queues a C call for the main thread.",
        "That shows whether any Python ran. Stacks can't tell a loop over `.item()` from a hang.",
        file="system/libc.py",
    ),
    Change(
        "During a stall, it reads frames' variables; before Python 3.13, from the frames' memory.",
        "That names what a thread waits for. `f_locals` would keep the script's tensors alive.",
        file="stacks/variables.py",
    ),
    Change(
        "For an incident and as the script ends, it reads the stacks in torch's Flight Recorder."
        " Meanwhile it wraps `torch.__getattr__`, so that this does not import the compiler.",
        "They show the first collective at which the ranks differ. torch gives them only as a"
        " pickle, which is read as plain data.",
        file="recorder/history.py",
    ),
    Change(
        "It parses the script's source, under a warnings filter for the file name `<ddpwatch>`.",
        "The source shows what a line waits on. Python has already printed its warnings once.",
        file="stacks/source.py",
    ),
    Change(
        "It starts a short-lived thread to look at a file, as after an error or a save.",
        "The file may be on a mount that hangs.",
        file="files.py",
    ),
    Change(
        "After a fatal error with no descriptors left, it raises their limit by 16.",
        "The last report needs one.",
        file="hooks/ending.py",
    ),
    Change(
        "While snapshots are taken, it starts a short-lived thread four times a second.",
        "The ranks agree on a snapshot through their store.",
        file="snapshots/schedule.py",
    ),
    Change(
        "While snapshots are taken, it holds back SIGTERM, SIGUSR1 and SIGUSR2, unless the script"
        " handles them.",
        "The rank can then take a last snapshot before the signal ends it.",
        file="snapshots/signals.py",
    ),
    Change(
        "While snapshots are taken, it sets an attribute on two gradients of each optimizer.",
        "That tells spent gradients from pending ones.",
        file="snapshots/state/training.py",
    ),
    Change(
        "During a snapshot, it pauses the garbage collector, and has FSDP2's modules show shards.",
        "A collection would cost more than the copy, and `state_dict` would free gathered weights.",
        file="snapshots/session.py",
    ),
    Change(
        "Under `resume`, when a snapshot is due, it traces the thread from an update onward.",
        "That finds the next point at which the state is whole.",
        file="snapshots/inferred.py",
    ),
    Change(
        "It wraps `Trainer.train` and Lightning's `Trainer._run`. With restarts or `--rescue`, it"
        " replaces some methods of that one trainer during the call.",
        "It follows the trainer's checkpoints, and has the trainer write snapshots.",
        file="trainers/__init__.py",
    ),
    Change(
        "Under `--on-overheat pause`, it holds the training thread between two steps.",
        "A hot GPU can then cool, while no rank waits in a collective.",
        file="holding.py",
    ),
    Change(
        "Under a sidecar, it locks a file. A launcher's probe may relay `/proc`, start the GPU"
        " sampler and end the trainer.",
        "The lock proves who sent a report. The rest serves pods that share no PID namespace.",
        file="sidecar/proxy.py",
    ),
    Change(
        "Under `watch()`, it adds itself to `PYTHONPATH`, and in a notebook starts a thread.",
        "Children are then watched too, and reports reach the cell.",
        file="stderr_relay.py",
    ),
)
CHANGES = (*IN_PYTHON, *IN_TORCH, *AT_TIMES)


class Installer:
    """Installs each change once. Any thread that imports a module may call `install`."""

    def __init__(self, listeners: Listeners, guarded: Callable[..., object]) -> None:
        self._listeners = listeners
        self._guarded = guarded
        self._pending = [change for change in CHANGES if change.install]

    def install(self) -> None:
        due, self._pending = self._pending, []  # so that no other thread installs one again
        has_torch = torch_api.imported()
        self._pending += [c for c in due if (c.needs_torch and not has_torch) or not self._try(c)]

    def _try(self, change: Change) -> bool:
        return (
            self._guarded(lambda: change.install and change.install(self._listeners), True)
            is not False
        )

    def losses(self) -> list[str]:
        """Says what is lost because torch lacks something. Call it once torch is fully imported."""
        self.install()
        return [change.lost for change in self._pending if change.lost]
