"""Compares what the ranks passed to init_process_group, when all of them wait to meet."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ddpwatch import masking, text
from ddpwatch.diagnose.evidence import work
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.verdicts import minority, ordered
from ddpwatch.model import Cause, InitArgs, RankSample, Retry, Tier, Verdict

K = TypeVar("K", bound=Hashable)
Claims = Mapping[int, InitArgs]  # by the number that the job gives the process
PROOF_S = 3.0  # for which every rank must have stood in the call
_MAX_VALUES = 4


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def _claim(rank: RankSample) -> InitArgs | None:
    """NCCL connects at the first collective, so a rank may be through the call and yet alone."""
    world = rank.world
    if rank.init or not (world and world.store and rank.distributed):
        return rank.init
    if rank.steps or rank.heartbeats or rank.collectives or not work.blocked(rank):
        return None
    port = world.store.removeprefix("port ")
    if port.isdecimal():
        return InitArgs(world.rank, world.size, "", port=int(port), has_store=True)
    return InitArgs(world.rank, world.size, "", path=world.store, has_store=True)


def _sides(claims: Claims, key: Callable[[InitArgs], K]) -> dict[K, list[int]]:
    sides = defaultdict(list)
    for number, claim in sorted(claims.items()):
        sides[key(claim)].append(number)
    return sides


def _values(sides: Mapping[K, list[int]]) -> str:
    parts = [f"{value} on {text.name_ranks(side)}" for value, side in sides.items()]
    return masking.redact("; ".join(parts[:_MAX_VALUES])) + (
        "; …" if len(parts) > _MAX_VALUES else ""
    )


def _place(claim: InitArgs) -> str:
    host = f"[{claim.host}]" if ":" in claim.host else claim.host
    port = f"{host}:{claim.port}" if host else f"port {claim.port}"
    return text.printable(masking.redact(claim.path or port))


def _setting(claims: Claims, variable: str, part: str) -> str:
    """Says where a part of the store's address came from."""
    methods = {claim.method for claim in claims.values()} - {""}
    if methods <= {"env"}:
        return variable
    return f"the {part} of the store" if methods == {"store"} else f"the {part} in init_method"


def _size_setting(claims: Iterable[InitArgs]) -> str:
    from_variable = all(claim.env_size == claim.size for claim in claims)
    return "WORLD_SIZE" if from_variable else "world_size"


def _mismatch(summary: str, advice: str, sides: Collection[Collection[int]]) -> Verdict:
    culprits = minority(list(sides))
    suspects = () if culprits else ordered(number for side in sides for number in side)
    return Verdict(
        Tier.SILENT,
        Cause.STARTUP_MISMATCH,
        ordered(culprits),
        suspects,
        summary=summary,
        advice=advice,
        retry=Retry.NO,
    )


def _store(claim: InitArgs, rank: RankSample) -> object:
    """Equal only for processes that are certain to meet at one store."""
    known = claim.method in ("env", "tcp", "file") and (claim.port or claim.path)
    # A world of one meets nobody, and a path in /proc or /dev may differ from process to process.
    if not known or claim.size < 2 or claim.path.startswith(("/proc/", "/dev/fd/")):
        return rank.rank
    if claim.path or _is_loopback(claim.host):
        return claim.path, claim.port, rank.node, claim.namespaces
    return claim.host, claim.port


def _rank_advice(claims: Collection[InitArgs]) -> str:
    wrong = [claim for claim in claims if claim.env_rank not in (None, claim.rank)]
    if wrong and all(claim.rank == claim.local_rank for claim in claims):
        return (
            "`rank=` is given LOCAL_RANK, which starts at 0 on every node. Pass RANK, or omit it."
        )
    if wrong:
        return "`rank=` differs from the RANK that the launcher set. Pass RANK, or omit `rank=`."
    if all(claim.env_rank is not None for claim in claims):
        return "RANK must differ in every process, from 0 to WORLD_SIZE - 1. Set it for each one."
    return (
        "`rank=` must differ in every process: pass mp.spawn's index, plus the node's number times"
        " the processes on a node."
    )


