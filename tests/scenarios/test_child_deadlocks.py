"""Waits for children that can never answer end on default settings. Their lookalikes do not."""

import os
import re
import signal
import sys
import textwrap

from tests.support.jobs import blame, ended, unharmed

START = """\
import concurrent.futures, multiprocessing, os, signal, subprocess, threading, time
import ddpwatch

CURED = "CURED" in os.environ
CONTEXT = multiprocessing.get_context("spawn" if CURED else "fork")
LOCK = threading.Lock()
LATE_S = 12  # well after a proof would have ended the job

def task(*_):
    with LOCK:
        return 1

def start(target=task, *arguments):
    child = CONTEXT.Process(target=target, args=arguments, daemon=True)
    child.start()
    return child

def fill(results):
    results.put(task())

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    ddpwatch.heartbeat()
    LOCK.acquire()
"""
COPIED = "was forked, and waits at train.py:10 in task on a lock that no thread is left to release"
# The script, the cause, and a pattern for the summary.
HOPELESS = {
    "join": ("start().join()", "fork_deadlock", rf"a child process \(pid \d+\), which {COPIED}"),
    "pool": ("CONTEXT.Pool(3).map(task, [1])", "fork_deadlock", f"a pool's worker .* {COPIED}"),
    "executor": (
        "concurrent.futures.ProcessPoolExecutor(2, CONTEXT).submit(task).result()",
        "fork_deadlock",
        f"a pool's worker .* {COPIED}",
    ),
    "queue": (
        """
        results = CONTEXT.Queue()
        start(fill, results)
        results.get()
        """,
        "fork_deadlock",
        f"a queue, `results`; its child .* {COPIED}",
    ),
    "dead-worker": (
        """
        pool = concurrent.futures.ProcessPoolExecutor(2) if CURED else CONTEXT.Pool(2)
        try:
            list(pool.map(die, [1]))
        except concurrent.futures.BrokenExecutor:
            pass
        """,
        "worker_lost",
        "the worker that took it has died",
    ),
    "dead-producer": (
        """
        import queue
        results = CONTEXT.Queue()
        start(die)
        try:
            results.get(timeout=0.1 if CURED else None)
        except queue.Empty:
            pass
        """,
        "worker_lost",
        r"nobody is left to fill: its child \(pid \d+\) was killed by signal 9",
    ),
}
HEALTHY = {
    "a timeout on the join": "start().join(LATE_S)",
    "a timeout on the pool": "CONTEXT.Pool(1).map_async(task, [1]).wait(LATE_S)",
    "a timer that ends the child": """
        child = start()
        threading.Timer(LATE_S, child.kill).start()
        child.join()
    """,
    "an alarm in the child": """
        start(lambda: (signal.alarm(LATE_S), task())).join()
    """,
    "an alarm in the rank": """
        child = start()
        signal.signal(signal.SIGALRM, lambda *_: child.kill())
        signal.alarm(LATE_S)
        child.join()
    """,
    "a sibling that ends the child": """
        child = start()
        subprocess.Popen(f"sleep {LATE_S}; kill {child.pid}", shell=True)
        child.join()
    """,
    "a daemon that ends the child": """
        child = start()
        subprocess.run(f"(sleep {LATE_S}; kill {child.pid}) &", shell=True)
        child.join()
    """,
    "a lock that another process releases": """
        shared = CONTEXT.Semaphore(0)
        if not os.fork():
            os.fork() or (time.sleep(LATE_S), shared.release())
            os._exit(0)
        start(shared.acquire).join()
    """,
    "a thread in the child that releases the lock": """
        start(lambda: (threading.Timer(LATE_S, LOCK.release).start(), task())).join()
    """,
    "a blocked worker that nobody needs": """
        pool = CONTEXT.Pool(2)
        pool.apply_async(task)
        pool.apply(time.sleep, [LATE_S])
    """,
    "a pool whose tasks come slowly": """
        pool = CONTEXT.Pool(2)  # without a name, its own thread may finalise it and deadlock
        list(pool.imap(bool, map(time.sleep, [LATE_S])))
    """,
    "a pool whose callback is slow": """
        pool = CONTEXT.Pool(2)
        pool.apply_async(abs, [LATE_S], callback=time.sleep).get()
    """,
    "a queue that a daemon fills": """
        results = CONTEXT.Queue()
        def leave():
            if not os.fork():
                time.sleep(LATE_S)
                results.put(1)
                results.close()
                results.join_thread()
            os._exit(0)
        start(leave)
        results.get()
    """,
}


def script(body):
    return START + textwrap.indent(textwrap.dedent(body) + '\nprint("finished")\n', "    ")


def test_a_hopeless_wait_is_ended_and_the_advice_cures_it(launch):
    runs = {name: launch.within(name).run(script(case[0])) for name, case in HOPELESS.items()}
    for name, run in runs.items():
        _, cause, summary = HOPELESS[name]
        verdict = ended(run, 124)
        assert blame(verdict) == ("deadlock", cause, [0]), name
        assert re.search(summary, verdict["summary"])
        assert ("spawn" if cause == "fork_deadlock" else "ProcessPoolExecutor") in verdict["advice"]
        assert verdict["stalled_s"] < 30
        launch.within(name).command(sys.executable, "train.py", env={"CURED": 1}).finish(0)


def test_a_wait_that_anything_could_end_is_left_alone(launch):
    runs = {n: launch.within(n.replace(" ", "-")).run(script(HEALTHY[n])) for n in HEALTHY}
    for name, run in runs.items():
        assert run.process.wait(120) == 0, f"{name}: {run.stderr[-2000:]}"
        unharmed(run, ranks=1, pause_s=9)


def test_a_child_that_waits_for_a_signal_from_outside_is_left_alone(launch):
    body = """
        def serve():
            signal.signal(signal.SIGUSR1, lambda *_: LOCK.release())
            print("serving as", os.getpid(), flush=True)
            task()
        start(serve).join()
    """
    run = launch.run(script(body))
    pid = int(run.await_output(r"serving as (\d+)")[1])
    run.await_event("stall_detected")
    assert "may be woken by a signal" in run.verdict["unless"]
    os.kill(pid, signal.SIGUSR1)
    unharmed(run, ranks=1, pause_s=9)


LOADER = """
    import os, sys, torch, ddpwatch

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 6
        def __getitem__(self, index):
            if index == 3:
                torch.set_num_threads(1 if "CURED" in os.environ else 2)
                torch.ones(1000, 1000).exp()  # here
            return torch.ones(1)

    torch.set_num_threads(2)
    torch.ones(1000, 1000).exp()
    try:
        timeout = int(os.environ.get("TIMEOUT", 0))
        for _ in torch.utils.data.DataLoader(Data(), num_workers=2, timeout=timeout):
            ddpwatch.heartbeat()
    except RuntimeError as error:
        assert "timed out" in str(error)
    print("finished")
"""


def test_a_loaders_worker_that_was_forked_after_openmp(launch):
    hung = launch.within("hung").run(LOADER)
    timed = launch.within("timed").run(LOADER, env={"TIMEOUT": 13})
    verdict = ended(hung, 124)
    assert blame(verdict) == ("deadlock", "fork_deadlock", [0])
    assert re.search(r"a loader's worker .* OpenMP .* train.py:10 in", verdict["summary"])
    assert "torch.set_num_threads(1)" in verdict["advice"]
    unharmed(timed, ranks=1, pause_s=9)
    assert "Traceback" not in timed.stderr  # as from a worker that could not send its batch
    launch.within("hung").command(sys.executable, "train.py", env={"CURED": 1}).finish(0)
