"""Hangs and crashes on CUDA and NCCL, where the CPU runs ahead of what has really happened."""

import json

import pytest

from tests.support.gpu_jobs import IMPATIENT, LIMIT_S, ended, job, place

LAST_RANK_WEDGES_ITS_GPU = job("""
    if RANK == WORLD - 1:
        layer.weight.register_hook(never_ending_kernel)
    train(5)
""")


def test_a_never_ending_kernel_in_a_lone_process(launch, quiet_gpu):
    verdict = ended(launch.run(LAST_RANK_WEDGES_ITS_GPU, *IMPATIENT), 124)
    assert (verdict["tier"], verdict["culprits"]) == ("stuck", [0])


def test_a_never_ending_kernel_on_one_rank_blames_nobody(launch, quiet_gpu):
    # Both ranks have enqueued the all-reduce, and nothing says whose kernel began.
    verdict = ended(launch.torchrun(LAST_RANK_WEDGES_ITS_GPU, *IMPATIENT), 124)
    assert (verdict["tier"], verdict["cause"]) == ("stuck", "collective_never_ends")
    assert verdict["culprits"] == []


def test_a_never_ending_kernel_is_traced_with_nccl_timing(launch, quiet_gpu):
    run = launch.torchrun(LAST_RANK_WEDGES_ITS_GPU, *IMPATIENT, env={"TORCH_NCCL_ENABLE_TIMING": 1})
    verdict = ended(run, 124)
    assert (verdict["tier"], verdict["culprits"]) == ("stuck", [1])


def test_a_hook_that_blocks_in_autograds_thread(launch, quiet_gpu):
    script = job("""
        def block(gradient):
            time.sleep(999)

        if RANK == 1:
            layer.weight.register_hook(block)
        train(5)
    """)
    verdict = ended(launch.torchrun(script, *IMPATIENT), 124)
    assert (verdict["tier"], verdict["culprits"]) == ("stuck", [1])
    assert place(verdict, 1) == ("backward", "time.sleep(999)")


def test_a_copy_that_waits_behind_a_never_ending_kernel(launch, quiet_gpu):
    script = job("""
        layer.weight.register_hook(never_ending_kernel)
        for batch in torch.randn(5, 4, 8):
            batch = batch.to(device)
            step(batch)
    """)
    verdict = ended(launch.run(script, *IMPATIENT), 124)
    assert (verdict["tier"], verdict["culprits"]) == ("stuck", [0])
    assert place(verdict, 0) == ("host-to-device copy", "batch = batch.to(device)")


def test_a_sleeping_holdout_while_the_other_rank_runs_ahead(launch, quiet_gpu):
    script = job("""
        train(10)  # DDP times its first ten steps, and waits for the GPU to do so
        if RANK == 1:
            time.sleep(999)
        for _ in range(20):
            loss = step(torch.randn(4, 8, device=device))
        loss.item()
    """)
    verdict = ended(launch.torchrun(script, *IMPATIENT), 124)
    assert (verdict["tier"], verdict["culprits"], verdict["waiting"]) == ("silent", [1], [0])
    assert place(verdict, 1)[1] == "time.sleep(999)"


def test_a_device_side_assert(launch, quiet_gpu):
    script = job("""
        if RANK == 1:
            torch.zeros(4, device=device)[torch.tensor([99], device=device)].item()
        train(5)
    """)
    verdict = ended(launch.torchrun(script), 1)
    assert (verdict["tier"], verdict["culprits"]) == ("crash", [1])
    assert "device-side assert" in json.dumps(verdict)


def test_a_rank_killed_by_sigkill(launch):
    script = job("""
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(5)
    """)
    verdict = ended(launch.torchrun(script), 1)
    assert (verdict["tier"], verdict["culprits"]) == ("crash", [1])


def assert_rank_1_is_the_odd_one(verdict):
    assert verdict["tier"] == "deadlock"
    assert 1 in verdict["culprits"] + verdict["suspects"]
    assert 0 not in verdict["culprits"]


def test_a_barrier_against_ddps_all_reduce(launch):
    script = job("""
        if RANK == 1:
            dist.barrier()
        train(5)
    """)
    assert_rank_1_is_the_odd_one(ended(launch.torchrun(script), 124))


@pytest.mark.parametrize("root", [1, 0], ids=["as_root", "as_receiver"])
def test_a_broadcast_that_completes_against_an_all_reduce(launch, root):
    # The root only sends, and a receiver takes the all-reduce's data for its own.
    script = job(f"""
        if RANK == 1:
            value = torch.ones(1, device=device)
            dist.broadcast(value, {root})
            value.item()
            print("the broadcast completed", flush=True)
            time.sleep(999)
        train(5)
    """)
    run = launch.torchrun(script)
    assert_rank_1_is_the_odd_one(ended(run, 124))
    assert "the broadcast completed" in run.stdout


def test_two_ranks_that_both_receive(launch, quiet_gpu):
    script = job("""
        value, peer = torch.ones(4, device=device), 1 - RANK
        for transfer in (dist.send, dist.recv) if RANK else (dist.recv, dist.send):
            transfer(value, peer)
        value.sum().item()
        dist.recv(value, peer)
        value.sum().item()
    """)
    verdict = ended(launch.torchrun(script), 124)
    assert verdict["tier"] == "deadlock"
    assert sorted(verdict["culprits"] + verdict["suspects"]) == [0, 1]


def test_a_deadlock_is_restarted_and_the_job_finishes(launch):
    script = job("""
        if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
            dist.barrier()
        train(5)
    """)
    run = launch.torchrun(script, "--max-restarts=1").finish(0, LIMIT_S)
    acted = [incident for incident in run.incidents() if incident["action"] != "report"]
    assert [(i["attempt"], i["action"], i["verdict"]["tier"]) for i in acted] == [
        (0, "restart", "deadlock")
    ]
    assert run.stdout.count("finished") == 2
    assert run.processes() == []
