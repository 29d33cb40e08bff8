"""Real jobs that slow down or fill a real limit, each beside a healthy one that looks like it.

Steps are sleeps, and the jobs of a test run side by side, since each needs up to a minute.
"""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.harness import DDPWATCH, wait_for
from tests.support.nvml import THERMAL, StandIn, uuid_of

ALARMS = ("slowdown_detected", "memory_running_out", "disk_running_out", "watchdog_error")

TRAINING = """\
import itertools, os, time
import torch
import torch.distributed as dist

RANK, model = int(os.environ.get("RANK", 0)), torch.nn.Linear(4, 4)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(optimizer=optimizer):
    model(torch.ones(2, 4)).sum().backward()
    time.sleep(0.1)
    optimizer.step()

def seconds(count):
    end = time.monotonic() + count
    while time.monotonic() < end:
        yield
"""
SLOW_READ = f"""{TRAINING}
for number in itertools.count():
    time.sleep(0.4 if number >= 200 and RANK == 1 else 0)  # the culprit
    step()
"""


def alarms(*runs):
    return [event for run in runs for event in run.events() if event["event"] in ALARMS]


def await_alarm(*runs):
    wait_for(lambda: alarms(*runs) or any(run.process.poll() is not None for run in runs), 240)
    assert alarms(*runs), runs[0].stderr[-3000:]
    return alarms(*runs)[0]


def assert_quiet(run):
    assert alarms(run.finish(0)) == []
    assert run.events("job_finished")[0]["watched_ranks"]


@pytest.mark.starts_early
def test_a_slow_read_on_one_node_is_found_and_a_second_phase_is_left_alone(launch, loopback):
    nodes = loopback.torchrun(SLOW_READ, nodes=2)
    healthy = launch.within("healthy").run(
        TRAINING
        + textwrap.dedent("""
        for optimizer, pause_s, lasts_s in (optimizer, 0, 20), (None, 0.3, 54):
            optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in seconds(lasts_s):
                time.sleep(pause_s)
                step(optimizer)
        """)
    )

    event = await_alarm(*nodes)
    assert event["event"] == "slowdown_detected"
    assert "the culprit" in SLOW_READ.splitlines()[event["line"] - 1]
    assert event["file"].endswith("node1/train.py")
    assert "On rank 1," in event["message"]
    assert event["after_s"] > 0.5 > event["before_s"] > 0.1
    assert 150 <= event["step"] <= 220
    assert_quiet(healthy)
    assert len(alarms(*nodes)) == 1


@pytest.mark.starts_early
def test_a_job_that_other_programs_take_the_cpu_from_is_left_alone(launch):
    script = f"""{TRAINING}
os.sched_setaffinity(0, [{(cpu := min(os.sched_getaffinity(0)))}])
for lasts_s in 25, 100:
    for _ in seconds(lasts_s):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        step()
    print("phase over", flush=True)
"""
    run = launch.run(script)
    run.await_output("phase over")
    spinners = "while :; do :; done & " * 6 + "wait"
    # Linux shares the CPU out by session, so in pytest's session they would starve other tests.
    launch.command(
        "taskset", "-c", cpu, "timeout", 120, "sh", "-c", spinners, start_new_session=True
    )
    assert_quiet(run)


def test_a_throttled_gpu_is_named(launch):
    gpus = StandIn(launch.folder)
    script = f"""{TRAINING}
import sys
probe = sys.modules["_ddpwatch_probe.torch_api"]
probe.cuda_initialized, probe.gpu_uuids = lambda: True, lambda _: ["{uuid_of(0)[4:]}"]
for number in itertools.count():
    time.sleep(0.2 * (number >= 200))
    step()
    print("step", number, flush=True)
"""
    run = launch.run(script, env=gpus.env)
    run.await_output("step 200")
    gpus.set(0, throttle=THERMAL, temperature=88, margin=-1)
    assert "is throttling (thermal) at 88 °C" in await_alarm(run)["message"]


