"""The command line. Each command is run by the module of its name in commands/."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

from ddpwatch import __version__, masking, settings, text
from ddpwatch.model import Exit, UsageError
from ddpwatch.settings import flags
from ddpwatch.settings.durations import stray_unit
from ddpwatch.settings.options import MAX_RESTARTS, PASS_EXIT_CODE, RESTART_ARGS
from ddpwatch.settings.spelling import did_you_mean

_ALL = [option.flag for option in settings.OPTIONS]
_NOTE = """\
Each option is also a variable, such as DDPWATCH_HANG_TIMEOUT, and a key in ddpwatch.toml;
`ddpwatch config` shows what is in force. T is 90s, 10min, 1h30m or 01:30:00. The value `off`
takes back what a variable or a file has set, as in --notify=off.

example: ddpwatch --hang-timeout 10min torchrun --nproc-per-node 8 train.py"""


@dataclass(frozen=True)
class Command:
    help: str
    example: str
    operand: str = ""
    takes: str = "no argument"
    options: Collection[str] = ()  # shown in its help; it accepts all the others too
    json: bool = False
    optional: bool = False  # whether the operand may be left out
    unused: Collection[str] = ()  # options that mean nothing to it, though a file may set them
    logs_events: bool = False


COMMANDS = {
    "torchrun": Command(
        "watch a torchrun job",
        "--nproc-per-node 8 --max-restarts 3 --hang-timeout 10min train.py",
        options=_ALL,
        unused=[PASS_EXIT_CODE],
    ),
    "run": Command(
        "watch any launcher or script", "-- python train.py", options=_ALL, logs_events=True
    ),
    "install-probe": Command("put the probe in DIR, for a sidecar", "/probe", "DIR", "one folder"),
    "sidecar": Command(
        "watch a trainer with PYTHONPATH=DIR",
        "/probe",
        "DIR",
        "one folder",
        _ALL,
        unused=[MAX_RESTARTS, PASS_EXIT_CODE, RESTART_ARGS, "--warm-restart"],
        logs_events=True,
    ),
    "top": Command("follow a live run", "large", "[RUN]", "one run", ["--dir"], optional=True),
    "status": Command("show a run", "--json", "[RUN]", "one run", ["--dir"], True, optional=True),
    "runs": Command(
        "list past and live runs", "--since 7d --failed", options=["--dir", "--name"], json=True
    ),
    "nodes": Command("count hardware faults by host", "--json", options=["--dir"], json=True),
    "clean": Command(
        "delete old runs and rescues", "--older-than 14d --yes", options=["--dir", "--rescue"]
    ),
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
    "config": Command("show each setting in force, and where it came from", "--json", json=True),
    "doctor": Command("check this machine", "--stress 5m", json=True),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{text.shorten(message, 400)}; see `{self.prog} --help`")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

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
            parsed, unknown = self.parse_known_args(flags.for_argparse(words))
        except argparse.ArgumentError as error:
            if lone := next((word for word in words if flags.find(f"-{word}")), None):
                self.error(f"write -{lone.partition('=')[0]}, with two hyphens")
            flag = error.argument_name
            typed = next((word for word in words if word.startswith(f"{flag}=")), None)
            self.error(f"{typed}: {flag} takes no value" if typed else f"{flag} needs a value")
        for flag in _ALL:
            for value in getattr(parsed, flag) or ():
                flags.add_value(given, flag, value)
        rest = words[len(words) - len(getattr(parsed, "rest", ())) :]
        parsed.rest = list(rest[1:] if rest[:1] == ["--"] else rest)
        return parsed, unknown


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns a parser for the words up to the command's name, and one for each command."""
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
            argparse.SUPPRESS if name == "torchrun" else usage,  # it follows torch's own help
            "ddpwatch's own options may stand among those:" if name == "torchrun" else command.help,
            example,
            add_help=name != "torchrun",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            exit_on_error=False,
        )
        parser.add_options(set(command.options) - set(command.unused))
        if command.json:
            parser.add_argument("--json", action="store_true", help="print JSON")
        parsers[name] = parser
    parsers["run"].add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parsers["doctor"].add_argument("--stress", metavar="T", help="train on the GPUs for this long")
    runs = parsers["runs"]
    runs.add_argument("--since", metavar="WHEN", help="a date, or an age such as 7d")
    runs.add_argument("--until", metavar="WHEN", help="a date, which is included, or an age")
    runs.add_argument("--failed", action="store_true", help="only those that ended in a fault")
    clean = parsers["clean"]
    clean.add_argument("--older-than", metavar="T", default="30d", help="by default 30d")
    clean.add_argument("--yes", action="store_true", help="delete without asking")
    return top, parsers


