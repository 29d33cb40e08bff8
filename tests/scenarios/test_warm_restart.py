"""--warm-restart: a warm rank is a cold one that starts sooner, and a standby is nobody's rank."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.support.harness import DDPWATCH, wait_for
from tests.support.jobs import blame, ended, job, marked

WARM = ("--warm-restart", "--max-restarts=1")
PREPARE_S = 600  # a standby gives way to whatever else the machine is doing
# What a script can see of its own start, before and after it imports torch.
PORTRAIT = """
    import json, os, random, signal, sys, threading, traceback

    def proc(name):
        with open(f"/proc/self/{name}") as file:
            return file.read()

    def files():
        found = []
        for number in os.listdir("/proc/self/fd"):
            try:
                found.append(os.readlink(f"/proc/self/fd/{number}"))
            except FileNotFoundError:
                pass
        # The probe's thread opens these two for a moment at each beat.
        kept = [name for name in found if not name.endswith((".tmp", "/request.json"))]
        return len(kept)

    def look():
        threads = map(int, os.listdir("/proc/self/task"))
        return {
            "environment": dict(os.environ),
            "imported": [name in sys.modules for name in ("torch", "torch.nn", "torch._dynamo")],
            "priority": sorted({(os.getpriority(0, t), os.sched_getscheduler(t)) for t in threads}),
            "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
            "files": files(),
        }

    def child(_index, queue):
        queue.put([__name__, sys.argv, look()])

    if __name__ == "__main__":
        seen = {
            "first": look(),
            "argv": [sys.argv, sys.orig_argv, *map(proc, ("cmdline", "comm", "oom_score_adj"))],
            "main": [__name__, __file__, __package__, sys.path, sorted(globals())],
            "stack": [frame.name for frame in traceback.extract_stack()],
            "streams": [(s.seekable(), s.write_through) for s in (sys.stdout, sys.stderr)],
            "leader": os.getsid(0) == os.getpid(),
            "outside": dict(e.split("=", 1) for e in proc("environ").split("\\0") if e),
            "threads": [thread.name for thread in threading.enumerate()],
        }
        import numpy, torch
        seen["second"] = look()
        torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
        seen["third"] = look()
        seen["loader"] = type(torch.__spec__.loader).__name__
        seen["random"] = [random.random(), numpy.random.rand(), torch.rand(2).tolist(), hash("a")]
        if __spec__ is None:
            queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
            torch.multiprocessing.spawn(child, args=(queue,))
            seen["child"] = queue.get()
        print(json.dumps(seen))
        print("attempt", os.environ["DDPWATCH_ATTEMPT"], file=sys.stderr)
        sys.exit(int(input()))
"""
# Shows progress without dynamo, which halves what its standby has to import.
LIGHT = """
    import os, sys, ddpwatch
    ddpwatch.heartbeat()
    {first}
    import torch
    print("attempt", ddpwatch.attempt(), "threads", torch.get_num_threads())
    sys.exit(int(input()))
