"""The weight checks on CUDA."""

import pytest

from tests.support.gpu_jobs import LIMIT_S, job

pytestmark = pytest.mark.ruined

ALARMS = ("replicas_diverged", "weights_not_finite", "steps_skipped")
BODY = """
    import time
    net = torch.nn.Linear(8, 8).to(device)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), fused=FUSED)
    scaler = torch.amp.GradScaler(init_scale=256.0)
    for step in range(200):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8, device=device)).square().mean()
        scaler.scale(loss * (float("inf") if FAULT == "steps_skipped" else 1)).backward()
        if FAULT == "replicas_diverged":
            net.bias.grad += RANK
        scaler.step(optimizer)
        scaler.update()
        if FAULT == "weights_not_finite" and step == 20:
            net.bias.data[0] = float("nan")
        time.sleep(0.05)
"""


def alarms(launch, fault, fused, *flags):
    script = job(BODY).replace("FUSED", str(fused)).replace("FAULT", repr(fault))
    run = launch.torchrun(script, *flags).finish(0, LIMIT_S)
    assert not run.events("probe_error")
    return [event["event"] for event in run.events() if event["event"] in ALARMS]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [None, *ALARMS])
def test_each_check_is_made_by_default(launch, fault, fused):
    assert alarms(launch, fault, fused)[:1] == [fault] * bool(fault)


def test_the_option_leaves_the_gpu_unread(launch):
    assert alarms(launch, "weights_not_finite", True, "--check-weights-cuda=off") == []
