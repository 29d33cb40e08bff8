"""Jobs that look stalled on CUDA and are not. Each runs under a limit shorter than its wait."""

import json

from tests.support.gpu_jobs import IMPATIENT, LIMIT_S, job


def assert_unharmed(launch, body):
    run = launch.torchrun(job(body), *IMPATIENT).finish(0, LIMIT_S)
    assert run.stdout.count("finished") == 2
    for incident in run.incidents():
        assert incident["action"] == "report"
        assert incident["verdict"]["tier"] != "deadlock"


def test_ddp(launch):
    assert_unharmed(launch, "train_for(10)")


def test_fsdp2(launch):
    assert_unharmed(
        launch,
        """
        from torch.distributed.fsdp import fully_shard

        model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 8)).to(device)
        for part in (*model, model):
            fully_shard(part)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train_for(10)
        """,
    )


def test_a_slow_cuda_graph_capture(launch):
    # A CUDA call from the probe's thread would invalidate the capture.
    assert_unharmed(
        launch,
        """
        if RANK == 0:
            given = torch.ones(64, device=device)
            (given * 2 + 1).sum().item()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                doubled = given * 2
                time.sleep(6)
                result = doubled + 1
            given.fill_(3)
            graph.replay()
            assert result.sum().item() == 7 * 64
        train(5)
        """,
    )


def test_a_busy_pause_after_batched_transfers(launch):
    # The parts of a batch never retire in the recorder, so they look like pending transfers.
    assert_unharmed(
        launch,
        """
        sent, received = torch.ones(256, device=device), torch.zeros(256, device=device)
        send = dist.P2POp(dist.isend, sent, 1 - RANK)
        receive = dist.P2POp(dist.irecv, received, 1 - RANK)

        def pipeline():
            forward, backward = ([receive], [send]) if RANK else ([send], [receive])
            for batch in (forward, [send, receive], [send, receive], backward):
                for work in dist.batch_isend_irecv(batch):
                    work.wait()
            assert received.sum().item() == 256

        for _ in range(5):
            pipeline()
        end = time.monotonic() + 15
        while RANK == 0 and time.monotonic() < end:
            sum(range(100_000))
        pipeline()
        train(5)
        """,
    )


def test_rank_0_evaluates_in_a_loop_dominated_by_item(launch, loaded_gpu):
    assert_unharmed(
        launch,
        """
        if RANK == 0:
            matrix, end = torch.randn(8192, 8192, device=device), time.monotonic() + 15
            while time.monotonic() < end:
                score = (matrix @ matrix).mean()
                score.item()
        dist.barrier()
        train(5)
        """,
    )


def test_rank_0_waits_in_one_synchronize_for_queued_matmuls(launch, loaded_gpu):
    assert_unharmed(
        launch,
        """
        if RANK == 0:
            # Large, so that all of them fit in CUDA's queue of launches.
            matrix = torch.randn(12288, 12288, device=device)
            product = torch.empty_like(matrix)

            def multiply(times):
                began = time.monotonic()
                for _ in range(times):
                    torch.mm(matrix, matrix, out=product)
                torch.cuda.synchronize()
                return time.monotonic() - began

            multiply(1)
            print("waited", multiply(round(15 / (multiply(4) / 4))), flush=True)
        dist.barrier()
        train(5)
        """,
    )


def test_doctor_stress(launch, gpus, loaded_gpu):
    run = launch.ddpwatch("doctor", "--json", "--stress", "8").finish(0, LIMIT_S + 30 * len(gpus))
    report = json.loads(run.stdout)
    status = {check["name"]: check["status"] for check in report["checks"]}
    assert [status[name] for name in ("NVML", "CUDA", "cuDNN", "architecture")] == ["ok"] * 4
    stages = report["stress"]
    assert len(stages) == (1 if len(gpus) == 1 else len(gpus) + 1)
    assert all(stage["backend"] == "nccl" and stage["rounds"] > 0 for stage in stages)
    assert {peak["uuid"] for peak in stages[-1]["peaks"]} >= set(gpus)
    assert all(10 < peak["temperature_c"] < 110 for peak in stages[-1]["peaks"])
    assert run.processes() == []