# These take no optimizer steps, to spare the import of torch.
GROWING = """
    import itertools, mmap, os, resource, sys, time
    import ddpwatch

    def hold(megabytes):
        # Each is a mapping of its own, since malloc may take address space 64 MB at a time.
        del kept[megabytes:]
        while len(kept) < megabytes:
            kept.append(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE))
            kept[-1].write(bytes(1 << 20))

    kept, start = [], time.monotonic()
    {before}
    while (now := time.monotonic() - start) < {lasts_s}:
        {grow}
        ddpwatch.heartbeat()
        time.sleep(0.2)
"""
# The first heartbeat starts the probe's thread, whose stack and arena take address space too.
ULIMIT = (
    "ddpwatch.heartbeat(); time.sleep(1);"
    " size = int(open('/proc/self/statm').read().split()[0]) * 4096 + (300 << 20);"
    " resource.setrlimit(resource.RLIMIT_AS, (size, size))"
)

SAVING = """
    import os, time
    import torch, ddpwatch

    def train_and_save(name, steps):
        ddpwatch.heartbeat()
        torch.save(torch.zeros(1 << 20), f"disk/{name}.pt")  # 4 MiB
        for _ in range(steps):
            ddpwatch.heartbeat()
            time.sleep(0.25)

    for _ in range(3):
        train_and_save("last", 16)
    os.remove("disk/last.pt")
    train_and_save("epoch1", 1000)
"""


def memory_job(megabytes, lasts_s, before=""):
    return GROWING.format(before=before, grow=f"hold(int({megabytes}))", lasts_s=lasts_s)


def file_job(megabytes, lasts_s):
    grow = f"log.write(bytes(max(0, int(({megabytes}) * 2**20) - log.tell())))"
    return GROWING.format(before="log = open('disk/log', 'wb', 0)", grow=grow, lasts_s=lasts_s)


def on_small_disk(launch, name, script, megabytes):
    """`disk` is a tmpfs that only this job sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    launcher = launch.within(name)
    mount = f'mkdir disk && mount -t tmpfs -o size={megabytes}m none disk && exec "$@"'
    command = [*DDPWATCH, "run", "--", sys.executable, launcher.script(script)]
    return launcher.command(*unshare, "sh", "-c", mount, "sh", *command)


def test_growth_toward_a_limit_is_reported_and_growth_that_ends_is_not(launch):
    leak = launch.within("leak").run(memory_job("6 * now", 300, ULIMIT))
    cache = launch.within("cache").run(memory_job("6 * min(now, 25)", 45, ULIMIT))
    log = on_small_disk(launch, "log", file_job("now", 300), 50)
    download = on_small_disk(launch, "download", file_job("min(now, 25)", 45), 50)
    saves = on_small_disk(launch, "saves", SAVING, 7)

    event = await_alarm(leak)
    assert (event["event"], "ulimit -v" in event["message"]) == ("memory_running_out", True)
    assert 0 < event["left_s"] < 50
    event = await_alarm(log)
    assert (event["event"], event["path"]) == ("disk_running_out", str(log.folder / "disk"))
    assert 0 < event["left_s"] < 50
    event = await_alarm(saves)
    assert (event["path"], event["left_s"]) == (str(saves.folder / "disk/epoch1.pt"), None)
    assert_quiet(cache)
    assert_quiet(download)
    assert len(alarms(leak, log, saves)) == 3


@pytest.mark.starts_early
def test_only_the_jobs_own_steady_growth_in_a_cgroup_is_reported(in_cgroup):
    # The child's resident size never changes: it only copies the pages that it shares.
    fork = (
        "data = bytearray(b'x') * (300 << 20); os.fork() or [(data.__setitem__(n << 12, 0),"
        " n % 256 or time.sleep(0.2)) for n in range(300 << 8)] and os._exit(0)"
    )
    worker = in_cgroup("worker", memory_job(0, 300, fork), 660)
    leak = in_cgroup("leak", memory_job("5 * now", 300), 360)
    saw = in_cgroup("saw", memory_job("12 * (now % 18)", 75), 360)
    cached = GROWING.format(
        before="log = open('log', 'wb', 0)", grow="log.write(bytes(1 << 20))", lasts_s=75
    )
    page_cache = in_cgroup("page_cache", cached, 300)
    neighbour = in_cgroup("neighbour", memory_job(0, 65), 400, memory_job("5 * now", 58))

    assert "loader workers" in await_alarm(worker)["message"]
    assert "the limit of cgroup" in await_alarm(leak)["message"]
    for run in saw, page_cache, neighbour:
        assert_quiet(run)
