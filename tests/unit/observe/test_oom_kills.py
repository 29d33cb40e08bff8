"""Which OOM kills can explain a rank's death, in a made-up /proc."""

import pytest

from ddpwatch.observe.resources.oom_kills import OomKills, counter_of

V1 = ("4:memory:/job\n0::/", "cgroup cgroup rw,memory")


@pytest.mark.parametrize(
    ("groups", "mount", "expected"),
    [
        (*V1, "7/root/cg/job/memory.oom_control"),
        ("0::/slice", "cgroup2 cgroup2 rw", "7/root/cg/slice/memory.events"),
        ("0::/slice/no_controller", "cgroup2 cgroup2 rw", "7/root/cg/slice/memory.events"),
        ("0::/", "cgroup2 cgroup2 rw", "vmstat"),
    ],
)
def test_the_nearest_counter_is_read(tmp_path, groups, mount, expected):
    files = {
        "7/cgroup": groups,
        "7/mountinfo": f"2 1 0:30 / /cg rw - {mount}",
        "7/root/cg/job/memory.oom_control": "oom_kill 0",
        "7/root/cg/slice/memory.events": "oom_kill 0",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert counter_of(7, tmp_path) == tmp_path / expected


@pytest.mark.parametrize(
    ("kill_at", "expected"), [(None, False), (10, False), (80, True), (100, True), (101, False)]
)
def test_only_a_kill_just_before_the_death_explains_it(tmp_path, kill_at, expected):
    counter = tmp_path / "memory.oom_control"
    counter.write_text("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n")
    kills = OomKills(0, counter)
    for now in range(120):
        if now == kill_at:
            counter.write_text("oom_kill_disable 0\nunder_oom 0\noom_kill 4\n")
        kills.update(now)
        if now >= 100:
            assert kills.explain(100) is expected
