"""Masks the values of this process's secret variables, which the watchdog may not have.

A sidecar has another environment, and a script may load a .env file. The patterns are those of
ddpwatch/text.py, which the probe can't import.
"""

from __future__ import annotations

import os
import re

_KEY_KINDS = "api|access|private|auth|account|wandb|secret|license|signing|encryption"
SECRET_VARIABLE = (
    r"[\w.-]{0,64}?(?:token(?!iz|s\b|s_|_id|_len|_type)|secret|passw(?:or)?d|passphrase|credentials?"
    rf"|(?:{_KEY_KINDS})[-_.]?key(?!s\b|word)|authorization|webhook)[\w.-]{{0,64}}"
    r"|\w+_(?:key|pass|pwd)"
)
HARMLESS_VALUE = r"[/~.].*|.{0,7}|[a-z]{0,11}|[A-Z]{0,11}"


def masked(message: str) -> str:
    quoted = [(name, value) for name, value in os.environ.copy().items() if value in message]
    for name, value in sorted(quoted, key=lambda pair: -len(pair[1])):
        is_harmless = re.fullmatch(HARMLESS_VALUE, value, re.S)
        if not is_harmless and re.fullmatch(SECRET_VARIABLE, name, re.I):
            message = message.replace(value, "***")
    return message
