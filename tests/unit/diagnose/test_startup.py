"""What the ranks passed to init_process_group, compared on constructed samples."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.model import Activity, Call, Frame, InitArgs, RankSample, State, Thread, Tier, World
from tests.support.samples import COLLECTIVE, TORCH, blame, line, rank, verdict_of

INIT = Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "init_process_group", "next(it)")


def joining(number, claim=None, size=2, node=None, timeout_s=1800, **arguments):
    claim = number if claim is None else claim
    init = InitArgs(claim, size, **{"host": "127.0.0.1", "port": 29500, **arguments})
    call = Call("init_process_group", spans=((0, size, 1),), timeout_s=timeout_s, rank=claim)
    unjoined = {"distributed": False, "steps": 0, "collectives": None}
    return rank(number, INIT, line(3), call=call, init=init, node=node, **unjoined)


def words(verdict):
    return f"{verdict.summary} | {verdict.advice}"


def test_a_local_rank_passed_as_the_rank():
    verdict = verdict_of(
        *(joining(n, n % 2, 4, n // 2, host="a", env_rank=n, local_rank=n % 2) for n in range(4))
    )
    assert (verdict.cause, blame(verdict)) == ("duplicate_rank", (Tier.DEADLOCK, (2, 3), ()))
    assert "ranks 0, 2 both claim rank 0" in verdict.summary and "LOCAL_RANK" in verdict.advice


def test_a_rank_variable_that_is_the_same_everywhere_blames_neither():
    verdict = verdict_of(*(joining(n, 1, env_rank=1) for n in range(2)))
    assert blame(verdict) == (Tier.DEADLOCK, (), (0, 1))
    assert verdict.advice.startswith("RANK must differ")


TWICE = joining(0), joining(1, 0)
TIMER = Thread("timer", (line(9, "time.sleep(99)"),), started_by_script=True)
NOT_PROVED = {
    "other ports": (TWICE[0], joining(1, 0, port=29501)),
    "other network namespaces": (TWICE[0], joining(1, 0, namespaces="net:[2]")),
    "loopback on two nodes": (joining(0, node=0), joining(1, 0, node=1)),
    "one name for each node's own machine": tuple(
        joining(n, n % 2, node=n // 2, host="me") for n in range(4)
    ),
    "the script's own store": (joining(0, method="store"), joining(1, 0, method="store")),
    "worlds of one": (joining(0, size=1), joining(1, 0, size=1)),
    "a timeout that is caught": (TWICE[0], joining(1, 0, timeout_s=30, catches=True)),
    "a thread that may act": (TWICE[0], replace(TWICE[1], threads=(*TWICE[1].threads, TIMER))),
    "a rank that has just come": (TWICE[0], replace(TWICE[1], still_s=1.5)),
    "a rank that computes": (TWICE[0], replace(TWICE[1], activity=Activity(cpu=1.0))),
    "a rank that sleeps": (*TWICE, rank(2, distributed=False)),
    "a rank out of sight": (*TWICE, RankSample(2, State.UNREACHABLE)),
}


@pytest.mark.parametrize("name", NOT_PROVED)
def test_what_only_looks_like_a_duplicate_is_no_deadlock(name):
    assert verdict_of(*TWICE).tier is Tier.DEADLOCK
    assert verdict_of(*NOT_PROVED[name]).tier is not Tier.DEADLOCK


def test_a_duplicate_that_nccl_meets_only_at_the_first_collective_is_reported():
    def through(number, size):
        world = World("port 29500", number % 2, size)
        return rank(number, COLLECTIVE, line(4), world=world, steps=0, collectives=None)

    verdict = verdict_of(*(through(n, 4) for n in range(4)))
    assert (verdict.tier, verdict.cause) == (Tier.SILENT, "duplicate_rank")
    assert verdict_of(*(through(n, 2) for n in range(4))).cause != "duplicate_rank"


CUT_OFF = {"reached": False, "listening": False}
SERVES = {"reached": True, "listening": True}
MISMATCHES = {
    "the port in init_method differs: 1 on rank 0; 2 on rank 1": [
        joining(n, method="tcp", port=n + 1) for n in range(2)
    ],
    "WORLD_SIZE differs: 2 on rank 0; 3 on rank 1": [
        joining(n, size=n + 2, env_size=n + 2) for n in range(2)
    ],
    "given rank 2, though world_size is 2": [joining(n, n + 1) for n in range(2)],
    "the launcher started 2 processes": [
        joining(n, size=8, host="a", agent_store=True, env_size=2) for n in range(2)
    ],
    "MASTER_ADDR differs: a on rank 0; b on rank 1": [
        joining(0, host="a", **SERVES),
        joining(1, host="b", **CUT_OFF),
    ],
    "MASTER_ADDR is 127.0.0.1 on rank 1, but rank 0 is on another node": [
        joining(0, node=0, **SERVES),
        joining(1, node=1, **CUT_OFF),
    ],
    "even it can't reach a:29500": [
        joining(n, host="a", reached=False, listening=True) for n in range(2)
    ],
}


@pytest.mark.parametrize("said", MISMATCHES)
def test_a_mismatch_is_named_and_left_to_torchs_timeout(said):
    verdict = verdict_of(*MISMATCHES[said])
    assert (verdict.tier, verdict.cause) == (Tier.SILENT, "startup_mismatch")
    assert said in words(verdict) and "firewall" not in words(verdict)
    assert "timeout" in verdict.unless


@pytest.mark.parametrize(
    "present",
    [
        [joining(n, size=4, host="a") for n in range(2)],
        [joining(n, size=4, several_nodes=True) for n in range(2)],
        [joining(n, size=4, **CUT_OFF) for n in (2, 3)],
        [joining(0, size=4)],
    ],
)
def test_ranks_that_may_yet_start_elsewhere_stay_unseen(present):
    verdict = verdict_of(*present)
    assert (verdict.cause, verdict.culprits, verdict.suspects) == ("holdout_unseen", (), ())
    assert "world_size is 4" in verdict.summary


def test_the_firewall_is_suspected_only_when_all_agree():
    verdict = verdict_of(joining(0, host="a", **SERVES), joining(1, host="a", **CUT_OFF))
    assert verdict.cause == "connection_blocked" and "firewall" in verdict.advice


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_whole_worlds_at_ports_of_their_own_have_no_fault(sizes, random):
    members = [(claim, size, port) for port, size in enumerate(sizes, 1) for claim in range(size)]
    random.shuffle(members)
    ranks = (joining(n, claim, size, port=port) for n, (claim, size, port) in enumerate(members))
    assert verdict_of(*ranks).cause not in ("duplicate_rank", "startup_mismatch")
