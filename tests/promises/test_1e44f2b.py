"""What release 1e44f2b made public, as its docs list it, and a run that it stored."""

import contextlib
import json
import re

import pytest

import ddpwatch
from ddpwatch import cli
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.report.incidents import incident_file
from tests.promises import HERE
from tests.promises.test_names import SOURCE, is_within, printed

PROMISED = json.loads((HERE / "1e44f2b.json").read_text())
RUN = HERE / "run-1e44f2b"


def test_every_command_option_and_function_is_still_there(capsys):
    with contextlib.suppress(SystemExit):
        cli.dispatch(["--help"])
    shown = capsys.readouterr().out
    assert [name for name in PROMISED["commands"] + PROMISED["options"] if name not in shown] == []
    assert all(callable(getattr(ddpwatch, name)) for name in PROMISED["functions"])


def test_every_event_field_metric_and_cause_is_still_in_the_source():
    names = [*PROMISED["events"], *PROMISED["causes"]]
    assert [name for name in names if f'"{name}"' not in SOURCE] == []
    fields = {field for fields in PROMISED["events"].values() for field in fields}
    assert [name for name in fields if not re.search(rf'"{name}"|\b{name}=', SOURCE)] == []
    metrics = (re.sub("^ddpwatch_(gpu_)?|_total$", "", name) for name in PROMISED["metrics"])
    assert [name for name in metrics if name not in SOURCE] == []


def test_the_stored_status_opens_whole(capsys):
    stored = json.loads((RUN / "status.json").read_text())
    assert is_within(stored, json.loads(printed(capsys, "status", "--json", "--dir", RUN)))


@pytest.mark.parametrize("number", [1, 2])
def test_the_stored_incidents_open_whole_and_replay_to_their_verdicts(capsys, number):
    path = RUN / f"incident-{number}/incident.json"
    stored = json.loads(path.read_text())
    incident = incident_file.load(path)
    assert is_within(stored, json.loads(incident_file.to_json(incident)))
    assert diagnose(incident.snapshot) == incident.verdict
    assert is_within(stored["verdict"], json.loads(printed(capsys, "explain", path, "--json")))
