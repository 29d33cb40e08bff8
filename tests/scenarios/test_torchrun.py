"""Whatever torchrun does, `ddpwatch torchrun` does."""

import json
import socket
import sys

import pytest

from tests.support.jobs import blame, ended, job, marked

SHOW = """
    import json, os, sys
    print(json.dumps([sys.argv[1:], os.environ["WORLD_SIZE"], __name__, sys.stdin.readline()]))
"""
AWKWARD = ["--dir", "x", "--hang", "--on-hang=never", "--r", "--", "-m", "", "a b", "--help"]


@pytest.mark.parametrize(
    "way", [["train.py"], ["-m", "train"], ["--no-python", sys.executable, "train.py"]]
)
def test_arguments_stdin_and_stdout_are_the_scripts(launch, way):
    launch.script(SHOW)
    run = launch.ddpwatch(
        "torchrun", "--standalone", "--dir", "runs", *way, *AWKWARD, env={"PET_NNODES": ""}
    )
    run.type("typed\n")
    assert json.loads(run.finish(0).stdout) == [AWKWARD, "1", "__main__", "typed\n"]
    assert not run.events("probe_missing")
    assert (run.folder / "runs").is_dir()


def test_pet_variables_and_tee(launch):
    script = launch.script("import os; print('rank', os.environ['RANK'])")
    run = launch.ddpwatch(
        "torchrun", "--tee", "3", "--log-dir=logs", script, env={"PET_NPROC_PER_NODE": 2}
    )
    assert sorted(run.finish(0).stdout.splitlines()) == ["[default0]:rank 0", "[default1]:rank 1"]
    assert len(list(run.folder.glob("logs/**/stdout.log"))) == 2


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_run_path_hangs_crashes_and_finishes(launch, method):
    script = """
        import os, time
        attempt = int(os.environ["DDPWATCH_ATTEMPT"])
        if attempt == 0:
            time.sleep(999)
        assert attempt == 2, "not yet"
    """
    flags = ["--run-path", f"--start-method={method}", "--max-restarts=2", "--hang-timeout=2"]
    hang, crash = (
        i["verdict"] for i in launch.torchrun(script, *flags, ranks=1).finish(0).incidents()
    )
    assert (hang["tier"], hang["where"][0]["line"]) == ("silent", 5)
    assert crash["summary"] == "rank 0 raised AssertionError: not yet"


def test_ranks_behind_a_shell_wrapper_that_runs_other_pythons(launch):
    body = """
        if RANK == 1:
            time.sleep(999)  # here
        train(1)
    """
    line = f'"$0" -c pass; "$0" {launch.script(job(body))}; exit $?'
    flags = ["--standalone", "--nproc-per-node=2", "--hang-timeout=4", "--no-python"]
    verdict = ended(launch.ddpwatch("torchrun", *flags, "sh", "-c", line, sys.executable), 124)
    assert blame(verdict) == ("silent", "holdout_blocked", [1])
    assert marked(verdict)


def test_a_rank_that_skips_the_probe_is_reported_and_left_alone(launch):
    command = ["--no-python", sys.executable, "-I", "-c", "input()"]
    run = launch.ddpwatch("--hang-timeout=1", "torchrun", *command)
    assert "rank 0 never reported" in run.await_event("probe_missing")["message"]
    run.type("\n")
    assert not run.finish(0).incidents()


def test_the_users_own_sitecustomize_and_path_are_kept(launch):
    (launch.folder / "site").mkdir()
    launch.script("MINE = True", "site/sitecustomize.py")
    script = (
        "import sys, sitecustomize, threading; print(sitecustomize.MINE, sys.path,"
        " threading.enumerate()[1:])"
    )
    watched = launch.run(script, env={"PYTHONPATH": launch.folder / "site"}).finish(0)
    plain = launch.command(*watched.process.args[-2:], env={"PYTHONPATH": launch.folder / "site"})
    assert watched.stdout == plain.finish(0).stdout
    assert watched.stdout.startswith("True")


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_busy_port(launch, backend):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [
            f"--rdzv-backend={backend}",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--max-restarts=3",
        ]
        run = launch.ddpwatch("torchrun", *flags, launch.script("print('ran')")).finish(2)
    assert f"port {port} is already in use" in run.stderr
    assert "Traceback" not in run.stderr
    assert run.stdout == ""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.py"], "'missing.py' does not exist"),
        (["--nproc-per-nod3=2", "train.py"], "--nproc-per-nod3 is an option of neither"),
        (["--nproc-per-node=many", "train.py"], "many"),
    ],
)
def test_bad_arguments_get_one_line(launch, words, said):
    launch.script("print('ran')")
    run = launch.ddpwatch("torchrun", *words).finish(2)
    assert said in run.stderr
    assert (run.stdout, run.stderr.count("\n")) == ("", 1)


def test_a_missing_module_is_not_restarted(launch):
    run = launch.ddpwatch("torchrun", "--max-restarts=3", "-m", "no_such_module")
    assert ended(run, 1)["cause"] == "script_missing"
    assert len(run.events("job_started")) == 1
