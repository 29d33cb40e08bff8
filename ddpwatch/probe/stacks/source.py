"""What the source around a blocked thread says: what it waits on, and what would follow."""

from __future__ import annotations

import ast
import dis
import functools
import os
import re
import sys
import warnings
from types import FrameType, FunctionType
from typing import Any, Iterable

from .. import files, frames, torch_api
from . import variables

_PARSED_FILENAME = "<ddpwatch>"
_STANDARD = os.path.dirname(os.__file__)
_CATCH_TIMEOUTS = re.compile(r"\b(BaseException|Exception|RuntimeError|Dist\w*Error)\b")
_EXIT_CALLS = ("exit", "_exit", "abort", "quit")
_CLEANUP_CALL = re.compile(
    r"print|log|info|debug|warn|write$|format|exit|quit|close|finish|flush|clean|destroy|shutdown"
    r"|barrier|time$|rank|is_|empty_cache|collect$"
)
_RETURNS_WORK = re.compile(r"i(send|recv)$")
_RESTING_CALL = re.compile(rf"sleep|wait|pause|join|stop|Event|range|{_CLEANUP_CALL.pattern}")
_TRAINING_CALL = re.compile(r"^(backward|zero_grad|fit)$|(^|_)train")
_COUNTS_TRAINING = re.compile(r"step|epoch|loader", re.I)
_UNKNOWN = object()


def _parse(source: str) -> ast.Module | None:
    warnings.filterwarnings("ignore", module=_PARSED_FILENAME)  # Python has already printed them
    try:
        return ast.parse(source, _PARSED_FILENAME)
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=32)
def tree_of(file: str) -> ast.Module | None:
    source = "".join(files.lines(file))
    return _parse(source) if source else None


def forget() -> None:
    """At a prompt, the user may edit a file and run it again in this process."""
    tree_of.cache_clear()
    files.forget()


def statements_around(frame: FrameType, line: int | None) -> list[tuple[Any, list[Any]]] | None:
    """Yields each statement around the line with its block, from the frame's function inwards."""
    node: Any = tree_of(frame.f_code.co_filename)
    if node is None or line is None:
        return None
    found: list[tuple[Any, list[Any]]] = []
    while True:
        parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        blocks = [getattr(p, name, []) for p in parts for name in ("body", "orelse", "finalbody")]
        inner = [(b, s) for b in blocks for s in b if s.lineno <= line <= s.end_lineno]
        if not inner:
            return found
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            found = []
        found.append((node, inner[0][0]))
        node = inner[0][1]


def _called(nodes: Iterable[Any]) -> list[str]:
    calls = [each.func for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]
    return [str(getattr(call, "attr", getattr(call, "id", ""))) for call in calls]


def _is_ours_or_standard(file: str) -> bool:
    standard = file.startswith((_STANDARD, "<frozen")) and "-packages/" not in file
    return standard or "-packages/torch/" in file or file.startswith(frames.OURS)


def _swallows(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    exits = isinstance(last, ast.Expr) and any(name in _EXIT_CALLS for name in _called([last]))
    if exits or isinstance(last, ast.Raise):
        return False
    return handler.type is None or bool(_CATCH_TIMEOUTS.search(ast.dump(handler.type)))


def catches_timeout(stack: Iterable[FrameType]) -> bool:
    """Says whether the thread would catch a timeout that torch raised now.

    True without the source.
    """
    for frame in stack:
        if _is_ours_or_standard(frame.f_code.co_filename):
            continue
        enclosing = statements_around(frame, frame.f_lineno)
        if enclosing is None:
            return True
        for node, block in enclosing:
            swallows = any(map(_swallows, getattr(node, "handlers", ())))
            suppresses = "suppress" in _called(getattr(node, "items", ()))
            if block is node.body and (swallows or suppresses):
                return True
    return False


def is_own(frame: FrameType) -> bool:
    """Returns the script's, or that of an installed package other than torch."""
    return not _is_ours_or_standard(frame.f_code.co_filename)


def is_scripts(frame: FrameType) -> bool:
    return is_own(frame) and "-packages/" not in frame.f_code.co_filename


def in_loop(places: Iterable[tuple[FrameType, int]]) -> bool:
    """Says whether any of these lines of the script's own code is in the body of a loop."""
    return any(
        isinstance(node, (ast.For, ast.While)) and block is node.body
        for frame, line in places
        if is_scripts(frame)
        for node, block in statements_around(frame, line) or ()
    )


def _later(frame: FrameType) -> list[Any]:
    """Returns the statements that follow the frame's line, in each block around it."""
    line = frame.f_lineno
    return [
        s for _, block in statements_around(frame, line) or () for s in block if s.lineno > line
    ]


def has_more_to_do(stack: Iterable[FrameType]) -> bool:
    """Says whether the script loops, or goes on to call more than logging and cleanup."""
    places = [(frame, frame.f_lineno) for frame in stack if is_scripts(frame)]
    later = [statement for frame, _ in places for statement in _later(frame)]
    return in_loop(places) or not all(map(_CLEANUP_CALL.search, _called(later)))


def _around(frame: FrameType) -> list[Any]:
    """Returns the loops and conditions that lead to the frame's line, or start on it.

    Innermost first.
    """
    line = frame.f_lineno
    enclosing = statements_around(frame, line) or []
    own = [s for _, block in enclosing[-1:] for s in block if s.lineno <= line <= s.end_lineno]
    nodes = [*(node for node, _ in enclosing), *own]
    return [node for node in reversed(nodes) if isinstance(node, (ast.For, ast.While, ast.If))]


def _names(*nodes: Any) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in parts} - {""}


