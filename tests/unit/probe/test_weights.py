import math
import random
from types import SimpleNamespace

import pytest

from ddpwatch.probe.weights import reading, scaler, tracker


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


def test_elements_of_any_dtype_and_layout_are_read_in_the_order_of_their_storage():
    torch = pytest.importorskip("torch")
    numbers = torch.arange(24.0).view(1, 2, 3, 4)
    tensors = [numbers.to(kind) for kind in (torch.bfloat16, torch.float64, torch.float16)]
    tensors += [numbers.to(memory_format=torch.channels_last), torch.nn.Parameter(numbers)[0, 1]]
    assert all(map(reading.is_dense, tensors)) and not reading.is_dense(numbers[..., ::2])
    found = reading.read([(tensor, 1, 3) for tensor in tensors])
    assert found == [[1, 2, 3]] * 3 + [[12, 1, 13], [13, 14, 15]]


def test_a_scalers_flags_are_read_rarely_until_they_show_a_skip():
    reads, skipped = [], False
    flag = SimpleNamespace(item=lambda: reads.append(1) or skipped)
    states = {1: {"found_inf_per_device": {"cuda:0": flag}}}
    gradscaler = SimpleNamespace(_per_optimizer_states=states, get_scale=lambda: 1e-9)
    counter = scaler.SkipCounter()
    for _ in range(10_000):
        counter.before_update(gradscaler, math.inf, bool)
    assert len(reads) < 100 and not counter.ruinous
    skipped = True
    for _ in range(2_000):
        counter.before_update(gradscaler, math.inf, bool)
    assert counter.ruinous == scaler.MIN_SKIPS
