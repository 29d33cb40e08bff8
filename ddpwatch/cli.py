"""The command line."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ddpwatch import __version__, settings, text
from ddpwatch.model import Exit, UsageError

_USAGE = """\
usage: ddpwatch [OPTIONS] torchrun ARGS...    watch a torchrun job; OPTIONS may stand among ARGS
       ddpwatch [OPTIONS] run -- COMMAND...   watch any other launcher, or a plain script
       ddpwatch install-probe DIR             a trainer with PYTHONPATH=DIR then reports into DIR
       ddpwatch [OPTIONS] sidecar DIR         watch that trainer
       ddpwatch top | status [--json]         how the live run in --dir is doing
       ddpwatch explain INCIDENT [--json]     diagnose saved evidence again
       ddpwatch dump PID                      stacks of a job that was started without ddpwatch
       ddpwatch snooze DURATION               stop a live run's clocks for a while
       ddpwatch doctor [--json] [--stress T]  check this machine

options, each also a variable such as DDPWATCH_HANG_TIMEOUT; T is 90, 90s, 5m, 1h30m or 1.5h:"""
_TOOLS = ("install-probe", "sidecar", "top", "status", "explain", "dump", "snooze", "doctor")
_HELP = ("-h", "--help")


def _help() -> int:
    rows = [(f"{option.flag} {option.metavar}", option.help) for option in settings.OPTIONS]
    rows.append((f"{settings.MAX_RESTARTS} N", "how often to restart after a hang or a crash (0)"))
    print(_USAGE, *(f"  {usage:32}{meaning}" for usage, meaning in rows), sep="\n")
    return Exit.SUCCESS


def _take_options(words: list[str], given: dict[str, str]) -> list[str]:
    """Take options from the front of `words`, up to the first other word."""
    while words and words[0].startswith("-") and words[0] not in ("--", "--version", *_HELP):
        taken = settings.take_option(words, given, also=settings.MAX_RESTARTS)
        if not taken:
            raise UsageError(f"unknown option {words[0].partition('=')[0]}; see `ddpwatch --help`")
        words = words[taken:]
    return words


def _tool(name: str, words: list[str], given: dict[str, str]) -> int:
    arguments = []
    while words:
        taken = settings.take_option(words, given)
        arguments += [] if taken else words[:1]
        words = words[taken or 1 :]
    if name != "doctor" and set(arguments) & set(_HELP):
        return _help()
    module = importlib.import_module(f"ddpwatch.commands.{name.replace('-', '_')}")
    return int(module.main(arguments, settings.load(given, os.environ)))


def dispatch(argv: Sequence[str]) -> int:
    given: dict[str, str] = {}
    words = _take_options(list(argv), given)
    if not words:
        raise UsageError(
            "a command is needed, as in `ddpwatch torchrun train.py`; see `ddpwatch --help`"
        )
    name, *words = words
    if name == "--version":
        print(f"ddpwatch {__version__}")
        return Exit.SUCCESS
    if name in _HELP:
        return _help()
    if not sys.platform.startswith("linux") and name != "explain":
        raise UsageError("ddpwatch reads /proc, so it runs on Linux only")
    if name in _TOOLS:
        return _tool(name, words, given)
    from ddpwatch.commands import watch

    if name == "torchrun":
        restarts = given.pop(settings.MAX_RESTARTS, None)
        return watch.torchrun(
            [f"--max-restarts={restarts}"] * (restarts is not None) + words, given
        )
    if name != "run":
        raise UsageError(
            f"unknown command {name!r}; to watch another program, write `ddpwatch run -- COMMAND`"
        )
    words = _take_options(words, given)
    if words and words[0] in _HELP:
        return _help()
    return watch.run(words[1:] if words[:1] == ["--"] else words, given)


def main() -> NoReturn:
    try:
        code = dispatch(sys.argv[1:])
    except UsageError as error:
        print(f"ddpwatch: {text.printable(text.redact(str(error)))}", file=sys.stderr)
        code = Exit.USAGE
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # Unloading torch takes a second, and a thread abandoned inside it could abort the exit.
    os._exit(code)