def _jumps_back_over(frame: FrameType) -> bool:
    jumps = (each for each in dis.get_instructions(frame.f_code) if "JUMP" in each.opname)
    return any(jump.argval <= frame.f_lasti < jump.offset for jump in jumps)


def recurs(stack: list[FrameType]) -> bool:
    """Says whether every pass of a loop that counts no training steps comes to this line."""
    tested: set[str] = set()
    own = list(filter(is_own, stack))
    # Code that was typed at a prompt, or given with -c, has no source.
    found = any(tree_of(f.f_code.co_filename) is None and _jumps_back_over(f) for f in own[:1])
    for node in (node for frame in own for node in _around(frame)):
        counted = _names(node.target) if isinstance(node, ast.For) else set()
        header = counted | _names(node.iter if counted else node.test)
        if "batch" in counted or any(map(_COUNTS_TRAINING.search, header)):
            return False
        if isinstance(node, ast.If):
            tested |= header
        elif not found:
            counted |= _names(*(n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)))
            found = tested.isdisjoint(counted)
    return found


def _calls_ahead(frame: FrameType) -> list[str]:
    loops = [node for node in _around(frame) if not isinstance(node, ast.If)]
    return _called([*loops, *_later(frame)])


def trains(stack: Iterable[FrameType]) -> bool:
    """Says whether the script's loops around this line train, or the code that follows it does."""
    for frame in filter(is_scripts, stack):
        for name in _calls_ahead(frame):
            function = frame.f_globals.get(name)
            inner = function.__code__.co_names if type(function) is FunctionType else ()
            if _TRAINING_CALL.search(name) or "backward" in inner:
                return True
    return False


def only_rests(stack: Iterable[FrameType]) -> bool:
    """Says whether all that is left for the script to do is to wait, log and tidy up."""
    calls = (name for frame in filter(is_scripts, stack) for name in _calls_ahead(frame))
    return all(map(_RESTING_CALL.search, calls))


def _value(node: Any, scope: dict[str, Any]) -> Any:
    """Evaluates a name, an attribute or an item, without running any of the script's code."""
    if isinstance(node, ast.Name):
        return scope.get(node.id, _UNKNOWN)
    if isinstance(node, ast.Attribute):
        return frames.fields(_value(node.value, scope)).get(node.attr, _UNKNOWN)
    if isinstance(node, (ast.Subscript, ast.Call)):
        # Whichever item it is, `works[i]` and `works.pop()` are of the kind that the others are.
        inner = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", None)
        holder = _value(inner, scope)
        items = list(holder.values()) if type(holder) is dict else holder
        if type(items) in (list, tuple) and len(set(map(type, items))) == 1:
            return items[0]
    return _UNKNOWN


def value_in(frame: FrameType, node: Any) -> Any:
    """Returns the value of a literal, a name or an attribute in the frame, if it is known."""
    if isinstance(node, ast.Constant):
        return node.value
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return None
    if any(isinstance(part, (ast.Subscript, ast.Call)) for part in ast.walk(node)):
        return None
    value = _value(node, {**frame.f_globals, **variables.of(frame)})
    return None if value is _UNKNOWN else value


def syntax(frame: FrameType) -> Any:
    """Returns the syntax of what the frame is evaluating; before Python 3.11, of its whole line."""
    line = files.line(frame.f_code.co_filename, frame.f_lineno).strip()
    expression = frames.expression(frame)
    return _statement(*([f"({expression})"] if expression else []), line, f"{line} pass")


@functools.lru_cache(maxsize=64)
def _statement(*attempts: str) -> Any:
    tree = next(filter(None, map(_parse, attempts)), None)
    return tree.body[0] if tree and tree.body else None


def loop_conditions(frame: FrameType) -> list[Any]:
    """Returns the tests of the `while` loops around the frame's line, innermost first."""
    around = statements_around(frame, frame.f_lineno) or []
    return [node.test for node, _ in reversed(around) if isinstance(node, ast.While)]


def _receiver(frame: FrameType, expression: str | None, calls: tuple[str, ...]) -> Any:
    """Returns the syntax of the object on which the frame makes one of these calls, if it does."""
    line = expression or files.line(frame.f_code.co_filename, frame.f_lineno).strip()
    tree = _parse(f"({line})") if line.endswith(calls) else None
    call = getattr(tree.body[0], "value", None) if tree else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        return call.func.value
    return None


def awaits_work(frame: FrameType, expression: str | None) -> bool:
    """Says whether the frame is in `wait()`, with no timeout, on a Work of torch.distributed."""
    receiver = _receiver(frame, expression, (".wait()",))
    if receiver is None:
        return False
    if isinstance(receiver, ast.Call) and (
        _RETURNS_WORK.match(_called([receiver])[0])
        or any(keyword.arg == "async_op" for keyword in receiver.keywords)
    ):
        return True
    return torch_api.is_work(_value(receiver, {**frame.f_globals, **variables.of(frame)}))


def awaits_process(frame: FrameType, expression: str | None) -> bool:
    """Says whether the frame waits on a lock or queue that may be shared with another process."""
    if _is_ours_or_standard(frame.f_code.co_filename):
        return False
    receiver = _receiver(frame, expression, (".acquire()", ".get()", ".join()"))
    if receiver is None:
        return False
    value = _value(receiver, {**frame.f_globals, **variables.of(frame)})
    return value is not _UNKNOWN and type(value).__module__ not in ("_thread", "_queue")


def script_line() -> dict[str, Any] | None:
    """Describes the innermost frame of the script's on this thread's stack."""
    own = next(filter(is_scripts, frames.walk(sys._getframe())), None)
    return frames.describe([(own, own.f_lineno)], source=False)[0] if own else None
