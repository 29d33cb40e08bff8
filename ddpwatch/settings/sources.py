"""Which value is in force: a flag's, else a variable's, else that of the nearest file."""

import os
import re
import shlex
import string
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ddpwatch import text
from ddpwatch.model import UsageError
from ddpwatch.settings import files
from ddpwatch.settings.files import SettingsFile
from ddpwatch.settings.options import BY_KEY, TOKEN, Option
from ddpwatch.settings.spelling import did_you_mean
from ddpwatch.settings.values import Settings

_FOR_USERS = {
    *(option.variable for option in BY_KEY.values()),
    files.VARIABLE,
    "DDPWATCH_ATTEMPT",
    "DDPWATCH_TERMINATION_LOG",
}
VARIABLES = _FOR_USERS | {"DDPWATCH_JOB", "DDPWATCH_GUARDED", "DDPWATCH_HELPER"}
# Kubernetes sets these in every pod, for each Service whose name starts with ddpwatch.
_OF_A_SERVICE = re.compile(r".*_(SERVICE_(HOST|PORT).*|PORT_\d+_(TCP|UDP|SCTP).*)")


def load(
    given: Mapping[str, str], environ: Mapping[str, str], unused: Collection[str] = ()
) -> Settings:
    """`given` has the text of each flag. Raises UsageError, and prints nothing.

    `unused` are flags that mean nothing to this command, so that a file's value is passed over.
    """
    found = files.read_all(environ)
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    withheld: dict[Path, list[str]] = {file.path: [] for file in found}
    for key, option in BY_KEY.items():
        try:
            if option.flag in given and option is not TOKEN:
                where = sources[key] = option.flag
                values[option.field] = option.read(given[option.flag])
            elif typed := environ.get(option.variable, "").strip():
                where = sources[key] = option.variable
                values[option.field] = option.read(typed)
            elif option.flag not in unused:
                for file in (file for file in found if key in file.texts):
                    if file.exposure and _needs_trust(option, file.texts[key]):
                        withheld[file.path].append(key)
                        continue
                    where = f"{file.path}: {key}"
                    sources[key] = str(file.path)
                    values[option.field] = _from_file(option, file, environ)
                    break
        except ValueError as error:
            raise UsageError(f"{where}: {error}") from None
    warnings = [
        f"ignoring {', '.join(keys)} in {file.path}, since {file.exposure}"
        for file in found
        if (keys := withheld[file.path])
    ]
    warnings += _unknown_variables(environ)
    return Settings(**values, sources=sources, files=tuple(withheld), warnings=tuple(warnings))


def _needs_trust(option: Option, typed: str) -> bool:
    """A variable in a folder's name would show its value to whoever can list the parent."""
    return option.guarded or (option.is_folder and "$" in typed)


def _from_file(option: Option, file: SettingsFile, environ: Mapping[str, str]) -> object:
    """No shell has read the file's paths, and the job may be started in a folder below it."""
    typed = file.texts[option.key].strip()
    if not typed:
        return option.default
    try:
        os.fsencode(typed if option.is_folder or option.is_list else "")
    except UnicodeError:
        raise ValueError("this locale has no such letters; set LC_ALL=C.UTF-8") from None
    if option.is_folder and "$" in typed:
        try:
            typed = string.Template(typed).substitute({k: v for k, v in environ.items() if v})
        except KeyError as error:
            raise ValueError(f"${error.args[0]} is not set; set it, or write it out") from None
        except ValueError:
            raise ValueError("write a variable as $NAME or ${NAME}, and a dollar as $$") from None
    value = option.read(typed)
    if isinstance(value, Path):
        return file.base / value
    if option.key == "on_incident" and value and file.base != Path():
        program, *arguments = shlex.split(typed)
        if "/" in program and not program.startswith(("/", "~")):
            return shlex.join([str(file.base / program), *arguments])
    return value


def _unknown_variables(environ: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(environ.keys() - VARIABLES):
        ours = re.match(r"ddp_?watch_", name, re.I)
        of_service = _OF_A_SERVICE.fullmatch(name) or f"{name[:-5]}_SERVICE_HOST" in environ
        if ours and environ[name].strip() and not of_service:
            advice = did_you_mean(name[ours.end() :], _FOR_USERS) or "see `ddpwatch --help`"
            yield f"ignoring the unknown variable {text.shorten(name, 60)}; {advice}"
