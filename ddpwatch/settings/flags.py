"""Our options among a command line's words. Their values are kept as text, for `load`."""

from collections.abc import Iterable, Sequence

from ddpwatch.model import UsageError
from ddpwatch.settings.durations import stray_unit
from ddpwatch.settings.options import MAX_RESTARTS, OPTIONS, RESTART_ARGS, TOKEN, Option
from ddpwatch.settings.spelling import did_you_mean

_BY_FLAG = {option.flag: option for option in OPTIONS}


def find(word: str) -> Option | None:
    """torchrun's users also type `_` for `-`."""
    return _BY_FLAG.get(word.partition("=")[0].replace("_", "-"))


def _with_value(word: str) -> str:
    """A switch may be given alone or as `--flag=0`. This turns the first form into the second."""
    option = find(word)
    return f"{word}=1" if option and option.is_switch and "=" not in word else word


def for_argparse(words: Sequence[str]) -> list[str]:
    """Returns as many words.

    A space keeps the value of --restart-args from being taken for an option.
    """
    return [
        f" {word}" if before.replace("_", "-") == RESTART_ARGS else _with_value(word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def add_value(given: dict[str, str], flag: str, value: str) -> None:
    given[flag] = f"{given[flag]} {value}" if flag == "--log-to" and flag in given else value


def take_option(words: Sequence[str], given: dict[str, str]) -> int:
    """Takes an option of ours from the start of torchrun's words, and counts the words taken."""
    option = find(words[0])
    if option is None or option.flag == MAX_RESTARTS:
        return 0
    flag = option.flag
    _, equals, value = _with_value(words[0]).partition("=")
    if not equals and (len(words) < 2 or (words[1].startswith("--") and flag != RESTART_ARGS)):
        raise UsageError(f"{flag} needs a value; see `ddpwatch --help`")
    add_value(given, flag, value if equals else words[1])
    return 1 if equals else 2


def suggest(flag: str, others: Iterable[str] = ()) -> str:
    """Says what was meant by an unknown flag: one of ours, or of `others`.

    Nothing if none is near.
    """
    if (negated := find(f"--{flag[5:]}")) and flag[:4] == "--no" and negated.may_be_off:
        return f"write {negated.flag}=off"
    if flag == TOKEN.flag:
        return f"any user can read a command line, so set {TOKEN.variable}"
    return did_you_mean(flag, [*_BY_FLAG, *others])


def stray_word(word: str) -> str:
    """Advice, if what stands in the place of a program was meant as part of an option."""
    if word.startswith(("\N{EN DASH}", "\N{EM DASH}")):
        return "it starts with a typographic dash; type two hyphens (--) in its place"
    return stray_unit(word)
