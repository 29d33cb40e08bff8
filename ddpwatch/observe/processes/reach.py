"""Whether the command of `ddpwatch run` has its ranks started where ddpwatch can't serve them.

Such ranks are on other hosts or under a daemon. Their children's work can't be seen, and they
can't be given time to save, so their job is never ended as hung.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from ddpwatch.model import State
from ddpwatch.observe.processes import procfs
from ddpwatch.observe.processes.process_table import ProcessTable
from ddpwatch.observe.processes.rank_assignment import Process


@dataclass(frozen=True, slots=True)
class Elsewhere:
    reason: str
    remedy: str
    doubt_s: float = 0.0  # for which the ranks may yet appear here


_SLURM = Elsewhere(
    "SLURM's daemons start the ranks",
    "Put ddpwatch after srun: `srun ddpwatch run -- python train.py`",
)
_MPI = Elsewhere(
    "mpirun starts ranks on other hosts",
    "Put ddpwatch after it: `mpirun ddpwatch run -- python train.py`",
)
_PDSH = Elsewhere(
    "pdsh starts the ranks on other hosts",
    "Run ddpwatch on each; for DeepSpeed, `ddpwatch run -- deepspeed --no_ssh --node_rank=N ...`",
)
_RAY = Elsewhere(
    "the script uses a Ray cluster that it did not start, and ranks there are not watched",
    'Let it start its own, with `ray.init(address="local")`',
)
_RAY_WITH_A_NODE_HERE = replace(_RAY, doubt_s=60.0)
_DAEMON = Elsewhere(
    "the command has its ranks started by a daemon or on another host",
    "Put ddpwatch inside it, right before the script or torchrun",
)
_MPIRUN = ("mpirun", "mpiexec", "orterun", "prterun", "prte")
_REMOTE_SHELLS = ("ssh", "rsh")
_ANYWHERE = {"srun": _SLURM, "pdsh": _PDSH}
_COPIERS = ("rsync", "scp", "sftp", "git")
# A script may call these to fetch data, so they count only in a command that has no Python.
_WITHOUT_PYTHON = {
    "sbatch": _SLURM,
    **dict.fromkeys((*_REMOTE_SHELLS, "docker", "podman", "kubectl"), _DAEMON),
}


@dataclass(frozen=True, slots=True)
class CommandTree:
    """The live processes that descend from ddpwatch's command, by pid."""

    command: int
    parents: Mapping[int, int]
    names: Mapping[int, str]


def _trains(process: Process) -> bool:
    beat = process.beat
    return beat is not None and bool(beat.steps or beat.heartbeats or beat.rank is not None)


def _uses_ray(process: Process) -> bool:
    submits = any(
        "/ray/dashboard/modules/job/" in frame.file and frame.function == "submit"
        for frame in process.last_stack
    )
    return process.died_at is None and (submits or bool(process.beat and process.beat.joined_ray))


def _launcher(tree: CommandTree, trainers: set[int]) -> Elsewhere | None:
    for pid, name in tree.names.items():
        above = pid
        ancestors = []
        while (above := tree.parents.get(above, 0)) and above not in ancestors:
            ancestors.append(above)
        if trainers.intersection(ancestors):
            continue  # a rank's side job
        if name in ("srun", *_REMOTE_SHELLS) and any(
            tree.names.get(a) in _MPIRUN for a in ancestors
        ):
            return _MPI
        if name in _ANYWHERE:
            return _ANYWHERE[name]
    return None


def _remote_command(tree: CommandTree) -> Elsewhere | None:
    for pid, name in tree.names.items():
        if name in _WITHOUT_PYTHON and tree.names.get(tree.parents[pid]) not in _COPIERS:
            return replace(_WITHOUT_PYTHON[name], doubt_s=0.0 if pid == tree.command else 5.0)
    return None


def find(
    ranks: Collection[Process], probed: Collection[Process], tree: CommandTree, *, strangers: bool
) -> Elsewhere | None:
    """`probed` are all processes that report; `strangers` says that a rank is not in the tree."""
    trainers = {rank.pid for rank in ranks if _trains(rank)}
    world = max((rank.beat.world or 0 for rank in ranks if rank.beat), default=0)
    if 1 < world <= len(ranks) and not strangers:
        return None
    if any(map(_uses_ray, probed)):
        return _RAY_WITH_A_NODE_HERE if "raylet" in tree.names.values() else _RAY
    if trainers and world <= 1 and not strangers:
        return None
    if found := _launcher(tree, trainers) or (_DAEMON if strangers else None):
        return found
    return None if any(rank.beat for rank in ranks) else _remote_command(tree)


class Reach:
    """For one attempt. The list of processes is not read again while the same ranks train on."""

    def __init__(self, table: ProcessTable, parents: Callable[[], dict[int, int]]) -> None:
        self._table = table
        self._parents = parents
        self._trainers: list[Process] = []
        self._since = 0.0
        self.elsewhere: Elsewhere | None = None

    def update(self, now: float, command: int, *, stalled: bool) -> Elsewhere | None:
        """Returns where the ranks are, once the user should be told."""
        ranks = list(self._table.ranks.values())
        if stalled or self.elsewhere or ranks != self._trainers:
            self._trainers = list(filter(_trains, ranks))
            before = self.elsewhere
            self.elsewhere = self._read(ranks, command)
            self._since = self._since if self.elsewhere == before else now
        found = self.elsewhere
        return found if found and now - self._since >= found.doubt_s else None

    def _read(self, ranks: list[Process], command: int) -> Elsewhere | None:
        parents = self._parents()
        stats = {pid: procfs.stat(pid) for pid in parents}
        # Distributions install these programs as pdsh.bin, mpirun.openmpi and the like.
        names = {pid: stat.name.partition(".")[0] for pid, stat in stats.items() if stat}
        strangers = any(rank.pid not in parents and _is_alive(rank) for rank in ranks)
        tree = CommandTree(command, parents, names)
        return find(ranks, self._table.processes.values(), tree, strangers=strangers)


def _is_alive(process: Process) -> bool:
    stat = procfs.stat(process.pid)
    return bool(stat and stat.started == process.identity.started and stat.state != State.EXITED)
