"""Half an hour of a healthy but irregular job on a loaded machine, on default settings."""

import os
import sys
from pathlib import Path

from tests.support.harness import DDPWATCH
from tests.support.jobs import unharmed

SEED = int(os.environ.get("SOAK_SEED", "1"))
SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "30"))
SPINNERS = int(os.environ.get("SOAK_SPINNERS", 2 * os.cpu_count()))
NICE = os.environ.get("SOAK_NICE", "0")


def test_a_healthy_job_is_never_ended(launch):
    spin = ["nice", "-n", NICE, sys.executable, "-c", "while True: pass"]
    spinners = [launch.command(*spin) for _ in range(SPINNERS)]
    script = launch.script(Path(__file__).with_name("irregular.py"))
    words = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    run = launch.command(*DDPWATCH, *words, script, SEED, SECONDS)
    run.finish(0, limit=1.5 * SECONDS + 300)
    stalls = run.events("stall_detected")
    print(f"seed {SEED}: {run.stdout.count('pause')} pauses, {len(stalls)} reported as stalls")
    unharmed(run, ranks=3)
    assert all(spinner.process.poll() is None for spinner in spinners)
    assert not run.processes()
