"""A library's threads and children keep no dead job alive. The script's are never overlooked."""

import textwrap

import pytest

from tests.support.jobs import blame, ended, job, marked, unharmed
from tests.support.trainers import imported_by

CYCLE = "dist.recv(torch.ones(1), 1 - RANK)  # here\n"
LIBRARY = """
import asyncio, concurrent.futures, os, subprocess, threading, time

def upload(*_):
    while not os.path.exists("reported"):
        time.sleep(0.1)

async def upload_later():
    while not os.path.exists("reported"):
        await asyncio.sleep(0.1)

def busy_pool():
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(int).result()
    return pool

def upload_in_background():
    return concurrent.futures.ThreadPoolExecutor(1).submit(upload)

def upload_and_wait():
    done = threading.Event()
    threading.Thread(target=lambda: (upload(), done.set())).start()
    done.wait()

def start_service():
    subprocess.Popen("while :; do sleep 1; done", shell=True)

def start_writer(pause_s):
    loop = f"until [ -e reported ]; do head -c 50000 /dev/zero > log; sleep {pause_s}; done"
    subprocess.Popen(loop, shell=True)

def host(function):
    threading.Thread(target=function, daemon=True).start()
    while True:
        time.sleep(0.1)
"""


@pytest.fixture
def installed(launch):
    """Lines that make a script import `library` from a site-packages."""
    (launch.folder / "site-packages").mkdir()
    (launch.folder / "site-packages/library.py").write_text(LIBRARY)
    return f"import sys; sys.path.append('{launch.folder}/site-packages'); import library\n"


