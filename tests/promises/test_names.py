"""The released commands, options, variables, functions and names, and the run that was stored."""

import inspect
import json
import re

import pytest

import ddpwatch
from ddpwatch import cli
from ddpwatch.model import UsageError
from tests.promises import COMMANDS, OPTIONS, PROMISED, STORED_RUN
from tests.support.harness import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "ddpwatch").rglob("*.py"))


def variable(flag):
    return "DDPWATCH_" + flag[2:].upper().replace("-", "_")


def refusal(*words):
    """Options are checked before the program is looked for, so good ones get as far as that."""
    with pytest.raises(UsageError) as caught:
        cli.dispatch([*words, "--", "no-such-program"])
    return str(caught.value)


@pytest.mark.parametrize("flag", OPTIONS)
def test_each_option_is_a_flag_and_a_variable(flag, monkeypatch):
    good, bad = OPTIONS[flag]
    for value in good:
        spellings = [[f"{flag}={value}"], [f"--{flag[2:].replace('-', '_')}={value}"]]
        spellings.append([flag] if flag == "--warm-restart" else [flag, value])
        for words in spellings:
            assert "is not a program" in refusal(*words, "run")
            assert "is not a program" in refusal("run", *words)
        monkeypatch.setenv(variable(flag), value)
        assert "is not a program" in refusal("run")
    assert flag in refusal(f"{flag}={bad}", "run")
    monkeypatch.setenv(variable(flag), bad)
    assert re.search(f"{flag}|{variable(flag)}", refusal("run"))
    assert "is not a program" in refusal(f"{flag}={good[0]}", "run")


@pytest.mark.parametrize("words", [[], *([command] for command in COMMANDS)], ids=str)
def test_each_command_has_help(words, capsys):
    try:
        code = cli.dispatch([*words, "--help"])
    except SystemExit as stop:
        code = stop.code
    shown = capsys.readouterr().out
    assert code == 0
    assert all(name in shown for name in words or [*COMMANDS, "torchrun", *OPTIONS])


def test_the_functions_need_no_argument_and_no_watchdog(monkeypatch):
    for function in (ddpwatch.attempt, ddpwatch.heartbeat, ddpwatch.pause):
        inspect.signature(function).bind()
    monkeypatch.setenv("DDPWATCH_ATTEMPT", "3")
    with ddpwatch.pause():
        assert (ddpwatch.heartbeat(), ddpwatch.attempt()) == (None, 3)


def test_the_variables_without_a_flag_are_still_read():
    for name in ("DDPWATCH_TOKEN", "DDPWATCH_TERMINATION_LOG"):
        assert f'"{name}"' in SOURCE


def test_every_event_field_and_cause_is_still_in_the_source():
    for name, fields in PROMISED["events"].items():
        assert f'"{name}"' in SOURCE
        assert [f for f in fields if not re.search(rf'"{f}"|\b{f}=', SOURCE)] == []
    assert [cause for cause in PROMISED["causes"] if f'"{cause}"' not in SOURCE] == []


def printed(capsys, *words):
    assert cli.dispatch(list(map(str, words))) == 0
    return capsys.readouterr().out


def test_the_stored_status_opens_whole(capsys):
    stored = json.loads((STORED_RUN / "status.json").read_text())
    shown = json.loads(printed(capsys, "status", "--json", "--dir", STORED_RUN))
    assert is_within(stored, shown)
    assert "rank 1 at train.py:9" in printed(capsys, "--dir", STORED_RUN, "status")


def is_within(stored, shown):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in shown and is_within(item, shown[key]) for key, item in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(shown) and all(map(is_within, stored, shown))
    return stored == shown


@pytest.mark.parametrize(("number", "line"), [(1, "train.py:9"), (2, "train.py:11")])
def test_the_stored_incidents_open_to_their_verdicts(capsys, number, line):
    folder = STORED_RUN / f"incident-{number}"
    stored = json.loads((folder / "incident.json").read_text())["verdict"]
    shown = json.loads(printed(capsys, "explain", folder, "--json"))
    for name in ("tier", "cause", "culprits", "suspects", "waiting", "where", "exception"):
        assert is_within(stored[name], shown[name])
    assert shown.keys() >= stored.keys()
    assert line in printed(capsys, "explain", folder)


def test_the_stored_run_lists_its_incidents(capsys):
    listed = json.loads(printed(capsys, "explain", STORED_RUN, "--json"))
    assert [(i["attempt"], i["action"], i["cause"]) for i in listed] == [
        (0, "restart", "collective_mismatch"),
        (1, "restart", "exception"),
    ]
    assert listed[0].keys() >= {"incident", "timestamp", "tier", "summary"}
