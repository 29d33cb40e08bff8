from dataclasses import replace

import pytest

from ddpwatch.diagnose import errors
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.model import Action, Failure, GpuSample, Retry, Snapshot, State, Tier
from ddpwatch.settings import Settings
from tests.support.samples import blame, line, rank, verdict_of

PEER = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1234"


def dead(number, code, ago_s, message=None, **more):
    failure = message and Failure("RuntimeError", message, (line(10 + number),), fatal=True)
    return rank(
        number,
        groups=None,
        state=State.EXITED,
        fresh=False,
        threads=(),
        exit_code=code,
        ended_s=ago_s,
        failure=failure,
        **more,
    )


def crash(*ranks, **more):
    return verdict_of(*ranks, failed=True, **more)


@pytest.mark.parametrize(
    ("message", "cause", "retry"),
    [
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuda_execution", Retry.MAYBE),
        ("CUDA error: invalid argument", "cuda_bad_argument", Retry.NO),
        ("CUDA error: device-side assert triggered", "device_assert", Retry.NO),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "gpu_out_of_memory", Retry.NO),
        ("CUDA error: uncorrectable ECC error encountered", "gpu_hardware", Retry.ELSEWHERE),
        ("CUDA error: no kernel image is available for execution", "cuda_version", Retry.NO),
        ("CUDA error: invalid device ordinal", "gpu_configuration", Retry.NO),
        ("CUDA-capable device(s) is/are busy or unavailable", "gpu_unavailable", Retry.MAYBE),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'", "gpu_out_of_memory", Retry.NO),
        ("ncclRemoteError: A call failed", "peer_lost", Retry.YES),
        (PEER, "peer_lost", Retry.YES),
        ("Watchdog caught collective operation timeout", "collective_timeout", Retry.MAYBE),
    ],
)
def test_the_table(message, cause, retry):
    kind = errors.classify(message)
    assert (kind.cause, kind.retry) == (cause, retry)


@pytest.mark.parametrize(
    "message", ["[Errno 22] Invalid argument", "[Errno 104] Connection reset by peer"]
)
def test_the_scripts_own_errors_are_not_taken_for_torchs(message):
    assert errors.classify(f"OSError: {message}") is None


def test_a_victim_is_not_blamed_though_it_died_first():
    verdict = crash(dead(0, 1, 3.0, PEER), dead(1, 1, 2.0, "bad sample"))
    assert (blame(verdict), verdict.waiting) == ((Tier.CRASH, (1,), ()), (0,))


def test_of_two_failures_the_first_is_blamed():
    assert crash(dead(0, 1, 1.0, "late"), dead(1, 1, 3.0, "early")).culprits == (1,)


def test_victims_alone_name_nobody():
    assert blame(crash(dead(0, 1, 1.0, PEER), dead(1, 1, 2.0, PEER))) == (Tier.CRASH, (), ())


def test_a_launchers_sigterm_is_not_the_failure():
    assert crash(dead(0, -15, 1.0), dead(1, -9, 1.0)).culprits == (1,)
    assert blame(crash(dead(0, None, 1.0), dead(1, None, 1.0))) == (Tier.CRASH, (), (0, 1))


def test_the_oom_killer():
    assert "OOM killer" in crash(dead(0, -9, 1.0, oom_killed=True)).summary


@pytest.mark.parametrize(
    ("capability", "cause"), [((12, 0), "cuda_version"), ((8, 9), "cuda_bad_argument")]
)
def test_invalid_argument_on_a_gpu_newer_than_the_build(capability, cause):
    gpus, versions = (
        (GpuSample(0, capability=capability),),
        {"architectures": "sm_86 sm_90 compute_90"},
    )
    verdict = crash(dead(0, 1, 1.0, "CUDA error: invalid argument"), gpus=gpus, versions=versions)
    assert verdict.cause == cause
    assert "newer" in verdict.advice


