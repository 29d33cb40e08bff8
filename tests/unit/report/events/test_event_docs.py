"""The docs name every event, with its level and its fields, and every cause."""

import re

from ddpwatch.model import Cause, EventName
from tests.support.events import fields_in, fields_in_source
from tests.support.harness import ROOT


def test_the_search_finds_the_fields_of_each_event():
    source = """
events.emit(Event(EventName.JOB_STARTED, "message", {"code": 1}), hold=True)
fields = {"rank": 0}
Event(EventName.GPU_HOT if hot else EventName.GPU_FAULT, "message", fields)
"""
    assert fields_in(source) == {
        "job_started": {"code"},
        "gpu_hot": {"rank"},
        "gpu_fault": {"rank"},
    }


def test_every_event_and_field_is_documented():
    page = (ROOT / "docs/events.md").read_text()
    rows = {
        name: row
        for row in re.findall(r"^\| `.*", page, re.M)
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    assert [name for name in EventName if name.level not in rows.get(name, "")] == []
    found = fields_in_source()
    assert {"job_started", "job_summary", "gpu_hot", "hook_failed", None} <= found.keys()
    assert {
        (name, field)
        for name, fields in found.items()
        for field in fields
        if f"`{field}`" not in rows.get(name, page)
    } == set()


def test_every_cause_is_documented():
    page = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [cause for cause in Cause if f"`{cause}`" not in page] == []
