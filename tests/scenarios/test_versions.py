"""What must hold on every torch, with or without a Flight Recorder. See docs/versions.md."""

import json
import re
import sys
from importlib.metadata import version

import pytest

from tests.support.jobs import IMPATIENT, blame, ended, job, marked, unharmed

OLD = tuple(map(int, re.findall(r"\d+", version("torch"))[:2])) < (2, 8)
SLEEPS_ONCE = job("""
    say("is in attempt " + os.environ["DDPWATCH_ATTEMPT"])
    if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
        time.sleep(999)  # here
    train(1)
""")


def test_a_hang_is_ended_restarted_and_explained_and_an_old_torch_is_said_to_be(launch):
    run = launch.torchrun(SLEEPS_ONCE, *IMPATIENT, "--max-restarts=1")
    verdict = ended(run, 0)
    assert run.stdout.count("is in attempt 1") == run.stdout.count("finished") == 2
    assert blame(verdict) == ("silent", "holdout_blocked", [1])
    assert marked(verdict)
    said = [event["message"] for event in run.events("torch_limited")]
    assert len(said) == OLD
    assert all(version("torch") in line and line in run.stderr for line in said)

    (path,) = run.incident_paths()
    assert json.loads(launch.ddpwatch("explain", "--json", path).finish(0).stdout) == verdict
    assert "time.sleep(999)" in path.with_name("report.html").read_text()


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_two_nodes_end_a_hang_and_restart_together(loopback, rendezvous):
    flags = [*IMPATIENT, "--max-restarts=1"]
    for run in loopback.torchrun(SLEEPS_ONCE, *flags, nodes=2, rendezvous=rendezvous):
        run.finish(0)
        assert run.stdout.count("is in attempt 1") == run.stdout.count("finished") == 1
        assert [incident["action"] for incident in run.incidents()] == ["restart"]
        assert blame(run.verdict) == ("silent", "holdout_blocked", [1])
        assert not run.processes()
        assert not run.events("watchdog_error") + run.events("probe_error")


@pytest.mark.skipif(not OLD, reason="with a recorder it is proved: see test_deadlocks.py")
def test_without_a_recorder_a_mismatch_is_ended_and_nobody_is_blamed(launch):
    verdict = ended(launch.torchrun(job("dist.barrier() if RANK else train(1)"), *IMPATIENT), 124)
    assert blame(verdict) == ("silent", "unrecorded_wait", [])
    assert verdict["suspects"] == [0, 1]


def test_a_long_computation_and_a_phase_without_steps_are_left_alone(launch):
    body = """
        if RANK == 0:
            compute(6)
        train(1)
        for _ in range(30):
            dist.barrier()
            time.sleep(0.2)
    """
    unharmed(launch.torchrun(job(body), *IMPATIENT))


def test_each_recorder_of_this_build_answers_and_leaves_cuda_alone(launch):
    script = """
        import json, torch
        from ddpwatch.probe import torch_api
        from ddpwatch.probe.recorder import reader as recorder
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        torch.distributed.all_reduce(torch.ones(1))
        seen = {}
        for name in torch_api.recorders():
            status, whole = (torch_api.recording(name, entries) for entries in (False, True))
            seen[name] = [len(recorder.counters(name, status)), len(whole.get("entries", ()))]
        built = torch.distributed.is_nccl_available()
        print(json.dumps([seen, built, torch_api.versions(), torch.cuda.is_initialized()]))
    """
    run = launch.command(sys.executable, launch.script(script), env={"TORCH_FR_BUFFER_SIZE": 9})
    last = run.finish(0).stdout.splitlines()[-1]  # some versions of gloo greet on stdout
    seen, has_nccl, versions, used_cuda = json.loads(last)
    assert seen.get("gloo") == (None if OLD else [1, 1])
    assert OLD or seen.get("nccl") == ([0, 0] if has_nccl else None)
    assert ("nccl" in versions) == has_nccl
    assert not used_cuda


@pytest.mark.skipif(OLD, reason="it has no recorder to check")
@pytest.mark.parametrize(
    ("dump", "said"),
    [
        ("real(entries, *rest, **more)", None),
        ("b'{}'", "has shown no collective"),
        ("real(False, *rest, **more)", "shows no entries"),
    ],
    ids=["its recorder works", "it is empty", "it has no entries"],
)
def test_a_torch_newer_than_any_tested_is_checked(launch, dump, said):
    script = f"""
        import torch
        import torch.distributed as dist
        native, torch.version.__version__ = torch._C._distributed_c10d, "99.0.0"
        real = native._dump_fr_trace_json
        native._dump_fr_trace_json = lambda entries, *rest, **more: {dump}
        dist.init_process_group("gloo")
        optimizer = type("", (), {{"param_groups": [], "state": {{}}}})()
        for _ in range(5):
            dist.all_reduce(torch.ones(1))
            # What an optimizer's step would call, without the seconds that dynamo's import takes.
            __import__("_ddpwatch_probe")._probe._stepped(optimizer, (), {{}})
        dist.destroy_process_group()
    """
    messages = [
        event["message"] for event in launch.torchrun(script).finish(0).events("torch_limited")
    ]
    assert len(messages) == bool(said)
    for message in messages:
        assert all(words in message for words in (said, "99.0.0 is newer", "no deadlock is proved"))


def test_a_hook_that_this_torch_has_no_place_for_is_said_once(launch):
    script = """
        import os, time, torch
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        while not os.path.exists("said"):
            optimizer.step()
            time.sleep(0.05)
    """
    prelude = "import torch; del torch.utils.data.DataLoader.check_worker_number_rationality"
    run = launch.job(script, prelude=prelude)
    assert "snapshots lack the loaders' generators" in run.await_event("torch_limited")["message"]
    (launch.folder / "said").touch()
    assert len(run.finish(0).events("torch_limited")) == 1
