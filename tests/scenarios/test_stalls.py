"""A holdout that stands still, or works without end. test_healthy.py has each one's lookalike."""

import pytest

from tests.support.jobs import IMPATIENT, blame, ended, job, marked

HOLDOUTS = {
    "a hook blocks in backward": (
        ("stuck", "stuck_in_backward"),
        """
        if RANK == 1:
            layer.weight.register_hook(lambda _: threading.Event().wait())  # here
        """,
    ),
    "native code spins in backward with the GIL": (
        ("stuck", "stuck_in_backward"),
        """
        import ctypes
        def spin(_):
            libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(8)
            libc.pthread_spin_init(lock, 0)
            libc.pthread_spin_lock(lock)
            libc.pthread_spin_lock(lock)  # here
        if RANK == 1:
            layer.weight.register_hook(spin)
        """,
    ),
    "a hook polls in backward": (
        ("stuck", "stuck_in_backward"),
        """
        def poll(_):
            while True: time.sleep(0.1)  # here
        if RANK == 1:
            layer.weight.register_hook(poll)
        """,
    ),
    "a step hook blocks": (
        ("stuck", "stuck_in_optimizer"),
        """
        if RANK == 1:
            optimizer.register_step_pre_hook(lambda *_: time.sleep(999))  # here
        """,
    ),
    "one of two loader workers blocks": (
        ("silent", "loader_blocked"),
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 99
            def __getitem__(self, index):
                if RANK == 1 and index == 5:
                    os.read(os.pipe()[0], 1)  # here
                return index
        for _ in torch.utils.data.DataLoader(Data(), num_workers=2):
            train(1)
        """,
    ),
    "a rank is frozen": (
        ("silent", "rank_frozen"),
        """
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGSTOP)  # here
        """,
    ),
    "it polls, beside a chatty metrics thread": (
        ("silent", "holdout_blocked"),
        """
        def chat():
            with open(f"metrics-{RANK}", "w") as log:
                while True:
                    print("loss 0.5", time.time(), file=log, flush=True)
                    time.sleep(0.05)
        threading.Thread(target=chat, daemon=True).start()
        while RANK == 1 and not os.path.exists("never"): time.sleep(0.01)  # here
        """,
    ),
    "it waits on a dead server, while a side group keeps talking": (
        ("silent", "holdout_blocked"),
        """
        import socket
        side = dist.new_group()
        def talk():
            while True:
                dist.all_reduce(torch.ones(1), group=side)
                time.sleep(0.2)
        threading.Thread(target=talk, daemon=True).start()
        server = socket.create_server(("127.0.0.1", 0))
        if RANK == 1:
            socket.create_connection(server.getsockname()).recv(1)  # here
        """,
    ),
    "it never sends what a waiter spins for": (
        ("silent", "holdout_blocked"),
        """
        if RANK == 1:
            time.sleep(999)  # here
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            pass
        """,
    ),
}


@pytest.mark.parametrize("name", HOLDOUTS)
def test_the_holdout_is_named(launch, name):
    kind, body = HOLDOUTS[name]
    verdict = ended(launch.torchrun(job(body.rstrip(" ") + "        train(2)"), *IMPATIENT), 124)
    assert blame(verdict) == (*kind, [1])
    assert verdict["waiting"] == [0]
    assert marked(verdict)


def test_edges_are_followed_across_groups_to_the_root(launch):
    body = """
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        if RANK == 2:
            time.sleep(999)  # here
        dist.barrier(second if RANK else first)
    """
    verdict = ended(launch.torchrun(job(body), *IMPATIENT, ranks=3), 124)
    assert (verdict["culprits"], verdict["waiting"]) == ([2], [0, 1])
    assert marked(verdict)


def test_a_rank_that_never_reaches_init(launch):
    script = """
        import os, time
        if os.environ["RANK"] == "1":
            time.sleep(999)  # here
        import torch.distributed as dist
        dist.init_process_group("gloo")
    """
    verdict = ended(launch.torchrun(script, *IMPATIENT), 124)
    assert blame(verdict) == ("silent", "startup_blocked", [1])
    assert marked(verdict)


def test_torchs_timeout_fires_and_the_saved_verdict_explains_it(launch):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=14))
        if RANK == 1:
            time.sleep(999)
        dist.barrier(group)
    """
    run = launch.torchrun(job(body))
    assert blame(ended(run, 124)) == ("silent", "holdout_blocked", [1])
    assert "Timed out" in run.stderr
    assert len(run.incidents()) == 1


def test_an_endless_loop_is_ended_only_by_max_stall(launch):
    script = """
        import ddpwatch
        ddpwatch.heartbeat()
        while True: pass  # here
    """
    verdict = ended(launch.run(script, "--hang-timeout=1", "--max-stall=5"), 124)
    assert blame(verdict) == ("working", "holdout_working", [0])
    assert verdict["stalled_s"] >= 5
    assert marked(verdict)


def test_a_hang_at_exit_is_never_retrained(launch):
    body = """
        if RANK == 0:
            threading.Thread(target=lambda: time.sleep(999)).start()  # here
    """
    run = launch.torchrun(job(body), *IMPATIENT, "--max-restarts=3")
    verdict = ended(run, 123)
    assert blame(verdict) == ("silent", "exit_hang", [0])
    assert marked(verdict)
    assert len(run.events("job_started")) == 1


def test_on_hang_report_leaves_the_job_alone_and_sees_it_recover(launch):
    script = "import ddpwatch, time; input(); ddpwatch.heartbeat(); input()"
    run = launch.run(script, "--on-hang=report", "--hang-timeout=1")
    assert run.await_event("hang_detected")["action"] == "report"
    run.type("\n")
    run.await_event("stall_cleared")
    run.type("\n")
    assert {incident["action"] for incident in run.finish(0).incidents()} == {"report"}
