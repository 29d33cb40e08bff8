"""Which changes of the training loop the probe notices."""

import itertools

import pytest

from ddpwatch.probe import step_timer


class Optimizer:
    def __init__(self):
        self.param_groups, self.state = [{}], {}


@pytest.fixture
def timer(monkeypatch):
    monkeypatch.setattr(step_timer, "monotonic", itertools.count(1).__next__)
    return step_timer.StepTimer()


def train(timer, *optimizers):
    for _ in range(30):
        for optimizer in optimizers:
            timer.note(optimizer)
    return timer.loop


def test_optimizers_that_take_turns_are_one_loop(timer):
    assert train(timer, Optimizer(), Optimizer(), Optimizer()) == 1
    assert timer.last_step_s == 3


def test_another_optimizer_is_another_loop_even_at_the_old_ones_address(timer):
    assert [train(timer, Optimizer()) for _ in range(3)] == [1, 2, 3]


def test_another_caller_or_more_parameters_make_another_loop(timer):
    optimizer, loops = Optimizer(), []
    train(timer, optimizer)
    for unfrozen in (0, 0, 1):
        optimizer.state = dict.fromkeys(range(unfrozen))
        loops.append(train(timer, optimizer))
    assert loops == [2, 2, 3]
