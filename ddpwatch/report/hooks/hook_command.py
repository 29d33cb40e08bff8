"""--on-incident: a command that is given the incident's folder."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ddpwatch import masking, text
from ddpwatch.model import HELPER_ENVIRONMENT, Incident, UsageError

_RUNNER = Path(__file__).with_name("hook_runner.py")
_WITHHELD = ("DDPWATCH_TOKEN", "DDPWATCH_JOB", "PYTHONPATH")


def _environment() -> dict[str, str]:
    """Our environment without the probe, which would report a Python command as a rank."""
    variables = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(e for e in entries if not os.path.exists(f"{e}/_ddpwatch_probe"))
    return {**variables, **({"PYTHONPATH": path} if path else {}), **HELPER_ENVIRONMENT}


class HookCommand:
    flag = "--on-incident"
    limit_s = 30.0

    def __init__(self, command: str) -> None:
        program, *arguments = shlex.split(command)
        program = os.path.expanduser(program)
        if not shutil.which(program):
            raise UsageError(
                f"--on-incident: {masking.redact_command([program])[0]!r} is not a program that can"
                " be run; give its path, or put `python` or `sh` before a script"
            )
        self._runner = subprocess.Popen(
            [sys.executable, "-I", "-S", _RUNNER, str(self.limit_s), program, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(),
            start_new_session=True,
        )

    def run(self, folder: Path, incident: Incident) -> str | None:
        assert self._runner.stdin and self._runner.stdout
        try:
            self._runner.stdin.write(f"{os.fsencode(folder).hex()}\n".encode())
            code, output = json.loads(self._runner.stdout.readline())
        except (OSError, ValueError):
            return "the process that runs it has been killed"
        if code is None:
            return f"still running after {text.duration(self.limit_s)}, so it was killed"
        if code == 0:
            return None
        ending = f"exit code {code}" if code > 0 else f"signal {-code}"
        detail = text.shorten(masking.redact(text.last_line(output)), 300)
        return f"{ending}: {detail}" if detail else ending

    def close(self) -> None:
        """Closing its stdin makes the runner kill a command that is still running."""
        assert self._runner.stdin
        self._runner.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._runner.wait(3)