def decisions(*attempts, budget=9, given_port=None):
    restarts = Restarts(budget, Settings(), given_port)
    return [restarts.decide(crash(sample), Snapshot((sample,))) for sample in attempts]


def test_a_job_that_gets_further_each_time_keeps_its_restarts():
    failing = dead(0, 1, 1.0, "boom")
    further = decisions(*(replace(failing, position=str(n)) for n in range(5)))
    assert {decision.action for decision in further} == {Action.RESTART}
    same = decisions(*[replace(failing, position="1")] * 3)
    assert [decision.action for decision in same] == [Action.RESTART, Action.RESTART, Action.KILL]


def test_back_off_grows_while_attempts_get_nowhere_and_is_bounded():
    attempts = [dead(0, 1, 1.0, "boom", steps=0, position=str(n)) for n in range(9)]
    assert [decision.delay_s for decision in decisions(*attempts)] == [
        1,
        2,
        4,
        8,
        16,
        30,
        30,
        30,
        30,
    ]


def test_a_hardware_error_exits_75_with_restarts_left():
    (decision,) = decisions(dead(0, 1, 1.0, "CUDA error: uncorrectable ECC error encountered"))
    assert (decision.action, decision.exit_code) == (Action.KILL, 75)


def wrapping(number, ago_s, cause):
    sample = dead(number, 1, ago_s, "step 10 failed")
    return replace(sample, failure=replace(sample.failure, causes=(cause,)))


def test_an_error_raised_over_a_lost_connection_is_a_victims():
    lost = f"RuntimeError: {PEER}"
    assert crash(wrapping(0, 1.2, lost), dead(1, 1, 1.0, "boom")).culprits == (1,)
    assert crash(wrapping(0, 1.2, "KeyError: 'x'"), dead(1, 1, 1.0, PEER)).culprits == (0,)
    assert crash(wrapping(0, 1.0, "OutOfMemoryError: CUDA out of memory")).retry is Retry.NO


def test_a_killed_rank_comes_before_a_peer_that_gave_up_at_the_same_moment():
    assert crash(dead(0, 3, 1.2), dead(1, -9, 1.0)).culprits == (1,)
    assert crash(dead(0, 3, 5.0), dead(1, -9, 1.0)).culprits == (0,)


def actions(*attempts, **more):
    return [decision.action for decision in decisions(*attempts, **more)]


def test_failures_at_unknown_positions_are_not_the_same():
    assert actions(*[dead(0, -9, 1.0)] * 4) == [Action.RESTART] * 4


def test_a_file_that_cannot_be_opened_is_not_a_missing_script():
    assert actions(dead(0, 1, 1.0, "imread: can't open file 'cat.png'")) == [Action.RESTART]


def test_a_busy_port_is_final_only_if_the_script_would_try_it_again():
    def busy(port):
        return dead(0, 1, 1.0, f"The server socket has failed to listen. port: {port}, code: -98")

    assert actions(busy(5000), busy(5001), busy(5001)) == [*[Action.RESTART] * 2, Action.KILL]
    assert actions(busy(5000), given_port="5000") == [Action.KILL]


@pytest.mark.parametrize(
    ("sample", "code"),
    [
        (dead(0, 1, 1.0, "boom"), 1),
        (dead(0, 1, 1.0, "boom", cuda=True, gpu_uuids=("sound",)), 1),
        (dead(0, 1, 1.0, "boom", cuda=True, gpu_uuids=("lost",)), 75),
        (dead(0, 1, 1.0, "CUDA error: unknown error"), 75),
    ],
)
def test_only_a_broken_gpu_that_the_job_used_withholds_a_restart(sample, code):
    gpus = GpuSample(0, "GPU-sound"), GpuSample(1, "GPU-lost", lost=True)
    assert (
        Restarts(1, Settings()).decide(crash(sample), Snapshot((sample,), gpus)).exit_code == code
    )
