"""Three ranks fall out of step, are told where, and follow the advice when they are restarted."""

import re

import pytest

from tests.scenarios.test_mismatch_advice import CURED, OFFLINE, plain
from tests.support.jobs import marked, unharmed
from tests.support.trainers import imported_by

CACHE = """
    def index():
        if RANK != 2 or os.path.exists("late"):
            if not CURED:
                dist.barrier()  # here
        if CURED:
            dist.barrier()
    index()
    for step in range(3):
        train(1)
        dist.barrier()
"""
SKIPPED_LAYER = """
    from torch.distributed.fsdp import fully_shard

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.head = torch.nn.Linear(48, 6), torch.nn.Linear(6, 3)
        def forward(self, hidden, image):
            if image is not None:
                hidden = hidden + self.image(image)
            elif CURED:
                hidden = hidden + 0 * self.image(torch.zeros(4, 48))
            return self.head(hidden).sum()  # here

    net = Net()
    for part in (net.image, net.head, net):
        fully_shard(part)
    for step in range(6):
        net(torch.ones(4, 6), None if (RANK, step) == (1, 3) else torch.ones(4, 48)).backward()
"""
SHARDED_LOOP = """
    from torch.distributed.fsdp import fully_shard
    sharded = fully_shard(torch.nn.Linear(8, 8))
    for batch in range(3 if RANK == 1 and not CURED else 4):
        sharded(torch.ones(8)).sum().backward()
    dist.barrier()  # here
"""
SHARDED_SAVE = """
    from torch.distributed.fsdp import fully_shard
    sharded = fully_shard(torch.nn.Linear(64, 64))
    for step in range(4):
        sharded(torch.ones(64)).sum().backward()
        if step == 2 and (RANK == 0 or CURED):
            bias = sharded.state_dict()["bias"].full_tensor()  # here
"""
PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    stage = PipelineStage(torch.nn.Linear(8, 8), RANK, WORLD, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    inputs, target = [torch.ones(8, 8)] * (RANK == 0), torch.ones(8, 8) if RANK == 2 else None
    schedule.step(*inputs, target=target)
    if RANK == 2 or CURED:
        schedule.eval(*inputs, target=target)  # here
    dist.barrier()
"""
BACKGROUND = """
    import torch.distributed.checkpoint as dcp
    group = dist.new_group() if CURED else None
    for step in range(3):
        saving = dcp.async_save(layer.state_dict(), checkpoint_id=f"{step}", process_group=group)
        time.sleep(0.5 if RANK == 0 else 0)
        dist.barrier()  # here
        saving.result()
        train(1)
"""
RECOMPILE = """
    def tuned_together(graph, inputs):
        dist.all_reduce(torch.ones(1))
        return graph.forward

    double = torch.compile(lambda x: x * 2, backend=tuned_together, dynamic=CURED)
    for step in range(4):
        double(torch.ones(7 if (RANK, step) == (1, 2) else 5))  # here
        dist.barrier()
"""
IN_BRANCH = """
    for step in range(3):
        train(1)
        if RANK == 0 or CURED:
            dist.all_gather_object([None] * WORLD, step)  # here
        dist.barrier()
"""
SIZES = """
    found = torch.ones(8 if RANK == 1 or CURED else 4)
    dist.all_gather([torch.empty_like(found) for _ in range(WORLD)], found)  # here
    dist.barrier()
"""
NEW_GROUP = """
    for members in ([0, 1], [1, 2]):
        if RANK in members or CURED:
            dist.new_group(members)  # here
    dist.barrier()
"""
LIBRARYS_GROUP = """
    wrapped = DistributedDataParallel(torch.nn.Linear(8, 8), process_group=dist.new_group())
    for batch in range(3 if RANK == 1 and not CURED else 4):
        wrapped(torch.ones(8)).sum().backward()
    dist.barrier()  # here
"""
WRONG_GROUP = """
    group = dist.new_group()
    if RANK == 1 and not CURED:
        dist.all_reduce(torch.ones(1), group=group)  # here
    else:
        dist.all_reduce(torch.ones(1))
"""
LIGHTNING_SAVE = f"""
    import os, torch, lightning
    {CURED}
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, x, step):
            return self.layer(x).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=3, strategy="ddp", max_epochs=1, logger=False,
        enable_checkpointing=False
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=2))
    if trainer.is_global_zero or CURED:
        trainer.save_checkpoint("last.ckpt")  # here
    trainer.strategy.barrier()
    print("finished", flush=True)
"""
CASES = {
    "a barrier that paired with a later one": (plain(CACHE), "move it out of the branch"),
    "a skipped sharded layer": (plain(SKIPPED_LAYER), "dummy input"),
    "fewer batches under FSDP": (plain(SHARDED_LOOP), "rank 1 left the loop early, after fewer"),
    "a sharded save on rank 0": (plain(SHARDED_SAVE), "needs every rank's shard"),
    "one stage evaluates": (plain(PIPELINE), "Call it on every stage"),
    "a background save": (plain(BACKGROUND), "a group of its own"),
    "a lone recompile": (plain(RECOMPILE), "only rank 1 is compiling"),
    "a gather in one branch": (plain(IN_BRANCH), "Call it on all ranks"),
    "different sizes": (plain(SIZES), "padding"),
    "new_group by its members": (plain(NEW_GROUP), "whether they are members or not"),
    "fewer batches on a library's group": (plain(LIBRARYS_GROUP), "rank 1 left the loop early"),
    "the wrong group": (plain(WRONG_GROUP), "Check each `group=` argument"),
    "a library's save on rank 0": (LIGHTNING_SAVE, "the library decides which of them write"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_call_at_fault_is_named_and_the_advice_cures_it(launch, name):
    script, advice = CASES[name]
    flags = "--max-restarts=1", "--hang-timeout=12"
    run = launch.torchrun(script, *flags, ranks=3, env=OFFLINE, modules=imported_by(script))
    assert advice in run.finish(0).verdict["advice"]
    assert re.search(r"^  .* train\.py:\d+ .*# here", run.stderr, re.M)
    assert len(run.events("job_started")) == 2


def test_a_collective_that_ranks_make_from_different_lines_is_not_blamed(launch):
    script = plain("""
        for step in range(3):
            if RANK == 0:
                dist.broadcast(torch.ones(1), 0)
            else:
                dist.broadcast(torch.empty(1), 0)
            train(1)
        if RANK == 1 and not CURED:
            dist.barrier()  # here
        train(1)
    """)
    verdict = launch.torchrun(script, "--max-restarts=1", ranks=3).finish(0).verdict
    assert (verdict["culprits"], marked(verdict)) == ([1], True)
    assert "first differ" not in verdict["summary"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_dataset_that_yields_nothing_in_a_worker(launch, shards):
    script = plain(f"""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    for shard in range({shards})[RANK::WORLD]:
                        yield torch.ones(8)

        for _, batch in zip(range(5), torch.utils.data.DataLoader(Stream(), num_workers=1)):
            train(1)
    """)
    run = launch.torchrun(script)
    if shards == 2:
        unharmed(run, pause_s=0)
        return
    stall = run.await_event("stall_detected")
    assert (stall["cause"], stall["culprits"]) == ("loader_empty", [1])
    assert "fewer shards than ranks" in run.verdict["advice"]
