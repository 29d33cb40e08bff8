"""What tells one job from another: its name, command, user and place in the scheduler."""

import getpass
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddpwatch import masking, text

MAX_WORDS = 200  # the status, which holds them, is written every few seconds
MAX_CHARACTERS = 500
_SCHEDULERS = (
    ("SLURM_JOB_ID", "SLURM_JOB_NAME"),
    ("PBS_JOBID", "PBS_JOBNAME"),
    ("LSB_JOBID", "LSB_JOBNAME"),
)


@dataclass(frozen=True, slots=True)
class JobLabel:
    name: str | None = None  # from --name
    command: tuple[str, ...] | None = None  # with secrets masked
    directory: str | None = None
    user: str | None = None
    job_id: str | None = None  # this and the next are the scheduler's
    job_name: str | None = None
    output: str | None = None  # the file that its stderr goes to, if there is one

    @property
    def title(self) -> str | None:
        return self.name or self.job_name

    @property
    def command_line(self) -> str:
        words = self.command or ()
        return " ".join(word if word == masking.MASK else shlex.quote(word) for word in words)

    def rows(self) -> list[tuple[str, str]]:
        job = self.job_id and self.job_id + (f" ({self.job_name})" if self.job_name else "")
        rows = {"command": self.command_line, "in": self.directory, "output": self.output}
        rows |= {"user": self.user, "job": job}
        return [(label, value) for label, value in rows.items() if value]


def _stored(value: str | None) -> str | None:
    return text.shorten(masking.conceal(text.unicode(value)), MAX_CHARACTERS) if value else None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return str(os.getuid())


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def _output() -> str | None:
    path = os.path.realpath("/proc/self/fd/2")
    return path if os.path.isfile(path) else None


def of_this_job(name: str | None, command: Sequence[str], environ: Mapping[str, str]) -> JobLabel:
    words = [text.shorten(word, MAX_CHARACTERS) for word in masking.redact_command(command)]
    words[MAX_WORDS:] = ["…"] if len(words) > MAX_WORDS else []
    job_id, job_name = next((pair for pair in _SCHEDULERS if pair[0] in environ), _SCHEDULERS[0])
    return JobLabel(
        _stored(name),
        tuple(words),
        _stored(_directory()),
        _stored(_user()),
        _stored(environ.get(job_id)),
        _stored(environ.get(job_name)),
        _stored(_output()),
    )
