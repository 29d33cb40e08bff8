"""The folder that a sidecar shares with its trainer, and what may be found in it."""

import json
import os
import stat
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch import cli
from ddpwatch.model import UsageError
from ddpwatch.observe import stacks
from ddpwatch.observe.heartbeats import MAX_BEAT_BYTES, ProcessId
from ddpwatch.observe.processes import procfs
from ddpwatch.probe import mailbox
from ddpwatch.probe.sidecar import proxy
from ddpwatch.sidecar import probe_dir, process_tree
from ddpwatch.sidecar.relay import Relay
from ddpwatch.sidecar.termination_log import VARIABLE, TerminationLog
from tests.support.events import event, verdict_event

SENDER = ProcessId(5, 7)


@pytest.fixture
def shared(tmp_path):
    probe_dir.install(tmp_path)
    return probe_dir.ProbeDir(tmp_path)


def identity(pid):
    return ProcessId(procfs.stat(pid).started, pid)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["install-probe"], "takes one folder"),
        (["install-probe", "a", "b"], "takes one folder"),
        (["install-probe", "a:b"], "without a colon"),
        (["install-probe", "file/probe"], "writable volume"),
        (["install-probe", "."], "is someone else's"),
        (["sidecar", "--frob=secret", "."], "no option --frob;"),
        (["sidecar", "absent"], "install-probe"),
        (["sidecar", "."], "install-probe"),
        (["sidecar", "--warm-restart", "."], "starts no ranks"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(tmp_path, monkeypatch, words, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ddpwatch.commands.sidecar.OwnSignals", object)
    for name in ("file", "sitecustomize.py"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=advice):
        cli.dispatch(words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]


def test_installing_again_keeps_reports_and_the_lock_whatever_the_umask(tmp_path, shared):
    (tmp_path / "beats/7-5.beat").write_text("report")
    before = os.umask(0o077)
    try:
        assert cli.dispatch(["install-probe", str(tmp_path)]) == 0
    finally:
        os.umask(before)
    assert (tmp_path / "beats/7-5.beat").read_text() == "report"
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.py")} == {0o644}
    with pytest.raises(UsageError, match="another sidecar"):
        probe_dir.ProbeDir(tmp_path)


def test_a_linked_folder_is_replaced_and_not_followed(tmp_path, shared):
    (tmp_path / "beats").rename(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/7-5.beat").touch()
    (tmp_path / "beats").symlink_to("elsewhere")
    assert shared.scan() == (set(), set())
    assert (tmp_path / "elsewhere/7-5.beat").exists()


def test_both_sides_agree_on_the_lock():
    assert (probe_dir.SIDECAR_LOCK, probe_dir.CLAIMED_BYTE) == (
        mailbox.SIDECAR_LOCK,
        mailbox.CLAIMED_BYTE,
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"rank": -1},
        {"world": 10**12},
        {"steps": 10**400},
        {"at": 1e18},
        {"call": {"name": "recv", "spans": [[0, 9, 0]]}},
        {"groups": [{"name": "0", "spans": [[0, 1 << 20, 1]] * 99}]},
        {"error": "x" * MAX_BEAT_BYTES},
    ],
)
def test_an_absurd_report_is_corrupt(tmp_path, shared, fields):
    path = tmp_path / f"beats/{SENDER}.beat"
    path.write_text(json.dumps({"at": 1.0}))
    assert shared.read(SENDER)
    path.write_text(json.dumps({"at": 1.0, **fields}))
    assert shared.read(SENDER) is None


@given(st.text() | st.from_regex(r"\d{1,30}-\d{1,30}", fullmatch=True))
def test_a_name_is_a_process_only_as_a_probe_would_write_it(name):
    found = ProcessId.parse(name)
    assert found is None or (str(found) == name and found.pid > 0)


def test_a_probe_is_not_held_up_or_misled_by_what_stands_in_its_files_places(tmp_path, shared):
    beats, precious = tmp_path / "beats", tmp_path / "precious"
    precious.write_text("kept")
    (beats / "request.json").unlink()
    os.mkfifo(beats / "request.json")
    box = mailbox.Mailbox(str(beats))
    assert box.request() == {}
    for plant in (
        os.mkfifo,
        lambda path: path.symlink_to(precious),
        lambda p: os.link(precious, p),
    ):
        plant(beats / f"{box.name}.tmp")
        box.send({"at": 1.0})
        assert shared.read(ProcessId.parse(box.name))
    assert precious.read_text() == "kept"


def test_a_forged_stack_cannot_quote_a_secret_file(tmp_path):
    for name in ("token", "train.py"):
        (tmp_path / name).write_text(f"in {name}\n")
    (tmp_path / "link.py").symlink_to("token")
    lines = [f'  File "{tmp_path / n}", line 1 in f' for n in ("token", "link.py", "train.py")]
    (thread,) = stacks.parse_faulthandler("\n".join(["Thread 0x1 (most recent):", *lines]))
    assert [frame.code for frame in thread.frames] == [None, None, "in train.py"]


def test_a_relayed_proc_reads_like_our_own_until_it_is_stale(tmp_path, shared):
    me, relay = identity(os.getpid()), Relay(shared)
    (tmp_path / f"beats/{me}.proc").write_text(json.dumps(proxy.relay([str(me)])))
    relay.refresh(time.monotonic(), [me])
    assert relay.stat(me.pid).started == me.started
    assert me.pid in relay.thread_ids(me.pid)
    assert 0 < relay.io_bytes(me.pid) <= procfs.LOCAL.io_bytes(me.pid)
    assert 0 < relay.wakeups(me.pid, me.pid) <= procfs.LOCAL.wakeups(me.pid, me.pid)
    relay.refresh(time.monotonic() + 60, [me])
    assert relay.read_at(0) is None


@pytest.mark.parametrize("interactive", [False, True])
def test_a_shell_is_the_trainers_unless_somebody_types_at_it(tmp_path, interactive):
    keyboard, terminal = os.openpty()
    command = "sh -c 'echo $$; read word'; exit"
    shell = subprocess.Popen(
        ["setsid", "--ctty", "sh", "-mc" if interactive else "-c", command],
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={"PYTHONPATH": f"/elsewhere:{tmp_path}", "PATH": os.defpath},
    )
    with shell:
        rank = identity(int(shell.stdout.readline()))
        found = [
            process_tree.lineage(rank, [rank], folder) for folder in (tmp_path, tmp_path.parent)
        ]
        whole = [rank, identity(shell.pid)]
        os.write(keyboard, b"\n")
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    assert found == [[rank] if interactive else whole, [rank]]


def test_the_termination_log_is_short_plain_text(tmp_path):
    log = TerminationLog({VARIABLE: str(tmp_path / "log")}, list)
    words = "\x1b[2J\nforged: " + "é" * 3000
    log(verdict_event("rank_crashed", "kill", "crash", words=words, advice="語" * 3000), "now")
    log(event("job_finished", "finished"), "now")
    log.flush()
    written = (tmp_path / "log").read_bytes()
    assert len(written) <= 2000
    assert written.decode().startswith("ddpwatch: crash: \\x1b[2J\\nforged: é")
