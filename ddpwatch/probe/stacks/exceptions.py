"""An exception and its chain, as plain data."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any

from .. import frames
from . import certainty, failed_file, secret_values

MAX_CAUSES = 8


def in_flight(ident: int) -> BaseException | None:
    """Returns the exception that a thread is handling, also in a `finally` or an `__exit__`."""
    found: Any = sys._current_exceptions().get(ident) if sys.version_info >= (3, 10) else None
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error


def raised_in(error: BaseException) -> list[tuple[FrameType, int]]:
    places = []
    entry: TracebackType | None = error.__traceback__
    while entry is not None:
        places.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return places[::-1]


def mark(error: BaseException | None) -> object:
    """Tells an exception from later ones, without keeping it or its frames alive."""
    trace = error.__traceback__ if error is not None else None
    return trace and (id(error), type(error).__name__, trace.tb_lineno)


def _message(error: BaseException, limit: int) -> str:
    try:
        message = secret_values.masked(str(error))
    except Exception:
        message = "(its __str__ failed)"
    if len(message) > limit:  # keep the end too: a relayed traceback names its error there
        message = f"{message[: limit // 2]} … {message[-limit // 2 :]}"
    return frames.text(message, limit + 100)


def _chain(error: BaseException, handled: object) -> list[BaseException]:
    """It and its causes, without the `handled` exception and what led to that."""
    chain = [error]
    for link in chain:
        members = link.exceptions if "ExceptionGroup" in type(link).__name__ else ()  # type: ignore[attr-defined]
        for cause in (link.__cause__, link.__context__, *members):
            past = handled is not None and mark(cause) == handled
            known = any(cause is seen for seen in chain)
            if cause is not None and not past and not known and len(chain) <= MAX_CAUSES:
                chain.append(cause)
    return chain


def _wrapped_has_it(error: BaseException) -> bool:
    """Says whether a wrapper, such as DDP, lacks an attribute that the module inside it has."""
    if type(error) is not AttributeError:
        return False
    name = getattr(error, "name", None) or ""
    inner = getattr(error, "obj", None)
    for wrapper in ("_orig_mod", "module"):
        inner = frames.fields(inner).get("_modules", {}).get(wrapper, inner)
    if inner is getattr(error, "obj", None):
        return False
    own = frames.fields(inner)
    members = (own.get(kind, ()) for kind in ("_modules", "_parameters", "_buffers"))
    return name in own or hasattr(type(inner), name) or any(name in each for each in members)


def failure(error: BaseException, fatal: bool, handled: object = None) -> dict[str, Any]:
    """`handled` is the mark of an exception inside whose handler the script has made progress."""
    chain = _chain(error, handled)
    stack = (frame for link in chain for frame, _ in raised_in(link))
    return {
        "type": frames.text(type(error).__name__),
        "message": _message(error, 4000),
        "frames": frames.describe(raised_in(error), source=True),
        "fatal": fatal,
        "causes": [f"{type(cause).__name__}: {_message(cause, 1000)}" for cause in chain[1:]],
        "certain": fatal and certainty.is_certain(error, raised_in(error)),
        "wrapped_has_it": _wrapped_has_it(error),
        "wraps": error.__cause__ is not None,
        # One that is being handled is described again and again, and the script may yet go on.
        "file": failed_file.describe(chain, stack) if fatal else None,
    }
