"""One row of the table of known errors."""

import re
from dataclasses import dataclass

from ddpwatch.model import Cause, Retry


@dataclass(frozen=True, slots=True)
class ErrorPattern:
    cause: Cause
    pattern: str  # searched for in `Type: message`
    retry: Retry
    advice: str
    symptom: bool = False  # another rank's failure or stall can cause this error
    general: bool = False  # it says only that something failed, so any other match wins
    often_caught: bool = False  # scripts catch it and try another way, which may fail differently
    within: str = ""  # must be found in the calls that led to the error
    unless: str = ""  # must be found neither there nor in the message

    def matches(self, message: str, calls: str) -> bool:
        """`calls` has a `file:function` line for each frame, then `> file: source` of the raise."""
        return bool(
            re.search(self.pattern, message)
            and re.search(self.within, calls, re.M)
            and not (self.unless and re.search(self.unless, f"{message}\n{calls}", re.M))
        )
