"""A script's own checkpoints: what is at risk, a restart that ignores them, --restart-args."""

import re
import sys
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.harness import wait_for

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
# As nanoGPT does, it resumes only by a flag. Each attempt saves in another way.
BY_FLAG = """
    import os, sys, time, ddpwatch, torch
    import safetensors.torch
    attempt, state = ddpwatch.attempt(), {"step": torch.tensor(0)}
    if attempt >= 2:
        import torch.distributed.checkpoint as dcp
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    torch.save(state, "cache.pt") if attempt == 0 else torch.load("cache.pt")

    def save():
        if attempt == 0:
            torch.save(state, "ckpt.tmp"), os.replace("ckpt.tmp", "ckpt.pt")
        elif attempt == 1:
            safetensors.torch.save_file(state, "ckpt.safetensors")
        else:
            dcp.save(state, checkpoint_id="ckpt")

    if sys.argv[1:] == ["--resume", "the last one"]:
        if attempt == 1:
            state = torch.load("ckpt.pt")
        elif attempt == 2:
            state = safetensors.torch.load_file("ckpt.safetensors")
        else:
            dcp.load(state, checkpoint_id="ckpt")
    print("from", int(state["step"]), flush=True)
    time.sleep(2.5 * (attempt == 0))  # so that the cache is clearly older than any checkpoint
    for step in range(30 + attempt if attempt < int(os.environ["FAULTS"]) else 1):
        optimizer.step()
        state["step"] += 1
        if step == 9 or os.environ.get("AT_ONCE") == str(attempt):
            save()
            print("saved", time.time())
        time.sleep(0.05)
    assert attempt == int(os.environ["FAULTS"]), attempt
"""


def test_a_restart_that_loads_nothing_is_told_before_it_overwrites(launch):
    script = BY_FLAG.replace("if attempt == 0:", "if attempt < 2:")
    run = launch.run(script, "--max-restarts=1", env={"FAULTS": 1, "AT_ONCE": 1}).finish(0)
    (event,) = run.events("restart_from_scratch")
    assert (event["attempt"], event["path"]) == (1, str(launch.folder / "ckpt.pt"))
    assert (
        "30 steps will be done again" in event["message"] and "--restart-args" in event["message"]
    )
    assert re.findall(r"from (\d+)", run.stdout) == ["0", "0"]
    told_at = datetime.fromisoformat(event["timestamp"].replace("Z", "+00:00")).timestamp()
    assert [told_at < float(at) for at in re.findall(r"saved (\S+)", run.stdout)] == [False, True]
    assert re.search(r"at risk +20 steps .* since the last checkpoint, ckpt\.pt", run.stderr)
    (summary,) = run.events("job_summary")
    assert 1 < summary["redone_s"] < summary["lost_s"]


@pytest.mark.parametrize("fault", ["raise ValueError", "time.sleep(600)"])
def test_a_fault_right_after_a_save_names_the_file_by_its_last_name(launch, fault):
    script = f"""
        import os, time, torch
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
        torch.save(1, "ckpt.tmp"), os.replace("ckpt.tmp", "ckpt.pt")
        {fault}
    """
    run = launch.run(script, "--hang-timeout=3").finish(1 if "raise" in fault else 124)
    assert re.search(r"at risk .* the last checkpoint, ckpt\.pt", run.stderr)


def test_restart_args_resume_it_from_each_kind_of_checkpoint(launch):
    flags = ["--max-restarts=3", "--restart-args", "--resume 'the last one'"]
    run = launch.run(BY_FLAG, *flags, env={"FAULTS": 3}).finish(0)
    assert re.findall(r"from (\d+)", run.stdout) == ["0", "10", "20", "30"]
    assert not run.events("restart_from_scratch")
    assert run.events("job_summary")[0]["redone_s"] > 0.5


def test_warm_ranks_get_the_restart_args_once(launch):
    script = """
        import sys, os, time, ddpwatch, torch
        print(sys.argv[1:], flush=True)
        while ddpwatch.attempt() < 2 and not os.path.exists(f"fail-{ddpwatch.attempt()}"):
            ddpwatch.heartbeat(), time.sleep(0.05)
        assert ddpwatch.attempt() == 2, ddpwatch.attempt()
    """
    flags = "--max-restarts=2", "--warm-restart", "--restart-args", "--resume"
    run = launch.torchrun(script, *flags, ranks=1)
    for attempt in range(2):
        wait_for(lambda attempt=attempt: len(run.events("standby_ready")) > attempt)
        (launch.folder / f"fail-{attempt}").touch()
    assert run.finish(0).stdout.split() == ["[]", "['--resume']", "['--resume']"]
    assert len(run.events("warm_restart")) == 2


