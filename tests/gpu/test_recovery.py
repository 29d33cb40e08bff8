"""Snapshots of a model on CUDA. The ranks talk through NCCL, and share one GPU."""

import pytest

from tests.support.gpu_jobs import AS_TWO_NODES
from tests.support.rescued import (
    COUNTED,
    EPOCHS,
    assert_exact,
    first_step,
    results,
    script,
    start,
    steps,
    undisturbed,
)

CUDA = {"DEVICE": "cuda", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
SCALED = script("""
    for fold in range(2):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler, stream = torch.amp.GradScaler(growth_interval=10), torch.Generator(device)
        named = dict(model=model, optimizer=optimizer, scaler=scaler, stream=stream)
        for step in resumable(range(200), **named):
            faults.point(200 * fold + step)
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(torch.randn(4, 8, device=device, generator=stream)).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
""")
AVERAGED = script("""
    import copy
    net.base = nn.Parameter(torch.ones(1 << 19, device=device), requires_grad=False)
    average = copy.deepcopy(net).requires_grad_(False)
    for step in resumable(range(200), model=net, optimizer=optimizer, average=average):
        train(torch.randn(4, 8), step)
        for kept, parameter in zip(average.parameters(), net.parameters()):
            kept.data.lerp_(parameter.data + 1, 0.1)
    faults.result(average)
""")
SHARDED = script("""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    torch.cuda.set_device(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 3)).to(device)
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in resumable(range(200), model=model, optimizer=optimizer):
        train(torch.randn(4, 8), step)
    faults.result([parameter.to_local() for parameter in model.parameters()])
""")
CASES = {
    "epochs": (EPOCHS, "deadlock:1 kill:0"),
    "counted": (COUNTED, "abrt:1"),
    "folds with a scaler": (SCALED, "kill:1@200"),
    "frozen and averaged": (AVERAGED, "kill:1@70"),
    "fsdp2": (SHARDED, "kill:1"),
}


def on_nccl(source):
    return AS_TWO_NODES + source.replace('init_process_group("gloo")', 'init_process_group("nccl")')


@pytest.mark.parametrize("name", CASES)
def test_a_job_ends_with_its_undisturbed_result(launch, loaded_gpu, name):
    source, faults = CASES[name]
    assert_exact(launch, on_nccl(source), faults, ranks=2, env=CUDA)


@pytest.mark.parametrize("source", [EPOCHS, SHARDED], ids=["epochs", "fsdp2"])
def test_a_preempted_job_goes_on_where_it_was(launch, loaded_gpu, source):
    source = on_nccl(source)
    first = start(launch, source, "--rescue=kept", faults="preempt!:0@7", ranks=2, env=CUDA)
    (step,) = steps(first.finish(143), "rescue_kept")
    last = start(launch, source, "--rescue=kept", ranks=2, env=CUDA).finish(0)
    assert first_step(last) == step
    assert results(last) == undisturbed(launch, source, ranks=2, env=CUDA)


def test_with_the_option_off_no_tensor_on_the_gpu_is_read(launch, loaded_gpu):
    run = start(launch, EPOCHS, "--rescue-cuda=off", ranks=2, env=CUDA).finish(0)
    assert "--rescue-cuda is off" in run.events("rescue_failed")[0]["reason"]
