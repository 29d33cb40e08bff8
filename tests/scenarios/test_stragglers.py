"""Real gloo jobs. Steps are sleeps, so that a busy machine slows every rank alike."""

SCRIPT = """
    import os, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step_s = 0.2 * (float(os.environ["SLOWER"]) if dist.get_rank() == 1 else 1)
    for _ in range(int(os.environ["STEPS"])):
        time.sleep(step_s)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
"""


def test_the_slow_rank_is_named_and_an_even_job_is_left_alone(launch, loopback):
    # Side by side, since each needs most of a minute. The slow jobs have 60 s of steps.
    slow = launch.within("slow").torchrun(SCRIPT, env={"SLOWER": 1.5, "STEPS": 200})
    even = launch.within("even").torchrun(SCRIPT, env={"SLOWER": 1, "STEPS": 250})
    nodes = loopback.torchrun(SCRIPT, nodes=2, env={"SLOWER": 1.5, "STEPS": 200})

    assert [node.await_event("straggler_detected")["rank"] for node in nodes] == [1, 1]
    event = slow.await_event("straggler_detected")
    assert event["rank"] == 1
    assert 0.15 <= event["lost_share"] <= 0.6
    assert even.finish(0).events("straggler_detected") == []
    assert len(slow.events("straggler_detected")) == 1