NANO = """
    import os, shutil, time, ddpwatch, torch
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    attempt, how, first = ddpwatch.attempt(), os.environ["HOW"], 0
    if how == "clears":
        shutil.rmtree("out", ignore_errors=True)
    if how == "resumes" and attempt:
        first = torch.load("out/ckpt.pt")
    for step in range(first + 1, 81 if attempt == 0 else first + 41):
        optimizer.step()
        if step % 20 == 0:
            folder = f"out/checkpoint-{step}" if how == "rotates" else "out"
            old = sorted(os.listdir("out")) if how == "rotates" and os.path.isdir("out") else []
            os.makedirs(folder, exist_ok=True)
            torch.save(step, f"{folder}/ckpt.pt")
            open(f"{folder}/state.json", "w").close()
            for name in old:
                shutil.rmtree(f"out/{name}")
    optimizer.step()
    if how == "deletes":
        os.remove("out/ckpt.pt")
    raise OSError(attempt)
"""


@pytest.mark.parametrize("how", ["overwrites", "rotates", "clears"])
def test_a_checkpoint_that_a_restart_would_destroy_is_kept(launch, how):
    import torch

    run = launch.job(NANO, "--max-restarts=1", env={"HOW": how}).finish(1)
    (event,) = run.events("checkpoint_kept")
    kept = Path(event["kept_as"])
    assert event["path"].endswith("checkpoint-80" if how == "rotates" else "out/ckpt.pt")
    assert torch.load(kept / "ckpt.pt" if how == "rotates" else kept) == 80
    assert how != "rotates" or (kept / "state.json").exists()


@pytest.mark.parametrize("how", ["resumes", "deletes"])
def test_nothing_is_kept_of_a_checkpoint_that_is_loaded_or_was_deleted(launch, how):
    run = launch.job(NANO, "--max-restarts=1", env={"HOW": how}).finish(1)
    assert not run.events("checkpoint_kept") and not list(launch.folder.rglob("checkpoints"))
    if how == "deletes":
        assert run.incidents()[0]["at_risk"]["checkpoint"] is None
        assert run.events("restart_from_scratch")[0]["path"] is None


def test_a_script_that_has_resume_is_not_advised_to_add_it(launch):
    script = """
        import ddpwatch, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in ddpwatch.resumable(range(1), model=model, optimizer=optimizer):
            optimizer.step()
        assert ddpwatch.attempt()
    """
    (event,) = launch.job(script, "--max-restarts=1").finish(0).events("restart_from_scratch")
    assert "left no snapshot" in event["message"] and "ddpwatch.resum" not in event["message"]


@pytest.mark.parametrize(
    ("line", "attempts"),
    [
        ("print(modle)", 1),
        ("if os.getpid() > 0 and rank == 0: save(1, 2)", 3),
        ("if rank == 0: save(1, 2)", 1),
        ("os.path.jion('a')", 1),
        ("print(loss)", 3),
        ("if ddpwatch.attempt() < 9: print(modle)", 3),
        ("try: 1 / 0\nexcept ZeroDivisionError: print(modle)", 3),
    ],
)
def test_an_error_that_the_text_makes_certain_gets_no_restart(launch, line, attempts):
    script = "import os, ddpwatch\nrank, save = 0, lambda a: a\nfor loss in []: pass\n"
    script += "for _ in range(9): ddpwatch.heartbeat()\n"
    run = launch.job(script + line, "--max-restarts=2").finish(1)
    assert len(run.events("job_started")) == attempts


def test_restart_args_reach_a_script_under_a_shell_or_are_refused(launch):
    launch.script("import sys, ddpwatch; print(sys.argv[1:]); sys.exit(not ddpwatch.attempt())")
    words = "--max-restarts=1", "--restart-args", "--resume last", "run", "--", "bash", "-ec"
    refused = launch.ddpwatch(*words, f"{sys.executable} train.py").finish(2)
    assert 'put "$@" after' in refused.stderr and not refused.stdout
    run = launch.ddpwatch(*words, f'{sys.executable} train.py "$@"').finish(0)
    assert run.stdout.splitlines() == ["[]", "['--resume', 'last']"]
