"""Limits of memory in a made-up /proc, and real file systems and CPU counters."""

import os
import resource
import subprocess
import time

import pytest

from ddpwatch.model import CheckpointUse
from ddpwatch.observe.resources.cpu_waits import CpuMeter
from ddpwatch.observe.resources.disks import Disks
from ddpwatch.probe.system.memory_limits import ADDRESS_SPACE, MACHINE, MemoryLimits

PID, GIB = os.getpid(), 1 << 30
V2_STAT = f"anon {GIB}\nfile {6 * GIB}\nshmem {GIB}\nanon_thp 7\n"
V1_STAT = (
    f"cache {6 * GIB}\nrss 1\nshmem 1\nhierarchical_memory_limit {8 * GIB}\n"
    f"total_rss {GIB}\ntotal_rss_huge 7\ntotal_shmem {GIB}\n"
)
LAYOUTS = {
    "SLURM, v2": (
        "0::/job_1/step_0/task_0",
        "/ /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
        {
            "job_1/step_0/task_0/memory.max": "max",
            "job_1/memory.max": 8 * GIB,
            "job_1/memory.high": "max",
            "job_1/memory.stat": V2_STAT,
        },
    ),
    "a container, v2": (
        "0::/",
        "/ /sys/fs/cgroup ro - cgroup2 cgroup rw",
        {"memory.max": 9 * GIB, "memory.high": 8 * GIB, "memory.stat": V2_STAT},
    ),
    "a container in a limited pod, v1": (
        "4:memory:/kubepods/pod1/abc\n3:cpu,cpuacct:/other\n0::/",
        "/kubepods/pod1/abc /sys/fs/cgroup ro master:9 - cgroup cgroup rw,memory",
        {"memory.limit_in_bytes": 2**63 - 4096, "memory.stat": V1_STAT},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_cgroups_limit_is_found_and_its_page_cache_is_not_use(tmp_path, name):
    groups, mount, files = LAYOUTS[name]
    files = {f"{PID}/root/sys/fs/cgroup/{path}": text for path, text in files.items()}
    files[f"{PID}/cgroup"] = groups
    files[f"{PID}/mountinfo"] = f"1 0 8:1 / /a\\040b rw - ext4 /dev/sda1 rw\n2 1 0:30 {mount}"
    files["meminfo"] = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    cgroup, machine = MemoryLimits(PID, tmp_path).read()
    assert (cgroup.used, cgroup.free, cgroup.shared) == (2 * GIB, 6 * GIB, GIB)
    assert (machine.name, machine.used, machine.free) == (MACHINE, 24 * GIB, 40 * GIB)


def test_saves_are_measured_until_they_stop_growing_and_a_dead_path_is_not_touched(tmp_path):
    (tmp_path / "parts").mkdir()
    for name in ("parts/0.distcp", "parts/1.distcp", "one.pt"):
        (tmp_path / name).write_bytes(bytes(100))
    saves = [CheckpointUse(str(tmp_path / name), 0, 5) for name in ("parts", "one.pt", "gone.pt")]
    disks = Disks([PID])
    assert [file.size for file in disks.read(saves)[0].files] == [200, 100, 0]
    (tmp_path / "one.pt").write_bytes(bytes(300))
    assert [file.size for file in disks.read(saves)[0].files] == [200, 300, 0]
    assert Disks([PID], dead=[str(tmp_path)]).read(saves) == []


def test_a_threads_time_on_the_cpu_is_read_unless_a_gpu_makes_it_spin():
    meter = CpuMeter()
    meter.read([PID], on_gpu=False)
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    assert meter.read([PID], on_gpu=False).running_s > 0.005
    assert meter.read([PID], on_gpu=True).running_s == 0


def test_a_limit_that_a_script_sets_after_its_first_step_is_seen_at_the_next_reading():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as script:
        limits = MemoryLimits(script.pid)
        limits.read()
        resource.prlimit(script.pid, resource.RLIMIT_AS, (GIB, GIB))
        (found,) = [limit for limit in limits.read() if limit.name == ADDRESS_SPACE]
    assert found.used + found.free == GIB
