"""Saved work is never lost, and never given to the wrong job."""

import os
import re
import shlex
import shutil
import sys
import time

import pytest

from tests.support.harness import DDPWATCH, wait_for
from tests.support.launcher import mounting
from tests.support.pods import Pod
from tests.support.rescued import (
    COUNTED,
    EPOCHS,
    FAULTS,
    assert_quiet,
    first_step,
    own_events,
    results,
    script,
    start,
    steps,
    steps_done_again,
    undisturbed,
)

KEEP = "--rescue=kept"
STOP = "preempt!:0@5"


def advice(run):
    """The option that the run's last lines say to add."""
    *_, said, finished = filter(None, run.stderr.splitlines())
    assert said.startswith("ddpwatch: ") and "job_finished" in finished
    return "=".join(shlex.split(re.search(r"--resume-from [\w./-]+\w", said)[0]))


def job_folders(launch):
    return sorted(path for path in (launch.folder / "kept").iterdir() if path.is_dir())


def test_a_run_without_the_option_keeps_its_rescue_and_says_how_to_go_on(launch):
    failed = start(launch, EPOCHS, faults="deadlock:1", ranks=2).finish(124)
    (path,) = launch.folder.glob("ddpwatch-runs/*/rescue/rescue.pt")
    assert first_step(start(launch, EPOCHS, ranks=2).finish(0)) == 0
    mended = "# The deadlock is mended.\n" + EPOCHS.replace("index, x in", "index, x  in")
    run = start(launch, mended, advice(failed), ranks=2).finish(0)
    assert [first_step(run)] == steps(failed, "rescue_kept") and path.exists()
    assert results(run) == undisturbed(launch, EPOCHS, ranks=2)


OBEYS = script("""
    warned, step = [], ddpwatch.resume(0, model=model, optimizer=optimizer)
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(1))
    while step < 300 and not warned:
        train(torch.randn(4, 8), step)
        step += 1
""")
LEAVES = COUNTED.replace(
    "8), step)", "8), step)\n    if os.path.exists('fired-0') and step < 99: break"
)


@pytest.mark.parametrize(
    ("source", "fault"),
    [(EPOCHS, "exit:0"), (COUNTED, "exit:0"), (LEAVES, "nothing:0"), (OBEYS, "warn!:0@5")],
    ids=["resumable", "resume", "break", "warning"],
)
def test_exit_code_0_before_the_end_is_not_finishing(launch, source, fault):
    first = start(launch, source, KEEP, faults=fault).finish(0)
    (step,) = steps(first, "rescue_kept")
    (launch.folder / "fired-0").rmdir()
    last = start(launch, source, KEEP).finish(0)
    assert first_step(last) == step > 0 and results(last) == undisturbed(launch, source)
    assert not list((launch.folder / "kept").iterdir())


CONFIGURED = script("""
    import json, helper, pathlib
    settings = json.loads(pathlib.Path(os.environ.get("SETTINGS", "a.json")).read_text())
    with open("log.txt", "a+") as log:
        log.write("started")
    fold, seed = os.environ.get("FOLD"), torch.manual_seed(int(os.environ.get("NUMBER", 0)))
    optimizer = torch.optim.Adam(model.parameters(), lr=float(os.environ.get("RATE", 0.01)))
    for step in resumable(range(200), model=model, optimizer=optimizer):
        train(torch.randn(4, 8), step)
""")
CHANGES = {
    "train.py differs": {"source": CONFIGURED + "# edited"},
    "helper.py differs": {"files": {"helper.py": "edited = 1"}},
    "a.json differs": {"files": {"a.json": '{"noise": 2}'}},
    "b.json differs": {"env": {"SETTINGS": "b.json"}},
    "its arguments differ": {"args": ["--fold=2"]},
    "the variable FOLD differs": {"env": {"FOLD": 2}},
    "its random seed differs": {"env": {"NUMBER": 2}},
    "its optimizer's settings differ": {"env": {"RATE": 0.02}},
    "it is another task": {"env": {"SLURM_ARRAY_TASK_ID": 2}},
    "it ran in another folder": {"folder": "elsewhere"},
}


def configured(launch, *flags, source=CONFIGURED, files=(), folder="here", **options):
    launcher = launch.within(folder)
    for name, text in {"helper.py": "", "a.json": "{}", "b.json": "{}", **dict(files)}.items():
        path = launcher.folder / name
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    options["env"] = {"PYTHONDONTWRITEBYTECODE": 1, **options.get("env", {})}
    return start(launcher, source, f"--rescue={launch.folder}/kept", *flags, **options)


