"""What is read of the GPUs, and which rank is tied to which."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ddpwatch.model import encode
from tests.support.gpu_jobs import IMPATIENT, LIMIT_S, ended, job
from tests.support.harness import wait_for

FIELDS = (
    "uuid,index,name,driver_version,compute_cap,memory.total,temperature.gpu,clocks.max.sm,"
    "enforced.power.limit"
)
LAST_RANK_SLEEPS = job("""
    if RANK == WORLD - 1:
        time.sleep(999)
    train(5)
""")


def nvidia_smi():
    """By UUID, the fields that each GPU supports."""
    command = ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    rows = [zip(FIELDS.split(","), line.split(", "), strict=True) for line in lines]
    found = [{name: value for name, value in row if not value.startswith("[")} for row in rows]
    return {row["uuid"]: row for row in found}


def test_nvml_agrees_with_nvidia_smi(gpus, tmp_path):
    from ddpwatch.observe.gpu.monitor import GpuMonitor

    monitor = GpuMonitor(os.environ)
    try:
        samples = wait_for(monitor.poll, 60)
        driver, expected = monitor.driver, nvidia_smi()
    finally:
        monitor.close()
    (tmp_path / "gpus.json").write_bytes(encode({"ours": samples, "nvidia-smi": expected}))

    assert set(gpus) <= {gpu.uuid for gpu in samples}
    for gpu in samples:
        row = expected[gpu.uuid]
        assert (gpu.index, gpu.name) == (int(row["index"]), row["name"])
        assert driver == row["driver_version"]
        assert "{}.{}".format(*gpu.capability) == row["compute_cap"]
        assert gpu.memory_total / 2**20 == pytest.approx(float(row["memory.total"]), rel=0.02)
        # The two readings are a moment apart, and other tests heat the card.
        assert gpu.temperature_c == pytest.approx(float(row["temperature.gpu"]), abs=15)
        if "clocks.max.sm" in row:
            assert gpu.max_clock_mhz == int(row["clocks.max.sm"])
        if "enforced.power.limit" in row:
            assert gpu.power_limit_w == pytest.approx(float(row["enforced.power.limit"]), abs=1)
        # Newer cards give their limits as margins; one read as a temperature would be near zero.
        limits = [c for c in (gpu.max_operating_c, gpu.slowdown_c, gpu.shutdown_c) if c is not None]
        assert limits and limits == sorted(limits) and all(70 <= c <= 125 for c in limits)
        assert not gpu.lost and not gpu.unresponsive


def assert_ranks_are_on(run, uuids):
    ended(run, 124)
    incident = run.incidents()[-1]
    found = {rank["rank"]: rank["gpu_uuids"] for rank in incident["ranks"]}
    assert found == {rank: [uuid.removeprefix("GPU-")] for rank, uuid in enumerate(uuids)}
    assert set(uuids) <= {gpu["uuid"] for gpu in incident["gpus"]}


def test_the_incident_ties_each_rank_to_its_gpu(launch, gpus, quiet_gpu):
    assert_ranks_are_on(launch.torchrun(LAST_RANK_SLEEPS, *IMPATIENT), (gpus * 2)[:2])


def test_ranks_are_tied_to_gpus_chosen_by_uuid(launch, gpus, quiet_gpu):
    visible = gpus[::-1]
    env = {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    assert_ranks_are_on(launch.torchrun(LAST_RANK_SLEEPS, *IMPATIENT, env=env), (visible * 2)[:2])


def test_ranks_are_tied_to_gpus_under_virtual_local_rank(launch, gpus, quiet_gpu):
    torchrun = Path(importlib.util.find_spec("torch").origin).parent / "distributed/run.py"
    if "--virtual-local-rank" not in torchrun.read_text():
        pytest.skip("this torch has no --virtual-local-rank")
    visible = gpus[::-1][:2]  # torchrun insists on a GPU for each rank here
    run = launch.torchrun(
        LAST_RANK_SLEEPS,
        *IMPATIENT,
        "--virtual-local-rank",
        ranks=len(visible),
        env={"CUDA_VISIBLE_DEVICES": ",".join(visible)},
    )
    assert_ranks_are_on(run, visible)


def test_the_probe_does_not_initialise_cuda(launch):
    script = """
        import atexit, ctypes, os, time
        import torch
        import ddpwatch

        @atexit.register  # the probe reads torch's versions as the script ends
        def report():
            # The driver answers 3, "not initialised", until something has called cuInit.
            answer = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            print(torch.cuda.is_initialized(), answer)

        ddpwatch.heartbeat()
        while not os.path.exists("go"):
            time.sleep(0.2)
    """
    watched = launch.run(script, "--hang-timeout", "3", "--on-hang", "report")
    wait_for(watched.incident_paths, 60)  # by now the probe has taken its closest look
    (launch.folder / "go").touch()
    watched.finish(0, LIMIT_S)
    alone = launch.command(sys.executable, "train.py").finish(0, LIMIT_S)

    assert watched.incidents()[0]["ranks"][0]["reporting"]
    assert watched.stdout.startswith("False ")
    assert watched.stdout == alone.stdout
