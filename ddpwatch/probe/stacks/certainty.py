"""Tells whether the script's own text makes an error certain, so that no restart can avoid it."""

from __future__ import annotations

import ast
import re
from types import FrameType
from typing import Any

from . import source

_UNDEFINED = re.compile(r"name '(\w+)' is not defined")
_WRONG_CALL = re.compile(
    r"\(\) (got an unexpected keyword argument|got multiple values for|missing \d+ required"
    r"|takes .* positional arguments? but)"
)
_NO_SUCH_MEMBER = re.compile(r"module '[\w.]+' has no attribute")
_OURS = re.compile(r"ddpwatch\.resum(e|able)\b")
_SAME_IN_EACH_ATTEMPT = re.compile(r"rank|main|master|^len$", re.I)
_DIFFERS_BY_ATTEMPT = re.compile(r"attempt|restart|environ", re.I)


def _is_bound(name: str, tree: Any) -> bool:
    """Says whether any line of the file could give the name a value."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in ("exec", "globals"):
            return True
        is_stored = isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
        bound = getattr(node, "asname", None) or getattr(node, "name", None) or ""
        is_global = isinstance(node, ast.Global) and name in node.names
        if is_global or bound.partition(".")[0] in (name, "*"):
            return True
        if is_stored and node.id == name and not _is_local(node, tree):  # type: ignore[attr-defined]
            return True
    return False


def _is_local(name: Any, tree: Any) -> bool:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return any(each.lineno <= name.lineno <= (each.end_lineno or 0) for each in functions)


def _may_be_avoided(frame: FrameType, line: int) -> bool:
    """Says whether the line is under a condition that may differ in the next attempt."""
    around = source.statements_around(frame, line)
    if around is None:
        return True
    for node, _ in around:
        parts = ast.walk(node.test) if isinstance(node, (ast.If, ast.While)) else ()
        for part in parts:
            is_call = isinstance(part, ast.Call)
            named = part.func if isinstance(part, ast.Call) else part
            name = str(getattr(named, "attr", getattr(named, "id", "")))
            if _DIFFERS_BY_ATTEMPT.search(name) or (
                is_call and not _SAME_IN_EACH_ATTEMPT.search(name)
            ):
                return True
    return False


def _unpacks_arguments(tree: Any, line: int) -> bool:
    calls = (n for n in ast.walk(tree) if isinstance(n, ast.Call))
    return any(
        any(isinstance(each, ast.Starred) for each in call.args)
        or any(keyword.arg is None for keyword in call.keywords)
        for call in calls
        if call.lineno <= line <= (call.end_lineno or 0)
    )


def is_certain(error: BaseException, places: list[tuple[FrameType, int]]) -> bool:
    """`places` begins with the raise. An error in the handling of another one is never certain."""
    if error.__context__ is not None or not places or not error.args:
        return False
    kind = type(error)
    message = str(error.args[0])
    own = [(frame, line) for frame, line in places if source.is_scripts(frame)]
    if kind is TypeError and _OURS.match(message):
        return True
    if not own or any(_may_be_avoided(*place) for place in own):
        return False
    frame, line = places[0]
    tree = source.tree_of(frame.f_code.co_filename) if source.is_scripts(frame) else None
    if issubclass(kind, SyntaxError):
        return str(getattr(error, "filename", "")).endswith(".py")
    if kind is AttributeError:  # a module's own __getattr__ may have raised it
        return bool(_NO_SUCH_MEMBER.match(message))
    if tree is None:
        return False
    if kind is NameError and (undefined := _UNDEFINED.match(message)):
        return not _is_bound(undefined[1], tree)
    return (
        kind is TypeError
        and bool(_WRONG_CALL.search(message))
        and not _unpacks_arguments(tree, line)
    )
