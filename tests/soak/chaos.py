"""Runs victim.py through a plan of faults, and lists all that went otherwise than promised."""

import contextlib
import json
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from tests.soak.faults import RANKS
from tests.support.harness import DDPWATCH, wait_for
from tests.support.jobs import IMPATIENT
from tests.support.nodes import Loopback

VICTIM = Path(__file__).with_name("victim.py")
SLACK = 20  # steps that an attempt may take while a signal is on its way
STANDBY_S = 40  # on a busy machine they may take minutes, and a restart must work without them
ENDINGS = ("hang_detected", "rank_crashed")
NEVER = ("watchdog_error", "probe_error", "kill_failed", "processes_left", "node_left_behind")
CAUSES = {
    "SIGKILL": {"signal"},
    "SIGSTOP": {"rank_frozen"},
    "mismatch": {"collective_mismatch"},
    "exception": {"exception", "hidden_exception"},
    "lock": {"startup_blocked", "holdout_blocked", "stuck_in_backward"},
}


def _write_plan(folder, faults, steps):
    plan = {"faults": [asdict(fault) for fault in faults], "steps": steps, "slack": SLACK}
    (folder / "plan.json").write_text(json.dumps(plan))


def _notes(folder, what):
    log = folder / "log.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [note for note in map(json.loads, lines) if note["what"] == what]


def _weights(folder):
    return {note["rank"]: note["weights"] for note in _notes(folder, "finished")}


def _send(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.send_signal(signal.Signals[name])
            return True
    return False


class Chaos:
    def __init__(self, launch, faults, *, nodes=1, warm=False):
        self._launch, self._faults, self._warm = launch, faults, warm
        self._folder, self._network = launch.within("job").folder, Loopback(launch)
        self._steps = sum(fault.step + SLACK for fault in faults) + SLACK
        self._temporary = launch.within("tmp").folder
        self._held = []  # the first node's open files, at each attempt's end
        self.problems, self.echoes = [], 0
        _write_plan(self._folder, faults, self._steps)
        flags = [*IMPATIENT, f"--max-restarts={len(faults)}", *["--warm-restart"] * warm]
        self.runs = [
            self._network.start(
                node,
                *DDPWATCH,
                "torchrun",
                f"--nproc-per-node={1 if node else RANKS - nodes + 1}",
                *self._network.static(node, nodes),
                *flags,
                VICTIM,
                self._folder,
                env={"TMPDIR": self._temporary, "TORCHINDUCTOR_CACHE_DIR": self._folder},
            )
            for node in range(nodes)
        ]

    def _events(self, names, attempt, run=None):
        events = (run or self.runs[0]).events()
        return [e for e in events if e["event"] in names and e["attempt"] == attempt]

    def _await(self, find):
        wait_for(lambda: find() or any(run.process.poll() is not None for run in self.runs))
        found = find()
        assert found, "\n".join([*self.problems, self.runs[0].stderr[-4000:]])
        return found

    def _children(self):
        return [c for run in self.runs for c in psutil.Process(run.process.pid).children()]

    def _rank(self, attempt, rank):
        wanted = {"DDPWATCH_ATTEMPT": str(attempt), "RANK": str(rank)}
        for child in self._children():
            with contextlib.suppress(psutil.Error):
                if wanted.items() <= child.environ().items():
                    return child
        return None

    def _standbys(self, attempt):
        ranks = {n["pid"] for n in _notes(self._folder, "started") if n["attempt"] == attempt}
        found = []
        for child in self._children():
            with contextlib.suppress(psutil.Error):
                if child.pid not in ranks and str(VICTIM) in child.cmdline():
                    found.append(child)
        return found

    def _attempt(self, attempt, fault):
        echo = fault.echo
        if fault.moment == "spawn":
            assert _send(self._await(lambda: self._rank(attempt, fault.rank)), fault.kind)
        self._await(lambda: self._events(["job_started"], attempt))
        if self._warm and fault.step:
            self._await(lambda: attempt in {n["attempt"] for n in _notes(self._folder, "training")})
            enough = time.monotonic() + STANDBY_S
            wait_for(lambda: self._events(["standby_ready"], attempt) or time.monotonic() > enough)
            if echo and (standbys := self._standbys(attempt)):
                self.echoes, echo = self.echoes + _send(standbys[0], echo), None
        (self._folder / f"go-{attempt}").touch()
        ending = self._await(lambda: self._events(ENDINGS, attempt))[0]
        if echo and (other := self._rank(attempt, (fault.rank + 1) % RANKS)):
            self.echoes += _send(other, echo)
        print(attempt, fault, ending["timestamp"], ending["message"], flush=True)
        self._await(lambda: self._events(["job_restarting"], attempt))
        self._check_ending(attempt, fault)

    def _check_ending(self, attempt, fault):
        def of(what):
            return [note for note in _notes(self._folder, what) if note["attempt"] == attempt]

        def complain(words):
            self.problems.append(f"attempt {attempt}, {fault}: {words}")

        if fault.moment != "spawn" and not of("struck"):
            complain("it was ended before its fault")
        pids = [n["pid"] for n in of("started")] + [p for n in of("training") for p in n["pids"]]
        for run in self.runs:
            self._await(lambda run=run: self._events(["job_restarting"], attempt, run))
            if left := {process.pid for process in run.processes()} & set(pids):
                complain(f"{left} outlived it")
            if len(endings := self._events(ENDINGS, attempt, run)) != 1:
                complain(f"{len(endings)} endings")
            for event in endings:
                if event["culprits"] != [fault.rank] or event["cause"] not in CAUSES[fault.kind]:
                    complain(f"{event['cause']} of {event['culprits']}: {event['message']}")
        launcher = psutil.Process(self.runs[0].process.pid)
        self._held.append(launcher.num_fds())

    def _undisturbed(self):
        launch = self._launch.within("undisturbed")
        _write_plan(launch.folder, [], self._steps)
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        launch.command(*torchrun, *Loopback(launch).static(0, 1), VICTIM, launch.folder).finish(0)
        return _weights(launch.folder)

    def _leftovers(self):
        scratch = {Path(note["scratch"]) for note in _notes(self._folder, "started")}
        listening = {
            c.laddr.port for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN
        }
        return [
            *(process for run in self.runs for process in run.processes()),
            *(folder for folder in scratch if folder.exists()),
            *self._temporary.iterdir(),
            *listening & {self._network.port},
        ]

    def endure(self):
        for attempt, fault in enumerate(self._faults):
            self._attempt(attempt, fault)
        for run in self.runs:
            run.finish(0)
            self.problems += [event["message"] for event in run.events() if event["event"] in NEVER]
        if left := self._leftovers():
            self.problems.append(f"left behind: {left}")
        if len(self._held) >= 10 and min(self._held[-5:]) > max(self._held[:5]):
            self.problems.append(f"the launcher's open files grow: {self._held}")
        weights = _weights(self._folder)
        if len(weights) != RANKS or weights != self._undisturbed():
            self.problems.append("the weights are not those of an undisturbed run")
        return self
