"""`ddpwatch torchrun`: torch's rendezvous and agent, with our loop in place of the agent's own."""

import argparse
import contextlib
import os
import runpy
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from torch.distributed import run as torch_run
from torch.distributed.elastic.agent.server.api import WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.launcher import api as launcher

from ddpwatch.jobs.job import LaunchError, rank_variables
from ddpwatch.jobs.signals import Interrupted, Signals
from ddpwatch.jobs.standby.pool import Standbys
from ddpwatch.jobs.standby.rank import import_recorder
from ddpwatch.jobs.torchrun import agent_result, interruptible
from ddpwatch.jobs.torchrun.rendezvous import AgentRendezvous
from ddpwatch.model import Outcome, UsageError, Verdict, Worker


def launch(
    arguments: argparse.Namespace,
    probe: Path,
    signals: Signals,
    watch: Callable[["TorchrunJob"], int],
) -> int:
    """Have torch build its agent as torchrun would, then hand the job to `watch`."""
    names = getattr(arguments, "signals_to_handle", "").split(",")
    try:
        signals.install(stopping=[signal.Signals[name.strip()] for name in names if name.strip()])
    except (KeyError, OSError) as error:
        message = f"--signals-to-handle: {error} is not a signal that can be handled"
        raise UsageError(message) from None
    has_log_dir = arguments.log_dir or arguments.logs_specs
    if not has_log_dir and arguments.redirects == arguments.tee == "0":
        # torch would leave a folder in TMPDIR, though it has no log to keep there.
        arguments.log_dir = str(probe / "torchelastic")
    results: list[int] = []
    agent_ran = False

    class Agent(LocalElasticAgent):  # type: ignore[misc]
        def _invoke_run(self, role: str = "") -> Any:
            nonlocal agent_ran
            agent_ran = True
            job = TorchrunJob(self, arguments, probe, signals)
            results.append(watch(job))
            if signals.stops:
                # As under torchrun, a signal to one node leaves the rendezvous open for the others.
                number = signal.Signals(signals.stops[0])
                error = SignalException(f"Process {os.getpid()} got signal: {number:d}", number)
                agent_result.record(error)
                raise error
            return job.result(results[0])

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            self._pcontext = None  # the attempt has closed it; a survivor would block here
            super()._shutdown(*args, **kwargs)

    launcher.LocalElasticAgent = Agent
    launcher.rdzv_registry = interruptible.InterruptibleRegistry(launcher.rdzv_registry, signals)
    try:
        torch_run.run(arguments)
    except Interrupted:
        return 128 + signals.stops[0]
    except Exception as error:
        if results:
            return results[0]  # torch raises for any result but success
        agent_result.record(error)
        if agent_ran or isinstance(error, (UsageError, LaunchError)):
            raise
        raise interruptible.explain(error) from None
    return results[0]


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        import_recorder.apply(before)


class TorchrunJob:
    """The `Job` over torch's agent, for the watchdog's loop. Polling it never kills a rank."""

    def __init__(
        self, agent: Any, arguments: argparse.Namespace, probe: Path, signals: Signals
    ) -> None:
        self._agent = agent
        self._signals = signals
        self.arguments = arguments
        self.probe = probe
        self.standbys: Standbys | None = None
        self.restart_args: tuple[str, ...] = ()
        self._args = tuple(agent.get_worker_group().spec.args)
        self._group = agent.get_worker_group()
        self._workers: list[Worker] = []  # as last polled
        self._error_files: Mapping[int, str] = {}
        self._ended: tuple[list[Worker], Verdict | None] | None = None
        self.rendezvous = AgentRendezvous(agent, arguments, signals)
        self.max_restarts: int = self._group.spec.max_restarts
        self.signal_grace_s = float(getattr(agent, "_shutdown_timeout", 30))
        if arguments.run_path and arguments.start_method == "fork":
            self._probe_forks()

    def _probe_forks(self) -> None:
        """A forked rank never starts Python, so it never runs sitecustomize."""
        launcher_pid = os.getpid()

        def start_probe() -> None:
            if os.getppid() == launcher_pid:
                self._signals.uninstall()
                sys.path.insert(0, str(self.probe))
                runpy.run_path(str(self.probe / "sitecustomize.py"))

        os.register_at_fork(after_in_child=start_probe)

    def start(self, attempt: int) -> None:
        # torch takes TORCHELASTIC_RESTART_COUNT, and the name of its log folder, from this.
        self._agent._remaining_restarts = self.max_restarts - attempt
        # With several nodes no attempt is surely the last: some restarts are not counted.
        last = self.rendezvous.one_node and attempt >= self.max_restarts
        self._group.spec.args = self._args + self.restart_args if attempt else self._args
        added = () if attempt else self.restart_args
        warm = (
            self.standbys.taking_over(added, last=last)
            if self.standbys
            else contextlib.nullcontext()
        )
        try:
            with _environment(rank_variables(os.environ, self.probe, attempt)), warm:
                pids = self._agent._start_workers(self._group)
        except SignalException as error:
            self._signals.note(error.sigval)
            raise Interrupted from None
        except (OSError, ValueError) as error:
            raise UsageError(f"the ranks can't be started: {error}") from None
        finally:
            self._signals.install()  # torch has just put its own handlers in
        for worker in self._group.workers:
            worker.id = pids[worker.local_rank]
        self._group.state = WorkerState.HEALTHY
        self._error_files = self._agent._pcontext.error_files
        self._ended = None
        # Under --run-path, a rank that has finished waits for this before it exits.
        if finished := getattr(self._agent._pcontext, "_worker_finished_event", None):
            finished.set()

    def _exit_code(self, local_rank: int) -> int | None:
        # The agent's own poll kills every rank at the first failure, before evidence can be saved.
        context = self._agent._pcontext
        if hasattr(context, "subprocess_handlers"):
            return cast("int | None", context.subprocess_handlers[local_rank].proc.poll())
        return cast("int | None", context._pc.processes[local_rank].exitcode)

    def poll(self) -> tuple[Outcome, list[Worker]]:
        workers = self._workers = [
            Worker(w.id, w.global_rank, self._exit_code(w.local_rank)) for w in self._group.workers
        ]
        if self.standbys and not self._signals.stops and all(w.exit_code is None for w in workers):
            self.standbys.poll()
        if any(worker.exit_code for worker in workers):
            return Outcome.FAILED, workers
        if all(worker.exit_code == 0 for worker in workers):
            return Outcome.SUCCEEDED, workers
        return Outcome.REGROUP if self.rendezvous.nodes_waiting else Outcome.RUNNING, workers

    def note_ending(self, verdict: Verdict | None) -> None:
        self._ended = self._workers, verdict

    def result(self, code: int) -> Any:
        """Gives the result to torch's launcher, which logs its events from this."""
        if not code:
            return agent_result.success(self._workers)
        workers, verdict = self._ended or (self._workers, None)
        return agent_result.failure(workers, self._error_files, verdict, code)

    def release(self) -> None:
        if self.standbys:
            self.standbys.report_late()
        context = self._agent._pcontext
        self._agent._pcontext = None
        if context is not None:
            context.close(signal.SIGKILL, 0)  # flushes --tee
