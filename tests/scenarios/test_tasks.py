"""What srun and mpirun do to a job, without those programs. tests/deploy has the real ones."""

import shutil
import sys

from tests.support.harness import free_port
from tests.support.jobs import marked
from tests.support.launchers import task_script
from tests.support.pods import torchless


def test_a_watchdog_for_each_task_finds_the_others_at_a_tcp_address(launch):
    body = """
        if RANK == 1:
            dist.barrier()  # here
        train(1)
    """
    script, port = task_script("srun", body, "tcp"), free_port()
    runs = [
        launch.within(f"task{n}").ddpwatch(
            *("run", "--", sys.executable, launch.script(script, f"train{n}.py")),
            env={"SLURM_PROCID": n, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "PORT": port},
        )
        for n in range(2)
    ]
    for run in runs:
        verdict = run.finish(124).verdict
        assert (verdict["tier"], verdict["suspects"]) == ("deadlock", [0, 1])
        assert marked(verdict)


def test_a_script_that_waits_for_srun_is_not_ended_and_one_that_waits_for_sleep_is(launch):
    runs = {}
    for name in ("srun", "sleep"):
        here = launch.within(name)
        program = shutil.copy(shutil.which("sleep"), here.folder / f"{name}.bin")
        wait = f"subprocess.run([{str(program)!r}, '{6 if name == 'srun' else 999}'])"
        runs[name] = here.run(torchless(wait), "--hang-timeout=1")
    runs["sleep"].finish(124)
    (warning,) = (e for e in runs["srun"].finish(0).events() if e["level"] != "info")
    assert "srun ddpwatch run" in warning["message"]
