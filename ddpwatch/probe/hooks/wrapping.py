"""Wraps a private function of a library, to hear of its calls."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from .. import interruptions


def note_calls(module: str, name: str, note: Callable[..., None]) -> bool:
    """Call `note` with its arguments before each call. False if it is not defined yet."""
    owner: Any = sys.modules.get(module)
    *classes, name = name.split(".")
    for each in classes:
        owner = getattr(owner, "__dict__", {}).get(each)
    if (function := getattr(owner, "__dict__", {}).get(name)) is None:
        return False

    @functools.wraps(function, updated=())
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            note(*arguments)
        except Exception as error:
            interruptions.pass_on(error)
        return function(*arguments, **keywords)

    replacement: Any = wrapper
    if isinstance(function, type):  # it must still do for isinstance and in annotations
        original: type = function

        class Forwarding(type):
            __call__ = staticmethod(wrapper)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, original)

        replacement = Forwarding(name, (), {})
    setattr(owner, name, replacement)
    return True
