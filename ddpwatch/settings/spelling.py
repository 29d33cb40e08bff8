"""The right name for a misspelt one."""

import difflib
import re
from collections.abc import Iterable


def plain(name: str) -> str:
    """Returns a flag, a variable or a key, without what tells the three apart."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_").removeprefix("ddpwatch_")


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """Returns a question that gives the nearest name, or nothing if none is near."""
    by_plain = {plain(name): name for name in sorted(names, reverse=True)}  # `-` wins over `_`
    word = plain(typed[:100])
    longer = [name for name in by_plain if len(word) > 3 and word in name]
    near = difflib.get_close_matches(word, longer or by_plain, 1, 0 if longer else 0.6)
    return f"did you mean {by_plain[near[0]]}?" if near else ""
