"""A standby leaves the GPU alone until it is a rank."""

import os
from pathlib import Path

from tests.scenarios.test_warm_restart import WARM, await_standbys
from tests.support.gpu_jobs import LIMIT_S, job

SCRIPT = job("""
    os.write(1, f"pid {os.getpid()} trained on {layer.weight.device.type}\\n".encode())
    if os.environ["DDPWATCH_ATTEMPT"] == "0":
        while not os.path.exists("fail"):
            train(1)
            time.sleep(0.05)
        os._exit(1)
    train(5)
""")


def gpu_files(pid):
    """A process can't reach the driver, even to count the GPUs, without one of these."""
    links = (os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
    mapped = Path(f"/proc/{pid}/maps").read_text().split()
    return {name for name in (*links, *mapped) if name.startswith("/dev/nvidia")}


def test_a_standby_has_not_touched_cuda_and_a_warm_rank_trains_on_it(launch, loaded_gpu):
    run = launch.torchrun(SCRIPT, *WARM)
    rank = int(run.await_output(r"pid (\d+) trained")[1])
    standbys = [process.pid for process in await_standbys(run)]
    assert len(standbys) == 2
    assert gpu_files(rank)
    assert [gpu_files(pid) for pid in standbys] == [set(), set()]
    (launch.folder / "fail").touch()
    assert not run.finish(0, LIMIT_S).processes()
    assert [event["count"] for event in run.events("warm_restart")] == [2]
    for pid in standbys:
        assert f"pid {pid} trained on cuda" in run.stdout
    assert run.stdout.count("finished") == 2
