"""Trainer and Lightning on CUDA and NCCL: their hangs, and their recovery."""

import pytest

from tests.support.gpu_jobs import AS_TWO_NODES
from tests.support.rescued import first_step, own_events, results, start, steps, undisturbed
from tests.support.trainers import LIGHTNING, TRAINER


def changed(source, **changes):
    for old, new in changes.values():
        assert old in source
        source = source.replace(old, new)
    return AS_TWO_NODES + source


def trainer(arguments=""):
    on_cpu = 'use_cpu=True, ddp_backend="gloo" if "RANK" in os.environ else None,'
    return changed(TRAINER, device=(on_cpu, f"ddp_find_unused_parameters=False, {arguments}"))


def lightning(strategy="ddp"):
    on_cpu = 'accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)),'
    return changed(
        LIGHTNING,
        device=(on_cpu, f"devices=1, num_nodes=2, strategy={strategy!r},"),
        noise=("torch.randn(8)", "torch.randn_like(x)"),
        average=('hasattr(kinds, "WeightAveraging")', str(strategy == "ddp")),
    )


SCRIPTS = {
    "Trainer": trainer(),
    "Trainer-fp16": trainer("fp16=True,"),
    "Trainer-fsdp": trainer("fsdp='full_shard', fsdp_config={'version': 2},"),
    "Lightning": lightning(),
    "Lightning-fsdp": lightning("fsdp"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_preempted_job_ends_with_its_undisturbed_result(launch, loaded_gpu, name):
    options = {"ranks": 2, "env": {"EPOCHS": 4, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}}
    first = start(launch, SCRIPTS[name], "--rescue=kept", faults="preempt!:0@25", **options)
    (step,) = steps(first.finish(143), "rescue_kept")
    last = start(launch, SCRIPTS[name], "--rescue=kept", **options).finish(0)
    assert first_step(last) == step > 25
    assert own_events(last, "adapter_skipped", "rescue_failed", "probe_error") == []
    assert results(last) == undisturbed(launch, SCRIPTS[name], **options)


WEDGED = """
def point(step):
    if step == 12 and faults.RANK == 1:
        torch.cuda._sleep(10**13)  # each rank's next all-reduce is queued, and never ends
faults.point = point
"""
# Compiled kernels are launched with the GIL held, and nothing else waits for the GPU.
COMPILED = """
from torch.optim.optimizer import register_optimizer_step_post_hook
scale, scaled = torch.compile(lambda x: 2 * x), torch.ones(8, device="cuda")
scale(scaled)
register_optimizer_step_post_hook(lambda *_: [scale(scaled) for _ in range(5000)])
"""
HUNG = {
    "Trainer": trainer().replace("# CALLBACKS", WEDGED),
    "Trainer-compiled": trainer().replace("# CALLBACKS", WEDGED + COMPILED),
    "Lightning": lightning().replace("# CALLBACKS", WEDGED),
}


@pytest.mark.parametrize("name", HUNG)
def test_an_all_reduce_that_never_ends_is_ended_by_default(launch, quiet_gpu, name):
    verdict = start(launch, HUNG[name], ranks=2, env={"EPOCHS": 4}).finish(124).verdict
    assert verdict["tier"] == "stuck"
    assert 0 not in verdict["culprits"] + verdict["suspects"]
