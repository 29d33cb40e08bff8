"""Real jobs that look deadlocked and are not, and real ones that are. `make hunt` has many more."""

import pytest

from tests.support.jobs import blame, ended, job, marked, unharmed


def test_whoever_could_still_act_is_named_at_once_and_the_job_is_left_alone(launch):
    body = """
        side, once = dist.new_group(), dist.new_group(timeout=timedelta(seconds=5))

        def when_reported(count):
            while not os.path.exists(f"reported-{count}"):
                time.sleep(0.1)

        def late_barrier():
            when_reported(1)
            dist.barrier(side)

        # A thread will make the missing call.
        dist.barrier(side) if RANK == 0 else threading.Thread(target=late_barrier).start()
        train(2)
        # The script catches a timeout, of a call that its peer never makes.
        try:
            if RANK == 0:
                dist.all_reduce(torch.ones(1), group=once)
        except RuntimeError:
            say("gave up")
        train(2)
    """
    run = launch.torchrun(job(body))
    report = run.await_event("stall_detected")
    assert report["unless"].startswith("rank 1 has a thread that may yet act, at train.py:")
    assert report["unless"] in report["message"] and report["culprits"] == []
    (run.folder / "reported-1").touch()
    unharmed(run)
    assert "gave up" in run.stdout


POOL = """
    pool = multiprocessing.Pool(1)
    pool.apply_async(subprocess.call, [["bash", "-c", WAIT]], callback=send)
"""
EXECUTOR = """
    pool = ProcessPoolExecutor(1)
    pool.submit(subprocess.call, ["bash", "-c", WAIT]).add_done_callback(send)
"""
SHARED_LOCK = """
    def take():
        lock.acquire()
        send()

    def release():
        subprocess.call(["bash", "-c", WAIT])
        lock.release()

    lock = multiprocessing.Semaphore(0)
    multiprocessing.Process(target=release).start()
    threading.Thread(target=take).start()
"""
SERVER = """
    server = socketserver.TCPServer(("127.0.0.1", 0), send)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = server.server_address[1]
    subprocess.Popen(["bash", "-c", f"{WAIT}; echo > /dev/tcp/127.0.0.1/{port}"])
"""
JOIN = """
    def join():
        first.join()
        send()

    first = threading.Thread(target=os.system, args=[WAIT])
    first.start()
    threading.Thread(target=join).start()
"""


@pytest.mark.parametrize(
    ("start", "actor"),
    [
        (POOL, "pool"),
        (EXECUTOR, "pool"),
        (SHARED_LOCK, "thread"),
        (SERVER, "thread"),
        (JOIN, "thread"),
    ],
    ids=["pool", "executor", "shared_lock", "server", "join"],
)
def test_a_thread_that_looks_idle_but_waits_for_another_process_can_act(launch, start, actor):
    body = f"""
import multiprocessing, socketserver, subprocess
from concurrent.futures import ProcessPoolExecutor

WAIT = "until [ -e reported ]; do sleep 1; done"

def send(*_):
    dist.send(torch.ones(1), 1)

if RANK == 0:{start}
dist.recv(torch.ones(1), 1 - RANK)
if RANK == 1:
    dist.send(torch.ones(1), 0)
"""
    run = launch.torchrun(job(body))
    assert run.await_event("stall_detected")["unless"].startswith(f"rank 0 has a {actor}")
    (run.folder / "reported").touch()
    unharmed(run)


def test_an_exit_handler_that_waits_its_turn_can_act(launch):
    body = """
        import atexit

        os.mkfifo(f"reported-{RANK}")
        if RANK == 0:
            threading.Thread(target=os.open, args=["reported-0", os.O_RDONLY]).start()
            atexit.register(dist.barrier)
            say("finished")
            sys.exit()
        dist.barrier()
    """
    run = launch.torchrun(job(body))
    assert run.await_event("stall_detected")["unless"] == "rank 0 has an exit handler to run"
    (run.folder / "reported-0").write_text("")
    unharmed(run)


def test_a_deadlock_in_async_work_beside_idle_threads_and_an_old_exception(launch):
    body = """
        import multiprocessing, queue
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        def worker():
            tasks.get()

        def main():
            train(2)
            work = dist.all_reduce(torch.ones(1), group=other if RANK == 2 else None, async_op=True)
            work.wait()  # here

        other, tasks, pool = dist.new_group(), queue.Queue(), ThreadPoolExecutor()
        pool.submit(int).result()
        executor, processes = ProcessPoolExecutor(1), multiprocessing.Pool(1)
        executor.submit(int).result(), processes.apply(int)
        threading.Thread(target=time.sleep, args=[999], daemon=True).start()
        for _ in range(300):
            threading.Thread(target=worker, daemon=True).start()
        try:
            open("no checkpoint") if RANK == 0 else main()
        except FileNotFoundError:
            main()
    """
    verdict = ended(launch.torchrun(job(body), ranks=3), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [2])
    assert marked(verdict)


def test_a_rank_that_wraps_a_lost_connection_is_a_victim(launch):
    body = """
        try:
            if RANK == 1:
                os._exit(7)
            train(1)
        except RuntimeError as error:
            raise ValueError("the step failed") from error
    """
    verdict = ended(launch.torchrun(job(body)), 1)
    assert (*blame(verdict), verdict["waiting"]) == ("crash", "exit_code", [1], [0])


def test_a_hang_in_destroying_a_subgroup_is_restarted(launch):
    body = """
        class Blocks(dict):
            def __delitem__(self, group):
                threading.Event().wait()

        side = dist.new_group()
        if os.environ["DDPWATCH_ATTEMPT"] == "0":
            c10d = dist.distributed_c10d
            c10d._pg_names = Blocks(c10d._pg_names)
        dist.destroy_process_group(side)
    """
    run = launch.torchrun(job(body), "--hang-timeout=3", "--max-restarts=1").finish(0)
    assert [incident["action"] for incident in run.incidents()] == ["restart"]