def _operand(name: str, words: Sequence[str], own_flags: Collection[str]) -> str:
    """Checked here, since argparse's own errors would quote an unknown option's value."""
    command = COMMANDS[name]
    see = f"see `ddpwatch {name} --help`"
    before = words[: words.index("--")] if "--" in words else words
    if flag := next((word for word in before if word.startswith("-")), None):
        flag = text.shorten(flag.partition("=")[0], 60)
        advice = flags.suggest(flag, own_flags) or see
        raise UsageError(f"{name} has no option {flag}; {advice}")
    operands = [word for word in words if word != "--"]
    wanted = bool(command.operand)
    if command.operand == "T" and any(map(stray_unit, operands)):
        return " ".join(operands)  # as in `snooze 2 hours`
    if len(operands) > wanted:
        advice = stray_unit(operands[-1]) or see
        raise UsageError(f"{name} takes {command.takes}, not {operands[-1]!r}; {advice}")
    if wanted and not any(operands) and (operands or not command.optional):
        raise UsageError(f"{name} takes {command.takes}, as in `ddpwatch {name} {command.example}`")
    return "".join(operands)


def dispatch(argv: Sequence[str]) -> int:
    top, parsers = _parsers()
    given: dict[str, str] = {}
    arguments, unknown = top.parse(argv, given)
    if unknown:
        flag = text.shorten(unknown[0].partition("=")[0], 60)
        advice = flags.suggest(flag, ["--help", "--version"]) or (
            "a command's own options go after its name; see `ddpwatch --help`"
        )
        raise UsageError(f"unknown option {flag}; {advice}")
    if not arguments.rest:
        top.error("a command is needed, as in `ddpwatch torchrun train.py`")
    name, *words = arguments.rest
    if name not in COMMANDS:
        near = did_you_mean(name, COMMANDS)
        advice = (
            flags.stray_word(name)
            or (f"{near} To" if near else "to")
            + " watch another program, write `ddpwatch run -- COMMAND`"
        )
        raise UsageError(f"unknown command {name!r}; {advice}")
    if not sys.platform.startswith("linux") and name != "explain":
        raise UsageError("ddpwatch reads /proc, so it runs on Linux only")
    if name == "torchrun":  # torch's own parser reads its words
        return int(_module(name).main(words, given, parsers[name].format_help))
    arguments, unknown = parsers[name].parse(words, given)
    arguments.operand = _operand(name, unknown, parsers[name].flags)
    arguments.typed_name = given.get("--name")  # a name from a file must not filter `runs`
    loaded = settings.load(given, os.environ, COMMANDS[name].unused)
    if not COMMANDS[name].logs_events:
        for warning in loaded.warnings:
            _say(f"warning: {warning}")
    return int(_module(name).main(arguments, loaded))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"ddpwatch.commands.{name.replace('-', '_')}")


def _say(message: str) -> None:
    print(f"ddpwatch: {text.printable(masking.redact(message))}", file=sys.stderr)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the locale can't show
    try:
        code = dispatch(sys.argv[1:])
    except UsageError as error:
        _say(str(error))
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