def _duplicates(ranks: Ranks, claims: Claims) -> Verdict | None:
    by_store: dict[tuple[object, int], list[int]] = defaultdict(list)
    nodes: dict[int | None, dict[int, InitArgs]] = defaultdict(dict)
    # Ranks that are through the call may have made a world for each node, unless it is too large.
    late = {(c.port, c.path, c.size) for c in claims.values() if not c.method}
    whole = len(late) == 1 and all(c.size == len(ranks) for c in claims.values())
    for number, claim in sorted(claims.items()):
        store = _store(claim, ranks[number]) if claim.method or not whole else "late"
        by_store[store, claim.rank].append(number)
        nodes[ranks[number].node][number] = claim
    twice = [side for side in by_store.values() if len(side) > 1]
    # One name can mean another machine on each node.
    if not twice or all(map(_is_complete, nodes.values())):
        return None
    parts = [
        f"{text.name_ranks(side)} {'both' if len(side) == 2 else 'all'} claim rank"
        f" {claims[side[0]].rank}"
        for side in twice
    ]
    summary = (
        f"the same rank was passed to init_process_group twice, at {_place(claims[twice[0][0]])}: "
        + "; ".join(parts[:_MAX_VALUES])
        + ("; …" if len(parts) > _MAX_VALUES else "")
    )
    # Of two that claim a rank, the one that its launcher gave that rank is right.
    culprits = []
    suspects = []
    for side in twice:
        right = [n for n in side if claims[n].rank in (claims[n].env_rank, claims[n].spawn_index)]
        if len(right) == 1:
            culprits += [number for number in side if number not in right]
        else:
            suspects += side
    involved = [claims[number] for side in twice for number in side]
    waited = all(r.init and (r.still_s or 0) >= PROOF_S for n, r in ranks.items() if n in claims)
    return Verdict(
        Tier.DEADLOCK if waited else Tier.SILENT,
        Cause.DUPLICATE_RANK,
        () if suspects else ordered(culprits),
        ordered([*culprits, *suspects]) if suspects else (),
        summary=summary,
        advice=_rank_advice(involved),
        retry=Retry.NO,
    )


def _is_complete(claims: Claims) -> bool:
    numbers = sorted(claim.rank for claim in claims.values())
    sizes = {claim.size for claim in claims.values()}
    return sizes == {len(numbers)} and numbers == list(range(len(numbers)))


def _different_stores(claims: Claims) -> Verdict:
    sides = _sides(claims, _place)
    if all(claim.port for claim in claims.values()):
        ports = _sides(claims, lambda claim: claim.port)
        name = _setting(claims, "MASTER_PORT", "port")
        advice = f"{name} must be the same in every rank. Choose it once, before they are started."
        return _mismatch(f"{name} differs: {_values(ports)}", advice, ports.values())
    advice = (
        "init_method must be the same in every rank. Choose it once, before they are started; a"
        " file must be on a file system that they share."
    )
    return _mismatch(f"init_method differs: {_values(sides)}", advice, sides.values())


def _numbering(claims: Claims) -> Verdict | None:
    sizes = _sides(claims, lambda claim: claim.size)
    name = _size_setting(claims.values())
    if len(sizes) > 1:
        advice = f"{name} must be the same in every rank: the number of processes on all nodes."
        return _mismatch(f"{name} differs: {_values(sizes)}", advice, sizes.values())
    (size,) = sizes
    if beyond := {number: claim for number, claim in claims.items() if claim.rank >= size}:
        passed = text.ranges(claim.rank for claim in beyond.values())
        summary = f"init_process_group was given rank {passed}, though {name} is {size}"
        advice = f"number the ranks from 0, with RANK or `rank=`; {name} counts all processes."
        return _mismatch(summary, advice, [claims])
    return None


