"""Settings reach real jobs, and `run` keeps its command's exit code."""

import signal
import sys

import pytest

FAIL_ONCE = ["sh", "-c", 'test "$DDPWATCH_ATTEMPT" = 1']


def with_file(launch, content, mode=0o644):
    """The variables under which a run reads this file, and none of this machine's."""
    launch.script(content, "ddpwatch.toml").chmod(mode)
    return {"DDPWATCH_CONFIG": "ddpwatch.toml"}


@pytest.mark.parametrize("trusted", [True, False])
def test_a_files_settings_are_used_and_shown(launch, trusted):
    content = "max-restarts = 1\nmax_stall = '2 hours'\non_incident = 'touch hunter2'"
    env = with_file(launch, content, 0o644 if trusted else 0o666) | {"DDPWATCH_ON_HNAG": "kill"}
    run = launch.ddpwatch("--log-format=console", "run", "--", *FAIL_ONCE, env=env).finish(0)
    hook = {"on_incident": "touch ***"} if trusted else {}
    shown = {"max_restarts": 1, "max_stall": 7200, "log_format": "console", **hook}
    assert [event["settings"] for event in run.events("job_started")] == [shown, shown]
    assert "attempt 0 with max_restarts=1, max_stall=2h" in run.stderr
    assert "hunter2" not in run.stderr + str(run.events())
    assert (run.folder / "hunter2").exists() == trusted
    assert len(run.events("setting_ignored")) == 2 - trusted
    assert run.stderr.count("did you mean DDPWATCH_ON_HANG?") == 1
    assert ("chmod go-w" in run.stderr) != trusted


@pytest.mark.parametrize(
    ("flags", "variables", "restarts"),
    [
        ([], {}, 1),
        ([], {"DDPWATCH_MAX_RESTARTS": 3, "PET_MAX_RESTARTS": 0}, 0),
        ([], {"DDPWATCH_MAX_RESTARTS": 3}, 3),
        (["--max_restarts=0"], {}, 0),
    ],
)
def test_max_restarts_under_torchrun(launch, flags, variables, restarts):
    env = with_file(launch, "max_restarts = 1\npass_exit_code = true") | variables
    run = launch.ddpwatch("torchrun", "--standalone", *flags, "--no-python", *FAIL_ONCE, env=env)
    started = run.finish(0 if restarts else 1).events("job_started")
    assert len(started) == 1 + bool(restarts)
    assert started[0]["settings"] == ({"max_restarts": restarts} if restarts else {})


def test_help_and_misspelt_options_under_torchrun(launch):
    script = """
        import contextlib, os
        from ddpwatch import cli
        from ddpwatch.model import UsageError
        with contextlib.suppress(SystemExit):
            cli.dispatch(["torchrun", "--help"])
        os.environ["DDPWATCH_CONFIG"] = "off"
        for flag in ("--hang-timout=5", "-notify", "--nproc-per-nod3=2", "--pass-exit-code"):
            try:
                cli.dispatch(["torchrun", flag, __file__])
            except UsageError as error:
                print(error)
    """
    env = with_file(launch, "help needs no settings")
    shown = launch.command(sys.executable, launch.script(script), env=env).finish(0).stdout
    for part in ("usage: ddpwatch torchrun", "--nnodes", "--on-hang", "example: ddpwatch torchrun"):
        assert part in shown
    assert [line.rpartition("; ")[2] for line in shown.splitlines()[-4:-1]] == [
        f"did you mean {flag}?" for flag in ("--hang-timeout", "--notify", "--nproc-per-node")
    ]
    assert "--pass-exit-code needs `ddpwatch run`" in shown


@pytest.mark.parametrize(
    ("flags", "line", "code", "own"),
    [
        ([], "exit 42", 1, 42),
        (["--pass-exit-code", "--max-restarts=1"], "exit 4$DDPWATCH_ATTEMPT", 41, 41),
        (["--pass-exit-code"], "kill -9 $$", 137, 137),
        (["--pass-exit-code"], "true", 0, 0),
    ],
)
def test_the_commands_own_exit_code(launch, flags, line, code, own):
    (last,) = launch.ddpwatch("run", *flags, "sh", "-c", line).finish(code).events("job_finished")
    assert (last["exit_code"], last["command_exit_code"]) == (code, own)


def test_a_hang_keeps_its_exit_code(launch):
    script = "import signal, time\nsignal.signal(15, lambda *_: exit(7))\ntime.sleep(999)"
    run = launch.run(script, "--pass-exit-code", "--hang-timeout=1 sec").finish(124)
    assert run.events("job_finished")[0]["command_exit_code"] is None


def test_a_signal_keeps_its_exit_code(launch):
    line = "trap 'exit 7' TERM; echo ready; read line"
    run = launch.ddpwatch("run", "--pass-exit-code", "sh", "-c", line)
    run.await_output("ready")
    run.process.send_signal(signal.SIGTERM)
    assert run.finish(143).events("job_finished")[0]["command_exit_code"] == 7
