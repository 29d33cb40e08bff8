"""NCCL's recorder, through the probe's own parser and the diagnosis.

The dumps in nccl_recorder/ are real: two ranks on an H100, torch 2.11, NCCL 2.28.9. The stacks
and activity are constructed, and so is each change that a test makes to a dump.
"""

import copy
import json
import time
from pathlib import Path

import pytest

from ddpwatch.model import Activity, Group, Tier, decode
from ddpwatch.probe import torch_api
from ddpwatch.probe.recorder.reader import Recorder
from tests.support.samples import blame, line, rank, verdict_of

SPINNING = Activity(cpu=1.0, native_cpu=1.0, socket_io=115, gpu_busy=True, gpu_computing=False)


def dumps(name):
    """As if they had just been taken: an entry that is older than its timeout is no evidence."""
    found = json.loads((Path(__file__).parent / "nccl_recorder" / f"{name}.json").read_text())
    entries = [entry for dump in found for entry in dump["entries"]]
    shift_ns = time.time_ns() - max(entry["time_created_ns"] for entry in entries)
    for entry in entries:
        entry["time_created_ns"] += shift_ns
    return found


@pytest.fixture
def sample(monkeypatch):
    def make(number, dump, code="loss.item()", size=2):
        monkeypatch.setattr(torch_api, "recorders", lambda: ["nccl"])
        monkeypatch.setattr(torch_api, "recording", lambda *_: dump)
        monkeypatch.setattr(torch_api, "groups", lambda: {"0": (list(range(size)), True)})
        recorder = Recorder()
        recorder.poll(1.0)
        groups = decode(json.dumps(recorder.groups(2.0, 1.0)).encode(), tuple[Group, ...])
        return rank(number, line(5, code), groups=groups, cuda=True, activity=SPINNING)

    return make


@pytest.mark.parametrize("name", ["barrier", "bcast"])
def test_a_mismatch_with_a_third_rank_has_a_culprit(sample, name):
    usual, odd = dumps(name)
    ranks = (sample(number, dump, size=3) for number, dump in enumerate([usual, odd, usual]))
    assert blame(verdict_of(*ranks)) == (Tier.DEADLOCK, (1,), ())


def test_two_receives(sample):
    first, second = dumps("p2p")
    assert verdict_of(sample(0, first), sample(1, second)).cause == "wait_cycle"


def test_a_receive_that_has_its_send_is_no_cycle(sample):
    first, second = dumps("p2p")
    second["entries"][-1]["profiling_name"] = "nccl:send 1->0"
    assert verdict_of(sample(0, first), sample(1, second)).cause == "collective_never_ends"


def test_a_spinning_waiter_is_not_blamed(sample):
    waiter, holdout = dumps("sleep")
    verdict = verdict_of(sample(0, waiter), sample(1, holdout, "time.sleep(99)"))
    assert (verdict.culprits, verdict.waiting) == ((1,), (0,))


def test_a_cpu_that_ran_far_ahead_still_waits_for_its_oldest_collective(sample):
    waiter, holdout = dumps("sleep")
    for seq in range(12, 500):
        waiter["entries"].append({**waiter["entries"][-1], "collective_seq_id": seq})
    ahead = sample(0, waiter)
    assert next(op.seq for op in ahead.groups[0].ops if not op.done) == 11
    assert verdict_of(ahead, sample(1, holdout, "time.sleep(99)")).culprits == (1,)


def test_a_wedged_gpu_is_named_only_with_timing(sample):
    victim, wedged = dumps("kernel")
    assert blame(verdict_of(sample(0, victim), sample(1, wedged))) == (Tier.STUCK, (), ())
    timed = copy.deepcopy(victim)
    timed["entries"][-1]["state"] = "started"
    assert blame(verdict_of(sample(0, timed), sample(1, wedged))) == (Tier.STUCK, (1,), ())
