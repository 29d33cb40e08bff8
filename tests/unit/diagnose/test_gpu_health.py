from dataclasses import replace

import pytest

from ddpwatch.diagnose.alarms.gpu_alarms import GpuAlarms
from ddpwatch.diagnose.gpu_health import broken, explain, gpus_of, is_hot
from ddpwatch.model import (
    Failure,
    GpuPoint,
    GpuSample,
    RankSample,
    Snapshot,
    State,
    Throttle,
    Tier,
    Verdict,
    Xid,
)

RANKS = tuple(RankSample(rank, State.RUNNING, gpu_uuids=(f"u{rank}",)) for rank in range(3))
ALL_WAIT = Verdict(Tier.STUCK, "collective_never_ends", waiting=(0, 1, 2), stalled_s=60)
THERMAL = (Throttle.THERMAL,)
LIMITS = {"max_operating_c": 87, "slowdown_c": 89, "shutdown_c": 95, "memory_max_c": 95}


def gpu(index=1, **changes):
    healthy = GpuSample(index, f"GPU-u{index}", temperature_c=70, throttle=(), **LIMITS)
    return replace(healthy, **changes)


def explained(*gpus, verdict=ALL_WAIT, ranks=RANKS):
    return explain(verdict, Snapshot(ranks, gpus))


@pytest.mark.parametrize(
    ("changes", "hot"),
    [
        ({"temperature_c": 86}, False),
        ({"temperature_c": 87}, True),
        ({"temperature_c": None}, False),
        ({"memory_temperature_c": 95}, True),
        ({"temperature_c": 83, "throttle": THERMAL}, True),
        ({"temperature_c": 40, "throttle": THERMAL}, False),
        ({"temperature_c": 83, "throttle": (Throttle.POWER_CAP,)}, False),
        ({"temperature_c": 88, **dict.fromkeys(LIMITS)}, False),
        ({"temperature_c": 94, **dict.fromkeys(LIMITS)}, True),
    ],
)
def test_is_hot(changes, hot):
    assert is_hot(gpu(**changes)) is hot


@pytest.mark.parametrize("code", [48, 74, 79, 95, 119])
def test_a_hardware_xid_forbids_a_restart_however_old(code):
    assert f"it reported Xid {code}" in broken(gpu(xids=(Xid(13), Xid(code, 9000))))


def test_what_does_not_forbid_a_restart():
    xids = tuple(map(Xid, (8, 13, 31, 43, 45, 63, 94, 109, 999)))
    assert broken(gpu(xids=xids, remap_pending=True, unresponsive=True, temperature_c=99)) is None


def test_gpus_of():
    gpus = (gpu(0), gpu(5), gpu(6, mig_uuids=("MIG-u2",)))
    assert [found.index for found in gpus_of(RANKS, gpus)] == [0, 6]
    assert gpus_of([RankSample(0, State.RUNNING)], gpus) == gpus


@pytest.mark.parametrize(
    "sample",
    [
        gpu(),
        GpuSample(1, "GPU-u1"),
        gpu(throttle=(Throttle.POWER_CAP,)),
        gpu(7, temperature_c=99, lost=True),  # another job's
        gpu(xids=(Xid(13, 600), Xid(45, 1))),
        gpu(history=(GpuPoint(900, 94, throttled=True), GpuPoint(100, 70, throttled=False))),
    ],
)
def test_what_has_no_bearing_leaves_the_verdict_alone(sample):
    assert explained(gpu(0), sample) == ALL_WAIT


def test_heat_is_remembered_after_the_gpu_has_cooled():
    points = [(500, 71, False), (240, 89, True), (150, 88, False), (145, 92, True), (60, 94, True)]
    history = tuple(GpuPoint(age, c, throttled=throttled) for age, c, throttled in points)
    verdict = explained(gpu(0), gpu(temperature_c=55, history=history), gpu(2))
    assert verdict.gpu == (
        "rank 1's GPU rose from 71 to 94 °C and had been throttling for 3 min before the stall"
    )
    assert (verdict.culprits, verdict.suspects, verdict.waiting) == ((), (1,), (0, 2))
    assert "likely" in verdict.advice and "because" not in verdict.advice


def test_a_fault_outranks_heat():
    verdict = explained(gpu(0, temperature_c=90), gpu(2, xids=(Xid(79, 60),)))
    assert verdict.suspects == (2,)
    assert verdict.gpu.startswith("rank 2's GPU reported Xid 79")


@pytest.mark.parametrize(
    "gpus",
    [
        [gpu(index, temperature_c=94) for index in range(3)],
        [gpu(temperature_c=40, throttle=(Throttle.POWER_BRAKE,))],
        [gpu(temperature_c=None, unresponsive=True, blocking=True)],
        [GpuSample(0, unresponsive=True)],
    ],
)
def test_weak_or_even_evidence_is_told_but_names_no_suspect(gpus):
    verdict = explained(*gpus)
    assert verdict.gpu
    assert (verdict.suspects, verdict.waiting) == ((), (0, 1, 2))


def test_a_gpu_of_no_known_rank_goes_by_its_index():
    ranks = tuple(replace(rank, gpu_uuids=()) for rank in RANKS)
    verdict = explained(gpu(temperature_c=94), ranks=ranks)
    assert (verdict.gpu, verdict.suspects) == ("GPU 1 was at 94 °C", ())


