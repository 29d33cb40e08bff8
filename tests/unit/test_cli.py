import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import settings as settings_of_hypothesis
from hypothesis import strategies as st

import ddpwatch
from ddpwatch import cli, settings
from ddpwatch.model import UsageError
from ddpwatch.report.run_finder import live_run
from ddpwatch.report.run_folder import RunFolder


def test_a_flag_beats_a_variable_and_an_empty_variable_is_unset():
    environ = {"DDPWATCH_ON_HANG": "kill", "DDPWATCH_MAX_STALL": "5m", "DDPWATCH_DIR": ""}
    assert settings.load({"--on-hang": "report"}, environ) == settings.Settings(
        on_hang="report", max_stall_s=300
    )


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match="DDPWATCH_ON_HANG: 'maybe' is not one of restart"):
        settings.load({}, {"DDPWATCH_ON_HANG": "maybe"})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "a command is needed"),
        (["--hang", "5", "run", "true"], "unknown option --hang"),
        (["--hang-timeout", "soon", "torchrun", "x.py"], "--hang-timeout: 'soon'"),
        (["run", "--dir"], "--dir needs a value"),
        (["run", "--"], "run needs a command"),
        (["run", "--max-restarts=-1", "true"], "--max-restarts"),
        (["run", "--", "no-such-program"], "'no-such-program' is not a program"),
        (["python", "train.py"], "ddpwatch run -- COMMAND"),
        (["dump", "me"], "dump takes the pid"),
        (["snooze", "soon"], "not a duration"),
        (["snooze", "2", "hours"], "no (live )?run"),
        (["--hang-timout=5", "run", "true"], "did you mean --hang-timeout"),
        (["run", "--notfy", "x", "--", "true"], "no option --notfy; did you mean --notify"),
        (["run", "--no-warm-restart", "true"], "write --warm-restart=off"),
        (["status", "--jsn"], "did you mean --json"),
        (["--nproc-per-node=2", "torchrun", "x.py"], "go after its name"),
        (["run", "\N{EM DASH}hang-timeout", "5", "true"], "two hyphens"),
        (["--token=x", "config"], "set DDPWATCH_TOKEN"),
        (["confg"], "did you mean config"),
        (["--hang-timeout", "10", "min", "run", "true"], "as in 10min"),
        (["run", "--hang-timeout", "2", "hours", "--", "true"], "without a space"),
        (["doctor", "--stress", "5", "min"], "without a space"),
        (["--hang-timeout=0", "config"], "write `off`"),
    ],
)
def test_bad_usage(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=said):
        cli.dispatch(words)


def test_an_unwritable_dir(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--dir: can't write"):
        RunFolder(tmp_path / "file" / "runs")


def test_runs_are_private_and_several_live_ones_need_a_choice(tmp_path):
    first, second = RunFolder(tmp_path), RunFolder(tmp_path)
    assert os.stat(first.path).st_mode & 0o077 == 0
    with pytest.raises(UsageError, match="2 live runs"):
        live_run(tmp_path)
    assert live_run(first.path) == first.path
    first.close()
    assert live_run(tmp_path) == second.path
    second.close()


def test_the_api_is_harmless_without_the_watchdog(monkeypatch):
    monkeypatch.delenv("DDPWATCH_ATTEMPT", raising=False)
    with ddpwatch.pause():
        ddpwatch.heartbeat()
    assert ddpwatch.attempt() == 0


@pytest.mark.parametrize("name", sorted(cli.COMMANDS.keys() - {"torchrun"}))
def test_each_command_has_its_own_help_with_an_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.dispatch([name, "--help"])
    shown = capsys.readouterr().out
    assert f"usage: ddpwatch {name}" in shown
    assert f"example: ddpwatch {name} " in shown
    assert ("--hang-timeout" in shown) == (name in ("run", "sidecar"))


_AWKWARD = ["--", "-h", "--help", "--dir", "--warm-restart", "--hang", "-", "", "a b", "--dir=x"]


@settings_of_hypothesis(max_examples=25)
@given(st.booleans(), st.lists(st.sampled_from(_AWKWARD), max_size=4))
def test_the_watched_commands_words_are_passed_on_as_typed(separated, words):
    with mock.patch("ddpwatch.commands.run.main", return_value=0) as main:
        cli.dispatch(["--dir=a", "run", "--warm-restart", *["--"] * separated, "python", *words])
    arguments, loaded = main.call_args.args
    assert arguments.rest == ["python", *words]
    assert (str(loaded.dir), loaded.warm_restart) == ("a", True)
