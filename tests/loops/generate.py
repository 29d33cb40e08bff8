"""Makes a training script and its faults from a seed."""

import random
import textwrap
from dataclasses import dataclass

OPTIMIZERS = {
    "sgd": "torch.optim.SGD({}, lr=0.02)",
    "momentum": "torch.optim.SGD({}, lr=0.02, momentum=0.9)",
    "adamw": "torch.optim.AdamW({}, lr=0.01)",
    "rmsprop": "torch.optim.RMSprop({}, lr=0.003, centered=True)",
    "fused": "torch.optim.Adam({}, lr=0.01, fused=True)",
    "lookahead": "Lookahead(torch.optim.Adam({}, lr=0.01))",
    "zero": "ZeroRedundancyOptimizer(list({}), torch.optim.Adam, lr=0.01)",
}
SCHEDULES = (
    "CosineAnnealingLR(optimizer, 200)",
    "MultiStepLR(optimizer, [2, 9, 30], 0.7)",
    "LambdaLR(optimizer, lambda n: 1 / (1 + n / 20))",
    "ExponentialLR(optimizer, 0.98)",
)
LOADERS = {
    "shuffled": "DataLoader(rows, 4, shuffle=True)",
    "sampler": "DataLoader(rows, 4, sampler=DistributedSampler(rows, WORLD, RANK))",
    "generator": "DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(RANK))",
    "workers": "DataLoader(rows, 4, shuffle=True, num_workers=1)",
    "persistent": "DataLoader(rows, 4, shuffle=True, num_workers=1, persistent_workers=True)",
    "augmented": "DataLoader(Augmented(rows), 4, shuffle=True)",
    "stream": "DataLoader(Stream(rows), 4)",
    "list": "list(rows.split(4))",
}
PRELUDE = """\
import copy, os, random
import numpy, torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
import ddpwatch
from ddpwatch import resumable
from planted import RANK, point, rest, result

WORLD = int(os.environ.get("WORLD_SIZE", 1))
if WORLD > 1:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (WORLD,))

PLAN = {"0": ColwiseParallel(), "3": RowwiseParallel()}

class Augmented(list):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.randn(8) * random.random()

class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        yield from self.rows[torch.randperm(len(self.rows))]

class Lookahead:
    def __init__(self, inner):
        self.inner, self.count, self.zero_grad = inner, 0, inner.zero_grad
        self.fast = inner.param_groups[0]["params"]
        self.slow = [p.detach().clone() for p in self.fast]
    def step(self):
        self.inner.step()
        self.count += 1
        for fast, slow in zip(self.fast, self.slow) if self.count % 3 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "count": self.count}
    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow, self.count = state["slow"], state["count"]
"""


@dataclass(frozen=True)
class Loop:
    seed: int
    ranks: int
    source: str
    faults: list  # each is its kind, the rank, the place, and the visit to that place
    traits: tuple[str, ...]


