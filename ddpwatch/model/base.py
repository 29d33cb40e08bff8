"""What every record shares: enums that print as their value, and JSON."""

from enum import Enum
from typing import TypeVar

import msgspec

T = TypeVar("T")


class StrEnum(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class UsageError(Exception):
    """Bad input. The message names the cause and the fix, in one line."""


def encode(record: object) -> bytes:
    return msgspec.json.encode(record)


def decode(data: bytes, kind: type[T]) -> T:
    """Parse and check JSON; raises ValueError. Unknown fields are ignored, so records can grow."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