@pytest.mark.parametrize("reason", CHANGES)
def test_a_job_that_differs_starts_afresh_and_leaves_the_rescue_to_its_owner(launch, reason):
    (step,) = steps(configured(launch, faults=STOP).finish(143), "rescue_kept")
    other = configured(launch, **CHANGES[reason]).finish(0)
    (event,) = own_events(other, "rescue_failed")
    assert first_step(other) == 0 and f"since {reason}" in event["reason"]
    option = "=".join(shlex.split(event["reason"].rpartition("add ")[2]))
    assert first_step(configured(launch, option, **CHANGES[reason]).finish(0)) == step
    owner = configured(launch, env={"UNRELATED": 1}).finish(0)
    assert first_step(owner) == step and not job_folders(launch)
    assert_quiet(owner)


def test_one_folder_serves_several_jobs_at_once(launch):
    source = EPOCHS.replace("rows = ", "torch.manual_seed(int(sys.argv[1]))\nrows = ")
    keep, jobs = f"--rescue={launch.folder}/kept", {str(n): launch.within(str(n)) for n in range(3)}
    runs = [start(job, source, keep, faults=STOP, args=[n]) for n, job in jobs.items()]
    stopped = [steps(run.finish(143), "rescue_kept") for run in runs]
    runs = [start(job, source, keep, args=[n]) for n, job in jobs.items()]
    for (name, job), run, (step,) in zip(jobs.items(), runs, stopped, strict=True):
        assert first_step(run.finish(0)) == step
        assert results(run) == undisturbed(job, source, args=[name])
    assert not list((launch.folder / "kept").iterdir())


def test_scripts_that_one_command_runs_in_turn_do_not_share_snapshots(launch):
    launch.script(FAULTS, "faults.py")
    source = COUNTED.replace("rows = ", "torch.manual_seed(int(os.environ['TURN']))\nrows = ")
    both = "TURN=1 FAULTS=nothing:0 $0 train.py && TURN=2 FAULTS='nothing:0 kill:0' $0 train.py"
    launch.script(source)
    run = launch.ddpwatch("--max-restarts=1", "run", "--", "sh", "-c", both, sys.executable)
    assert run.finish(0).stdout.count("rank 0 step 0\n") == 2
    assert len(run.events("rescue_loaded")) == 2 and len(set(results(run))) == 1


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


HARMS = {
    "its checksum is wrong": lambda folder: flip(largest(folder)),
    "it has been cut short": lambda folder: os.truncate(largest(folder), 9),
    "one of its files is missing": lambda folder: largest(folder).unlink(),
    "it has been changed": lambda folder: flip(next(folder.glob("*.rank1.json"))),
    "other users can write": lambda folder: largest(folder).chmod(0o666),
    "belongs to another user": lambda folder: os.chown(folder, 4242, 4242),
}


@pytest.mark.parametrize("reason", HARMS)
def test_a_damaged_or_untrusted_rescue_gets_a_clear_error_and_is_kept(launch, reason):
    if "another user" in reason and os.geteuid():
        pytest.skip("needs root")
    start(launch, EPOCHS, KEEP, faults=STOP, ranks=2).finish(143)
    (folder,) = job_folders(launch)
    HARMS[reason](folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    run = start(launch, EPOCHS, KEEP, "--max-restarts=2", ranks=2).finish(1)
    assert reason in run.stderr and "It is kept" in run.stderr and "step" not in run.stdout
    assert len(own_events(run, "job_started")) == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--resume-from=nobody", "neither a path nor the name or id of a run"),
        ("--resume-from=empty", "there is no rescue in"),
        ("--resume-from=broken/rescue.pt", "is damaged"),
        ("--rescue=broken", "is damaged"),
    ],
)
def test_a_bad_option_is_refused_before_any_rank_starts(launch, flag, reason):
    for name in ("empty", "broken"):
        (launch.folder / name).mkdir()
    (launch.folder / "broken/rescue.pt").write_bytes(b"PK")
    (launch.folder / "broken/rescue.pt").chmod(0o600)
    run = start(launch, EPOCHS, flag).finish(2)
    assert reason in run.stderr and not run.stdout