def test_a_gpu_is_named_with_its_host_only_among_several_nodes():
    assert explained(gpu(lost=True, host="a")).gpu.startswith("rank 1's GPU is lost")
    assert explained(gpu(lost=True, host="a")).advice.startswith("GPU 1 likely")
    ranks = tuple(replace(rank, node=rank.rank) for rank in RANKS)
    verdict = explained(gpu(lost=True, host="a", node=1), ranks=ranks)
    assert verdict.suspects == (1,)
    assert verdict.advice.startswith("GPU 1 of a likely")


def test_stray_contexts_do_not_share_the_blame():
    ranks = tuple(replace(r, gpu_uuids=tuple({"u0", *r.gpu_uuids})) for r in RANKS)
    assert explained(gpu(0, lost=True), ranks=ranks).suspects == (0,)


@pytest.mark.parametrize(
    ("tier", "culprit", "message", "likely"),
    [
        (Tier.STUCK, 1, "", True),
        (Tier.STUCK, 0, "", False),
        (Tier.DEADLOCK, 1, "", False),
        (Tier.CRASH, 1, "division by zero", False),
        (Tier.CRASH, 1, "CUDA error: unspecified launch failure", True),
    ],
)
def test_heat_never_moves_the_blame_and_explains_only_device_trouble(
    tier, culprit, message, likely
):
    before = Verdict(tier, "other", (culprit,), advice="Look.", exception=Failure("E", message))
    verdict = explained(gpu(temperature_c=94), verdict=before)
    assert (verdict.culprits, verdict.suspects) == ((culprit,), ())
    assert verdict.advice.startswith("Look. ")
    assert ("likely" in verdict.advice) is likely


def play(*stages, alarms=None):
    """The notices of stages, each so many seconds of the same samples."""
    alarms = alarms or GpuAlarms()
    seconds = [gpus for length, *gpus in stages for _ in range(length)]
    return [n for now, gpus in enumerate(seconds) for n in alarms.update(now, gpus, RANKS)]


def events(*stages):
    return [notice.name for notice in play(*stages)]


def test_hovering_at_the_limit_is_one_episode():
    hovering = [(20, gpu(temperature_c=88)), (20, gpu(temperature_c=85))] * 5
    hot, cooled, again = play(*hovering, (20, gpu()), *hovering)
    assert [n.name for n in (hot, cooled, again)] == ["gpu_hot", "gpu_recovered", "gpu_hot"]
    assert hot.fields == {"gpu_index": 1, "gpu_uuid": "GPU-u1", "temperature_c": 88, "rank": 1}


def test_a_glitch_and_a_power_cap_are_no_alarm():
    capped = gpu(throttle=(Throttle.POWER_CAP,))
    assert events((60, capped), (1, gpu(temperature_c=120, throttle=THERMAL)), (60, capped)) == []


def test_flickering_throttling_is_one_episode():
    flicker = [(4, gpu(throttle=THERMAL)), (4, gpu())] * 10
    assert events(*flicker, (20, gpu())) == ["gpu_throttling", "gpu_recovered"]


def test_an_unknown_reading_is_no_all_clear():
    unknown = gpu(temperature_c=None, throttle=None)
    found = events((5, gpu(temperature_c=94, throttle=THERMAL)), (60, unknown))
    assert found == ["gpu_hot", "gpu_throttling"]


def test_a_dying_card_is_one_fault():
    dying = gpu(xids=(Xid(79), Xid(13)), lost=True)
    (notice,) = play((2, gpu()), (2, gpu(xids=(Xid(79),))), (100, dying))
    assert (notice.name, notice.level, notice.fields["xid"]) == ("gpu_fault", "error", 79)


def test_an_application_xid_warns_again_only_after_a_quiet_minute():
    storm = (30, gpu(xids=(Xid(13), Xid(45))))
    quiet = [(1, gpu(xids=(Xid(13, age),))) for age in range(1, 100)]
    found = play(storm, *quiet, storm)
    assert [(n.level, n.fields["xid"]) for n in found] == [("warning", 13)] * 2


def test_only_new_memory_errors_are_news():
    assert events((5, gpu(ecc_uncorrected=3))) == []
    assert events(*[(5, gpu(ecc_uncorrected=n)) for n in (3, 4, 5)]) == ["gpu_fault"]


def test_a_blocked_driver_is_one_event_for_all_gpus():
    blocked = (30, gpu(0, unresponsive=True), gpu(unresponsive=True, blocking=True))
    silent, back = play(blocked, (20, gpu(0), gpu()))
    assert (silent.name, silent.fields["gpu_uuid"]) == ("gpu_unresponsive", "GPU-u1")
    assert back.name == "gpu_recovered"


@pytest.mark.parametrize(
    ("stages", "overheating"),
    [
        ([(12, gpu(temperature_c=93))], True),
        ([(6, gpu(temperature_c=93))], False),
        ([(60, gpu(temperature_c=89))], False),
        ([(8, gpu(temperature_c=93)), (1, gpu()), (8, gpu(temperature_c=93))], False),
        ([(20, gpu(temperature_c=93)), (1, gpu(temperature_c=None, unresponsive=True))], False),
        ([(60, gpu(temperature_c=99, **dict.fromkeys(LIMITS)))], False),
    ],
)
def test_overheating(stages, overheating):
    alarms = GpuAlarms()
    play(*stages, alarms=alarms)
    assert bool(alarms.overheating(sum(length for length, _ in stages) - 1)) is overheating
