"""A node's place in a job that has no agent: from its own variables, or else from its ranks'."""

from collections.abc import Mapping, Sequence

from ddpwatch.model.nodes import NodeConfig
from ddpwatch.probe.system.tasks import Task
from ddpwatch.settings import Address

PORT_OFFSET = 137  # clear of the neighbouring ports that people pick for a second job
DEFAULT_MASTER_PORT = 29500
MAX_NODES = 1 << 16
# An index and a count that belong together, the surest first.
_NODES = (
    ("PET_NODE_RANK", "PET_NNODES"),
    ("JOB_COMPLETION_INDEX", "PET_NNODES"),
    ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    ("NODE_RANK", "NNODES"),
    ("JOB_COMPLETION_INDEX", "NNODES"),
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_PROCESSES = ("RANK", "WORLD_SIZE")


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    texts = (variables.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), None)


def _config(
    variables: Mapping[str, str], store: Address | None, index: int, count: int
) -> NodeConfig | None:
    master = _number(variables, "PET_MASTER_PORT", "MASTER_PORT") or DEFAULT_MASTER_PORT
    host = variables.get("PET_MASTER_ADDR") or variables.get("MASTER_ADDR")
    port = master + PORT_OFFSET if master + PORT_OFFSET < 65536 else master - PORT_OFFSET
    store = store or ((host, port) if host else None)
    if store is None or not index < count <= MAX_NODES or count < 2 or not 0 < store[1] < 65536:
        return None
    # Jobs may share a --store. Node 0 often calls itself localhost, and is the store's host.
    job = f"{'' if host in (None, store[0], *_LOOPBACK) else host}:{master}"
    return NodeConfig(
        store[0] or "localhost", store[1], job, index, count, None, not index, not index
    )


def from_variables(
    variables: Mapping[str, str], store: Address | None, task: Task | None = None
) -> NodeConfig | None:
    """`task` is ddpwatch's own. Numbers that several tasks would share are passed over."""
    for names in (*_NODES, _PROCESSES):
        index, count = (_number(variables, name) for name in names)
        if index is None or count is None:
            continue
        # A batch script that exports RANK=$SLURM_PROCID gives every task 0.
        stale = task and names is _PROCESSES and count == task.total and index != task.number
        if not stale and not (task and count < task.total):
            return _config(variables, store, index, count)
    return None


def from_ranks(
    variables: Mapping[str, str], store: Address | None, ranks: Sequence[int], world: int
) -> NodeConfig | None:
    """Serves ranks that have joined a world larger than this node.

    The lowest stands for the node.
    """
    return _config(variables, store, min(ranks), world) if 0 < len(ranks) < world else None