BESIDE = {
    "fsspec": "import fsspec.asyn; fsspec.asyn.get_loop()",
    "tqdm": "import tqdm; bar = tqdm.tqdm(total=9)",
    "a library's pool": "library.upload_in_background()",
    "Lightning's observer": """
        from lightning.fabric.strategies.launchers import subprocess_script
        subprocess_script._launch_process_observer([subprocess.Popen(["sleep", "99"])])
    """,
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_deadlock_beside_a_librarys_thread_is_ended(launch, installed, name):
    source = installed + job(textwrap.dedent(BESIDE[name]) + "\n" + CYCLE)
    run = launch.job(source, ranks=2, modules=imported_by(source))
    assert blame(ended(run, 124))[1] == "wait_cycle"


ACTORS = {
    "the script's pool": """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit(library.upload).add_done_callback(send)
    """,
    "the script's task in a library's pool": """
        library.busy_pool().submit(library.upload).add_done_callback(send)
    """,
    "the script's callback": "library.upload_in_background().add_done_callback(send)",
    "the script's task in fsspec's loop": """
        import asyncio, fsspec.asyn
        task = asyncio.run_coroutine_threadsafe(library.upload_later(), fsspec.asyn.get_loop())
        task.add_done_callback(send)
    """,
    "a thread that waits for a library": """
        threading.Thread(target=lambda: send(library.upload_and_wait())).start()
    """,
}


@pytest.mark.parametrize("name", ACTORS)
def test_what_runs_a_librarys_function_for_the_script_can_act(launch, installed, name):
    start = textwrap.indent(textwrap.dedent(ACTORS[name]), "    ")
    body = f"""
def send(*_):
    dist.send(torch.ones(1), 1)

if RANK == 0:
{start}
{CYCLE}
if RANK == 1:
    dist.send(torch.ones(1), 0)
"""
    run = launch.job(installed + job(body), ranks=2)
    assert run.await_event("stall_detected")["unless"].startswith("rank 0 has a thread")
    (run.folder / "reported").touch()
    unharmed(run)


def test_the_main_thread_of_a_library_that_hosts_the_script_is_not_the_scripts(launch, installed):
    """Ray Train runs the script's function in a thread of its worker."""
    launch.script(job(CYCLE), "function.py")
    worker = installed + "library.host(lambda: __import__('function'))"
    launch.script(f"import sys; sys.path.append('.')\n{worker}", "site-packages/worker.py")
    env = {"MASTER_ADDR": "127.0.0.1", "PYTHONPATH": "site-packages"}
    words = "torchrun", "--standalone", "--nproc-per-node=2", "site-packages/worker.py"
    assert blame(ended(launch.ddpwatch(*words, env=env), 124))[1] == "wait_cycle"


LOADER = """
import threading, torch, tqdm

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 9
    def __getitem__(self, index):
        lock.acquire()  # here

lock = threading.Lock()
lock.acquire()
if __name__ == "__main__":
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
    library.start_service()
    rows = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="METHOD")
    list(tqdm.tqdm(rows))
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_loaders_deadlock_is_proved_beside_a_bar_a_service_and_a_server(
    launch, installed, method
):
    verdict = ended(launch.run(installed + LOADER.replace("METHOD", method)), 124)
    assert blame(verdict) == ("deadlock", "fork_deadlock", [0]) and marked(verdict)


def test_a_librarys_rare_bursts_are_no_work_but_its_steady_writing_is(launch, installed):
    source = installed + job(
        "RANK or library.start_writer(PAUSE_S)\nRANK or library.upload()\ntrain(1)"
    )
    bursts, steady = (
        launch.within(name).job(source.replace("PAUSE_S", pause_s), "--hang-timeout=12", ranks=2)
        for name, pause_s in (("bursts", "10"), ("steady", "0.2"))
    )
    assert blame(ended(bursts, 124)) == ("silent", "holdout_blocked", [0])
    (steady.folder / "reported").touch()
    unharmed(steady)


PREFETCH = """
import queue, types

def prefetch(fails):
    if fails:
        raise OSError("the image is truncated; password: hunter2")
    library.upload()
    loader.queues[0].put(1)

loader = types.SimpleNamespace(queues=[batches := queue.Queue()])
if RANK == 1:
    for fails in FAILING:
        threading.Thread(target=prefetch, args=[fails], name="reader").start()
    batches.get()  # here
train(1)
"""


def test_the_exception_of_a_dead_thread_is_the_cause_of_a_wait_for_it(launch, installed):
    run = launch.job(installed + job(PREFETCH.replace("FAILING", "[True]")), ranks=2)
    verdict = ended(run, 124)
    assert blame(verdict) == ("deadlock", "hidden_exception", [1]) and marked(verdict)
    assert "the thread reader used it, and died of OSError: the image" in verdict["summary"]
    assert "hunter2" not in run.incident_paths()[-1].read_text() + str(run.events())


def test_a_dead_thread_beside_a_slow_one_is_named_and_the_job_is_left_alone(launch, installed):
    source = installed + job(PREFETCH.replace("FAILING", "[True, False]"))
    prelude = "from ddpwatch.diagnose.decide import policy; policy.REPORT_S = 6"
    run = launch.job(source, ranks=2, prelude=prelude)
    assert "died of OSError" in run.await_event("stall_detected")["message"]
    (run.folder / "reported").touch()
    unharmed(run)


def test_an_exit_handler_that_can_never_run_keeps_no_job_alive(launch):
    body = """
        import atexit
        if RANK == 1:
            atexit.register(dist.barrier)
            threading.Thread(target=threading.Event().wait).start()
            sys.exit()
        train(1)
    """
    assert blame(ended(launch.job(job(body), ranks=2), 124)) == ("deadlock", "holdout_ended", [1])


def test_a_heartbeat_thread_keeps_no_rank_alive_that_has_died_of_an_exception(launch):
    body = """
        def beat():
            while not threading.Event().wait(0.5):
                pass

        threading.Thread(target=beat).start()
        if RANK == 1:
            raise ValueError("bad batch")  # here
        train(1)
    """
    verdict = ended(launch.torchrun(job(body)), 124)
    assert blame(verdict) == ("deadlock", "hidden_exception", [1]) and marked(verdict)
