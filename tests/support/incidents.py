"""Incidents to show and to store: recorded ones, and large ones made from them."""

from dataclasses import replace

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.model import Action, Call, Incident, RankSample, State
from ddpwatch.report.incidents import incident_file
from tests.support import samples
from tests.support.harness import ROOT

RECORDED = ROOT / "tests/replays/recorded"
SAMPLE_RUN = ROOT / "tests/replays/run-v1"


def recorded(name):
    return incident_file.load(RECORDED / f"{name}.json")


def rediagnosed(incident, **changes):
    incident = replace(incident, **changes)
    return replace(incident, verdict=diagnose(incident.snapshot))


def enlarged(name, world, culprit):
    """A recorded incident with one culprit, as if on `world` ranks and eight GPUs a node."""
    incident = recorded(name)
    odd, usual = (
        replace(rank, groups=tuple(replace(g, spans=((0, world, 1),)) for g in rank.groups))
        for rank in (
            incident.ranks[incident.verdict.culprits[0]],
            incident.ranks[incident.verdict.waiting[0]],
        )
    )
    gpu = recorded("nccl_hook").gpus[0]
    hosts = [f"node-{n // 8}" for n in range(world)]
    return rediagnosed(
        incident,
        ranks=tuple(
            replace(odd if n == culprit else usual, rank=n, host=host, gpu_uuids=(f"{n:08x}",))
            for n, host in enumerate(hosts)
        ),
        gpus=tuple(
            replace(gpu, index=n % 8, uuid=f"GPU-{n:08x}", host=host)
            for n, host in enumerate(hosts)
        ),
        action=Action.RESTART,
        outcome=f"stopped {world} ranks; restarting (1 of 3)",
    )


def of_ranks(ranks):
    return rediagnosed(Incident(1, 0, Action.KILL, None, tuple(ranks)))


def _in_collective(number, *groups, **more):
    return samples.rank(number, samples.COLLECTIVE, samples.line(7), groups=groups, **more)


def grid(world, culprit):
    """Tensor-parallel groups of 8, and data-parallel groups across them. One rank is asleep."""
    done, pending = samples.op(4, done=True), samples.op(5)
    rows = [range(start, start + 8) for start in range(0, world, 8)]
    across = [samples.group(range(n, world, 8), done, name=f"dp{n}") for n in range(8)]
    ranks = []
    for number in range(world):
        row, data = rows[number // 8], across[number % 8]
        tensor = samples.group(row, done, name=f"tp{row.start}")
        if number == culprit:
            ranks.append(samples.rank(number, groups=(tensor, data)))
        elif culprit in row:
            ranks.append(_in_collective(number, replace(tensor, ops=(done, pending)), data))
        else:
            ranks.append(_in_collective(number, tensor, replace(data, ops=(done, pending))))
    return of_ranks(ranks)


def ring(world):
    """Each rank receives from the next."""
    peers = [(n + 1) % world for n in range(world)]
    calls = [Call("recv", "0", ((peer, peer + 1, 1),)) for peer in peers]
    return of_ranks(_in_collective(n, call=call) for n, call in enumerate(calls))


def unequal_sizes():
    return of_ranks(
        _in_collective(n, samples.group(range(2), samples.op(3, numel=10 + n))) for n in range(2)
    )


def lost_node():
    """Ranks 2 and 3 are on a host that does not answer."""
    group = samples.group(range(4), samples.op(4, done=True), samples.op(5))
    near = [_in_collective(n, group, host="near", node=0) for n in range(2)]
    far = [RankSample(n, State.UNREACHABLE, host="far", node=1, unheard_s=20.0) for n in (2, 3)]
    return of_ranks(near + far)
