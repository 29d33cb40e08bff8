"""`ddpwatch explain`, on recorded incidents and on files that are damaged or were saved again."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch import cli
from ddpwatch.model import UsageError
from ddpwatch.report.incidents import incident_file
from tests.support.incidents import RECORDED, SAMPLE_RUN

SAMPLE = SAMPLE_RUN / "incident-1/incident.json"
TEXT = SAMPLE.read_text()
VERDICT = json.loads(TEXT)["verdict"]


@pytest.fixture
def explain(capsys):
    def run(*words):
        assert cli.dispatch(["explain", *map(str, words)]) == 0
        return capsys.readouterr()

    return run


def edited(tmp_path, change):
    incident = json.loads(TEXT)
    change(incident)
    (tmp_path / "edited.json").write_text(json.dumps(incident))
    return tmp_path / "edited.json"


@pytest.mark.parametrize("path", [*sorted(RECORDED.iterdir()), SAMPLE], ids=lambda path: path.stem)
def test_json_equals_the_saved_verdict(explain, path):
    out, err = explain(path, "--json")
    assert (json.loads(out), err) == (json.loads(path.read_bytes())["verdict"], "")


def test_it_takes_the_folder_or_any_file_in_it_moved_or_renamed(explain, tmp_path):
    moved = shutil.copytree(SAMPLE.parent, tmp_path / "from a colleague")
    renamed = shutil.copy(SAMPLE, tmp_path / "hang (1).txt")
    for path in (moved, *moved.iterdir(), renamed):
        first, second, *_ = explain(path).out.splitlines()
        assert first == f"deadlock: {VERDICT['summary']}"
        assert second.split() == ["rank", "1", "/job/train.py:56", "dist.barrier()", "(collective)"]


def test_the_verdict_comes_from_the_evidence(explain, tmp_path):
    path = edited(tmp_path, lambda i: i["verdict"].update(culprits=[2], summary="rank 2 did it"))
    out, err = explain("--json", path)
    assert json.loads(out)["culprits"] == [1]
    assert "differs from the saved verdict, which was deadlock: rank 2 did it" in err


def test_a_nodes_part_gives_the_saved_verdict_and_says_where_the_whole_is(explain, tmp_path):
    path = edited(tmp_path, lambda i: i.update(ranks=i["ranks"][:1], leader="node-7"))
    assert json.loads(explain(path, "--json").out) == VERDICT
    assert "the whole incident is in the run's folder on node-7" in explain(path).out


def test_a_runs_folder_is_listed_in_order_even_if_one_incident_is_broken(explain, tmp_path):
    run = shutil.copytree(SAMPLE_RUN, tmp_path / "runs/one")
    for number in (10, 2):
        shutil.copytree(run / "incident-1", run / f"incident-{number}")
    (run / "incident-2/incident.json").write_text(TEXT[:99])
    for folder in (run, run.parent):
        listed = json.loads(explain(folder, "--json").out)
        assert [entry["incident"] for entry in listed] == [
            str(run / f"incident-{number}") for number in (1, 2, 10)
        ]
        out = explain(folder).out
        assert (out.count(VERDICT["summary"]), out.count("truncated")) == (2, 1)


def test_a_run_without_incidents_is_no_error_but_another_folder_is(explain, tmp_path):
    with pytest.raises(UsageError, match="no incident or run"):
        explain(tmp_path)
    shutil.copy(SAMPLE_RUN / "events.jsonl", tmp_path)
    assert "no incident is saved of deadlock" in explain(tmp_path).out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_saved_again_on_windows_opens(explain, tmp_path, encoding):
    (tmp_path / "incident.json").write_text(TEXT, encoding, newline="\r\n")
    assert json.loads(explain(tmp_path, "--json").out) == VERDICT


def test_one_saved_again_as_utf_16_is_refused_with_the_reason(explain, tmp_path):
    (tmp_path / "incident.json").write_text(TEXT, "utf-16")
    with pytest.raises(UsageError, match="save this as UTF-8"):
        explain(tmp_path)


@pytest.mark.parametrize("odd", [rb"\u001b[2J\u009b\u202e", rb"\udcff", b"\xff"])
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_text_stays_text(explain, tmp_path, odd, flags):
    data = TEXT.encode().replace(b"train.py", b"[red]" + odd + b".py")
    (tmp_path / "incident.json").write_bytes(data)
    out = explain(tmp_path, *flags).out
    assert "/job/[red]" in out
    assert out.replace("\n", "").isprintable()


def sparse(path):
    with path.open("wb") as file:
        file.truncate(incident_file.MAX_BYTES + 1)


def writing(content):
    return lambda path: path.write_text(content)


def with_spans(*span):
    incident = json.loads(TEXT)
    incident["ranks"][0]["groups"][0]["spans"] = [span]
    return writing(json.dumps(incident))


REFUSED = {
    "missing": (lambda path: None, "no such file"),
    "empty": (writing(""), "empty"),
    "truncated": (writing(TEXT[: len(TEXT) // 2]), "truncated"),
    "oversized": (sparse, "too large"),
    "a pipe": (os.mkfifo, "not a regular file"),
    "newer": (writing('{"schema": 2, "ranks": "elsewhere"}'), "schema 2.*upgrade ddpwatch"),
    "events": (writing((SAMPLE_RUN / "events.jsonl").read_text()), "not an incident.json"),
    "a page": (writing("<!doctype html>"), "not an incident.json"),
    "nested": (writing('{"a":' * 99_999 + "1" + "}" * 99_999), "not an incident.json"),
    "mistyped": (writing(TEXT.replace('"line": 56', '"line": "56"')), r"damaged.*\.line"),
    "a vast group": (with_spans(0, 10**15, 1), "impossible members"),
    "a step of 0": (with_spans(0, 3, 0), "impossible members"),
}


@pytest.mark.parametrize(("make", "words"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_file_and_the_cause(explain, tmp_path, make, words):
    make(tmp_path / "x.json")
    with pytest.raises(UsageError, match=rf"x\.json': .*{words}"):
        explain(tmp_path / "x.json")


@pytest.mark.parametrize("words", [("",), (SAMPLE, SAMPLE), (SAMPLE, "--jsn")])
def test_bad_arguments(explain, words):
    with pytest.raises(UsageError, match=r"^explain"):
        explain(*words)


@settings(max_examples=40)
@given(st.integers(1, len(TEXT) - 3))
def test_a_cut_anywhere_is_called_truncated(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(TEXT[:length])
    with pytest.raises(ValueError, match="truncated"):
        incident_file.load(path)
