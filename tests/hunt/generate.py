"""Draws programs from a seed. Episodes and swaps propose; the model says what can finish."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

from tests.hunt import model
from tests.hunt.program import (
    COLLECTIVES,
    HALTS,
    HELPERS,
    IN_LIBRARY,
    LAST_ACTS,
    LIBRARIES,
    PAUSES,
    TRANSFERS,
    Group,
    Op,
    Program,
)

LONG_S, AT_EXIT_S, BRIEF_S = 4.5, 7.5, 0.1  # the first two outlast a proof's second look


class _Builder:
    """Each method adds one episode: a few operations for some of a world's ranks."""

    def __init__(self, rng, size, numbers):
        self.rng, self.ranks, self._numbers = rng, tuple(range(size)), numbers
        self.everyone = Group("None", self.ranks)
        self.scripts = defaultdict(list)
        self.episode, self.pause_s = 0, BRIEF_S

    def play(self, episode, pause_s):
        self.episode, self.pause_s = next(self._numbers), pause_s
        episode(self)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def add(self, rank, *ops):
        self.scripts[rank] += [replace(op, episode=self.episode) for op in ops]

    def group(self, *members, timeout_s=None):
        """A new one, of those ranks and perhaps of others."""
        more = [rank for rank in self.ranks if not timeout_s and self.rng.random() < 0.3]
        return Group(self.name("group"), tuple(sorted({*members, *more})), timeout_s)

    def pair(self):
        return self.rng.sample(self.ranks, 2)

    def pause(self):
        return Op(self.rng.choice(("sleep", *PAUSES)), seconds=self.pause_s)

    def collective(self, group, kinds=COLLECTIVES):
        kind = self.rng.choice(kinds)
        return Op(kind, group, self.rng.choice(group.members) if kind == "broadcast" else None)

    def for_members(self, op, but=()):
        for rank in set(op.group.members) - set(but):
            self.add(rank, op)

    def together(self):
        group = self.rng.choice([self.everyone, self.group(*self.pair())])
        self.add(self.rng.choice(group.members), self.pause())
        self.for_members(self.collective(group))

    def steps(self):
        for _ in range(self.rng.randint(1, 4)):
            for rank in self.ranks:
                self.add(rank, Op("all_reduce", self.everyone), Op("step"))

    def relay(self):
        chain = self.rng.sample(self.ranks, self.rng.randint(2, len(self.ranks)))
        self.add(chain[0], self.pause())
        for source, target in itertools.pairwise(chain):
            for rank, kind, peer in ((source, "send", target), (target, "recv", source)):
                handle = self.name("work") if self.rng.random() < 0.4 else None
                self.add(rank, Op(kind, self.everyone, peer, handle))
                self.add(rank, *[Op("wait", handle=handle)] * bool(handle))

    def _overlap(self, first, second, *meanwhile):
        """What is pending forms a cycle, while `first` waits for something else."""
        early = self.collective(self.group(first, second), COLLECTIVES[:3])
        handle = self.name("work")
        self.add(first, replace(early, handle=handle), *meanwhile)
        self.add(first, Op("send", self.everyone, second), Op("wait", handle=handle))
        self.add(second, Op("recv", self.everyone, first), early)
        return early

    def overlap(self):
        first, second = self.pair()
        third = next((rank for rank in self.ranks if rank not in (first, second)), None)
        if third is None or self.rng.random() < 0.3:
            early = self._overlap(first, second, self.pause())
        else:
            handle = self.name("work")
            receive = Op("recv", self.everyone, third, handle), Op("wait", handle=handle)
            self.add(third, self.pause(), Op("send", self.everyone, first))
            early = self._overlap(first, second, *receive)
        self.for_members(early, but=(first, second))

    def outside_party(self):
        first, second = self.pair()
        key = Op("store_wait", handle=self.name("party"), seconds=self.pause_s)
        self.for_members(self._overlap(first, second, key), but=(first, second))

    def foreign_group(self):
        shared = self.rng.random() < 0.7
        self.add(
            0, Op("foreign", handle=self.name("party"), seconds=self.pause_s, shared_store=shared)
        )
        self.for_members(self.collective(self.everyone))

    def helper(self):
        """One rank's part of an operation is left to another thread, while it goes on itself."""
        first, second = self.pair()
        group, kind, handle = (
            self.group(first, second),
            self.rng.choice(HELPERS),
            self.name("helper"),
        )
        theirs = ours = self.collective(group)
        if self.rng.random() < 0.3:
            theirs, ours = Op("recv", group, first), Op("send", group, second)
        body = (ours,) if kind in ("timer", *IN_LIBRARY) else (self.pause(), ours)
        self.add(first, Op(kind, handle=handle, seconds=self.pause_s, body=body))
        for rank in {second} if theirs.kind == "recv" else set(group.members) - {first}:
            self.add(rank, theirs)
        self.for_members(self.collective(self.everyone))
        self.add(first, Op("join", handle=handle))

    def caught_timeout(self):
        """The partner never comes; or comes too late, with another call, and somebody pauses."""
        first, second = self.pair()
        late = self.rng.random() < 0.5
        group = self.group(first, second, timeout_s=0.5 if late else max(0.5, self.pause_s))
        self.add(first, Op("try_all_reduce", group))
        if late:
            self.add(first, Op("send", self.everyone, second), self.pause())
            self.add(second, Op("recv", self.everyone, first), Op("try_broadcast", group, first))
        self.for_members(self.collective(self.everyone))

    def groups_again(self):
        self.for_members(self.collective(self.group(*self.pair())))
        self.for_members(Op("barrier", self.everyone))
        for rank in self.ranks:
            self.add(rank, Op("reinit"))
        self.together()

    def idle_threads(self):
        self.add(self.rng.choice(self.ranks), Op("idle_threads"))

    def library(self):
        """wandb is the rarest, since it takes seconds to start."""
        (kind,) = self.rng.choices(LIBRARIES, weights=(4, 4, 2, 1))
        self.add(self.rng.choice(self.ranks), Op(kind))

    def finish(self):
        barrier, late = Op("barrier", self.everyone), self.rng.choice(self.ranks)
        if self.pause_s == BRIEF_S:
            self.for_members(barrier)
            return
        self.for_members(barrier, but=[late])
        self.add(late, Op(self.rng.choice(LAST_ACTS), body=(self.pause(), barrier)))


