"""Constructed events, and a log to emit them into."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from ddpwatch.model import (
    SCHEMA,
    Action,
    Cause,
    Event,
    EventName,
    Incident,
    Phase,
    RunIdentity,
    Tier,
    Verdict,
    VerdictEvent,
    Where,
)
from ddpwatch.report.events.log import EventLog
from tests.support.harness import ROOT


def event_log(folder, settings, run_id="run"):
    return EventLog(folder, RunIdentity(run_id, "host"), settings)


def event(name, message="", **fields):
    return Event(EventName(name), message, fields)


def listen(log):
    """A list that gets each event from now on, with the keys of its JSON."""
    seen = []
    log.listeners.append(
        lambda e, _: seen.append({"event": e.name, "message": e.message, **e.fields})
    )
    return seen


def verdict_event(
    name, action, tier="silent", culprits=(1,), file="/job/train.py", words="…", advice=""
):
    where = (Where(1, Phase.SCRIPT, file, 7, "main"),)
    verdict = Verdict(Tier(tier), Cause("why"), culprits, where=where, summary=words, advice=advice)
    incident = Incident(SCHEMA, 0, Action(action), verdict, ())
    return VerdictEvent(
        EventName(name), f"{tier}: {words}", incident=incident, folder=Path("incident-1")
    )


def fields_in(source):
    """The fields that some source gives each event. The name is None where it is a variable."""
    found, literals = defaultdict(set), {}
    for node in sorted(ast.walk(ast.parse(source)), key=lambda n: getattr(n, "lineno", 0)):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            literals[ast.unparse(node.targets[0])] = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Event") and node.args:
            given = [literals.get(ast.unparse(arg), arg) for arg in node.args[2:3]]
            dicts = [d for arg in given for d in ast.walk(arg) if isinstance(d, ast.Dict)]
            for name in re.findall(r"EventName\.(\w+)", ast.unparse(node.args[0])) or [""]:
                found[name.lower() or None] |= {k.value for d in dicts for k in d.keys if k}
    return found


def fields_in_source():
    return fields_in("\n".join(path.read_text() for path in (ROOT / "ddpwatch").rglob("*.py")))
