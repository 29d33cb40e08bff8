"""Jobs that go on with ruined weights, each beside healthy jobs that look like it."""

import json
import re

import pytest

from ddpwatch.diagnose.alarms import ruin
from ddpwatch.model import WeightReport, decode, members_of
from tests.support.harness import ROOT

pytestmark = pytest.mark.ruined

ALARMS = ("replicas_diverged", "weights_not_finite", "steps_skipped")
# The cause, its ranks, and what the message must say.
RUINED = {
    "bypass": ("replicas_diverged", [0, 1, 2], r"between ranks 0-2.* not model\.module"),
    "bypass_in_bfloat16": ("replicas_diverged", [0, 1, 2], r"not model\.module"),
    "always_no_sync": ("replicas_diverged", [0, 1, 2], r"under no_sync"),
    "unfrozen_later": ("replicas_diverged", [0, 1, 2], r"`2\.bias` differs.* frozen or absent"),
    "schedule_on_one_rank": ("replicas_diverged", [0], r"on rank 0 from the rest.* learning rate"),
    "step_skipped_on_one_rank": ("replicas_diverged", [1], r"skipped an optimizer\.step"),
    "reset_on_one_rank": ("replicas_diverged", [2], r"outside the optimizer on rank 2"),
    "loaded_on_one_rank": ("replicas_diverged", [0], r"step 1\. .*outside the optimizer on rank 0"),
    "trained_outside_ddp": ("replicas_diverged", [0, 1, 2], r"parameter 6 of.* no module that DDP"),
    "nan": ("weights_not_finite", [0, 1, 2], r"`0\.weight` .* at step 2[12]\."),
    "one_element_overflows": ("weights_not_finite", [0, 1, 2], r"`spare` holds"),
    "nan_from_the_checkpoint": ("weights_not_finite", [0, 1, 2], r"`0\.weight` .* at step 1\."),
    "nan_in_a_shard": ("weights_not_finite", [0, 1, 2], r"`0\.weight` .* at step 5\."),
    "skips": ("steps_skipped", [], r"2[5-7] steps in a row"),
    "skips_inside_a_fused_optimizer": ("steps_skipped", [], r"2[5-7] steps in a row"),
}


def replay(cases):
    """What the watchdog finds in one case's reports, if each comes a minute after the last."""
    finder, longest = ruin.RuinFinder(), max(len(case["reports"]) for case in cases)
    for turn in range(longest + 1):
        latest = [case["reports"][min(turn, len(case["reports"]) - 1)] for case in cases]
        reports = {n: decode(json.dumps(r), WeightReport) for n, r in enumerate(latest) if r}
        finder.update(60.0 * turn, ruin.share(reports), ended=turn == longest)
    return list(finder.found.values())


@pytest.mark.starts_early
def test_each_ruin_is_named_with_its_cause_and_no_lookalike_is(launch):
    script = (ROOT / "tests/support/replicated.py").read_text()
    launch.torchrun(script, ranks=3).finish(0, limit=400)
    files = [(launch.folder / f"reports-{rank}.jsonl").read_text() for rank in range(3)]
    wrong = {}
    for lines in zip(*map(str.splitlines, files), strict=True):
        cases = list(map(json.loads, lines))
        name, found = cases[0]["case"], replay(cases)
        seen = [(each.cause, members_of(each.ranks), ruin.alarm(each).message) for each in found]
        if name.startswith("ok_"):
            right = not found and all(case["reports"] for case in cases)
        else:
            cause, ranks, words = RUINED[name]
            right = [s[:2] for s in seen] == [(cause, ranks)] and re.search(words, seen[0][2])
            right = right and found[0].certain == (
                name not in ("always_no_sync", "trained_outside_ddp")
            )
        if not right or any(case["error"] for case in cases):
            wrong[name] = seen, cases[0]["error"]
    assert not wrong
    assert files[0].count("\n") > 2 * len(RUINED)


DRIFTS = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stop = torch.zeros(2)
    while not stop[0]:
        optimizer.zero_grad()
        x = torch.randn(4, 8)
        (model(x) - x[:, :1]).square().mean().backward()
        if stop[1] and dist.get_rank() == 1:
            model.module.bias.grad += 1
        optimizer.step()
        time.sleep(0.02)
        stop = torch.tensor([os.path.exists("stop"), os.path.exists("drift")]).float()
        dist.broadcast(stop, 0)
    print("done", flush=True)
"""


def test_a_warning_is_given_once_and_the_sound_rescue_is_kept(launch):
    run = launch.torchrun(DRIFTS, "--rescue=kept", "--rescue-every=1")
    sound = run.await_event("rescue_saved")
    (launch.folder / "drift").touch()
    alarm = run.await_event("replicas_diverged")
    assert (alarm["parameter"], alarm["ranks"]) == ("bias", [0, 1]) and alarm["step"] >= sound[
        "step"
    ]
    answer = launch.ddpwatch("save").finish(0).stdout
    kept = (launch.folder / "kept/rescue.pt").read_bytes()
    assert "`bias` differs" in run.events("rescue_failed")[-1]["reason"]
    assert launch.ddpwatch("save").finish(0).stdout == answer
    assert (launch.folder / "kept/rescue.pt").read_bytes() == kept
    (launch.folder / "stop").touch()
    run.finish(0)
    assert len(run.events("replicas_diverged")) == 1 and run.stdout.count("done") == 2
    assert not run.incidents()


def test_kill_ends_every_node_with_122_and_no_restart(launch, loopback):
    script = DRIFTS.replace('os.path.exists("drift")', "True")
    runs = loopback.torchrun(script, "--check-weights=kill", "--max-restarts=2", nodes=3)
    for run in runs:
        run.finish(122)
        assert [(e["parameter"], e["ranks"]) for e in run.events("replicas_diverged")] == [
            ("bias", [1])
        ]
        (verdict,) = run.events("job_ruined")
        assert (verdict["tier"], verdict["cause"], verdict["action"]) == (
            "ruined",
            "replicas_diverged",
            "kill",
        )
        assert len(run.events("job_started")) == 1 and not run.processes()
    explained = launch.ddpwatch("explain", runs[0].incident_paths()[0]).finish(0)
    assert "`bias` differs on rank 1" in explained.stdout


TURNS_NAN = """
    import torch
    def main():
        model = torch.nn.Sequential(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(50):
            optimizer.zero_grad()
            (model(torch.randn(4, 8)).sum() / (step != 41)).square().backward()
            optimizer.step()
    main()
"""


@pytest.mark.parametrize(("mode", "code"), [("warn", 0), ("kill", 122), ("off", 0)])
def test_one_brief_process_whose_weights_turn_nan(launch, mode, code):
    run = launch.run(TURNS_NAN, f"--check-weights={mode}").finish(code)
    alarms = [(e["event"], e["parameter"], e["step"]) for e in run.events() if e["event"] in ALARMS]
    assert [each[:2] for each in alarms] == [("weights_not_finite", "0.weight")] * (mode != "off")
    assert all(42 <= step <= 44 for _, _, step in alarms)
