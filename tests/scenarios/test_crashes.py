"""The rank that failed first is named, not its victims."""

import textwrap

from tests.support.jobs import blame, ended, job, marked


def test_a_cudnn_error_in_backward(launch):
    body = """
        def fail(_):
            raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")  # here
        if RANK == 1:
            layer.weight.register_hook(fail)
        train(1)
    """
    run = launch.torchrun(job(body))
    verdict = ended(run, 1)
    assert blame(verdict) == ("crash", "cuda_execution", [1])
    assert marked(verdict)
    assert run.incidents()[0]["versions"]["torch"].startswith("2.")


def test_only_the_jobs_own_oom_kill_is_named(in_cgroup):
    bystander = """
        import os, signal, time, ddpwatch
        print("started", flush=True)
        while not os.path.exists("go"):
            ddpwatch.heartbeat(), time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    killed = in_cgroup("killed", textwrap.dedent(bystander), 400)
    killed.await_output("started")
    greedy = "import itertools; kept = [bytearray(b'x') * (10 << 20) for _ in itertools.count()]"
    assert ended(in_cgroup("greedy", greedy, 400), 1)["cause"] == "oom_killed"
    (killed.folder / "go").touch()
    assert ended(killed, 1)["cause"] == "signal"


def test_a_killed_rank_and_its_helpers(launch):
    body = """
        if RANK == 1:
            stubborn = ["sh", "-c", "trap '' TERM; sleep 999"]
            subprocess.Popen(stubborn), subprocess.Popen(stubborn, start_new_session=True)
            os.kill(os.getpid(), signal.SIGKILL)
        train(1)
    """
    verdict = ended(launch.torchrun(job(body)), 1)
    assert blame(verdict) == ("crash", "signal", [1])
    assert "SIGKILL" in verdict["summary"]


def test_a_segfault_has_its_line(launch):
    verdict = ended(launch.torchrun("import ctypes\nctypes.string_at(0)  # here\n", ranks=1), 1)
    assert verdict["summary"] == "rank 0 was killed by SIGSEGV"
    assert marked(verdict)


def test_an_error_in_a_dataclass_is_blamed_on_the_line_that_used_it(launch):
    script = """
        import dataclasses
        config = dataclasses.make_dataclass("Config", ["rate"], frozen=True)(0.1)
        config.rate = 0.2  # here
    """
    assert marked(ended(launch.torchrun(textwrap.dedent(script), ranks=1), 1))


def test_a_rank_that_finishes_early_is_blamed_though_it_exits_0(launch):
    verdict = ended(launch.torchrun(job("train(2 - 2 * RANK)")), 1)
    assert blame(verdict) == ("crash", "holdout_ended", [1])


def test_gloo_aborts_the_receivers_of_a_wrong_size_but_the_sender_is_blamed(launch):
    body = """
        if RANK == 0:
            dist.all_reduce(torch.ones(900))  # here
        train(1)
    """
    run = launch.torchrun(job(body), ranks=3)
    assert run.process.wait(180) in (1, 124)
    assert run.verdict["cause"] == "collective_mismatch"
    assert run.verdict["culprits"] == [0] or (
        0 in run.verdict["suspects"] and not run.verdict["culprits"]
    )


def test_torchs_timeout_blames_the_holdout_not_the_rank_that_timed_out(launch):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=3))
        while RANK == 1: pass  # here
        dist.barrier(group)
    """
    verdict = ended(launch.torchrun(job(body)), 1)
    assert blame(verdict) == ("crash", "collective_timeout", [1])
    assert marked(verdict)


def test_an_exception_that_the_script_turns_into_an_exit_code(launch):
    script = """
        import sys
        try:
            {}["learning rate"]  # here
        except Exception:
            sys.exit(3)
    """
    verdict = ended(launch.run(script), 1)
    assert verdict["summary"] == "rank 0 raised KeyError: 'learning rate'"
    assert marked(verdict)
