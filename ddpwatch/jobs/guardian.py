"""A small process that ends the job if ddpwatch is killed outright. It runs as a script."""

import contextlib
import os
import signal
import time


def _job_pids(folder: str) -> set[int]:
    """Processes with the job's variable or its probe, their sessions and their descendants."""
    marker = os.fsencode(f"DDPWATCH_JOB={folder}")
    beats = os.path.join(folder, "beats")
    probed = {name.partition(".")[0] for name in os.listdir(beats)} if os.path.isdir(beats) else ()
    found = set()
    relatives = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            relatives[pid] = {int(fields[1]), int(fields[3])}  # parent and session leader
            with open(f"/proc/{pid}/environ", "rb") as file:
                if f"{pid}-{int(fields[19])}" in probed or marker in file.read().split(b"\0"):
                    found.add(pid)
        except (OSError, IndexError):
            continue
    while more := {pid for pid, others in relatives.items() if others & found} - found:
        found |= more
    return found


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def main(folder: str) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)  # a scheduler signals every process
    if os.read(0, 1):
        return  # ddpwatch wrote a byte, so it is exiting normally
    stopped: set[int] = set()
    for pause_s in (0.1, 0):  # a process in the middle of exec shows no environment
        while more := _job_pids(folder) - stopped:
            _send(more, signal.SIGSTOP)
            stopped |= more
        time.sleep(pause_s)
    _send(stopped, signal.SIGKILL)
    import shutil

    for path in (os.path.realpath(f"{folder}/beats"), folder):  # beats may be a symlink
        shutil.rmtree(path, ignore_errors=True)


if __name__ == "__main__":
    main(os.environ["DDPWATCH_GUARDED"])
