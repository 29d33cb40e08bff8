"""A standalone script that runs --on-incident's command, and kills all that the command started.

It starts before the ranks and is a subreaper, so the command's orphans are never mistaken for the
job's. Each line of stdin is a folder's path in hex, and is answered with a line of JSON.
"""

import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_KEPT_BYTES = 2000
_KILL_WAIT_S = 2.0


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(pid))
        except (OSError, IndexError):
            continue
    return found


def _reap(codes: dict[int, int]) -> bool:
    """Adds the exit codes of ended children to `codes`. True if any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _kill_all() -> None:
    """Signals only direct children, whose pids can't be reused. Orphans then become children."""
    deadline = time.monotonic() + _KILL_WAIT_S
    while _reap({}) and time.monotonic() < deadline:
        for pid in _children():
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                continue
        time.sleep(0.01)


def _run(words: list[str], limit_s: float) -> tuple[int | None, bytes]:
    """Returns the exit code, or None if it was killed; and the end of its output."""
    reader, writer = os.pipe()
    codes: dict[int, int] = {}
    output = b""
    try:
        pid = os.posix_spawnp(
            words[0],
            words,
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, writer, 1),
                (os.POSIX_SPAWN_DUP2, writer, 2),
            ],
            setpgroup=0,  # so that a `kill 0` in the command does not reach us
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        deadline = time.monotonic() + limit_s
        while time.monotonic() < deadline:
            running = _reap(codes)
            ready = select.select([0, reader], [], [], 0.05 if running else 0)[0]
            if reader in ready:
                output = (output + os.read(reader, 1 << 16))[-_KEPT_BYTES:]
            if 0 in ready or not running:  # stdin ends when ddpwatch does
                break
        return codes.get(pid), output
    except OSError as error:
        return 127, str(error.strerror).encode()
    finally:
        _kill_all()
        os.close(reader)
        os.close(writer)


def main(limit_s: float, words: list[str]) -> None:
    # Survive a scheduler's signals. Not with SIG_IGN, which the command would inherit.
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
    for line in sys.stdin:
        import ctypes  # not before it is needed: most runs have no incident
        import json

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        code, output = _run([*words, os.fsdecode(bytes.fromhex(line))], limit_s)
        print(json.dumps([code, output.decode(errors="replace")]), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
