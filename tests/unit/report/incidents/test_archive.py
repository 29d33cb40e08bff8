"""What an incident's folder holds, and how much of it."""

import json
import os
import resource
import threading
import tracemalloc
from dataclasses import replace

import pytest

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.model import Action, Phase, Site, Tier, Verdict, Where
from ddpwatch.report import console
from ddpwatch.report.incidents import archive, excerpts, incident_file
from ddpwatch.report.incidents.archive import Archive
from tests.support.incidents import enlarged, lost_node, recorded


def saved(folder, incident):
    Archive(folder).save(1, incident)
    return incident_file.load(folder / "incident-1/incident.json")


def test_a_large_incident_is_streamed_whole_and_told_on_one_screen(tmp_path):
    incident = enlarged("gloo_uneven_batches", 512, 301)
    incident = replace(incident, gpus=incident.gpus[: archive.MAX_HISTORIES])
    assert saved(tmp_path, incident) == incident
    tracemalloc.start()
    try:
        Archive(tmp_path).save(1, incident)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "incident-1/incident.json").stat().st_size / 4
    stacks = (tmp_path / "incident-1/stacks.txt").read_text()
    assert "=== rank 301 on node-37 (" in stacks
    assert "=== ranks 0-300, 302-511 on 64 nodes (" in stacks
    lines = console.incident_lines(incident, "here")
    assert len(lines) == 7
    assert lines[1].endswith("on node-37")


@pytest.mark.parametrize("each", [6000, 3300])
def test_over_its_size_it_loses_detail_but_not_the_culprit(tmp_path, monkeypatch, each):
    monkeypatch.setattr(archive, "RANKS_BYTES", 80 * each)
    incident = enlarged("gloo_loader", 80, 33)
    kept = saved(tmp_path, incident)
    assert kept.trimmed
    assert kept.ranks[33] == incident.ranks[33]
    assert sum(len(incident_file.to_json(r)) for r in kept.ranks if r.rank != 33) <= 80 * each
    assert diagnose(kept.snapshot) == incident.verdict


def test_the_hottest_gpus_keep_their_history(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_HISTORIES", 1)
    incident = enlarged("gloo_uneven_batches", 3, 1)
    first, hot, last = incident.gpus
    hot = replace(hot, history=(replace(hot.history[0], temperature_c=95), *hot.history[1:]))
    gpus = saved(tmp_path, replace(incident, gpus=(first, hot, last))).gpus
    assert gpus[1] == hot
    assert len(gpus[0].history) == len(gpus[2].history) == archive.SHORT_HISTORY_POINTS


def numbers(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.iterdir())


def test_a_run_keeps_the_latest_of_each_kind_and_its_first_ending(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_REPORTS", 2)
    monkeypatch.setattr(archive, "MAX_ENDINGS", 3)
    incident, kept = recorded("gloo_chain"), Archive(tmp_path)
    for number in range(1, 13):
        kept.save(number, replace(incident, action=Action.REPORT))
        if number % 2 == 0:
            kept.save(number, replace(incident, action=Action.RESTART))
    assert numbers(tmp_path) == [2, 10, 11, 12]
    monkeypatch.setattr(archive, "RUN_BYTES", 1)
    kept.save(13, incident)
    assert numbers(tmp_path) == [2, 13]


def test_it_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        saved(tmp_path / "run", recorded("gloo_chain"))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_failed_write_leaves_the_earlier_version_and_no_draft(tmp_path):
    incident = saved(tmp_path, recorded("gloo_chain"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (tmp_path / "incident-1/incident.json").stat().st_size // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            Archive(tmp_path).save(1, replace(incident, attempt=5))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path / "incident-1")) == ["incident.json", "stacks.txt"]
    assert json.loads((tmp_path / "incident-1/incident.json").read_text())["attempt"] == 0


def test_bytes_that_are_not_utf8_are_spelled_out(tmp_path):
    incident = replace(recorded("gloo_chain"), node=os.fsdecode(b"a\xff"))
    assert saved(tmp_path, incident).node == "a\\udcff"


def test_nodes_are_named_only_if_there_are_several():
    ranks = lost_node().ranks
    stacks = console.stacks_text(ranks, (2, 3))
    assert "ranks 2, 3 on far (unreachable)\n  no stack could be read: its node does not" in stacks
    assert " on near" not in console.stacks_text(ranks[:2])
    assert "on near node 1 " in console.stacks_text([replace(r, host="near") for r in ranks])


def excerpt_of(path, line, code):
    where = Where(0, Phase.SCRIPT, str(path), line, "f", code)
    found = excerpts.capture(Verdict(Tier.SILENT, "", sites=(Site((0,), False, where),)))
    return found and (found[0].first, *found[0].lines)


def test_an_excerpt_has_the_lines_around_in_the_files_own_encoding(tmp_path):
    source = "# coding: latin-1\n\nif x:\n\tif é:\n\t\ta()\n\t\tb()\n\t\tc()\n\t\twait()\n\td()\n"
    (tmp_path / "t.py").write_text(source, "latin-1", newline="\r\n")
    lines = ("if é:", "    a()", "    b()", "    c()", "    wait()", "d()")
    assert excerpt_of(tmp_path / "t.py", 8, "wait()") == (4, *lines)


@pytest.mark.parametrize(
    "source",
    [
        'token = "hunter2"',
        'API_KEY: str = "hunter2"',
        'password = (\n    "hunter2"\n)',
        'wandb.login("hunter2")',
        'url = "https://me:hunter2@host/"',
        'client = Client("hunter2hunter2hunter2")',
    ],
)
def test_secrets_near_the_line_are_masked(tmp_path, source):
    (tmp_path / "t.py").write_text(f'name = "resnet50"\n{source}\nwait()\n')
    shown = str(excerpt_of(tmp_path / "t.py", source.count("\n") + 3, "wait()"))
    assert ("hunter2" in shown, "***" in shown, "resnet50" in shown) == (False, True, True)


def test_only_the_python_source_that_the_rank_ran_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "zero.py").symlink_to("/dev/zero")
    (tmp_path / "notes.txt").write_text("wait()\n")
    (tmp_path / "edited.py").write_text("other()\n")
    (tmp_path / "binary.py").write_bytes(b"wait()\n\n\xff\n")
    (tmp_path / "large.py").write_text("wait()\n" + "#" * excerpts.MAX_BYTES)
    for path in (*tmp_path.iterdir(), tmp_path, tmp_path / "gone.py", "nul\0.py", "<string>"):
        assert not excerpt_of(path, 1, "wait()"), path
    (tmp_path / "train").write_text("#!/usr/bin/env python\nwait()\n")
    assert excerpt_of(tmp_path / "train", 2, "wait()")
    assert not excerpt_of(tmp_path / "train", 99, "wait()")


def test_a_source_on_a_dead_mount_is_given_up(monkeypatch):
    revived = threading.Event()
    monkeypatch.setattr(excerpts, "READ_TIMEOUT_S", 0.01)
    monkeypatch.setattr(excerpts, "_source", lambda _: revived.wait() and ["wait()"])
    assert not excerpt_of("/dead/t.py", 1, "wait()")
    revived.set()