def _missing(ranks: Ranks, claims: Claims) -> Verdict:
    first = claims[min(claims)]
    present = {claim.rank for claim in claims.values()}
    absent = set(range(first.size)) - present
    name = _size_setting(claims.values())
    summary = (
        f"{name} is {first.size}, but {text.name_ranks(absent)} never came to init_process_group at"
        f" {_place(first)}"
    )
    if 0 in absent and all(claim.listening is False for claim in claims.values()):
        summary += "; with no rank 0 here, nobody on this machine serves that port"
    if first.agent_store and first.env_size not in (None, first.size):
        advice = (
            f"the launcher started {first.env_size} processes. Pass WORLD_SIZE, or omit"
            " `world_size=`."
        )
        return _mismatch(summary, advice, [claims])
    # Several processes of one launcher, at an address that no other machine can use.
    alone = all(
        _is_loopback(claim.host) and not claim.several_nodes and ranks[number].node is None
        for number, claim in claims.items()
    )
    advice = f"start as many processes as {name} says, numbered from 0, or lower it."
    if alone and len(claims) > 1 and 0 in present:
        return _mismatch(summary, advice, [claims])
    return Verdict(
        Tier.SILENT,
        Cause.HOLDOUT_UNSEEN,
        summary=summary,
        advice=f"if they run on other nodes, look at those logs. Otherwise {advice}",
        unseen=f"{text.name_ranks(absent)} can't be seen from here",
    )


def _address(ranks: Ranks, claims: Claims) -> Verdict | None:
    """Advises ranks that agree on the port and their numbers, though some have not reached it."""
    cut_off = [n for n, claim in claims.items() if claim.reached is False and not claim.has_store]
    zero = next((number for number, claim in claims.items() if claim.rank == 0), None)
    if not cut_off or zero is None:
        return None
    name = _setting(claims, "MASTER_ADDR", "host")
    server = claims[zero]
    if server.agent_store and server.listening is False and zero in cut_off:
        advice = (
            "under torchrun, rank 0 starts no store. Leave MASTER_PORT and init_method as torchrun"
            " sets them, and choose the port with --master-port."
        )
        return _mismatch(f"nobody serves {_place(server)}, where the ranks wait", advice, [claims])
    advice = f"{name} must be the same in every rank: an address of rank 0's machine."
    hosts = _sides({n: claim for n, claim in claims.items() if claim.host}, lambda c: c.host)
    remote = [n for n in cut_off if ranks[n].node != ranks[zero].node]
    if astray := [n for n in remote if _is_loopback(claims[n].host)]:
        summary = (
            f"{name} is {claims[astray[0]].host} on {text.name_ranks(astray)}, but rank 0 is on"
            " another node"
        )
        return replace(_mismatch(summary, advice, []), culprits=ordered(astray))
    pairs = ((claims[number].host, server.host) for number in cut_off)
    if server.host and any(a != b and not (_is_loopback(a) and _is_loopback(b)) for a, b in pairs):
        return _mismatch(f"{name} differs: {_values(hosts)}", advice, hosts.values())
    if zero in cut_off and server.listening and not _is_loopback(server.host):
        summary = f"rank 0 serves port {server.port}, but even it can't reach {_place(server)}"
        return _mismatch(summary, advice, [claims])
    return None


def diagnose(ranks: Ranks) -> Verdict | None:
    """Returns None if the arguments agree, or some rank has yet to show its own."""
    found = {number: _claim(rank) for number, rank in ranks.items()}
    claims = {number: claim for number, claim in found.items() if claim}
    if len(claims) < len(ranks) or not claims:
        return None
    if duplicates := _duplicates(ranks, claims):
        return duplicates
    if not any(rank.init for rank in ranks.values()):
        return None
    if not all(claim.port or claim.path for claim in claims.values()):
        return None
    sides = _sides(claims, lambda claim: claim.port or claim.path).values()
    worlds = [{number: claims[number] for number in side} for side in sides]
    partial = [world for world in worlds if not _is_complete(world)]
    left = {number: claim for world in partial for number, claim in world.items()}
    if len({claim.rank for claim in left.values()}) < len(left):
        return None  # separate worlds, whose other members may be anywhere
    if len(partial) > 1:
        return _different_stores(left) if len(_sides(left, lambda c: c.size)) == 1 else None
    if partial:
        return _numbering(left) or _missing(ranks, left)
    return next(filter(None, (_address(ranks, world) for world in worlds)), None)
