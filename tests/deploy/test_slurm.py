"""launch/slurm/train.sbatch on a real SLURM: one controller, and three nodes on this machine."""

import contextlib
import json
import re
import textwrap

import psutil
import pytest

from tests.support.harness import ROOT, files_under, wait_for
from tests.support.jobs import job
from tests.support.nvml import StandIn
from tests.support.rescued import EPOCHS, FAULTS, undisturbed
from tests.support.sandbox import events_under

# Saving outlasts the grace of a hung job, and rank 0 takes longest. It ends as a failure would.
SAVES = """
    import os, signal, subprocess, time
    import ddpwatch
    rank, told = os.environ["RANK"], []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: told.append(signal.Signals(number).name))
    subprocess.run("trap '' TERM USR1; setsid -f sleep 999", shell=True)
    os.write(1, b"up\\n")
    while not told:
        ddpwatch.heartbeat()
        time.sleep(0.05)
    time.sleep({seconds} if rank == "0" else 3)
    os.write(1, f"rank {{rank}} saved on {{told[0]}}\\n".encode())
    raise SystemExit(1)
"""
BREAKS = """
    import os, socket
    requeues, host = os.environ.get("SLURM_RESTART_COUNT", "0"), socket.gethostname()
    print("run", requeues, "on", host, flush=True)
    if {condition}:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
"""


class Batch:
    def __init__(self, slurm, folder, script, *flags, options=(), env=None):
        self.slurm, self.folder = slurm, folder
        (folder / "train me.py").write_text(textwrap.dedent(script))
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        submit = ["sbatch", "--parsable", f"--chdir={folder}", "--output=out", *flags]
        words = [ROOT / "launch/slurm/train.sbatch", *options, "train me.py"]
        self.id = slurm.run("env", *variables, *submit, *words).strip()

    @property
    def output(self):
        return "".join(path.read_text() for path in self.folder.glob("out"))

    def facts(self):
        return dict(re.findall(r"(\w+)=(\S*)", self.slurm.run("scontrol", "show", "job", self.id)))

    def over(self):
        return self.facts()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def await_ranks(self, count):
        wait_for(lambda: self.output.count("up\n") >= count or self.over())
        assert not self.over(), self.output

    def finish(self, state, code=None, requeues=0):
        wait_for(self.over, 300)
        facts = self.facts()
        assert (facts["JobState"], int(facts["Restarts"])) == (state, requeues), self.output
        assert code is None or facts["ExitCode"] == f"{code}:0", self.output
        assert not self.processes()
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.folder):
                    found.append(process.cmdline())
        return found

    def events(self, name):
        return events_under(self.folder, name)


@pytest.fixture
def submit(slurm, tmp_path):
    yield lambda *words, **options: Batch(slurm, tmp_path, *words, **options)
    slurm.run("scancel", "--user=root")
    wait_for(lambda: not slurm.run("squeue", "--noheader"))


def saved_once(batch, name, nodes):
    saves = sorted(re.findall(r"rank (\d) saved on (\w+)", batch.output))
    assert saves == [("0", name), ("1", name)], batch.output
    assert len(batch.events("job_started")) == nodes
    assert len(batch.events("job_finished")) == nodes
    assert not list(batch.folder.rglob("incident.json"))


def test_a_deadlock_is_diagnosed_and_the_job_finishes_after_a_restart(submit):
    script = job("""
        if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
            dist.barrier()
        train(1)
    """)
    batch = submit(script, options=["--nproc-per-node=3"]).finish("COMPLETED", 0)
    assert [event["culprits"] for event in batch.events("hang_detected")] == [[1]]
    assert batch.output.count(" finished\n") == 3


