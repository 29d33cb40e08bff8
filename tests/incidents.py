"""Incidents to show and to store: recorded ones, and large ones made from them."""

from dataclasses import replace

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.report import incidents
from tests.harness import ROOT

RECORDED = ROOT / "tests/replays/recorded"
SAMPLE_RUN = ROOT / "tests/replays/run-v1"


def recorded(name):
    return incidents.load(RECORDED / f"{name}.json")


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
        outcome=f"stopped {world} ranks; restarting (1 of 3)",
    )
