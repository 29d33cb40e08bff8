"""An alarm reaches every output of a real run's context."""

import contextlib
import json
import types

import pytest

from ddpwatch import cli, masking
from ddpwatch.model import AlarmEvent, EventName, FinishEvent
from ddpwatch.report.status import metrics
from ddpwatch.settings import Settings
from ddpwatch.watchdog.context import Mode, RunContext
from tests.support import servers
from tests.support.events import event
from tests.support.harness import wait_for

STORY = "`fc.weight` differs on rank 1 <!channel> \x1b[2J token=hunter2. " + "It goes on. " * 45
DIVERGED = AlarmEvent(EventName.REPLICAS_DIVERGED, f"{STORY}Call the wrapper.", {"step": 7})


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_known", [])

    def start(**options):
        settings, signals = Settings(dir=tmp_path, **options), types.SimpleNamespace(stops=[])
        context = RunContext(Mode.COMMAND, settings, ["train.py"], signals)
        context.emit(event("job_started"))
        return context

    return start


def finish(context):
    context.publisher.summarize()
    context.emit(FinishEvent(EventName.JOB_FINISHED, "finished", exit_code=0))


@pytest.mark.parametrize(("log_format", "times"), [("auto", 1), ("console", 2), ("json", 0)])
def test_it_is_text_on_stderr_and_in_the_summary_of_a_success(start, capfd, log_format, times):
    with start(log_format=log_format) as context:
        context.emit(DIVERGED)
        finish(context)
    shown = [line for line in capfd.readouterr().err.split("\n") if not line.startswith("{")]
    assert sum(line.endswith("alarm: replicas_diverged") for line in shown) == times
    assert sum(line.endswith("Call the wrapper.") for line in shown) == times
    assert "".join(shown).isprintable()
    assert "hunter2" not in "".join(shown)
    logged = map(json.loads, (context.folder.path / "events.jsonl").read_text().splitlines())
    [summary] = [each for each in logged if each["event"] == "job_summary"]
    assert (summary["alarms"], summary["incidents"]) == (["replicas_diverged"], 0)


def test_it_is_counted_posted_once_and_kept_in_view(start, capsys):
    with contextlib.closing(servers.Http()) as server:
        with start(notify=f"http://{server.address}/") as context:
            context.emit(DIVERGED)
            wait_for(lambda: server.posts)
            for each in (DIVERGED, *[event("job_started")] * 30):
                context.emit(each)
            page = metrics.page(context.publisher.status(), healthy=True).decode()
        [post] = [post.json for post in server.posts if post.json["alarm"]]
    assert 'ddpwatch_alarms_total{alarm="replicas_diverged"} 2.0' in page
    assert 'ddpwatch_alarms_total{alarm="steps_skipped"} 0.0' in page
    assert post["alarm"] == "replicas_diverged"
    assert "Call the wrapper." in post["text"]
    assert "<" not in post["text"]
    assert cli.dispatch(["status", f"--dir={context.folder.path}"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Call the wrapper." in shown
    assert "hunter2" not in shown + post["text"]
