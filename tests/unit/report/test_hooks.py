import contextlib
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch import masking
from ddpwatch.model import SCHEMA, Action, Incident, Tier, UsageError, Verdict
from ddpwatch.report.hooks import dispatch, webhook
from ddpwatch.report.hooks.hook_command import HookCommand
from ddpwatch.report.hooks.notices import Notice
from ddpwatch.report.hooks.payload import payload
from ddpwatch.report.job_label import JobLabel
from ddpwatch.report.status.schema import RunState, RunStatus
from ddpwatch.settings import Settings
from tests.support import servers
from tests.support.events import event_log
from tests.support.harness import wait_for
from tests.support.status import staged

VERDICT = Verdict(Tier.SILENT, "sleep", (1,), summary="rank 1 sleeps")
STALL = Incident(SCHEMA, 0, Action.REPORT, VERDICT, (), run_id="r", node="n", outcome="none yet")
KILL = replace(STALL, action=Action.KILL, outcome="stopped 2 ranks")
STATUS = RunStatus(1, "r", "n", 9, "", RunState.FINISHED, exit_code=124)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the hooks, and the list that their failures go to."""
    monkeypatch.setattr(masking, "_known", [])
    monkeypatch.setattr(webhook, "RETRY_DELAYS_S", (0, 0))
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:

        def start(stopping=lambda: False, **options):
            settings, failures = Settings(**options), []
            events = stack.enter_context(contextlib.closing(event_log(tmp_path, settings)))
            events.listeners.append(lambda event, _: failures.append(event.message))
            return dispatch.Hooks(settings, events, lambda: STATUS, stopping), failures

        yield start


def tell(started, incident=KILL, folder="incident-1"):
    both, failures = started
    both.incident_saved(Path(folder), incident)
    both.close()
    return failures


def shell(script):
    return shlex.join(["sh", "-c", script, "sh"])


@given(st.lists(st.sampled_from(["<!channel>", "<", "&", "`", "```", "\n", "@here", "x" * 900])))
def test_job_text_stays_inside_slacks_code_block(pieces):
    said = "".join(pieces)
    incident = replace(KILL, verdict=replace(VERDICT, summary=said, advice=said, gpu=said))
    job = JobLabel(said, (said,), said, said, said, said)
    message = payload(Notice(incident, Path("incident-1")), replace(STATUS, job=job))["text"]
    assert not set("<>") & set(message)
    title, block, rest = message.split("```")
    assert (title.split("`")[::2], rest) == (["ddpwatch: ", ": silent (run r, attempt 0)\n"], "")
    assert "stopped 2 ranks" in block


@given(st.text("x😀`@\n", max_size=50), st.integers(0, 100))
def test_discord_gets_a_whole_code_block_within_its_limit(piece, times):
    said = piece * times
    incident = replace(KILL, verdict=replace(VERDICT, summary=said, advice=said, gpu=said))
    job = JobLabel(said, (said,), said, said, said, said)
    posted = payload(Notice(incident, Path("incident-1")), replace(STATUS, job=job))
    assert len(posted["content"].encode("utf-16-le")) <= 2 * 2000
    assert posted["content"].split("```")[2:] == [""]
    assert posted["allowed_mentions"] == {"parse": []}


@pytest.mark.parametrize("path", ["workflows/1a/triggers/manual/paths/invoke?sig=x", "services/T"])
def test_only_a_teams_workflow_gets_a_card(start, path):
    with contextlib.closing(servers.Http()) as server:
        assert tell(start(notify=f"http://{server.address}/{path}")) == []
    posted = server.posts[0].json
    assert ("attachments" in posted) == path.startswith("workflows")
    for attachment in posted.get("attachments", ()):
        runs = [run for block in attachment["content"]["body"] for run in block["inlines"]]
        assert any("rank 1 sleeps" in run["text"] for run in runs)
        assert {run["type"] for run in runs} == {"TextRun"}


@pytest.mark.parametrize(("wait_s", "posts"), [("0.01", 2), ("3600", 1)])
def test_no_post_is_repeated_sooner_than_the_server_asks(wait_s, posts):
    with contextlib.closing(servers.Http(429)) as server:
        server.retry_after = wait_s
        hook = webhook.Webhook(f"http://{server.address}/", lambda: STATUS, sidecar=False)
        failure = hook.run(Path("incident-1"), STALL)
    assert (len(server.posts), bool(failure)) == (posts, posts == 1)


def test_each_stage_is_told_once_and_a_recurring_stall_only_the_first_time(start):
    with contextlib.closing(servers.Http()) as server:
        both, failures = start(
            notify=f"http://{server.address}/", on_incident=shell('echo "$1" >>calls')
        )
        calls = Path("calls")
        calls.touch()
        for count, (folder, incident) in enumerate([("a", STALL), ("b", STALL), ("b", KILL)], 1):
            both.incident_saved(Path(folder), incident)
            both.incident_saved(Path(folder), incident)
            wait_for(lambda count=count: len(calls.read_text().split()) == count)
        both.close()
    assert calls.read_text().split() == ["a", "b", "b"]
    told = [(post.json["incident"], post.json["action"]) for post in server.posts]
    assert sorted(told) == [("a", "report"), ("b", "kill")]
    assert failures == []


def test_a_followers_part_runs_the_command_and_posts_nothing(start):
    with contextlib.closing(servers.Http()) as server:
        started = start(notify=f"http://{server.address}/", on_incident="touch")
        assert tell(started, replace(KILL, leader="node0")) == []
    assert Path("incident-1").exists()
    assert server.posts == []


@pytest.mark.parametrize(
    ("statuses", "posts", "said"),
    [
        ((503, 429), 3, None),
        ((500, 500, 500), 3, "HTTP 500"),
        ((404,), 1, "HTTP 404"),
        ((302,), 1, "HTTP 302"),
    ],
)
def test_a_webhooks_answers(start, statuses, posts, said):
    with contextlib.closing(servers.Http(*statuses)) as server:
        failures = tell(start(notify=f"http://ann:hunter2@{server.address}/T0/B0?k=v"))
    assert [post.path for post in server.posts] == ["/T0/B0?k=v"] * posts
    assert server.posts[0].headers["Authorization"] == "Basic YW5uOmh1bnRlcjI="
    failure = f"--notify failed for the ending: http://{server.address} ({said})"
    assert failures == ([failure] if said else [])


def test_a_webhook_that_never_answers_is_given_up(start, monkeypatch):
    monkeypatch.setattr(webhook.Webhook, "limit_s", 0.1)
    with contextlib.closing(servers.Http(None)) as server:
        both, failures = start(notify=f"http://{server.address}")
        both.incident_saved(Path("incident-1"), STALL)
        assert "timed out" in wait_for(lambda: failures)[0]
        both.close()


def test_a_recovery_is_posted_while_the_job_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "FOLLOW_UP_S", 0.01)
    with contextlib.closing(servers.Http()) as server, staged(tmp_path, monkeypatch) as stage:
        settings = Settings(notify=f"http://{server.address}")
        hooks = dispatch.Hooks(settings, stage.events, stage.publisher.status, lambda: False)
        stage.start()
        hooks.incident_saved(Path("incident-1"), STALL)
        wait_for(lambda: server.posts)
        stage.train(40)
        assert wait_for(lambda: server.posts[1:])[0].json["outcome"] == "recovered"
        hooks.close()


def test_the_command_gets_the_folder_as_one_word_and_no_probe_or_token(start, monkeypatch):
    Path("probe/_ddpwatch_probe").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", "probe:mine")
    monkeypatch.setenv("DDPWATCH_TOKEN", "hunter2")
    script = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('got', 'w'))"
    folder = "a b\n$(touch x); 'é\udcff"
    command = shlex.join([sys.executable, "-S", "-c", script, "first word"])
    assert tell(start(on_incident=command), folder=folder) == []
    words, environment = json.loads(Path("got").read_text())
    assert words == ["first word", folder]
    assert environment["PYTHONPATH"] == "mine"
    assert "DDPWATCH_TOKEN" not in environment


def test_a_failing_command_is_quoted_without_secrets(start, capfd):
    started = start(on_incident=shell("seq 50000; echo no hunter2 >&2; exit 3"), token="hunter2")
    assert tell(started) == ["--on-incident failed for incident-1: exit code 3: no ***"]
    assert capfd.readouterr().out == ""


def test_a_missing_program_is_bad_usage(start):
    with pytest.raises(UsageError, match="--on-incident: 'no-such-program' is not a program"):
        start(on_incident="no-such-program --now")


STUBBORN = shell(
    "trap '' TERM; (env -i setsid sleep 600 & echo $! $$ >new); mv new pids; sleep 600"
)


def gone():
    return not any(psutil.pid_exists(int(pid)) for pid in Path("pids").read_text().split())


def test_the_time_limit_ends_the_command_and_its_daemons(start, monkeypatch):
    monkeypatch.setattr(HookCommand, "limit_s", 1.0)
    both, failures = start(on_incident=STUBBORN)
    both.incident_saved(Path("incident-1"), KILL)
    assert "still running after 1 s, so it was killed" in wait_for(lambda: failures)[0]
    assert gone()
    both.close()


def test_a_signal_cuts_the_wait_at_exit_short(start, monkeypatch):
    monkeypatch.setattr(dispatch, "STOPPING_LIMIT_S", 0)
    (failure,) = tell(start(Path("pids").exists, on_incident=STUBBORN))
    assert "cut short" in failure
    assert gone()
