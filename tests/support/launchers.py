"""A script as people write it for srun and mpirun, and what every launcher's test asks of a run."""

import os
import re
import textwrap
from pathlib import Path

import pytest

from tests.support.harness import ROOT, Run
from tests.support.jobs import blame, job, marked

# `make test-deploy` installs DeepSpeed and Ray there.
ENVIRONMENT = Path(os.environ.get("LAUNCHERS_ENV") or ROOT / ".venv-launchers")
# Long enough for the watchdogs of one job to find each other, and with a pause for them to see.
HEALTHY = """
    for _ in range(60):
        train(1)
        time.sleep(0.25)
    if RANK == 1:
        compute(4)
    train(1)
"""
DEADLOCK = """
    if RANK == 1 and os.environ.get("DDPWATCH_ATTEMPT") == "0":
        dist.barrier()  # here
    train(1)
"""
CRASH = """
    if RANK == 1:
        raise ValueError("a bad batch")  # here
    train(1)
"""
# Well past a --hang-timeout of 2 s.
SLEEPS = """
    time.sleep(15 if RANK == 0 else 0)
    train(1)
"""
_NUMBERS = {
    "srun": ("SLURM_PROCID", "SLURM_NTASKS"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
}
_MEETINGS = {
    "env": """
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        dist.init_process_group("gloo", rank=rank, world_size=size)
    """,
    "tcp": """
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    """,
    "file": """
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
    """,
}


def task_script(launcher, body, meeting="env", first=""):
    """It takes its rank from the launcher's own variables. `first` runs before the ranks meet."""
    rank, size = _NUMBERS[launcher]
    start = f'rank, size = int(os.environ["{rank}"]), int(os.environ["{size}"])\n'
    start += f'port = os.environ.get("PORT", "29500")\n{first}{textwrap.dedent(_MEETINGS[meeting])}'
    return job(body).replace('dist.init_process_group("gloo")\n', start)


def recipe(page, start):
    """The one command in the page's shell blocks that starts so."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/recipes" / page).read_text(), re.S)
    lines = re.sub(r"\\\n\s*", "", "".join(blocks)).splitlines()
    (command,) = (line for line in lines if line.startswith(start))
    return command


def require_installed(program):
    if not (ENVIRONMENT / "bin" / program).exists():
        pytest.skip(f"needs {program} in {ENVIRONMENT}, which `make test-deploy` installs")


class Typed(Run):
    """A command line, typed in a folder of the sandbox that has the script as train.py."""

    def __init__(self, box, folder, line, script, env=None):
        (folder / "train.py").write_text(script)
        self._box, self._before = box, self._running(box)
        command = box.command("env", f"--chdir={folder}", "bash", "-c", line)
        super().__init__(folder, command, {**box.env, "TMPDIR": "/tmp", **(env or {})})

    @staticmethod
    def _running(box):
        rows = (row.split(None, 2) for row in box.run("ps", "-eo", "pid=,s=,comm=").splitlines())
        return {(pid, name) for pid, state, name in rows if state != "Z" and name != "ps"}

    def left(self):
        """By the sandbox's own list, since Ray overwrites its processes' variables."""
        return {name for _, name in self._running(self._box) - self._before} - {"slurmstepd"}


def warnings(run):
    events = (e for e in run.events() if e["level"] != "info" and e["event"] != "job_finished")
    return [(event["event"], event["message"]) for event in events]


def left_alone(run, ranks=3):
    run.finish(0)
    assert run.stdout.count(" finished\n") == ranks
    # On a loaded machine, Python's own exit can take long enough to be reported, as work.
    slow = [e for e in run.events("stall_detected") if e["tier"] == "working"]
    assert len(warnings(run)) == sum(e["cause"] == "exit_hang" for e in slow), warnings(run)
    assert sum(event["watched_ranks"] for event in run.events("job_finished")) >= ranks
    assert not run.left()


def named(run, code=124, tier="deadlock"):
    """Every watchdog of the run has blamed rank 1, at its line, and nothing is left."""
    run.finish(code)
    verdicts = [incident["verdict"] for incident in run.incidents()]
    assert len(verdicts) == len(run.events("job_started")) > 0, warnings(run)
    assert all(blame(v)[::2] == (tier, [1]) and marked(v) for v in verdicts), warnings(run)
    assert {name for name, _ in warnings(run)} <= {"hang_detected", "rank_crashed"}, warnings(run)
    assert not run.left()


def told_and_spared(run, form, ranks=3):
    """The job has run to its end, and its user was told once which form is watched."""
    run.finish(0)
    assert run.stdout.count(" finished\n") == ranks
    (warning,) = run.events("probe_missing")
    assert form in warning["message"]
    assert {incident["action"] for incident in run.incidents()} <= {"report"}