"""


def await_standbys(run, attempt=0):
    def settled():
        events = run.events("standby_ready") + run.events("standby_unavailable")
        return [event for event in events if event["attempt"] == attempt]

    wait_for(lambda: settled() or run.process.poll() is not None, PREPARE_S)
    assert [event["event"] for event in settled()] == ["standby_ready"], run.stderr
    return run.processes(lambda process: process.name() == "ddpwatch-warm")


def without(value, names):
    if isinstance(value, list):
        return [without(item, names) for item in value]
    if isinstance(value, dict):
        return {key: without(item, names) for key, item in value.items() if key not in names}
    return value


@pytest.mark.parametrize("way", ["script", "module"])
def test_a_script_cannot_tell_a_warm_start_from_a_cold_one(launch, way):
    launch.script(PORTRAIT)
    words = ["train.py"] if way == "script" else ["--tee=1", "-r2", "--log-dir=logs", "-m", "train"]
    # Like most users, the module's launcher may raise a nice value but not lower it.
    drop = way == "module" and os.geteuid() == 0 and shutil.which("setpriv")
    prefix = ["setpriv", "--bounding-set=-sys_nice,-sys_resource"] if drop else []
    command = [*prefix, *DDPWATCH, "torchrun", "--standalone", *WARM, *words, "--lr", "a b"]
    run = launch.command(*command, env={"OMP_NUM_THREADS": 2})
    (standby,) = await_standbys(run)
    assert os.sched_getscheduler(standby.pid) == os.SCHED_BATCH
    assert "RANK" not in standby.environ()
    run.type("1\n")
    run.await_output("\n.*\n")
    assert standby.environ()["DDPWATCH_ATTEMPT"] == "1"
    run.type("0\n")
    assert not run.finish(0).processes()
    assert not run.events("cold_restart")

    cold, warm = (json.loads(line[line.index("{") :]) for line in run.stdout.splitlines())
    for seen in (cold, warm):  # torch 2.8 adds a temporary folder to the path in each process
        seen["main"][3] = [re.sub(r"/tmp\w{8}$", "/tmp", entry) for entry in seen["main"][3]]
    own = {"DDPWATCH_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
    own |= {"MASTER_PORT", "random"}
    assert without(warm, own) == without(cold, own)
    assert all(a != b for a, b in zip(warm["random"], cold["random"], strict=True))
    for name in own - {"random"}:
        assert warm["outside"][name] == warm["first"]["environment"][name] != cold["outside"][name]
    if way == "script":
        assert "\nattempt 1\n" in run.stderr
    else:
        (log,) = run.folder.glob("logs/*/attempt_1/0/stderr.log")
        assert log.read_text() == "attempt 1\n"


def test_warm_ranks_run_the_edited_script_and_are_watched_like_cold_ones(launch):
    edited = """
        def load(batch):
            return torch.stack(batch)

        say(f"drew {torch.initial_seed()}")
        loader = torch.utils.data.DataLoader(torch.ones(4, 8), num_workers=1, collate_fn=load)
        say(f"loaded {sum(1 for _ in loader)}")
        dist.barrier()
        if RANK == 1:
            if not os.fork():  # an orphan, which was forked from what was once a standby
                os._exit(0) if os.fork() else time.sleep(999)
            dist.barrier()  # here
        train(1)
    """
    waiting = """
        while RANK or not os.path.exists("fail"):  # two ranks could see it at different steps
            train(1)
            time.sleep(0.1)
        raise RuntimeError("rank 0 fails")
    """
    run = launch.torchrun(job(waiting), *WARM)
    standbys = {process.pid for process in await_standbys(run)}
    launch.script(job(edited))
    (launch.folder / "fail").touch()
    verdict = ended(run, 124)
    assert blame(verdict)[:2] == ("deadlock", "collective_mismatch")
    assert marked(verdict)
    first, second = run.incidents()
    seen = [p["pid"] for rank in first["ranks"] for p in (rank, *rank["children"])]
    assert len(standbys) == 2 and not standbys & set(seen)
    assert {rank["pid"] for rank in second["ranks"]} == standbys
    assert [rank["steps"] for rank in second["ranks"]] == [5, 5]
    for rank in second["ranks"]:
        assert rank["threads"][0]["frames"][-1]["file"] == str(launch.folder / "train.py")
    assert len(set(re.findall(r"drew (\d+)", run.stdout))) == 2
    assert run.stdout.count("loaded 4") == 2


def test_a_script_that_sets_a_variable_before_it_imports_torch_starts_cold(launch):
    script = LIGHT.format(first="os.environ['OMP_NUM_THREADS'] = '2'")
    run = launch.torchrun(script, *WARM, ranks=1)
    assert "OMP_NUM_THREADS" in run.await_event("standby_unavailable")["reason"]
    run.type("1\n")
    assert "OMP_NUM_THREADS" in run.await_event("cold_restart")["reason"]
    run.type("0\n")
    before, after = run.finish(0).stdout.splitlines()
    assert after == before.replace("attempt 0", "attempt 1")
    assert not run.events("warm_restart")


def test_a_script_that_does_so_only_after_a_restart_gets_its_way_too(launch):
    first = "os.environ['PYTORCH_JIT'] = '0' if ddpwatch.attempt() else os.environ['PYTORCH_JIT']"
    script = LIGHT.format(first=f"os.environ['UNREAD'] = '1'; {first}").replace(
        "torch.get_num_threads()", "bool(torch.jit._state._enabled)"
    )
    run = launch.torchrun(script, *WARM, ranks=1, env={"PYTORCH_JIT": 1})
    await_standbys(run)
    run.type("1\n")
    assert "PYTORCH_JIT" in run.await_event("cold_restart")["reason"]
    run.type("0\n")
    assert run.finish(0).stdout == "attempt 0 threads True\nattempt 1 threads False\n"


def test_a_standby_that_has_died_is_no_fault_and_none_outlives_a_killed_launcher(launch):
    run = launch.torchrun(LIGHT.format(first=""), "--warm-restart", "--max-restarts=2", ranks=1)

    def standby():
        return next(iter(run.processes(lambda process: process.name() == "ddpwatch-warm")), None)

    wait_for(standby).kill()
    assert "died" in run.await_event("standby_unavailable")["reason"]
    assert not run.incidents()
    run.type("1\n")
    assert "died" in run.await_event("cold_restart")["reason"]
    wait_for(standby).send_signal(signal.SIGSTOP)
    run.process.kill()
    assert wait_for(lambda: not run.processes())


def test_where_there_can_be_no_standby_the_restart_is_cold_and_the_user_is_told(launch):
    run = launch.run("import ddpwatch; assert ddpwatch.attempt()", *WARM).finish(0)
    (event,) = run.events("standby_unavailable")
    assert "ddpwatch torchrun" in event["reason"]
