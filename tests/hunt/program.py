"""The programs that the hunter makes, as data."""

from dataclasses import dataclass, replace

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "barrier")
TRANSFERS = ("send", "recv")
PAUSES = ("sleep", "compute", "write", "child", "second_reader")
IN_LIBRARY = ("library_in_pool", "task_in_library")  # a library's function runs before the body
HELPERS = ("thread", "timer", "pool", *IN_LIBRARY)
LIBRARIES = ("fsspec", "tqdm", "fork_server", "wandb")
LAST_ACTS = ("at_exit", "outlive")  # their body runs after the script's last line
HALTS = (
    "raise_in_try",
    "raise_beside_thread",
    "raise_beside_heartbeat",
    "leave",
    "leave_beside_thread",
    "dead_reader",
    "block",
)


@dataclass(frozen=True)
class Group:
    name: str  # of its variable; "None" is the default group
    members: tuple[int, ...]
    timeout_s: float | None = None


@dataclass(frozen=True)
class Op:
    """One statement. Ranks are numbered within their world."""

    kind: str
    group: Group | None = None
    peer: int | None = None  # or a broadcast's source
    handle: str | None = None  # of an async operation or a helper; also what `wait` and `join` take
    seconds: float = 0.0
    body: tuple["Op", ...] = ()
    shared_store: bool = False  # a foreign group meets at its world's own store
    episode: int = 0


Script = tuple[Op, ...]
World = tuple[Script, ...]


@dataclass(frozen=True)
class Program:
    seed: int
    worlds: tuple[World, ...]
    on_nccl: bool = False
    strided: bool = False  # two worlds take the job's ranks in turn
    fault: str | None = None
    faulty_rank: int | None = None  # in the first world

    def places(self):
        """The world and the rank in it of each of the job's ranks."""
        pairs = [(w, rank) for w, world in enumerate(self.worlds) for rank in range(len(world))]
        return sorted(pairs, key=lambda pair: pair[::-1] if self.strided else pair)

    @property
    def culprit(self):
        return self.places().index((0, self.faulty_rank))

    def without(self, unwanted):
        def kept(script):
            return tuple(replace(op, body=kept(op.body)) for op in script if not unwanted(op))

        return replace(self, worlds=tuple(tuple(map(kept, world)) for world in self.worlds))


def flat(script):
    for op in script:
        yield op
        yield from flat(op.body)