class _Writer:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.traits = []
        self.parallel = self.pick("single", "single", "ddp", "ddp", "local", "fsdp2", "tensor")
        self.form = self.pick("epochs", "epochs", "epochs", "steps", "phases", "counted", "while")
        self.is_resume = self.form in ("counted", "while")
        self.is_sharded = self.parallel in ("fsdp2", "tensor")
        kinds = ["sgd", "momentum", "adamw", "rmsprop"]
        kinds += [] if self.is_sharded else ["fused", "lookahead"]
        self.optimizer = self.pick(*kinds, *["zero"] * (self.parallel == "ddp"))
        self.is_plain = self.optimizer not in ("lookahead", "zero") and not self.is_sharded
        self.scaler = self.is_plain and self.maybe("scaler", 0.3)
        self.accumulates = draw.choice([2, 3]) if self.maybe("accumulation", 0.4) else 1
        self.second = self.form != "while" and not self.is_sharded and self.maybe("second", 0.3)
        self.schedule = self.optimizer != "lookahead" and self.maybe("schedule", 0.7)
        self.average = self.is_plain and self.pick(None, None, "module_average", "dict_average")
        self.folds = 2 if self.maybe("folds", 0.3) else 1
        self.names = ["model", "optimizer", "log"]

    def pick(self, *choices):
        chosen = self.draw.choice(choices)
        self.traits += [chosen] if chosen else []
        return chosen

    def maybe(self, trait, chance):
        chosen = self.draw.random() < chance
        self.traits += [trait] * chosen
        return chosen

    def setup(self):
        extra = "nn.Identity()" if self.is_sharded else "nn.BatchNorm1d(14)"
        dropout = "nn.Tanh()" if self.parallel == "tensor" else "nn.Dropout(0.2)"
        yield "torch.manual_seed(fold)"
        yield f"model = net = nn.Sequential(nn.Linear(8, 14), {extra}, {dropout}, nn.Linear(14, 1))"
        yield "rows = torch.randn(48, 8)"
        if self.average == "module_average":
            yield "average = copy.deepcopy(net).requires_grad_(False)"
        elif self.average:
            yield "average = {name: p.detach().clone() for name, p in net.named_parameters()}"
        self.names += ["average"] * bool(self.average)
        yield {
            "ddp": "model = DDP(net)",
            "fsdp2": "fully_shard(net[0], mesh=mesh), fully_shard(net, mesh=mesh)",
            "tensor": "parallelize_module(net, mesh, PLAN)",
        }.get(self.parallel, "pass")
        yield f"optimizer = {OPTIMIZERS[self.optimizer].format('net.parameters()')}"
        if self.second:
            yield "head = nn.Linear(1, 1)"
            yield "head_optimizer = torch.optim.Adam(head.parameters(), 0.01)"
            self.names += ["head", "head_optimizer"]
        if self.schedule:
            yield f"schedule = {self.draw.choice(SCHEDULES)}"
            self.names.append("schedule")
        if self.scaler:
            yield "scaler = torch.amp.GradScaler('cpu', growth_interval=5)"
            self.names.append("scaler")
        own = "0" if self.parallel == "tensor" else "RANK"
        yield f"torch.manual_seed(9 + {own}), random.seed({own}), numpy.random.seed({own})"
        stream = self.draw.choice(["numpy.random.default_rng", "random.Random"])
        yield f"stream, log = {stream}({own}), {{'losses': [], 'best': numpy.float32(9)}}"
        self.names.append("stream")

    def step(self, index, by_epoch):
        """Yields one item's lines. `index` is the name of its number."""
        draw, every = self.draw, self.accumulates
        zeroes_first = every == 1 and draw.random() < 0.5
        zero = f"optimizer.zero_grad(set_to_none={draw.random() < 0.7})"
        if self.average == "module_average" and self.form != "while":
            yield f"if {index} % 5 == 0:"
            yield "    kept = [p.detach().clone() for p in net.parameters()]"
            yield "    for p, a in zip(net.parameters(), average.parameters()): p.data.copy_(a)"
            yield "    point()"
            yield "    for p, k in zip(net.parameters(), kept): p.data.copy_(k)"
        yield zero if zeroes_first else "pass"
        yield "noise = random.random() + numpy.random.rand() + stream.random()"
        yield "out = model(x + 0.01 * noise)"
        yield f"loss = ({'head(out)' if self.second else 'out'} - x[:, :1].sin()).pow(2).mean()"
        yield "point()"
        if self.scaler:
            yield f"scaler.scale(loss * (float('inf') if {index} % 7 == 3 else 1)).backward()"
        else:
            yield "loss.backward()"
        yield f"if {index} % {every} == {every - 1}:"
        yield "    scaler.step(optimizer)" if self.scaler else "    optimizer.step()"
        yield "    point()"
        if self.second:
            yield f"    if {index} // {every} % 3 == 2:"
            yield "        " + (
                "scaler.step(head_optimizer)" if self.scaler else "head_optimizer.step()"
            )
            yield "        head_optimizer.zero_grad()"
        yield "    scaler.update()" if self.scaler else "    pass"
        yield "    pass" if zeroes_first else f"    {zero}"
        yield "    schedule.step()" if self.schedule and not by_epoch else "    pass"
        if self.average == "module_average":
            yield "    for p, a in zip(net.parameters(), average.parameters()):"
            yield "        a.data.lerp_(p.data, 0.1)"
        elif self.average:
            yield "    for name, p in net.named_parameters(): average[name].lerp_(p.data, 0.1)"
        if self.parallel == "local":
            yield f"    if {index} % 4 == 3:"
            yield "        for p in net.parameters(): dist.all_reduce(p.data), p.data.div_(WORLD)"
        yield "log['losses'].append(loss.item())"
        yield "rest()"

    def loop(self):
        named = ", ".join(f"{name}={name}" for name in self.names)
        if self.form == "steps":
            yield f"for step in resumable(range(48), {named}):"
        elif self.form == "counted":
            yield f"start = ddpwatch.resume(0, {named})"
            yield "for step in range(start, 48):"
        elif self.form == "while":
            yield f"step = ddpwatch.resume(0, {named}) * {self.accumulates}"
            yield "while step < 48:"
        else:
            yield from self.epochs(named)
            return
        body = ["x = torch.randn(4, 8)", *self.step("step", False)]
        yield from _indent([*body, "step += 1"] if self.form == "while" else body)

    def epochs(self, named):
        kinds = [kind for kind in LOADERS if kind != "sampler" or self.parallel != "tensor"]
        kinds = [kind for kind in kinds if kind != "generator" or self.parallel != "tensor"]
        loader, by_epoch = self.pick(*kinds), self.draw.random() < 0.5
        yield f"loader = {LOADERS[loader]}"
        named += ", loader=loader" * (loader == "list")
        epochs = (8 if loader == "sampler" and self.parallel != "single" else 4) // (
            1 + (self.form == "phases")
        )
        yield f"for epoch in resumable(range({epochs}), {named}):"
        top = {"sampler": "loader.sampler.set_epoch(epoch)", "list": "random.shuffle(loader)"}
        yield f"    {top.get(loader, 'pass')}"
        yield "    model.train()"
        for _ in range(1 + (self.form == "phases")):
            if self.draw.random() < 0.5:
                yield "    for index, x in resumable(enumerate(loader)):"
                yield from _indent(_indent(self.step("index", by_epoch)))
            else:
                yield "    for x in resumable(loader):"
                yield "        index = len(log['losses'])"
                yield from _indent(_indent(self.step("index", by_epoch)))
        yield "    schedule.step()" if self.schedule and by_epoch else "    pass"
        yield "    model.eval()"
        yield "    point()"
        yield "    with torch.no_grad():"
        yield "        score = model(rows + torch.randn(8)).mean().item() + loss.item()"
        yield "    log['best'] = min(log['best'], numpy.float32(score))"

    def source(self):
        body = [*self.setup(), *self.loop()]
        shown = [
            name for name in self.names if name not in ("stream", "optimizer", "head_optimizer")
        ]
        body.append(f"result(fold, {', '.join(shown)}, stream.random(), torch.rand(1))")
        if self.draw.random() < 0.5:
            lines = ["def train(fold):", *_indent(body), f"for fold in range({self.folds}):"]
            lines.append("    train(fold)")
        else:
            lines = [f"for fold in range({self.folds}):", *_indent(body)]
        lines += ["if WORLD > 1:", "    dist.barrier()", "    dist.destroy_process_group()"]
        return PRELUDE + "\n".join(line for line in lines if line.strip() != "pass") + "\n"

    def faults(self, ranks):
        draw, found = self.draw, []
        for number in range(draw.choice([1, 2, 2, 3])):
            place = draw.choice(["loop"] * 4 + ["snapshot"] * 2 + ["write"] + ["restore"] * number)
            kinds = ["kill", "abort"]
            if place == "loop":
                kinds += ["raise", "preempt", "preempt", *["deadlock"] * (self.parallel == "ddp")]
            most = {"loop": 60 * self.folds, "snapshot": 40, "write": 8, "restore": 4}[place]
            visit = draw.randint(most // 3, most) // (1 + number) + 1
            found.append([draw.choice(kinds), draw.randrange(ranks), place, visit])
        return found


def _indent(lines):
    return [textwrap.indent(line, "    ") for line in lines]


def generate(seed):
    writer = _Writer(seed)
    ranks = 1 if writer.parallel == "single" else 2
    source = writer.source()
    return Loop(seed, ranks, source, writer.faults(ranks), tuple(writer.traits))
