"""A quick slice of `make hunt`, and proof that the hunter can fail."""

import subprocess
import sys

import pytest

from tests.support import nccl
from tests.support.harness import ROOT


def hunt(*words):
    command = [sys.executable, "-m", "tests.hunt", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


def test_no_healthy_program_is_harmed_and_no_faulty_one_is_blamed_on_the_wrong_rank():
    code, said = hunt("--healthy=50", "--faulty=18")
    assert code == 0, said
    assert "68 programs" in said and "'ended'" in said


@pytest.mark.parametrize("principle", [1, 2, 3, 4, 5])
def test_without_a_principle_it_finds_a_false_kill(principle):
    if principle == 4 and not nccl.AVAILABLE:
        pytest.skip("before torch's hook, a failed operation leaves no stale entry")
    shrunk = principle == 1
    code, said = hunt("--faulty=0", f"--without={principle}", f"--shrink={int(shrunk)}")
    assert code == 1 and "healthy seed" in said and "false kill" in said, said
    assert ("dist.init_process_group" in said) == shrunk
