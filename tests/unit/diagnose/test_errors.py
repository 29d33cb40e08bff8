import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.diagnose import errors
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.model import Action, Cause, Failure, Frame, Retry, Snapshot, State
from ddpwatch.model.failures import FailedFile
from ddpwatch.settings import Settings
from tests.support.harness import ROOT
from tests.support.samples import TORCH, line, rank, verdict_of

LOAD = Frame(f"{TORCH}/serialization.py", 1500, "load")
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"
HIDDEN = "RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 768 vs 662"
CUT = "RuntimeError: PytorchStreamReader failed reading zip archive: not a ZIP archive"


def read_messages():
    cause = None
    for row in Path(__file__).with_name("error_messages.txt").read_text().splitlines():
        if row.startswith("["):
            cause = row.strip("[]")
        elif row and cause:
            yield row.replace("\\n", "\n"), cause


MESSAGES = dict(read_messages())


def failure(message, *frames, **more):
    return Failure(*message.split(": ", 1), frames or (line(3),), fatal=True, **more)


def cause_of(*arguments, **more):
    kind = errors.kind_of(failure(*arguments, **more))
    return kind.cause if kind else "unknown"


def test_real_messages_and_their_look_alikes():
    assert {message: cause_of(message) for message in MESSAGES} == MESSAGES


def test_every_cause_in_the_table_has_a_message_and_is_documented():
    causes = {kind.cause for kind in errors.PATTERNS}
    assert causes == set(map(Cause, set(MESSAGES.values()) - {"unknown"}))
    assert causes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/crashes.md").read_text()))


@settings(max_examples=40)
@given(st.sampled_from(sorted(MESSAGES)), st.sampled_from(sorted(MESSAGES)), st.booleans())
def test_relaying_or_wrapping_keeps_the_cause_whatever_the_source_says(message, source, relayed):
    if relayed:
        traceback = f'  File "/job/a.py", line 1, in f\n    check({source!r})\n{message}\n'
        found = cause_of(
            f"ProcessRaisedException: \nTraceback (most recent call last):\n{traceback}"
        )
    else:
        found = cause_of("ValueError: step 7 failed", causes=(message,), wraps=True)
    assert found == MESSAGES[message]


@pytest.mark.parametrize(
    ("message", "frame", "cause"),
    [
        ("EOFError: ", LOAD, "checkpoint_damaged"),
        ("EOFError: Ran out of input", line(3, "pickle.load(file)"), "checkpoint_damaged"),
        ("OSError: [Errno 22] Invalid argument: 'a?.pt'", LOAD, "unknown"),
        ("UnpicklingError: invalid load key, 'x'.", line(3, "pickle.loads(reply)"), "unknown"),
        ("OSError: [Errno 5] Input/output error", line(3, "print(loss)"), "unknown"),
        ("OSError: Transport endpoint is not connected", line(3, "s.shutdown(2)"), "unknown"),
        (
            "OSError: [Errno 11] Resource temporarily unavailable",
            line(3, "os.fork()"),
            "process_limit",
        ),
        (
            "OSError: [Errno 28] No space left on device",
            Frame("/usr/lib/python3.11/multiprocessing/synchronize.py", 57, "__init__"),
            "shared_memory",
        ),
    ],
)
def test_the_frames_decide_where_the_words_do_not(message, frame, cause):
    assert cause_of(message, frame) == cause


def test_a_progress_bar_excuses_only_an_io_error_of_its_own():
    message, bar = "OSError: [Errno 5] Input/output error", Frame("/v/tqdm/std.py", 1, "__iter__")
    assert cause_of(message, line(3, "file.read()"), bar) == "file_system"
    assert cause_of(message, bar, line(3)) == "unknown"


def test_a_specific_cause_wins_over_the_error_that_wraps_it():
    assert cause_of(HIDDEN, causes=("OSError: [Errno 122] Disk quota exceeded",)) == "disk_full"
    bus = "RuntimeError: DataLoader worker (pid 7): Bus error. workers are out of shared memory"
    died = "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly"
    assert cause_of(died, causes=(bus,)) == "shared_memory"


def test_an_error_that_the_script_caught_is_not_why_its_fallback_failed():
    refused = ("UnpicklingError: Weights only load failed.",)
    assert cause_of("ModuleNotFoundError: No module named 'net'", causes=refused) == "unknown"


def test_a_known_error_in_the_handling_of_a_lost_peer_is_still_a_victims():
    assert cause_of("OSError: [Errno 28] No space left on device", causes=(LOST,)) == "peer_lost"
    assert cause_of("RuntimeError: uncorrectable ECC error", causes=(LOST,)) == "gpu_hardware"


@pytest.mark.parametrize(
    ("state", "cause", "words"),
    [
        ({"free_bytes": 4096}, "disk_full", "with 4.0 KiB left"),
        ({"free_bytes": 1 << 40, "free_inodes": 0}, "disk_full", "inodes"),
        ({"size_bytes": 1024, "size_limit_bytes": 1024}, "disk_full", "ulimit -f"),
        ({"free_bytes": 0, "path": "/dev/shm/a.pt"}, "shared_memory", "--shm-size"),
        ({"free_bytes": 1 << 40, "size_limit_bytes": 1 << 30}, "write_failed", "1024.0 GiB free"),
        ({}, "write_failed", "quota"),
    ],
)
def test_the_disk_says_why_a_write_failed(state, cause, words):
    kind = errors.kind_of(failure(HIDDEN, file=FailedFile(**{"path": "/out/a.pt", **state})))
    assert kind.cause == cause
    assert words in kind.advice


def test_a_path_is_masked_and_cannot_steer_a_terminal():
    advice = errors.kind_of(failure(CUT, file=FailedFile("/out/\x1b[2J/token=hunter22"))).advice
    assert "/out/" in advice
    assert "hunter22" not in advice and "\x1b" not in advice


def failed(message, steps=0, **more):
    raised = failure(message, **more)
    return rank(0, state=State.EXITED, exit_code=1, ended_s=1.0, steps=steps, failure=raised)


def test_an_unknown_error_gets_no_guess():
    verdict = verdict_of(failed("ValueError: boom"), failed=True)
    assert (verdict.cause, verdict.retry) == ("exception", Retry.MAYBE)
    assert "does not know" in verdict.advice


def restarts_granted(*attempts):
    restarts = Restarts(10, Settings())
    decisions = (restarts.decide(verdict_of(a, failed=True), Snapshot((a,))) for a in attempts)
    return [decision.action is Action.RESTART for decision in decisions]


def test_a_damaged_checkpoint_gets_one_restart_only_if_it_may_have_been_in_the_writing():
    new = FailedFile("/out/last.pt", changed_since_start=True)
    assert restarts_granted(failed(CUT, file=replace(new, changed_since_start=False))) == [False]
    assert restarts_granted(*[failed(CUT, file=new)] * 2) == [True, False]
    assert restarts_granted(*[failed(CUT)] * 2) == [True, False]
    other = failed(CUT, file=replace(new, path="/out/earlier.pt"))
    assert restarts_granted(failed(CUT, file=new), other) == [True, True]
    assert all(restarts_granted(failed(CUT), failed("ValueError: boom"), failed(CUT)))


def test_a_damaged_sample_in_a_job_that_trains_keeps_its_restarts():
    sample = FailedFile("/data/7.pt", changed_since_start=False)
    assert all(restarts_granted(*[failed(CUT, steps=500, file=sample)] * 3))
