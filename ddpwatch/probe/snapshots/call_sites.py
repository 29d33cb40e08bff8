"""What the script's source says about a call of `resumable` or `resume`."""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

from .. import files, frames
from ..stacks import source, variables

_COUNTERS = ("enumerate", "zip", "islice")
_ITERATING = ("FOR_ITER", "GET_ITER", "YIELD_FROM", "SEND")
_MAX_ITEMS = 10_000


def digest(facts: object, length: int = 12) -> str:
    return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:length]


@functools.lru_cache(maxsize=256)
def _line_name(file: str, line: int) -> tuple[str, str, int]:
    """Names a line by its text, so that an edit elsewhere in the file leaves the name as it is."""
    texts = [each.strip() for each in files.lines(file)[:line]]
    if len(texts) < line or not texts:
        return os.path.basename(file), "", line
    return os.path.basename(file), texts[-1], texts.count(texts[-1])


def site(frame: FrameType | None) -> str:
    """Names the call by its own line and those of its callers. With None, only by the script's."""
    callers = frames.walk(frame or sys._getframe())
    stack = [each for each in callers if each is frame or source.is_scripts(each)]
    return digest([_line_name(each.f_code.co_filename, each.f_lineno or 0) for each in stack])


def _summary(value: Any, depth: int = 0) -> object:
    """Returns what tells this value from that of another turn of the loop, in any process."""
    if value is None or isinstance(value, (bool, int, float, str, bytes, range, os.PathLike)):
        return repr(value)
    if depth < 4 and isinstance(value, (list, tuple, dict)):
        items = list(value.items()) if isinstance(value, dict) else value
        return [_summary(item, depth + 1) for item in items[:_MAX_ITEMS]]
    if type(value).__module__ == "numpy" or type(value).__name__ == "Tensor":
        return value.reshape(-1)[:_MAX_ITEMS].tolist()
    return getattr(value, "__qualname__", type(value).__qualname__)


def loop_variables(frame: FrameType) -> str:
    """Digests the variables of the loops around the call, such as the number of a fold."""
    found: list[object] = []
    for each in filter(source.is_scripts, frames.walk(frame)):
        scope = variables.of(each)
        for node, block in source.statements_around(each, each.f_lineno) or ():
            if isinstance(node, (ast.For, ast.While)) and block is node.body:
                counter = node.target if isinstance(node, ast.For) else node.test
                names = (part.id for part in ast.walk(counter) if isinstance(part, ast.Name))
                values = [scope.get(name) for name in names]
                if isinstance(node, ast.While):  # its condition may also hold a deadline
                    values = [value for value in values if type(value) is int]
                found += map(_summary, values)
    return digest(found)


def _name_of(call: Any) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _calls(node: Any, *names: str) -> Iterator[Any]:
    return (n for n in ast.walk(node) if isinstance(n, ast.Call) and _name_of(n) in names)


def _statement(frame: FrameType) -> Any:
    line = frame.f_lineno
    around = source.statements_around(frame, line)
    block = around[-1][1] if around else []
    return next((each for each in block if each.lineno <= line <= each.end_lineno), None)


@functools.lru_cache(maxsize=256)
def _counters_in(statement: Any) -> list[Any]:
    if statement is None or (hasattr(statement, "body") and not isinstance(statement, ast.For)):
        return []
    return list(_calls(getattr(statement, "iter", statement), *_COUNTERS))


def counter_around(frame: FrameType, loop: object) -> str | None:
    """Returns `enumerate`, `zip` or `islice` if the frame is applying that to the loop."""
    for call in _counters_in(_statement(frame)):
        for node in (part for argument in call.args for part in ast.walk(argument)):
            value = source.value_in(frame, node)
            wrapped = value is not None and frames.fields(value).get("iterable")  # as by tqdm
            is_call = isinstance(node, ast.Call) and _name_of(node) == "resumable"
            if is_call or value is loop or wrapped is loop:
                return _name_of(call)
    return None


@functools.lru_cache(maxsize=256)
def _is_iterating(code: CodeType, offset: int) -> bool:
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    before = [each.opname for each in found if each.offset <= offset]
    if code.co_code[offset] == dis.EXTENDED_ARG:
        before.append(found[len(before)].opname)
    return before[-1] in _ITERATING


def is_in_for(frame: FrameType) -> bool:
    """Says whether a `for` loop asks for the items, through any generators that stand between."""
    for each in frames.walk(frame):
        if not _is_iterating(each.f_code, each.f_lasti):
            return False
        if not each.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return True


class CountedLoop(NamedTuple):
    """`for step in range(start, steps)`, where `start` is what `resume` returned."""

    code: CodeType
    variable: str
    offset: int  # as in `range(start + 1, steps + 1)`
    header: int
    body: range  # its lines
    end: int | None  # None if it can't be read from the source


def _number(frame: FrameType, node: Any) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        terms = [_number(frame, node.left), _number(frame, node.right)]
        return None if None in terms else sum(terms)
    value = source.value_in(frame, node)
    return value if type(value) is int else None


def counted_loop(frame: FrameType) -> CountedLoop | None:
    """Finds the loop that counts on from the `resume` which this frame is calling."""
    statement = _statement(frame)
    around = source.statements_around(frame, frame.f_lineno)
    if statement is None or not around:
        return None
    calls = list(_calls(getattr(statement, "iter", statement), "resume"))
    assigned = isinstance(statement, ast.Assign) and statement.value in calls
    names = [getattr(target, "id", None) for target in statement.targets] if assigned else []
    lines = {line for _, line in dis.findlinestarts(frame.f_code)}
    loops = [node for node in ast.walk(around[0][0]) if isinstance(node, ast.For)]
    found = []
    for loop in (each for each in loops if each.lineno >= statement.lineno):
        counts = next(_calls(loop.iter, "range", "trange"), None)
        if counts is None or len(counts.args) != 2 or not isinstance(loop.target, ast.Name):
            continue
        start: Any = counts.args[0]
        offset: Any = 0
        if isinstance(start, ast.BinOp) and isinstance(start.op, ast.Add):
            offset = getattr(start.right, "value", None)
            start = start.left
        follows = start in calls or getattr(start, "id", "") in names
        wrappers = {_name_of(n) for n in ast.walk(loop.iter) if isinstance(n, ast.Call)}
        plain = wrappers <= {"range", "trange", "tqdm", "track", "resume", "len", "int"}
        own_lines = loop.lineno in lines and loop.body[0].lineno > loop.lineno
        if follows and plain and own_lines and type(offset) is int:
            body = range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1)
            end = _number(frame, counts.args[1])
            found.append(CountedLoop(frame.f_code, loop.target.id, offset, loop.lineno, body, end))
    return min(found, key=lambda each: each.header, default=None)
