"""Which step a rescue would be of, on real tensors and optimizers in this process."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
from ddpwatch.probe.rescue import cuda, models, rescue_file
from ddpwatch.probe.rescue.models import RescueError
from ddpwatch.probe.rescue.state import TrainingState

from tests.support.rescued import plain


class Loop:
    """Calls the state's methods where the probe's hooks would."""

    def __init__(self, on_gpu=False, **extras):
        self.model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.extras = {name: make(self) for name, make in extras.items()}
        objects = {"model": self.model, "optimizer": self.optimizer, **self.extras}
        self.state = TrainingState(objects, 0, on_gpu)

    def forward(self):
        self.state.note_boundary()
        self.model(torch.randn(4, 200)).pow(3).sum().backward()

    def update(self):
        self.state.begin_update()
        self.optimizer.step()
        self.state.end_update("optimizer")

    def train(self, steps, after=lambda: None):
        for _ in range(steps):
            self.forward(), self.update(), after()

    def rescue(self):
        boundary = self.state.last_whole_step([])
        self.state.check_unchanged(boundary)
        return boundary.step, self.state.state_dicts(boundary)


def schedule(loop):
    return torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.5)


def test_a_forward_pass_does_not_leak_into_the_last_whole_step():
    loop = Loop()
    loop.train(2)
    expected = plain(loop.model.state_dict())
    loop.forward()
    step, saved = loop.rescue()
    assert (step, plain(saved["model"])) == (2, expected)
    assert plain(loop.model.state_dict()) != expected


def test_a_schedule_by_epochs_may_be_due_so_only_the_next_step_is_whole():
    loop = Loop(schedule=schedule)
    loop.train(3)
    with pytest.raises(RescueError, match="`schedule` may not have been updated"):
        loop.rescue()
    loop.extras["schedule"].step()
    loop.forward()
    assert loop.rescue()[1]["schedule"]["last_epoch"] == 1


def test_a_schedule_that_was_not_named_is_known_by_its_rates():
    loop = Loop()
    unnamed = schedule(loop)
    loop.train(3, unnamed.step)
    loop.train(1)
    with pytest.raises(RescueError, match="schedule has not been stepped"):
        loop.rescue()
    unnamed.step()
    assert loop.rescue()[1]["optimizer"]["param_groups"][0]["lr"] == 0.001 / 16


def test_a_schedule_that_is_stepped_inside_the_step_is_refused():
    loop = Loop(schedule=schedule)
    loop.train(1)
    loop.forward()
    loop.extras["schedule"].step()
    with pytest.raises(RescueError, match="between a forward pass and optimizer"):
        loop.update()


@pytest.mark.parametrize("what", ["model", "average"])
def test_large_tensors_that_were_changed_in_place_are_refused(what):
    loop = Loop(average=lambda loop: torch.optim.swa_utils.AveragedModel(loop.model))
    loop.train(2)
    loop.forward()
    assert loop.rescue()[0] == 2
    with torch.no_grad():
        next(loop.extras.get(what, loop.model).parameters()).add_(1)
    with pytest.raises(RescueError, match="changed in place"):
        loop.rescue()


def test_a_step_is_whole_only_when_every_optimizer_has_taken_it():
    loop = Loop(second=lambda _: torch.optim.SGD([torch.ones(1, requires_grad=True)]))
    loop.train(1)
    loop.forward()
    with pytest.raises(RescueError, match="middle of step"):
        loop.rescue()
    loop.state.begin_update(), loop.state.end_update("second"), loop.forward()
    assert loop.rescue()[0] == 1


def test_under_a_stand_in_gpu_the_step_is_the_one_that_the_gpu_has_reached(monkeypatch):
    gpu = types.SimpleNamespace(queued=0, reached=1e9)

    def mark():
        gpu.queued += 1
        return types.SimpleNamespace(query=lambda number=gpu.queued: number <= gpu.reached)

    monkeypatch.setattr(cuda, "_mark", mark)
    loop = Loop(on_gpu=True, schedule=schedule)
    loop.train(2, loop.extras["schedule"].step)
    gpu.reached = gpu.queued + 1  # it hangs in the third step's backward, and the CPU goes on
    loop.train(3, loop.extras["schedule"].step)
    step, saved = loop.rescue()
    adam = saved["optimizer"]
    assert (step, saved["schedule"]["last_epoch"], adam["state"][0]["step"]) == (2, 2, 2)
    assert adam["param_groups"][0]["lr"] == 0.001 / 4
    gpu.reached += 1  # into the third update
    with pytest.raises(RescueError, match="not between two updates"):
        loop.rescue()


def test_the_prefixes_of_wrappers_go_at_any_depth_and_a_child_named_module_stays():
    def compiled(module):
        return torch.nn.ModuleDict({"_orig_mod": module})

    inner = torch.nn.ModuleDict({"module": compiled(torch.nn.Linear(1, 1, bias=False))})
    model = torch.nn.Sequential(compiled(torch.nn.DataParallel(inner)))
    assert models.plain_keys(model, list(model.state_dict())) == ["0.module.weight"]


@pytest.mark.parametrize(
    ("key", "value", "sound"),
    [
        ("w", "inf", False),
        ("w", "nan", False),
        ("w", "3e38", True),
        ("mask", "-inf", True),
        ("mask", "nan", False),
    ],
)
def test_only_what_is_learnt_must_be_free_of_infinities(key, value, sound):
    state = {"step": 1, "model": {key: torch.full((3,), float(value))}}
    with (
        contextlib.nullcontext()
        if sound
        else pytest.raises(RescueError, match=f"model.{key} is not")
    ):
        rescue_file.check_finite(state, ("model.w.",))


def test_buffers_that_are_replaced_or_resized_are_rescued_as_they_were():
    loop = Loop()
    layer = loop.model[1]
    changes = [
        lambda: layer.register_buffer("seen", torch.arange(3.0)),
        lambda: layer.seen.resize_(5).fill_(2),
        lambda: setattr(layer, "seen", torch.ones(2, 2)),
        lambda: setattr(layer.running_mean, "data", torch.randn(200)),
    ]
    for change in changes:
        change()
        loop.train(1)
        expected = plain(loop.model.state_dict())
        loop.forward()
        layer.seen.add_(1)
        assert plain(loop.rescue()[1]["model"]) == expected


def test_parameters_can_still_be_swapped_and_are_freed_with_the_model():
    loop = Loop()
    loop.train(2)
    torch.utils.swap_tensors(loop.model[0].bias, torch.nn.Parameter(torch.ones(200)))
    weight, mean = weakref.ref(loop.model[0].weight), weakref.ref(loop.model[1].running_mean)
    del loop.model, loop.optimizer
    gc.collect()
    assert weight() is None and mean() is None