def test_it_saves_on_a_period_and_on_request_whatever_the_files_dates(launch):
    run = start(launch, EPOCHS, KEEP, "--rescue-every=0.5", faults="nothing:0@999")
    first = run.await_event("rescue_saved")["step"]
    for path in (launch.folder / "kept").rglob("*"):
        os.utime(path, (time.time() + 1e6,) * 2) if path.exists() else None
    wait_for(lambda: len(run.events("rescue_saved")) > 2)
    done = int(re.findall(r"step (\d+)", run.stdout)[-1])
    answer = launch.ddpwatch("save").finish(0).stdout
    assert first < done <= int(re.fullmatch(r"step (\d+) is in .*/kept/rescue.pt\n", answer)[1])
    run.process.terminate()
    run.finish(143)
    (folder,) = job_folders(launch)
    assert len(list(folder.glob("*.json"))) == 1 and not list(launch.folder.rglob(".draft*"))


def test_save_says_why_it_cannot(launch):
    run = launch.run("import ddpwatch; ddpwatch.heartbeat(); print('up', flush=True); input()")
    run.await_output("up")
    assert "neither --rescue nor ddpwatch.resumable()" in launch.ddpwatch("save").finish(1).stderr


def test_a_sidecar_keeps_the_snapshots_of_a_trainer_that_was_killed(launch):
    pod = Pod(launch)
    sidecar = pod.sidecar()
    launch.script(FAULTS, "faults.py")
    path = launch.script(EPOCHS)
    first = pod.trainer(sys.executable, path, env={"FAULTS": "nothing:0@999"})
    first.await_output("step 30")
    sidecar.await_event("job_started")
    first.process.kill()
    sidecar.await_event("job_finished")
    second = pod.trainer(sys.executable, path).finish(0)
    assert [first_step(second)] == steps(sidecar, "rescue_kept")
    assert results(second) == undisturbed(launch, EPOCHS)
    wait_for(lambda: len(sidecar.events("job_finished")) == 2)
    assert not list(pod.volume.rglob("*.rank0.json"))


def test_a_pod_that_replaces_a_preempted_one_goes_on_from_its_volume(launch):
    launch.script(FAULTS, "faults.py")
    path, flag, trainers = launch.script(EPOCHS), f"--rescue={launch.folder}/claim", []
    for name in ("first", "second"):
        pod = Pod(launch.within(name))
        sidecar = pod.sidecar(flag)
        enter = "sh", "-c", f'cd {launch.folder} && exec "$@"', "sh"
        env = {"FAULTS": "nothing:0@999"} if name == "first" else {}
        trainers.append(trainer := pod.trainer(*enter, sys.executable, path, env=env))
        if name == "first":  # a kubelet signals the trainer, and the sidecar once that has ended
            trainer.await_output("step 30")
            trainer.process.terminate()
        trainer.finish(-15 if name == "first" else 0)
        sidecar.process.terminate()
        sidecar.finish(143)
    assert first_step(trainers[1]) > 30 and steps_done_again(*trainers) == 0
    assert results(trainers[1]) == undisturbed(launch, EPOCHS)


def on_nodes(launch, loopback, source, *flags, faults="", order=(0, 1)):
    """Each node has a folder of its own at the same path, which a private mount gives it."""
    runs = []
    for number, node in enumerate(order):
        launcher = launch.within(f"node{node}")
        launcher.script(FAULTS, "faults.py"), launcher.script(source)
        (launch.folder / "job").mkdir(exist_ok=True)
        enter = mounting(f"--bind . {launch.folder}/job") + f"os.chdir('{launch.folder}/job')"
        words = [*DDPWATCH, "torchrun", *flags, *loopback.static(number, 2), "train.py"]
        env = {"FAULTS": faults, "FIRED_AS": "attempt", "TMPDIR": "/tmp"}
        runs.append(launcher.command(*words, env=env, prelude=enter))
    return runs


def test_nodes_need_no_shared_disk_and_a_job_outlives_one_of_them(launch, loopback):
    first = on_nodes(launch, loopback, EPOCHS, KEEP, "--max-restarts=1", faults="kill:1 raise:0")
    for run in first:
        assert len(run.finish(1).events("rescue_loaded")) == 1
    # Node 0 is lost with its disk. Node 1 takes its place, and a new node that of node 1.
    shutil.rmtree(launch.folder / "node0/kept")
    last = on_nodes(launch, loopback, EPOCHS, KEEP, order=(1, 2))
    assert results(*(run.finish(0) for run in last)) == undisturbed(launch, EPOCHS, ranks=2)
    assert first_step(last[0]) > steps(first[0], "rescue_loaded")[0]
    for run in last:
        assert_quiet(run)
