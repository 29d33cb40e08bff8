"""Runs that learn less than they seem to. Each has its cure, and healthy look-alikes."""

import pytest

from tests.support import rescued, trainers
from tests.support.jobs import job

ALARMS = ("ranks_share_data", "epochs_repeat_order", "weights_unchanged")
# It trains until an alarm has come, or until every check has had time to raise one.
LOOP = """
    from torch.utils.data import DataLoader, DistributedSampler
    torch.manual_seed(0)
    rows = torch.randn(160, 8)
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, 4, sampler=sampler)
    each_epoch, each_step = sampler.set_epoch, lambda step: None
    {setup}
    for epoch in range(12):
        each_epoch(epoch)
        for step, x in enumerate(loader, epoch * len(loader)):
            optimizer.zero_grad()
            (model(x) - x[:, :1].sin()).pow(2).mean().backward()
            optimizer.step()
            each_step(step)
            time.sleep(0.05)
"""
SCHEDULE = (
    "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: {});"
    " each_step = lambda _: schedule.step()"
)
SHARDED = (
    "from torch.distributed.fsdp import fully_shard; model = fully_shard(torch.nn.Linear(8, 2));"
    " optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
)
FAULTY = {
    "no sampler under FSDP2": (
        f"{SHARDED}; loader = DataLoader(rows, 8, shuffle=True)",
        "ranks_share_data",
        "DistributedSampler",
    ),
    "no sampler": (
        "loader = DataLoader(rows, 8, shuffle=True)",
        "ranks_share_data",
        "DistributedSampler",
    ),
    "no set_epoch": ("each_epoch = int", "epochs_repeat_order", "set_epoch"),
    "seeded in each epoch": (
        "loader = DataLoader(rows[RANK::2], 4, True); each_epoch = lambda _: torch.manual_seed(1)",
        "epochs_repeat_order",
        "Seed the generators once",
    ),
    "a short schedule": (SCHEDULE.format("max(0, 1 - n / 20)"), "weights_unchanged", "as long as"),
    "stale parameters": (
        "model = DistributedDataParallel(torch.nn.Linear(8, 1))",
        "weights_unchanged",
        "Make the optimizer after",
    ),
}
HEALTHY = {
    "a sampler, and set_epoch": "",
    "seeded anew": "loader = DataLoader(rows[RANK::2], 4, True); each_epoch = torch.manual_seed",
    "a schedule as long as the run": SCHEDULE.format("max(0, 1 - n / 240)"),
    "the optimizer made last": (
        "model = DistributedDataParallel(torch.nn.Linear(8, 1));"
        " optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
    ),
    "a fixed order": "sampler.shuffle = False; each_epoch = int",
    "warm-up, and a frozen layer": (
        "optimizer.add_param_group({'params': [torch.nn.Parameter(torch.ones(9), False)]}); "
        + SCHEDULE.format("n / 1000")
    ),
    "shared validation": ("each_step = lambda _: torch.no_grad()(model)(rows[:4])"),
    "FSDP2": SHARDED,
    "tensor parallelism": (
        "from torch.distributed.tensor import Replicate, init_device_mesh;"
        " from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module;"
        " style = ColwiseParallel(output_layouts=Replicate());"
        " model = parallelize_module(torch.nn.Linear(8, 2), init_device_mesh('cpu', (2,)), style);"
        " optimizer = torch.optim.SGD(model.parameters(), lr=0.01);"
        " loader = DataLoader(rows, 8, shuffle=True)"
    ),
}


def alarms(launch, setup):
    run = launch.torchrun(job(LOOP.replace("{setup}", setup))).finish(0)
    assert not run.events("probe_error") + run.events("watchdog_error")
    return [event for event in run.events() if event["event"] in ALARMS]


@pytest.mark.parametrize("name", FAULTY)
def test_the_alarm_comes_once_with_its_line_and_its_fix(launch, name):
    setup, expected, fix = FAULTY[name]
    (alarm,) = alarms(launch, setup)
    assert (alarm["event"], alarm["ranks"]) == (expected, [0, 1])
    assert fix in alarm["message"]
    assert alarm["file"].endswith("train.py")


def test_an_order_that_one_rank_alone_repeats_is_laid_to_that_rank(launch):
    seeding = "each_epoch = lambda epoch: torch.manual_seed(epoch * RANK)"
    (alarm,) = alarms(launch, f"loader = DataLoader(rows[RANK::2], 4, True); {seeding}")
    assert (alarm["event"], alarm["ranks"]) == ("epochs_repeat_order", [0])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_cured_or_healthy_run_raises_none(launch, name):
    assert alarms(launch, HEALTHY[name]) == []


# For each library: its script, an edit that wastes the run, and the alarm for that.
LIBRARIES = {
    "Trainer": (trainers.TRAINER, ("learning_rate=0.01", "learning_rate=0.0"), "weights_unchanged"),
    "Lightning": (
        trainers.LIGHTNING,
        ('accelerator="cpu",', 'accelerator="cpu", use_distributed_sampler=False,'),
        "ranks_share_data",
    ),
}


@pytest.mark.parametrize("is_wasted", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_trainer_raises_an_alarm_only_if_its_run_is_wasted(launch, library, is_wasted):
    source, edit, expected = LIBRARIES[library]
    source = source.replace(*edit) if is_wasted else source
    env = {"EPOCHS": 6, "STEP_S": 0.08}
    run = rescued.start(launch, source, ranks=2, env=env, modules=trainers.MODULES).finish(0)
    raised = [event["event"] for event in run.events() if event["event"] in ALARMS]
    assert raised == [expected] * is_wasted
