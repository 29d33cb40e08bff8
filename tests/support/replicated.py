"""Many ways of training one model on three ranks, in one job. Run it under ddpwatch.

After each, every rank appends what its probe has found to `reports-RANK.jsonl`.
"""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
checks = sys.modules["_ddpwatch_probe"]._probe.weights
NAN, INF = float("nan"), float("inf")
CASES, reports = [], []
case = CASES.append


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def train(model, optimizer=None, steps=136, before=None, after=None, skip=(), dtype=None):
    optimizer = optimizer or sgd(model)
    for step in range(steps):
        optimizer.zero_grad()
        x = torch.randn(4, 8, dtype=dtype)
        (model(x) - x[:, :2]).square().mean().backward()
        if before:
            before(step)
        if step not in skip:
            optimizer.step()
        if after:
            after(step)
        note(ended=False)
    note(ended=True)


def note(ended):
    report = checks.describe(ended)
    if report != (reports[-1] if reports else None):
        reports.append(report)


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= world


@case
def ok_plain():
    train(DDP(net()))


@case
def ok_ignored_parameters():
    model = net()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model))


@case
def ok_separate_trials():
    train(net())


@case
def ok_a_group_for_each_trial():
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    train(DDP(net(), process_group=groups[rank == 2]))


@case
def ok_zero():
    model = DDP(net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


@case
def ok_each_rank_updates_a_part_and_broadcasts_it():
    model = DDP(net())
    owned = list(enumerate(model.parameters()))

    def drop(_):
        for n, parameter in owned:
            parameter.grad = parameter.grad if n % world == rank else None

    train(
        model,
        steps=72,
        before=drop,
        after=lambda _: [dist.broadcast(p.data, n % world) for n, p in owned],
    )


@case
def ok_post_local_sgd():
    model = DDP(net())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 5)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(200, 5)))


@case
def ok_local_sgd_by_hand():
    model = DDP(net())
    weights = [parameter.data for parameter in model.parameters()]
    with model.no_sync():
        train(model, steps=330, after=lambda step: step % 50 == 49 and average(weights))


@case
def ok_gradients_averaged_by_hand():
    model = DDP(net()).module
    train(model, steps=72, before=lambda _: average(p.grad for p in model.parameters()))


@case
def ok_join():
    model = DDP(net())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        with model.join():
            train(model, optimizer, steps=20 + 7 * rank)


@case
def ok_rank_0_warms_up_alone():
    model = DDP(net())
    optimizer = sgd(model)
    train(model, optimizer, steps=2)
    train(model.module, optimizer, steps=5 * (rank == 0))
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    train(model, optimizer)


@case
def ok_masks_and_placeholders():
    model = net()
    model.mask = nn.Parameter(torch.tensor([-INF, 0, INF]))
    model.unset = nn.Parameter(torch.full((3,), NAN), requires_grad=False)
    model.register_forward_hook(lambda m, _, out: out + m.mask[1])
    train(DDP(model))


@case
def ok_nan_is_rolled_back():
    model = DDP(net())
    good = {name: value.clone() for name, value in model.state_dict().items()}
    train(
        model,
        before=lambda step: step == 31 and [p.grad.fill_(NAN) for p in model.parameters()],
        after=lambda step: step == 33 and model.load_state_dict(good),
    )


@case
def ok_parameters_are_swapped_and_replaced():
    model = net()

    def change(step):
        if step % 3 == 0:
            for parameter in model.parameters():
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
        if step % 3 == 1:
            flat = nn.utils.parameters_to_vector(model.parameters()).detach()
            nn.utils.vector_to_parameters(flat, model.parameters())

    train(model, after=change)


@case
def ok_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(net(), mesh=init_device_mesh("cpu", (world,))), steps=40)


@case
def bypass():
    model = DDP(net())
    train(model.module)


@case
def bypass_in_bfloat16():
    model = DDP(net().bfloat16())
    train(model.module, dtype=torch.bfloat16)