def test_two_nodes_train_as_one_job(submit):
    batch = submit(job("say(f'of {WORLD}')"), "--nodes=2").finish("COMPLETED", 0)
    assert sorted(re.findall(r"rank (\d) of 2", batch.output)) == ["0", "1"]
    assert {event["node"] for event in batch.events("job_finished")} == {"ash", "elm"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_time_limit_leaves_time_for_a_long_checkpoint(submit, nodes):
    seconds = 35 if nodes == 1 else 8  # torchrun's own grace is 30 s
    options = [f"--nproc-per-node={2 // nodes}"]
    batch = submit(SAVES.format(seconds=seconds), f"--nodes={nodes}", "--time=60", options=options)
    batch.await_ranks(2)
    batch.slurm.run("scontrol", "update", f"JobId={batch.id}", "TimeLimit=3")
    saved_once(batch.finish("FAILED", 138), "SIGUSR1", nodes)


def near_the_limit(batch):
    batch.slurm.run("scontrol", "update", f"JobId={batch.id}", "TimeLimit=3")


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_is_requeued_at_its_time_limit_until_it_finishes(submit, launch, nodes):
    launch.script(FAULTS, "faults.py")
    slow = "    os.environ.get('SLURM_RESTART_COUNT', '0' * SEVERAL) == '0' and time.sleep(SLOW)\n"
    source = EPOCHS.replace("    faults.point(step)\n", f"    faults.point(step)\n{slow}")
    options = [f"--nproc-per-node={2 // nodes}"]
    batch = submit(source.replace("SLOW", "1"), f"--nodes={nodes}", "--time=60", options=options)
    wait_for(lambda: "rank 0 step 3" in batch.output)
    near_the_limit(batch)
    wait_for(lambda: batch.facts()["Restarts"] == "1")
    batch.slurm.run("scontrol", "update", f"JobId={batch.id}", "TimeLimit=60", check=False)
    batch.finish("COMPLETED", 0, requeues=1)
    expected = undisturbed(launch, source.replace("SLOW", "0"), ranks=2)
    assert sorted(re.findall(r"rank \d result .*", batch.output)) == expected
    assert len(re.findall(r"rank 0 step", batch.output)) == 320


@pytest.mark.parametrize("how", ["scancel", "no progress"])
def test_a_job_is_not_requeued_after_scancel_or_without_progress(submit, launch, how):
    launch.script(FAULTS, "faults.py")
    pause = "0.5" if how == "scancel" else "900"
    source = EPOCHS.replace("point(step)\n", f"point(step), time.sleep({pause})\n")
    batch = submit(source, "--time=60")
    wait_for(lambda: "rank 0 step 0" in batch.output)
    if how == "scancel":
        batch.slurm.run("scancel", batch.id)
        assert batch.finish("CANCELLED").events("rescue_kept")[0]["goes_on"]
    else:
        near_the_limit(batch)
        batch.finish("FAILED", 138)


@pytest.mark.parametrize("nodes", [1, 2])
def test_scancel_leaves_time_for_a_checkpoint(submit, nodes):
    options = [f"--nproc-per-node={2 // nodes}"]
    batch = submit(SAVES.format(seconds=8), f"--nodes={nodes}", options=options)
    batch.await_ranks(2)
    batch.slurm.run("scancel", batch.id)
    saved_once(batch.finish("CANCELLED"), "SIGTERM", nodes)


def test_a_broken_gpu_requeues_the_job_onto_another_node(submit, tmp_path):
    machine = StandIn(tmp_path)
    machine.xid(0, 79)
    script = BREAKS.format(condition="host == 'ash'")
    batch = submit(script, env=machine.env).finish("COMPLETED", 0, requeues=1)
    assert re.findall(r"run \d on \w+", batch.output) == ["run 0 on ash", "run 1 on elm"]
    assert batch.facts()["ExcNodeList"] == "ash"


def test_a_hardware_error_with_no_gpu_reading_also_avoids_its_node(submit):
    batch = submit(BREAKS.format(condition="host == 'ash'")).finish("COMPLETED", 0, requeues=1)
    assert batch.facts()["ExcNodeList"] == "ash"


@pytest.mark.parametrize("how", ["breaks", "is lost"])
def test_a_spare_takes_over_with_no_requeue(submit, tmp_path, how):
    script = job(f"""
        say(f"up on {{os.uname().nodename}}")
        told = torch.zeros(1)
        while not told:
            train(1)
            time.sleep(0.05)
            dist.all_reduce(told.fill_(os.path.exists("go")))
        if {how == "breaks"} and (RANK, os.environ["DDPWATCH_ATTEMPT"]) == (1, "0"):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        train(1)
    """)
    batch = submit(script, "--nodes=3", "--partition=three", "--no-kill", env={"SPARES": 1})
    wait_for(lambda: [e for e in batch.events("spares_changed") if e["spares"]])
    if how == "is lost":
        wait_for(lambda: batch.output.count("up on") == 2)
        lost = next(e for e in batch.events("job_started") if e["node"] != "ash")
        (status,) = files_under(tmp_path, f"{lost['run_id']}/status.json")
        batch.slurm.run("kill", "-9", str(json.loads(status.read_text())["pid"]))
        wait_for(lambda: batch.output.count("up on") == 4)
    (tmp_path / "go").touch()
    batch.finish("COMPLETED", 0)
    hosts = re.findall(r"up on (\w+)", batch.output)
    (replaced,) = set(hosts[:2]) - set(hosts[2:])
    assert (len(hosts), len(set(hosts))) == (4, 3)
    assert [e["host"] for e in batch.events("node_excluded")] == [replaced] * (how == "breaks")


def test_requeues_are_bounded_and_a_lone_node_is_not_excluded(submit, tmp_path):
    machine = StandIn(tmp_path)
    machine.xid(0, 79)
    env = {**machine.env, "MAX_REQUEUES": 1}
    batch = submit(BREAKS.format(condition=True), "--partition=lone", env=env)
    batch.finish("FAILED", 75, requeues=1)
    assert re.findall(r"run \d on \w+", batch.output) == ["run 0 on ash", "run 1 on ash"]


def test_a_failed_script_is_not_requeued(submit):
    submit("raise SystemExit(75)", options=["--max-restarts=0"]).finish("FAILED", 1)
