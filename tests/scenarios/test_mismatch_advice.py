"""Each script deadlocks, is given advice, and follows that advice when it is restarted."""

import re
import textwrap

import pytest

from tests.support.jobs import job
from tests.support.trainers import imported_by

CURED = 'CURED = os.environ["DDPWATCH_ATTEMPT"] == "1"\n'
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}

UNEVEN = """
    import contextlib
    for epoch in range(2):
        with model.join() if CURED else contextlib.nullcontext():
            for batch in range(3 + RANK):
                train(1)
        if epoch == 0:
            dist.barrier()
"""
BARRIER = """
    def save():
        if RANK == 0:
            torch.save(layer.state_dict(), "model.pt")
        elif not CURED:
            dist.barrier()
        if CURED:
            dist.barrier()
    for step in range(4):
        train(1)
        save()
"""
METRIC = """
    import torchmetrics
    error = torchmetrics.MeanSquaredError(sync_on_compute=not CURED)
    for step in range(4):
        train(1)
        if RANK == 0:
            error.update(torch.ones(2), torch.zeros(2))
            print("error", error.compute())
"""
SHARDED = """
    from torch.distributed.fsdp import fully_shard
    sharded = fully_shard(torch.nn.Linear(8, 8))
    if RANK == 0 or CURED:
        whole = {name: value.full_tensor() for name, value in sharded.state_dict().items()}
    dist.barrier()
"""
WRAPPER = """
    normed = DistributedDataParallel(torch.nn.BatchNorm1d(8))
    if RANK == 0:
        for batch in torch.randn(3, 4, 8):
            (normed.module if CURED else normed)(batch)
    dist.barrier()
"""
UNEVEN_VALIDATION = """
    total = torch.zeros(1)
    for batch in range(2 + RANK):
        total += 1
        CURED or dist.all_reduce(total)
    CURED and dist.all_reduce(total)
    dist.barrier()
"""
TRAINER = """
    import os, torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Net(torch.nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": super().forward(x).pow(2).mean()}

    class Evaluate(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            here = os.environ["DDPWATCH_ATTEMPT"] == "1" or args.process_index == 0
            control.should_evaluate = state.global_step == 4 and here

    rows = [{"x": x, "labels": torch.zeros(1)} for x in torch.randn(160, 8)]
    args = TrainingArguments(
        "run", use_cpu=True, ddp_backend="gloo", max_steps=8, save_strategy="no", report_to="none"
    )
    Trainer(Net(8, 1), args, train_dataset=rows, eval_dataset=rows, callbacks=[Evaluate()]).train()
    print("finished", flush=True)
    torch.distributed.destroy_process_group()
"""
LIGHTNING = """
    import os, torch, lightning
    CURED = os.environ["DDPWATCH_ATTEMPT"] == "1"

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 1)
        def training_step(self, x, step):
            return self.layer(x).pow(2).mean()
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("extra", torch.tensor(1.0), sync_dist=not CURED, rank_zero_only=CURED)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, logger=False,
        enable_checkpointing=False
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(128, 16), batch_size=16))
    print("finished", flush=True)
"""


def plain(body):
    return job(CURED + textwrap.dedent(body))


CASES = {
    "uneven batches": (
        plain(UNEVEN),
        r"rank 0 left the loop early.*join\(\)",
        "`barrier`.*`train`",
    ),
    "a barrier in one branch": (
        plain(BARRIER),
        r"only rank 1 is in `save`, a barrier, by not taking `if RANK == 0`.*out of the branch",
        "rank 0 is in `train`.*rank 1 is in `save`",
    ),
    "a metric": (
        plain(METRIC),
        r"only rank 0 .*`compute`.*sync_on_compute=False",
        "0 is in `compute`",
    ),
    "a sharded model": (
        plain(SHARDED),
        r"only rank 0 .*sharded model.* on all ranks",
        "`full_tensor`",
    ),
    "the DDP wrapper": (plain(WRAPPER), r"only rank 0 .*model\.module", "0 is in `forward`"),
    "uneven validation": (
        plain(UNEVEN_VALIDATION),
        r"only rank 1 .*after the loop",
        "`all_reduce`",
    ),
    "Trainer": (
        TRAINER,
        r"only rank 0 is in `evaluate`.* on all ranks",
        r"trainer\.py\), rank 0 is in `evaluate`.*rank 1 is in `training_step`",
    ),
    "Lightning": (
        LIGHTNING,
        r"only rank 0 .*sync_dist=True.*rank_zero_only=True",
        "rank 0 is in `on_",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_cures_the_script(launch, name):
    script, advice, divergence = CASES[name]
    run = launch.torchrun(script, "--max-restarts=1", env=OFFLINE, modules=imported_by(script))
    verdict = run.finish(0).verdict
    assert verdict["cause"] == "collective_mismatch"
    assert re.search(advice, verdict["advice"])
    assert ("join()" in verdict["advice"]) == (name == "uneven batches")
    assert re.search(divergence, verdict["divergence"])
    assert verdict["divergence"] in run.stderr.partition("\nddpwatch: ")[2]
    assert len(run.events("job_started")) == 2
    assert run.stdout.count("finished") == 2
