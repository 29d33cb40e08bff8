"""Errors in starting processes, and of the loader's workers."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

_UNPICKLABLE = r"Error: (Can't pickle |Can't get local object |cannot pickle ')"
_WORKER = r"DataLoader worker \(pid[^)]*\) "

PATTERNS = (
    ErrorPattern(
        Cause.SCRIPT_MISSING,
        r"^_Error: .*(No module named|Error while finding module)",
        Retry.NEVER,
        "check the module's name and the working directory.",
    ),
    ErrorPattern(
        Cause.MAIN_GUARD_MISSING,
        r"An attempt has been made to start a new process before"
        r"|Lightning attempted to launch new distributed processes with",
        Retry.NO,
        "a spawned process imports the script again, and so runs all of it. Put the script's work"
        ' under `if __name__ == "__main__":`.',
    ),
    ErrorPattern(
        Cause.EXIT_CODE,
        # With an exception in the spawned function, it would be a ProcessRaisedException.
        r"^ProcessExitedException: process \d+ terminated with exit code 1$",
        Retry.MAYBE,
        "a spawned process called exit, or failed as it imported the script again. See its output"
        ' above, and check that the script\'s work is under `if __name__ == "__main__":`.',
        general=True,
    ),
    ErrorPattern(
        Cause.NOT_PICKLABLE,
        _UNPICKLABLE,
        Retry.NO,
        "what a spawned worker is given must be pickled. Define its functions and classes at the"
        " top level of a module, with no lambda, and open files and locks inside the worker.",
        within=r"/multiprocessing/popen_(spawn_posix|forkserver)\.py",
    ),
    ErrorPattern(
        Cause.NOT_PICKLABLE,
        _UNPICKLABLE,
        Retry.NO,
        "pickle can't take this object. Define functions and classes at the top level of a module,"
        " with no lambda, and leave out open files, locks and process groups.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.LOADER_WORKER_DIED,
        _WORKER + "is killed by signal: Killed",
        Retry.MAYBE,
        "a loader worker got SIGKILL, most often from the OOM killer (see dmesg). Use fewer workers"
        " or a lower prefetch_factor, or ask for more memory.",
    ),
    ErrorPattern(
        Cause.LOADER_WORKER_DIED,
        _WORKER + "is killed by signal: (Segmentation|Aborted|Floating|Illegal)",
        Retry.MAYBE,
        "native code crashed in a loader worker: a decoder on a bad sample, or a library that does"
        " not survive a fork. num_workers=0 shows the line; if it then runs, pass"
        ' multiprocessing_context="spawn".',
    ),
    ErrorPattern(
        Cause.LOADER_WORKER_DIED,
        _WORKER + "is killed by signal: (Terminated|Hangup|Interrupt)",
        Retry.MAYBE,
        "something signalled a loader worker: a scheduler, a memory daemon or a user.",
    ),
    ErrorPattern(
        Cause.LOADER_WORKER_DIED,
        r"DataLoader worker \(pid|Pin memory thread exited unexpectedly",
        Retry.MAYBE,
        "a loader worker ended, and torch does not say why. See its output above; num_workers=0"
        ' shows the error itself. Under spawn, the script needs `if __name__ == "__main__":`.',
        general=True,
    ),
    ErrorPattern(
        Cause.LOADER_TIMEOUT,
        r"DataLoader timed out after",
        Retry.MAYBE,
        "no batch came within the loader's `timeout=`. Raise it if the data is only slow. Without"
        " it, ddpwatch shows the line at which a worker is blocked.",
    ),
)
