"""Notes that a process has set an alarm, which /proc does not show."""

from __future__ import annotations

import signal
from typing import Any, Callable


class _Noting:
    """Stands in for a builtin of `signal`. Unlike a function, it does not bind as a method."""

    def __init__(self, name: str, note: Callable[[], None]) -> None:
        self.__wrapped__ = getattr(signal, name)
        self._note = note
        self.__name__ = self.__qualname__ = name
        self.__module__ = "signal"
        self.__doc__ = self.__wrapped__.__doc__

    def __call__(self, *arguments: Any) -> Any:
        self._note()
        return self.__wrapped__(*arguments)

    def __reduce__(self) -> str:
        return self.__name__


def note_alarms(note: Callable[[], None]) -> None:
    for name in ("alarm", "setitimer"):
        setattr(signal, name, _Noting(name, note))
