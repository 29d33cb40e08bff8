"""A snapshot is never what kills a job, and what has not changed is not copied again."""

import sys

from tests.support.harness import DDPWATCH
from tests.support.launcher import mounting
from tests.support.rescued import FAULTS, assert_exact, results, script, start, steps, undisturbed

LARGE = script("""
    if ddpwatch.attempt() == 0 and "_ddpwatch_probe" in sys.modules:
        from _ddpwatch_probe.snapshots import schedule
        schedule.MAX_SHARE = 1  # so that the first snapshot need not be awaited
    values = {"large": torch.zeros(int(os.environ["MEGABYTES"]) << 18)}
    for step in resumable(range(200), model=model, optimizer=optimizer, values=values):
        train(torch.randn(4, 8), step)
        values["large"][step] = step
    faults.result(values["large"][:200])
""")


def assert_rescued_from_disk(launch, prelude, megabytes):
    launch.script(FAULTS, "faults.py")
    words = [*DDPWATCH, "--max-restarts=1", "run", "--", sys.executable, launch.script(LARGE)]
    run = launch.command(*words, env={"FAULTS": "kill:0", "MEGABYTES": megabytes}, prelude=prelude)
    (loaded,) = run.finish(0).events("rescue_loaded")
    assert "/rescue/" in loaded["path"] and not run.events("rescue_failed")
    assert results(run) == undisturbed(launch, LARGE, env={"MEGABYTES": 1})


def test_with_64_mb_of_shared_memory_it_writes_straight_to_disk(launch):
    assert_rescued_from_disk(launch, mounting("-t tmpfs -o size=64m none /dev/shm"), 40)


def test_under_a_tight_cgroup_it_writes_straight_to_disk(launch, limited_cgroup):
    members = limited_cgroup(800)  # two more copies won't fit
    enter = f"import pathlib; pathlib.Path('{members}').write_text('0')"
    assert_rescued_from_disk(launch, enter, 300)


FROZEN = """
    net.base = nn.Parameter(torch.arange(1 << 19, dtype=torch.float32), requires_grad=False)
    for step in resumable(range(300), model=net, optimizer=optimizer):
        train(torch.randn(4, 8), step)
        if os.environ.get("SWAPS"):
            net.base.data[[0, 2 * step + 2]] = net.base.data[[2 * step + 2, 0]]
"""


def test_a_frozen_model_is_stored_once_for_all_ranks_and_snapshots(launch):
    flags = "--rescue=kept", "--rescue-every=0.3"
    run = start(launch, script(FROZEN), *flags, faults="nothing:0@999", ranks=2)

    def large_files(root):
        files = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pt")
        return [(p.name, p.stat().st_mtime_ns) for p in files if p.stat().st_size >= 2 << 20]

    run.await_event("rescue_saved")
    run.process.terminate()
    (first,) = large_files(run.finish(143).folder / "kept")
    run = start(launch, script(FROZEN), *flags, faults="preempt:0", ranks=2).finish(143)
    assert len(set(steps(run, "rescue_saved"))) > 1 and large_files(run.folder / "kept") == [first]


def test_a_write_through_data_to_a_frozen_tensor_is_not_missed(launch):
    assert_exact(launch, script(FROZEN), "kill:0@70", env={"SWAPS": 1})


def test_a_disk_that_cannot_be_written_does_not_harm_the_job(launch):
    source = script("""
        if not faults.RANK:
            os.rmdir("kept"), open("kept", "w").close()
        for step in resumable(range(300), model=model, optimizer=optimizer):
            train(torch.randn(4, 8), step)
    """)
    run = start(launch, source, "--rescue=kept", "--rescue-every=0.3", faults="nothing:0@999")
    assert "can't write to" in run.await_event("rescue_failed")["reason"]
    assert run.process.poll() is None
