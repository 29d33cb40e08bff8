import math
import random
import struct
from types import SimpleNamespace

import pytest

from ddpwatch.probe.weights import memory, scaler, tracker


@pytest.mark.parametrize("seed", range(30))
def test_shares_are_bounded_and_visit_every_parameter_at_any_pace(seed):
    rng = random.Random(seed)
    count, stride, first = rng.randint(1, 3000), 1 << rng.randint(0, 12), rng.randint(1, 99)
    visited = set()
    for turn in range(count // tracker.MAX_TENSORS + 2):
        indices, length = tracker.share((first + turn) * stride, count)
        assert len(indices) <= tracker.MAX_TENSORS and len(indices) * length <= tracker.MAX_ELEMENTS
        visited.update(indices)
    assert visited == set(range(count))


def test_windows_cover_a_tensor():
    assert {tracker.window_start(16 * n, 1000, 64) for n in range(200)} == set(range(0, 1000, 64))


def test_each_dtype_is_decoded():
    numbers = (1.5, -2.0, math.inf)
    single = struct.pack("3f", *numbers)
    assert memory.values(single, "torch.float32") == numbers
    assert memory.values(struct.pack("3d", *numbers), "torch.float64") == numbers
    assert memory.values(struct.pack("3e", *numbers), "torch.float16") == numbers
    halves = b"".join(single[start + 2 : start + 4] for start in (0, 4, 8))
    assert memory.values(halves, "torch.bfloat16") == numbers


@pytest.mark.parametrize(
    ("stepping", "torch_optimizer", "ruinous"),
    [(False, True, 26), (True, True, 0), (False, False, 0)],
)
def test_on_a_gpu_a_skip_is_an_update_with_no_step(monkeypatch, stepping, torch_optimizer, ruinous):
    monkeypatch.setattr(scaler, "_are_torch_optimizers", lambda _: torch_optimizer)
    flag = SimpleNamespace(is_cpu=False)  # it has no item(), which would wait for the GPU
    gradscaler = SimpleNamespace(
        _init_scale=65536.0,
        _backoff_factor=0.5,
        _growth_factor=2.0,
        _growth_interval=2000,
        _per_optimizer_states={1: {"found_inf_per_device": {"cuda:0": flag}}},
    )
    steps = iter(range(100) if stepping else [5] * 100)
    checks = SimpleNamespace(may_use_cuda=lambda: False, steps=lambda: next(steps))
    counter = scaler.SkipCounter(checks, gradscaler)
    for _ in range(100):
        counter.before_update(gradscaler)
    assert counter.ruinous == ruinous
