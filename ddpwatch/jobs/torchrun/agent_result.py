"""What torchrun gives to those who call it: its agent's result, and TORCHELASTIC_ERROR_FILE."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure, get_error_handler

from ddpwatch import masking
from ddpwatch.model import Verdict, Worker

VARIABLE = "TORCHELASTIC_ERROR_FILE"


class JobFailed(Exception):
    """Carries the verdict into the error file."""


def success(workers: Sequence[Worker]) -> Any:
    return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(worker.rank for worker in workers))


def failure(
    workers: Sequence[Worker], error_files: Mapping[int, str], verdict: Verdict | None, code: int
) -> Any:
    """`workers`, by local rank, are as they were before the stop. Writes the error file."""
    named = {*verdict.culprits, *verdict.suspects} if verdict else set()
    blamed = [(local, w) for local, w in enumerate(workers) if w.rank in named]
    failed = [(local, w) for local, w in enumerate(workers) if w.exit_code]
    failures = {
        w.rank: ProcessFailure(local, w.pid, w.exit_code or -signal.SIGTERM, error_files[local])
        for local, w in blamed or failed or enumerate(workers)
    }
    recorded = next((f for f in failures.values() if os.path.isfile(f.error_file)), None)
    if recorded is None:
        message = f"{verdict.tier}: {verdict.summary}" if verdict else f"exit code {code}"
        record(JobFailed(masking.redact(message)))
    elif os.environ.get(VARIABLE):  # the script's own, written by @record
        with contextlib.suppress(OSError, ValueError):
            get_error_handler().dump_error_file(recorded.error_file, recorded.exitcode)
    return RunResult(WorkerState.FAILED, failures=failures)


def record(error: Exception) -> None:
    """Writes the error to TORCHELASTIC_ERROR_FILE, if that is set."""
    try:
        raise error  # torch writes the traceback of the exception that is being handled
    except Exception:
        with contextlib.suppress(OSError):
            get_error_handler().record_exception(error)
