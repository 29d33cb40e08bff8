"""A rank is told what it waits for, and following the advice cures the script.

In each script, `CURED` takes the advice. Those without torch run side by side.
"""

import re
import sys
import textwrap

import pytest

from tests.support.jobs import blame, ended

START = """\
import fcntl, getpass, multiprocessing, os, queue, signal, socket
import subprocess, sys, threading, time
import ddpwatch

CURED = "CURED" in os.environ
FORK = multiprocessing.get_context("fork")
ddpwatch.heartbeat()
"""
# The script, a pattern for the summary, and words of the advice.
WAITS = {
    "a prompt": (
        """
        question = os.environ.get("QUESTION")
        key = os.environ["CURED"] if CURED else input(question)
        """,
        r'standard input, at the prompt "log in at https://\*\*\*@localhost/\?"',
        "a variable",
    ),
    "a password": (
        """
        key = os.environ["CURED"] if CURED else getpass.getpass("key: ")
        """,
        'standard input, at the prompt "key:"',
        "a variable",
    ),
    "a FIFO": (
        """
        open("shard", "w").close() if CURED else os.mkfifo("shard")
        open(os.path.join(".", "shard")).read()
        """,
        r"a FIFO, /\S+/shard, on the mount /\S* \(\w+",
        "a plain file",
    ),
    "a file that does not open": (
        """
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        for name in ("remote", "local"):
            open(name, "w").close()
        leased = open("remote")  # the lease blocks a writer's open, as a dead server would
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        open("local" if CURED else "remote", "a")
        """,
        r"a file, /\S+/remote, on the mount /",
        "a local disk",
    ),
    "a file lock": (
        """
        first = open("cache.lock", "w")
        fcntl.flock(first, fcntl.LOCK_EX)
        if CURED:
            first.close()
        fcntl.flock(open("cache.lock"), fcntl.LOCK_EX)
        """,
        r"a file lock, /\S+/cache.lock, on the mount .*, held by rank 0",
        "release it",
    ),
    "a lock file": (
        """
        import filelock
        open("build.lock", "w").write(f"{os.getppid()}\\n{socket.gethostname()}\\n")
        if CURED:
            os.unlink("build.lock")
        filelock.SoftFileLock("build.lock").acquire(poll_interval=30)
        """,
        r"a file lock, /\S+/build.lock, on the mount",
        "delete it",
    ),
    "a marker": (
        """
        marker = "ready"
        if CURED:
            open(marker, "w").close()
        while not os.path.exists(marker):
            time.sleep(0.1)
        """,
        r"a file to appear, /\S+/ready, on the mount",
        "whoever writes it",
    ),
    "a server": (
        """
        import contextlib, urllib.request
        server = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        with contextlib.suppress(TimeoutError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                url, timeout=0.1 if CURED else None
            )
        """,
        r"the other end of a socket, 127.0.0.1:\d+$",
        "timeout",
    ),
    "a client": (
        """
        server = socket.create_server(("127.0.0.1", 0))
        client = CURED and socket.create_connection(server.getsockname())
        server.accept()
        """,
        r"a client to connect to 127.0.0.1:\d+",
        "start the client",
    ),
    "a lock": (
        """
        guard = threading.RLock() if CURED else threading.Lock()
        with guard:
            with guard:
                pass
        """,
        "a lock, `guard`",
        "RLock",
    ),
    "a queue": (
        """
        batches = queue.Queue()
        threading.Thread(target=lambda: CURED and batches.put(None)).start()
        batches.get()
        """,
        "an item from a queue, `batches`",
        "end marker",
    ),
    "a child whose output is unread": (
        """
        child = subprocess.Popen(["head", "-c", "999999", "/dev/zero"], stdout=subprocess.PIPE)
        child.communicate() if CURED else child.wait()
        """,
        r"a child process \(pid \d+, head\), which waits for its output to be read",
        "communicate()",
    ),
    "a child whose queue is unread": (
        """
        results = FORK.Queue()
        child = FORK.Process(target=results.put, args=[bytes(999_999)])
        child.start()
        if CURED:
            results.get()
        child.join()
        """,
        "has finished, but waits for its queue to be emptied",
        "Empty the queue",
    ),
    "one of a pool's workers": (
        """
        def fetch(number):
            near, far = socket.socketpair()
            near.settimeout(0.1 if CURED else None)
            try:
                return number and near.recv(1)
            except TimeoutError:
                return None
        FORK.Pool(3).map(fetch, [0, 1, 0], 1)
        """,
        r"a pool's worker \(pid \d+\), which waits at train.py:13 in fetch for the other end of a",
        "timeout",
    ),
}
SECRET = {"QUESTION": "log in at https://me:hunter2@localhost/? "}


def script(body):
    return START + textwrap.dedent(body)


@pytest.mark.parametrize("names", [list(WAITS)[:7], list(WAITS)[7:]], ids=["files", "others"])
def test_the_wait_is_named_and_the_advice_cures_it(launch, names):
    own = {name: launch.within(name.replace(" ", "-")) for name in names}
    # With no terminal, getpass reads standard input.
    options = {"env": SECRET, "start_new_session": True}
    runs = {n: own[n].run(script(WAITS[n][0]), "--hang-timeout=5", **options) for n in names}
    for name, run in runs.items():
        _, summary, advice = WAITS[name]
        verdict = ended(run, 124)
        assert blame(verdict) == ("silent", "holdout_blocked", [0]), name
        assert re.search(summary, verdict["summary"])
        assert advice in verdict["advice"]
        saved = [path for path in run.folder.glob("ddpwatch-runs/**/*") if path.is_file()]
        assert saved and not any(b"hunter2" in path.read_bytes() for path in saved)
        assert "hunter2" not in run.stderr
        cured = own[name].within("cured")
        cured.command(sys.executable, own[name].folder / "train.py", env={"CURED": 1}).finish(0)


def test_a_loop_over_an_empty_loader(launch):
    body = """
        import torch
        data = torch.utils.data.TensorDataset(torch.ones(3, 2))
        loader = torch.utils.data.DataLoader(data, batch_size=4, drop_last=not CURED)
        ddpwatch.heartbeat()
        step = 0
        while step < 5:
            for batch in loader:
                step += 1
    """
    verdict = ended(launch.run(script(body), "--max-stall=7"), 124)
    assert blame(verdict) == ("working", "loader_empty", [0])
    assert "yields no batch (batch_size=4, drop_last=True)" in verdict["summary"]
    assert "drop_last=False" in verdict["advice"]
    launch.command(sys.executable, "train.py", env={"CURED": 1}).finish(0)
