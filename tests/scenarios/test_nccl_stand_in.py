"""The core scenarios on torch's recorder for nccl2, driven by the stand-in."""

import pytest

from tests.support import nccl
from tests.support.jobs import blame, ended, job, marked, unharmed

IMPATIENT = "--hang-timeout=4"
pytestmark = pytest.mark.skipif(not nccl.AVAILABLE, reason="needs torch 2.16: make test-newest")


@pytest.fixture
def start(launch):
    def run(body, *flags, ranks=3, **env):
        env = {**nccl.environment(launch.folder), **env}
        return launch.job(nccl.script(job(body)), *flags, ranks=ranks, env=env)

    return run


def test_uneven_batches_are_proved_though_the_cpu_ran_ahead(start):
    body = """
        train(1 if RANK == 1 else 40)
        if RANK == 1:
            dist.barrier()  # here
        say("ran ahead")
    """
    run = start(body)
    verdict = ended(run, 124)
    assert run.stdout.count("ran ahead") == 2
    assert blame(verdict) == ("deadlock", "collective_mismatch", [1])
    assert marked(verdict)
    assert {g["backend"] for r in run.incidents()[-1]["ranks"] for g in r["groups"]} == {"nccl2"}
    assert not run.events("torch_limited") + run.events("gpu_unwatched")


def test_one_rank_uses_another_group(start):
    body = """
        other = dist.new_group()
        dist.all_reduce(torch.ones(4), group=other if RANK == 2 else None)
        torch.cuda.synchronize()  # here
    """
    verdict = ended(start(body), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [2])
    assert marked(verdict)


CYCLE = "dist.recv(torch.ones(4), 1 - RANK)\ntorch.cuda.synchronize()"


def test_both_receive_first(start):
    verdict = ended(start(CYCLE, ranks=2), 124)
    assert (*blame(verdict), verdict["suspects"]) == ("deadlock", "wait_cycle", [], [0, 1])


def test_without_gpu_readings_that_is_said_once_and_nothing_is_proved(start):
    run = start(CYCLE, "--hang-timeout=8", ranks=2, LD_LIBRARY_PATH="")
    assert "no readings of its GPU" in run.await_event("stall_detected")["unless"]
    assert ended(run, 124)["tier"] == "silent"
    assert len(run.events("gpu_unwatched")) == 1


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("layer.weight.register_hook(lambda _: threading.Event().wait())", "stuck_in_backward"),
        ("time.sleep(999)", "holdout_blocked"),
    ],
)
def test_the_holdout_is_named_and_not_the_ranks_that_spin(start, fault, kind):
    body = f"""
        side = dist.new_group()
        if RANK == 1:
            dist.all_reduce(torch.ones(4), group=side, async_op=True)  # so its proxy spins too
            {fault}  # here
        train(3)
    """
    verdict = ended(start(body, IMPATIENT, ranks=2, STAND_IN_PROXY=1), 124)
    assert (verdict["cause"], verdict["culprits"]) == (kind, [1])
    assert marked(verdict)


def test_a_checkpoint_and_an_overlap_are_left_alone(start):
    body = """
        side = dist.new_group()
        compute(5 * (RANK == 0))
        train(3)
        torch.cuda.synchronize()
        if RANK == 0:
            work = dist.all_reduce(torch.ones(4), group=side, async_op=True)
            compute(5)
            dist.barrier()
            work.wait()
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(4), group=side)
    """
    unharmed(start(body, "--hang-timeout=3", ranks=2))


def test_nccls_timeout_aborts_the_waiter_and_the_saved_verdict_names_the_holdout(start):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=9))
        if RANK == 1:
            time.sleep(999)  # here
        dist.barrier(group)
    """
    run = start(body, ranks=2)
    verdict = ended(run, 124)
    assert "NCCL operation timed out" in run.stderr
    assert blame(verdict) == ("silent", "holdout_blocked", [1])
    assert marked(verdict)


def test_a_backend_whose_waits_cannot_be_seen_gets_one_warning_and_no_blame(start):
    run = start("time.sleep(999 * RANK)\ntrain(1)", IMPATIENT, ranks=2, STAND_IN_UNTRACKED=1)
    verdict = ended(run, 124)
    assert (verdict["culprits"], verdict["suspects"]) == ([], [1])
    (warning,) = run.events("torch_limited")
    assert "'nccl2' does not tell torch" in warning["message"]


def test_a_crash_names_the_rank_though_its_peers_notice_nothing(start):
    body = """
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(1)
    """
    assert blame(ended(start(body, ranks=2), 1)) == ("crash", "signal", [1])
