"""Jobs that only look hung. Each pause outlasts the limit that the job runs under."""

import os
import signal
import socket
import threading
import time

import psutil
import pytest

from tests.support.harness import wait_for
from tests.support.jobs import job, unharmed

TIGHT = ("--hang-timeout", "3")


@pytest.fixture
def slow_server():
    """Serves 200 bytes every 0.1 s for 6 s to its one client."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as client:
                for _ in range(60):
                    client.sendall(b"x" * 200)
                    time.sleep(0.1)

        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]


def test_rank_0_keeps_the_others_waiting_for_good_reasons(launch, slow_server):
    body = f"""
        import socket
        from concurrent.futures import ThreadPoolExecutor

        def checkpoint():
            with open("checkpoint", "wb") as file:
                for _ in range(6):
                    torch.save(layer.state_dict(), file)
                    file.flush()
                    time.sleep(1)

        def download():
            with socket.create_connection(("127.0.0.1", {slow_server})) as link:
                while link.recv(4096):
                    pass

        def preprocess_in_a_child():
            busy = "import time\\nend = time.time() + 6\\nwhile time.time() < end: pass"
            subprocess.run([sys.executable, "-c", busy], check=True)

        def preprocess_in_a_thread():
            ThreadPoolExecutor().submit(compute, 6).result()

        def slow_hook_in_backward():
            weight = torch.ones(1, requires_grad=True)
            weight.register_hook(lambda _: compute(6))
            weight.sum().backward()

        preprocessing = preprocess_in_a_child, preprocess_in_a_thread
        for pause in checkpoint, download, *preprocessing, slow_hook_in_backward:
            if RANK == 0:
                pause()
            train(2)
    """
    unharmed(launch.torchrun(job(body), *TIGHT))


def test_accumulation_join_and_transfers_that_the_recorder_does_not_count(launch):
    body = """
        def until(seconds, action):
            end, over = time.monotonic() + seconds, torch.zeros(1)
            while not over.item():
                action(over.fill_(time.monotonic() > end))

        def ping_pong(over):
            (dist.recv if RANK else dist.send)(over, 1 - RANK)
            (dist.send if RANK else dist.recv)(over, 1 - RANK)

        with model.no_sync():
            until(6, lambda _: model(torch.randn(4096, 8)).pow(2).mean().backward())
        train(2)
        until(6, ping_pong)
        with model.join():
            for _ in range(12 * RANK):
                train(1)
                time.sleep(0.5)
    """
    unharmed(launch.torchrun(job(body), *TIGHT))


def test_pending_operations_in_a_cycle_are_no_deadlock_while_a_rank_is_free(launch):
    body = """
        side = dist.new_group()
        if RANK == 0:
            work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
            time.sleep(5)
            dist.barrier()
            work.wait()
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(1), group=side)

        # The new default group takes the old one's name, and counts from 1 again.
        del model
        dist.destroy_process_group()
        store = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=WORLD)
        time.sleep(4 * RANK)
        dist.barrier()
    """
    unharmed(launch.torchrun(job(body)))


def test_the_user_is_warned_before_torchs_timeout_ends_a_working_job(launch):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=18))
        while RANK == 0 and not os.path.exists("warned"):
            compute(0.1)
        dist.barrier(group)
    """
    run = launch.torchrun(job(body))
    assert "`timeout=` in init_process_group" in run.await_event("timeout_near")["message"]
    (run.folder / "warned").touch()
    unharmed(run)


def test_compiling_is_work_and_the_probe_changes_no_graph_and_no_result(launch):
    script = """
        import torch
        from torch._dynamo.utils import counters

        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, backend="aot_eager", fullgraph=True)

        @torch.compile(backend="aot_eager")
        def step(batch):
            model(batch).sum().backward()
            optimizer.step()

        for _ in range(12):
            forward(torch.randn(4, 8))
            step(torch.randn(4, 8))
        print(sum(counters["graph_break"].values()), counters["stats"], model.weight.tolist())
    """
    watched = launch.run(script, *TIGHT).finish(0)
    plain = launch.command(*watched.process.args[-2:]).finish(0)
    assert watched.stdout == plain.stdout != ""


def outlast_the_limit(launch):
    """A twin that is not paused shows that the time has been enough to end a job."""
    twin = launch.run("import time; time.sleep(999)", "--hang-timeout=2", "--dir=twin")
    twin.finish(124)


def paused_job(launch, script):
    (launch.folder / "job").mkdir()
    inner = type(launch)(launch.folder / "job")
    inner.runs = launch.runs
    return inner.run(script, "--hang-timeout=1")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("breakpoint()\npass\nprint('finished')", "debugger"),
        ("import ddpwatch\nwith ddpwatch.pause(): input()\nprint('finished')", "ddpwatch.pause()"),
    ],
)
def test_the_clocks_stand_still(launch, script, reason):
    run = paused_job(launch, script)
    assert reason in run.await_event("job_paused")["message"]
    outlast_the_limit(launch)
    run.type("c\n")
    unharmed(run, ranks=1)


BEATING = """
    import ddpwatch, select, sys
    print("up", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        ddpwatch.heartbeat()
    input(), input(), print("finished")
"""


def test_snooze_and_its_end(launch):
    run = paused_job(launch, BEATING)
    run.await_output("up")
    assert (
        "snoozed for 5 min"
        in launch.ddpwatch("snooze", "5m", "--dir=job/ddpwatch-runs").finish(0).stdout
    )
    run.type("\n")
    outlast_the_limit(launch)
    assert run.process.poll() is None
    launch.ddpwatch("--dir=job/ddpwatch-runs", "snooze", "0").finish(0)
    run.finish(124)
    assert (
        "no live run" in launch.ddpwatch("snooze", "5m", "--dir=job/ddpwatch-runs").finish(2).stderr
    )


@pytest.mark.parametrize(
    "how", ["Ctrl+Z", "a scheduler stops everything", "a scheduler stops the ranks"]
)
def test_a_suspended_job(launch, how):
    run = paused_job(launch, BEATING)
    run.await_output("up")
    watchdog = psutil.Process(run.process.pid)
    (rank,) = run.processes(lambda p: "DDPWATCH_ATTEMPT" in p.environ())
    stopped = {"Ctrl+Z": [watchdog], "a scheduler stops the ranks": [rank]}.get(
        how, [watchdog, rank]
    )
    for process in stopped:
        os.kill(process.pid, signal.SIGTSTP if how == "Ctrl+Z" else signal.SIGSTOP)
    wait_for(lambda: rank.status() == psutil.STATUS_STOPPED)
    outlast_the_limit(launch)
    for process in stopped:
        process.resume()
    run.type("\n\n")
    unharmed(run, ranks=1, pause_s=0 if watchdog in stopped else 1)  # it can't see its own