_B = _Builder
PLAIN = (
    _B.together,
    _B.steps,
    _B.relay,
    _B.overlap,
    _B.helper,
    _B.groups_again,
    _B.idle_threads,
    _B.library,
)
SLOW = (
    *(_B.together, _B.relay, _B.overlap, _B.groups_again, _B.finish),
    *(
        _B.helper,
        _B.helper,
        _B.outside_party,
        _B.foreign_group,
        _B.caught_timeout,
        _B.caught_timeout,
    ),
)
_FIXED = ("reinit", "barrier", *LAST_ACTS, "try_all_reduce", "try_broadcast")


def _swapped(rng, world, rank):
    script = list(world[rank])
    at = rng.randrange(max(1, len(script) - 1))
    if not any(op.kind in _FIXED for op in script[at : at + 2]):
        script[at : at + 2] = script[at : at + 2][::-1]
    return (*world[:rank], tuple(script), *world[rank + 1 :])


def _world(rng, size, numbers, slow):
    builder = _Builder(rng, size, numbers)
    episodes = [(rng.choice(PLAIN), BRIEF_S) for _ in range(rng.randint(1, 4))]
    if slow not in (None, _B.finish):
        episodes.insert(rng.randint(0, len(episodes)), (slow, LONG_S))
    last = _B.finish, AT_EXIT_S if slow is _B.finish else BRIEF_S
    for episode, pause_s in ((_B.steps, BRIEF_S), *episodes, last):
        builder.play(episode, pause_s)
    world = tuple(tuple(builder.scripts[rank]) for rank in range(size))
    assert model.can_finish(world)
    for _ in range(rng.randint(0, 3)):
        other = _swapped(rng, world, rng.randrange(size))
        world = other if model.can_finish(other) else world
    return world


def _program(rng, seed, sizes, slow, nccl):
    numbers, on_nccl = itertools.count(1), rng.random() < 0.35
    worlds = [_world(rng, size, numbers, None if n else slow) for n, size in enumerate(sizes)]
    if slow:
        rng.shuffle(worlds)
    return Program(seed, tuple(worlds), on_nccl and nccl, strided=rng.random() < 0.5)


def healthy(seed, nccl):
    rng = random.Random(f"healthy {seed}")
    sizes = rng.choice([(2,), (2,), (3,), (3,), (2, 2)])
    return _program(rng, seed, sizes, rng.choice(SLOW), nccl)


def _plant(rng, fault, script, everyone):
    """The script with that fault, at one of its operations."""
    at = rng.choice([i for i, op in enumerate(script) if op.kind in (*COLLECTIVES, *TRANSFERS)])
    op = script[at]
    instead = {
        "skip": [],
        "extra_barrier": [Op("barrier", everyone), op],
        "other_call": [Op("all_gather" if op.kind == "all_reduce" else "all_reduce", op.group)],
        "other_group": [replace(op, group=everyone)],
        "receive_first": [Op("recv", everyone, op.peer), op] if op.kind == "send" else [op],
    }.get(fault, [Op(fault), op])
    changed = [replace(each, episode=op.episode) for each in instead]
    rest = [
        each
        for each in script[at + 1 :]
        if op in instead or not op.handle or each.handle != op.handle
    ]
    return (*script[:at], *changed, *rest)


FAULTS = ("skip", "extra_barrier", "other_call", "other_group", "receive_first", *HALTS)


def faulty(seed, nccl):
    rng = random.Random(f"faulty {seed}")
    fault = FAULTS[seed % len(FAULTS)]
    while True:
        program = _program(
            rng, seed, rng.choice([(2,), (3,), (3,), (3,), (4,), (2, 2)]), None, nccl
        )
        world = program.worlds[0]
        rank = rng.randrange(len(world))
        script = _plant(rng, fault, world[rank], Group("None", tuple(range(len(world)))))
        world = (*world[:rank], script, *world[rank + 1 :])
        if not model.can_finish(world):
            worlds = (world, *program.worlds[1:])
            return replace(program, worlds=worlds, fault=fault, faulty_rank=rank)
