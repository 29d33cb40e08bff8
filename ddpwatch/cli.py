"""The command line. Each command is run by the module of its name in commands/."""

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

from ddpwatch import __version__, settings, text
from ddpwatch.model import Exit, UsageError

_ALL = [option.flag for option in settings.OPTIONS]
_NOTE = "Each option is also a variable, such as DDPWATCH_HANG_TIMEOUT. T is 90, 90s, 5m or 1h30m."


@dataclass(frozen=True)
class Command:
    help: str
    example: str
    operand: str = ""
    takes: str = "no argument"
    options: Collection[str] = ()  # shown in its help; it accepts all the others too
    json: bool = False
    optional: bool = False  # whether the operand may be left out


COMMANDS = {
    "torchrun": Command("watch a torchrun job", "--nproc-per-node 8 train.py"),
    "run": Command("watch any launcher or script", "-- python train.py", options=_ALL),
    "install-probe": Command("put the probe in DIR, for a sidecar", "/probe", "DIR", "one folder"),
    "sidecar": Command("watch a trainer with PYTHONPATH=DIR", "/probe", "DIR", "one folder", _ALL),
    "top": Command("follow the live run", "--dir runs", takes="only --dir DIR", options=["--dir"]),
    "status": Command("show a run", "--json", "[RUN]", "one run", ["--dir"], True, optional=True),
    "runs": Command("list past and live runs", "--json", options=["--dir"], json=True),
    "explain": Command(
        "diagnose saved evidence again, or list a folder's incidents",
        "ddpwatch-runs",
        "[RUN|INCIDENT]",
        "one run, one incident's folder, its incident.json, or a --dir",
        ["--dir"],
        json=True,
        optional=True,
    ),
    "dump": Command("show the stacks of an unwatched job", "4242", "PID", "the pid of a rank"),
    "snooze": Command("pause the live run's clocks", "30m", "T", "one duration", ["--dir"]),
    "save": Command("have the live run save a rescue", "--dir runs", options=["--dir"]),
    "doctor": Command("check this machine", "--stress 5m", json=True),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{text.shorten(message, 400)}; see `{self.prog} --help`")

    def add_options(self, shown: Collection[str]) -> None:
        """Their values are kept as text, for settings.load. torchrun's users also type `_`."""
        for option in settings.OPTIONS:
            meaning = option.help if option.flag in shown else argparse.SUPPRESS
            other = "--" + option.flag[2:].replace("-", "_")
            for flag, help in {other: argparse.SUPPRESS, option.flag: meaning}.items():
                self.add_argument(
                    flag, dest=option.flag, action="append", metavar=option.metavar, help=help
                )

    def parse(
        self, words: Sequence[str], given: dict[str, str]
    ) -> tuple[argparse.Namespace, list[str]]:
        """Adds the options to `given`. `rest` in the result is as it was typed."""
        try:
            parsed, unknown = self.parse_known_args(settings.for_argparse(words))
        except argparse.ArgumentError as error:
            flag = error.argument_name
            typed = next((word for word in words if word.startswith(f"{flag}=")), None)
            self.error(f"{typed}: {flag} takes no value" if typed else f"{flag} needs a value")
        for flag in _ALL:
            for value in getattr(parsed, flag) or ():
                settings.add_value(given, flag, value)
        rest = words[len(words) - len(getattr(parsed, "rest", ())) :]
        parsed.rest = list(rest[1:] if rest[:1] == ["--"] else rest)
        return parsed, unknown


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """One for the words up to the command's name, and one for each command."""
    listing = "".join(f"\n  {name:15}{command.help}" for name, command in COMMANDS.items())
    top = _Parser(
        "ddpwatch",
        "ddpwatch [OPTIONS] COMMAND ...",
        f"commands, each with its own --help:{listing}",
        _NOTE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        exit_on_error=False,
    )
    top.add_argument("--version", action="version", version=f"ddpwatch {__version__}")
    top.add_options(_ALL)
    top.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parsers = {}
    for name, command in COMMANDS.items():
        usage = f"%(prog)s [OPTIONS] {'-- COMMAND...' if name == 'run' else command.operand}"
        example = f"example: ddpwatch {name} {command.example}"
        parser = _Parser(
            f"ddpwatch {name}",
            usage,
            command.help,
            example,
            allow_abbrev=False,
            exit_on_error=False,
        )
        parser.add_options(command.options)
        if command.json:
            parser.add_argument("--json", action="store_true", help="print JSON")
        parsers[name] = parser
    parsers["run"].add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parsers["doctor"].add_argument("--stress", metavar="T", help="train on the GPUs for this long")
    return top, parsers


def _operand(name: str, words: Sequence[str]) -> str:
    """Checked here, since argparse's own errors would quote an unknown option's value."""
    command, see = COMMANDS[name], f"see `ddpwatch {name} --help`"
    before = words[: words.index("--")] if "--" in words else words
    if flag := next((word for word in before if word.startswith("-")), None):
        raise UsageError(f"{name} has no option {flag.partition('=')[0]}; {see}")
    operands, wanted = [word for word in words if word != "--"], bool(command.operand)
    if len(operands) > wanted:
        raise UsageError(f"{name} takes {command.takes}, not {operands[-1]!r}; {see}")
    if wanted and not any(operands) and (operands or not command.optional):
        raise UsageError(f"{name} takes {command.takes}, as in `ddpwatch {name} {command.example}`")
    return "".join(operands)


def dispatch(argv: Sequence[str]) -> int:
    top, parsers = _parsers()
    given: dict[str, str] = {}
    arguments, unknown = top.parse(argv, given)
    if unknown:
        top.error(f"unknown option {unknown[0].partition('=')[0]}")
    if not arguments.rest:
        top.error("a command is needed, as in `ddpwatch torchrun train.py`")
    name, *words = arguments.rest
    if name not in COMMANDS:
        raise UsageError(
            f"unknown command {name!r}; to watch another program, write `ddpwatch run -- COMMAND`"
        )
    if not sys.platform.startswith("linux") and name != "explain":
        raise UsageError("ddpwatch reads /proc, so it runs on Linux only")
    module = importlib.import_module(f"ddpwatch.commands.{name.replace('-', '_')}")
    if name == "torchrun":  # torch's own parser reads its words
        return int(module.main(words, given))
    arguments, unknown = parsers[name].parse(words, given)
    arguments.operand = _operand(name, unknown)
    return int(module.main(arguments, settings.load(given, os.environ)))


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
