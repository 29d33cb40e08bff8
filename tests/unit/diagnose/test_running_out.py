"""Growth toward a limit, and the room for the next checkpoint."""

import math
import pickle
import random

import pytest

from ddpwatch.diagnose.alarms.growth import UsageHistory
from ddpwatch.diagnose.alarms.next_checkpoint import NextCheckpoint, may_yet_rotate
from ddpwatch.model.trends import SavedFile

LIMIT = 10**9


def first_alarm(share_at, for_s, period_s=None):
    """`share_at(now)` is the share of the limit in use. Returns the time, and the growth."""
    history, now = UsageHistory(), 0.0
    while now < for_s and (used := int(share_at(now) * LIMIT)) < LIMIT:
        if growth := history.add(now, used, LIMIT - used):
            return now, growth
        now += period_s or history.period_s
    return None


@pytest.mark.parametrize("seed", range(10))
def test_a_leak_is_reported_in_time_through_noise_and_teeth(seed):
    chance = random.Random(seed)
    lasts_s, base, onset = 10 ** chance.uniform(1.8, 5), chance.uniform(0.1, 0.8), seed % 2

    def share_at(now):
        part = now / lasts_s
        teeth = 0.03 * (part * 40 % 1) + chance.uniform(0, 0.01)
        return base + (1 - base) * (max(0, part - onset) + teeth)

    now, growth = first_alarm(share_at, 3 * lasts_s, max(2.5, lasts_s / 150))
    left_s = (1 + onset) * lasts_s - now
    assert left_s > lasts_s / 5
    assert growth.left_s == pytest.approx(left_s, rel=0.4)


HEALTHY = {
    "a quick start-up": lambda now: min(0.9, 0.1 + now / 15),
    "a cache that fills": lambda now: 0.3 + 0.3 * min(1, now / 300),
    "a cache that fills ever more slowly": lambda now: 0.9 - 0.6 * math.exp(-now / 100),
    "a sawtooth": lambda now: 0.3 + 0.3 * (now / 100 % 1),
    "a climb to a known peak": lambda now: 0.9 if now < 99 else 0.2 + (now - 99) / 150 % 0.7,
    "brief use by others": lambda now: 0.3 + now / 1e5 + 0.65 * (300 < now < 330),
    "a second model": lambda now: 0.9 if now > 300 else 0.2,
    "a leak that has months to go": lambda now: 0.9 + now / 1e8,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_use_that_stays_under_the_limit_raises_nothing(name):
    assert first_alarm(HEALTHY[name], 600) is None


def test_weeks_of_readings_are_few_records_and_a_day_is_warning_enough():
    history, month_s = UsageHistory(), 30 * 86400
    found = (history.add(now, now, month_s - now) for now in range(0, month_s, 20_000))
    growth = next(filter(None, found))
    assert 60_000 < growth.left_s <= 86400
    steady = UsageHistory()
    for now in range(5000):
        steady.add(now * 300.0, 1, LIMIT)
    assert len(pickle.dumps(steady)) < 8000


def saves_until_alarm(name, room, keep=99, delete_first=False, renamed=False):
    """Saves of 100 bytes, a minute apart, on a disk of `room`. Returns how many were made."""
    watch, files = NextCheckpoint(), []
    for number in range(1, 9):
        path = name.format(number)
        files.append(SavedFile(path, number * 50, 100, renamed))
        kept = list(dict.fromkeys(file.path for file in files))[-keep:]
        now = [SavedFile(f.path, f.progress, 100 * (f.path in kept), renamed) for f in files]
        if delete_first and number <= keep:
            continue  # nothing tells yet that it deletes first
        if watch.shortage(number * 60, room - 100 * len(kept), now):
            return number
    return None


@pytest.mark.parametrize(
    ("expected", "name", "room", "how"),
    [
        (3, "/out/run-{}-x.pt", 350, {}),
        (1, "/out/checkpoint-{}/model.pt", 150, {}),
        (1, "/out/last.pt", 150, {"renamed": True}),
        (2, "/out/epoch{}.pt", 250, {"keep": 2}),
        (None, "/out/gpt2.pt", 150, {}),
        (None, "/out/last.pt", 250, {"renamed": True}),
        (None, "/out/epoch{}.pt", 350, {"keep": 2}),
        (None, "/out/epoch{}.pt", 250, {"keep": 2, "delete_first": True}),
    ],
)
def test_the_alarm_comes_after_the_last_save_that_fits(expected, name, room, how):
    assert saves_until_alarm(name, room, **how) == expected


def test_the_files_of_one_checkpoint_add_up_and_a_small_later_save_hides_nothing():
    files = [SavedFile(f"/out/step50/{name}.pt", 50, 40) for name in ("rank0", "rank1", "optim")]
    files.append(SavedFile("/out/metrics.pt", 51, 1))
    assert NextCheckpoint().shortage(0, 119, files).needed == 120
    assert NextCheckpoint().shortage(0, 120, files) is None


def test_room_that_others_take_counts_only_once_it_stays_taken():
    watch, files = NextCheckpoint(), [SavedFile("/out/step50.pt", 50, 100)]
    free = {0: 500, 12: 50, 24: 500, 36: 50, 48: 50, 60: 50, 72: 50}
    assert [now for now in free if watch.shortage(now, free[now], files)] == [72]


def test_a_few_checkpoints_are_no_trend():
    files = [SavedFile(f"/out/step{n}.pt", n, 100) for n in range(1, 12)]
    assert may_yet_rotate(files[:5], grown=500)
    assert not may_yet_rotate(files[:5], grown=5000)
    assert not may_yet_rotate(files, grown=1100)
