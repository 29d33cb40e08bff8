"""docs/events.md names every event that the source can emit, and its fields."""

import ast
import re

from tests.harness import ROOT

LEVELS = {"info", "warning", "error"}
NOT_FIELDS = {"lines", "hold", "fields", None}
# These take the name of a verdict's event, and add the level themselves.
REPORTING = re.compile(r"_?report\w*|_end_for")


def words(node):
    """The identifiers that an expression can stand for."""
    if isinstance(node, ast.IfExp):
        return words(node.body) | words(node.orelse)
    if isinstance(node, ast.Constant) and re.fullmatch(r"[a-z_]+", str(node.value)):
        return {node.value} if isinstance(node.value, str) else set()
    return set()


def emitted(source):
    """(event, fields), wherever a name stands before a level. The event is None for a variable."""
    for node in ast.walk(ast.parse(source)):
        yield from ((name, set()) for name in words(node) if name.endswith("_detected"))
        if not isinstance(node, (ast.Call, ast.Tuple)):
            continue
        is_call = isinstance(node, ast.Call)
        items = node.args if is_call else node.elts
        callee = ast.unparse(node.func).rpartition(".")[2] if is_call else ""
        if REPORTING.fullmatch(callee):
            yield from ((name, set()) for item in items for name in words(item) if "_" in name)
        levelled = any(words(item) & LEVELS for item in items[1:3])
        if items and (levelled or callee in ("emit", "once", "Notice")):
            fields = {keyword.arg for keyword in getattr(node, "keywords", ())} - NOT_FIELDS
            for item in items:
                if isinstance(item, ast.Dict):
                    fields = fields.union(*map(words, item.keys))
            yield from ((name, fields) for name in words(items[0]) - LEVELS or [None])


def in_source():
    paths = (ROOT / "ddpwatch").rglob("*.py")
    return [found for path in paths for found in emitted(path.read_text())]


def test_the_search_finds_each_way_to_emit():
    source = """
events.emit("a_b", "error" if code else "info", "message", hold=True, code=1)
Notice("c_d" if hot else "e_f", level, "message", {"rank": 0})
self._end_for(snapshot, "g_h")
"""
    assert dict(emitted(source)) == {
        "a_b": {"code"},
        "c_d": {"rank"},
        "e_f": {"rank"},
        "g_h": set(),
    }


def test_every_event_and_field_is_documented():
    page = (ROOT / "docs/events.md").read_text()
    rows = {
        name: row
        for row in re.findall(r"^\| `.*", page, re.M)
        for name in re.findall(r"`(\w+)`", row.split("|")[1])
    }
    found = in_source()
    assert {"job_started", "stall_detected", "gpu_hot", "hook_failed"} <= dict(found).keys()
    assert {name for name, _ in found if name and name not in rows} == set()
    assert {
        (name, field)
        for name, fields in found
        for field in fields
        if f"`{field}`" not in rows.get(name, page)
    } == set()
