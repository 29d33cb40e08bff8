"""torchrun's arguments, read by torch's own parser, with our options taken from among them."""

import argparse
import os
import re
import shutil
from collections.abc import Callable, Sequence
from typing import NoReturn

from ddpwatch import text
from ddpwatch.model import UsageError
from ddpwatch.settings import flags

AGENT_SINCE = (2, 4)  # before it, torch's agent and rendezvous have other insides


def check_torch(version: str) -> None:
    found = re.match(r"(\d+)\.(\d+)", version)
    if found and (int(found[1]), int(found[2])) < AGENT_SINCE:
        raise UsageError(
            f"`ddpwatch torchrun` needs torch 2.4 or later, and this is {version}; upgrade it, or"
            " write `ddpwatch run -- torchrun ...`"
        )


def _parser(own_help: Callable[[], str]) -> argparse.ArgumentParser:
    try:
        import torch

        check_torch(torch.__version__)
        from torch.distributed.run import get_args_parser
    except ImportError as error:
        raise UsageError(f"torch can't be imported ({error}); install it beside ddpwatch") from None
    for name in [
        name for name, value in os.environ.items() if name.startswith("PET_") and not value
    ]:
        del os.environ[name]  # an empty variable counts as unset
    try:
        parser: argparse.ArgumentParser = get_args_parser()
    except ValueError as error:
        raise UsageError(f"a PET_* variable for a switch must be 0 or 1: {error}") from None

    def fail(message: str) -> NoReturn:
        raise UsageError(f"torchrun: {text.shorten(message, 400)}; see `ddpwatch torchrun --help`")

    parser.prog = "ddpwatch torchrun"
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS...]"
    parser.description = "watch a torchrun job. It takes all of torchrun's own arguments:"
    torch_help = parser.format_help
    parser.format_help = lambda: f"{torch_help()}\n{own_help()}"  # type: ignore[method-assign]
    if "PET_MAX_RESTARTS" not in os.environ:
        parser.set_defaults(max_restarts=None)
    parser.error = fail  # type: ignore[method-assign]
    return parser


def _takes_value(parser: argparse.ArgumentParser, word: str) -> bool:
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    flag, equals, _ = word.partition("=")
    if not flag.startswith("--") and not flags.find(f"-{flag}"):
        return flag in actions and not equals and actions[flag].nargs != 0
    matches = (
        [actions[flag]]
        if flag in actions
        else [a for f, a in actions.items() if f.startswith(flag)]
    )
    if not matches:
        advice = flags.suggest(flag, actions) or "see `ddpwatch torchrun --help`"
        flag = text.shorten(flag, 60)
        raise UsageError(f"{flag} is an option of neither ddpwatch nor torchrun; {advice}")
    return not equals and matches[0].nargs != 0


def parse(
    words: Sequence[str], given: dict[str, str], own_help: Callable[[], str]
) -> argparse.Namespace:
    """Adds our options to `given`. Nothing after the script is looked at.

    `max_restarts` is None unless torchrun's flag or variable gives it.
    """
    parser = _parser(own_help)
    theirs: list[str] = []
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-", "--"):
        taken = flags.take_option(words[index:], given)
        if not taken:
            taken = 1 + _takes_value(parser, words[index])
            theirs += words[index : index + taken]
        index += taken
    index += words[index : index + 1] == ["--"]
    # argparse would refuse a script's argument that is a prefix of two of torchrun's own.
    arguments = parser.parse_args([*theirs, *words[index : index + 1]])
    arguments.training_script_args = list(words[index + 1 :])
    script = arguments.training_script
    if arguments.no_python and not arguments.run_path:
        if not shutil.which(script):
            raise UsageError(
                f"{script!r} is not a program that can be run; check the path and its mode"
            )
    elif not arguments.module and not os.path.exists(script):
        advice = flags.stray_word(script) or "check the path"
        raise UsageError(f"the script {script!r} does not exist; {advice}")
    return arguments