@case
def always_no_sync():
    model = DDP(net())
    with model.no_sync():
        train(model)


@case
def unfrozen_later():
    model = net()
    model[2].bias.requires_grad_(False)
    model = DDP(model)
    model.module[2].bias.requires_grad_(True)
    train(model)


@case
def schedule_on_one_rank():
    model = DDP(net())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, after=lambda _: rank == 0 and schedule.step())


@case
def step_skipped_on_one_rank():
    train(DDP(net()), skip=[5] * (rank == 1))


@case
def reset_on_one_rank():
    model = DDP(net())
    train(model, after=lambda step: (step, rank) == (9, 2) and model.module[2].reset_parameters())


@case
def loaded_on_one_rank():
    model = DDP(net())
    if rank == 0:
        model.module.load_state_dict(net().state_dict())
    train(model)


@case
def nan():
    model = DDP(net())
    train(model, before=lambda step: step == 20 and [p.grad.fill_(NAN) for p in model.parameters()])


@case
def one_element_overflows():
    model = net()
    model.spare = nn.Parameter(torch.ones(3))
    train(model, after=lambda step: step == 20 and model.spare.data[2].fill_(INF))


@case
def nan_from_the_checkpoint():
    model = net().half()
    for parameter in model.parameters():
        parameter.data.fill_(NAN)
    train(model, steps=20, dtype=torch.half)


@case
def nan_in_a_shard():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net(), mesh=init_device_mesh("cpu", (world,)))
    train(model, steps=9, before=lambda step: step == 4 and model[0].weight.grad.mul_(NAN))


@case
def ok_a_class_is_masked_in_mid_run():
    model = net()
    model.scores = nn.Parameter(torch.ones(3))
    train(DDP(model, find_unused_parameters=True), after=lambda n: n == 20 and mask(model.scores))


def mask(parameter):
    parameter.data[1:] = -INF


def with_a_temperature(ignored=False, **options):
    model, temperature = DDP(net()), nn.Parameter(torch.ones(1))
    temperature._ddp_ignored = ignored
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.02)
    hooks = {name: lambda _, use=use: use([temperature.grad]) for name, use in options.items()}
    train(lambda x: model(x) * temperature, optimizer, **hooks)


@case
def trained_outside_ddp():
    with_a_temperature()


@case
def ok_outside_ddp_but_averaged_by_hand():
    with_a_temperature(before=average)


@case
def ok_outside_ddp_and_marked_as_the_ranks_own():
    with_a_temperature(ignored=True)


@case
def ok_a_profiler_and_a_dispatch_mode_see_no_read():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "aten.cat" not in str(function)
            return function(*args, **(kwargs or {}))

    model = net()
    optimizer = sgd(model)
    train(model, optimizer, steps=2)
    with Recording():
        train(model, optimizer, steps=4)
    with torch.profiler.profile() as profile:
        train(model, optimizer, steps=4)
    assert "aten::cat" not in {event.name for event in profile.events()}


def scaled(overflows, steps=80, fused=False, **options):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", **options)
    for step in range(steps):
        optimizer.zero_grad()
        out = model(torch.randn(4, 8)) * (1e9 if overflows(step) else 1)
        scaler.scale(out.half().float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    note(ended=True)


@case
def ok_the_scale_starts_far_too_high():
    scaled(lambda _: False, init_scale=2.0**70)


@case
def ok_every_other_step_is_skipped():
    scaled(lambda step: step % 2, growth_interval=1)


@case
def skips():
    scaled(lambda step: step >= 10)


@case
def skips_inside_a_fused_optimizer():
    scaled(lambda step: step >= 10, fused=True)


with open(f"reports-{rank}.jsonl", "w") as file:
    for each in CASES:
        torch.manual_seed(rank)
        reports.clear()
        checks.begin(checks._process)
        checks.configure({"cuda": True, "interval_s": 1})
        each()
        print(
            json.dumps({"case": each.__name__, "error": checks._process.error, "reports": reports}),
            file=file,
        )
dist.destroy_process_group()
