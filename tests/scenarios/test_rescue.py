"""A job that keeps no checkpoint loses no work, and a rescue is never a wrong one."""

import re
import shutil
import signal
import sys
from collections import Counter

import pytest

from tests.support.harness import DDPWATCH, ROOT, wait_for
from tests.support.pods import Pod
from tests.support.rescued import SCRIPT, rescued, undisturbed

KEEP = "--rescue=kept"
SAMPLE = ROOT / "tests/promises/rescue-v1/rescue.pt"


def steps_done_again(*runs):
    said = "".join(run.stdout for run in runs)
    return sum(n - 1 for n in Counter(re.findall(r"rank 0 step (\d+)", said)).values())


def finished_alike(run, ranks, local=None):
    weights = re.findall(r"weights (.*)", run.finish(0).stdout)
    assert list(map(float, weights)) == [undisturbed(ranks)[1]] * (local or ranks)
    assert not run.events("watchdog_error") + run.events("probe_error")
    assert not run.events("restart_from_scratch")
    assert not list(run.folder.rglob("*rescue.pt*"))


def steps(run, name):
    return [event["step"] for event in run.events(name)]


def with_code(code):
    return SCRIPT.replace("# INSERT", code)


def test_each_kind_of_fault_costs_no_step(launch):
    faults = "deadlock:1@5 kill:0@10 raise:1@15 between:2@20"
    run = launch.torchrun(SCRIPT, "--max-restarts=4", ranks=3, env={"FAULTS": faults})
    finished_alike(run, 3)
    assert steps(run, "rescue_loaded") == [5, 10, 15, 21]
    assert set(steps(run, "rescue_saved")) == {5, 10, 15, 21}
    assert steps_done_again(run) == 0
    assert run.events("job_summary")[0]["redone_s"] < 0.5


FAILS_ONCE_ASKED = """
import json, pathlib
request = pathlib.Path(os.environ["PYTHONPATH"].split(":")[0], "beats/request.json")
def main(train=main):
    try:
        train()
    finally:
        while not json.loads(request.read_text())["look"]:
            time.sleep(0.005)
"""


def test_what_a_victim_does_while_the_evidence_is_taken_is_reported(launch):
    variables = {"FAULTS": "kill:1@25", "STEP_S": 0}
    run = launch.torchrun(with_code(FAILS_ONCE_ASKED), KEEP, env=variables).finish(1)
    assert steps(run, "rescue_saved") == [25] and not run.events("rescue_failed")
    at_risk = run.incidents()[0]["at_risk"]
    assert at_risk["steps"] == (0 if at_risk["checkpoint"] else 25)


def test_a_rank_that_waits_in_backward_with_ddps_lock_can_save(launch):
    # With buffers to broadcast, the other ranks would wait in forward.
    script = SCRIPT.replace("Parallel(net)", "Parallel(net, broadcast_buffers=False)")
    run = launch.torchrun(script, KEEP, ranks=3, env={"FAULTS": "deadlock:1@5"}).finish(124)
    assert "backward()" in run.stderr and not run.events("rescue_failed")
    assert steps(run, "rescue_saved") == [5]


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ("gradient_as_bucket_view=True, bucket_cap_mb=1e-4", 0),
        pytest.param("static_graph=True", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_a_resume_keeps_the_bucket_order_of_a_plain_ddp_and_runs_no_hook(
    launch, options, tolerance
):
    script = with_code("assert all(p.grad is None for p in net.parameters()) and not calls")
    hook = "calls = []; net[0].bias.register_post_accumulate_grad_hook(calls.append)\nstart = 0"
    script = script.replace("Parallel(net)", f"Parallel(net, {options})").replace("start = 0", hook)
    whole = launch.within("whole").torchrun(script, ranks=3)
    run = launch.torchrun(script, "--max-restarts=1", ranks=3, env={"FAULTS": "raise:1@5"})
    first, second = (float(each.finish(0).stdout.split()[-1]) for each in (whole, run))
    assert second == pytest.approx(first, rel=0, abs=tolerance)
    assert steps_done_again(run) == 0


@pytest.mark.long
def test_an_unchanged_script_leaves_its_last_whole_step(launch):
    variables = {"FAULTS": "deadlock:1@25", "UNCHANGED": "1"}
    run = launch.torchrun(SCRIPT, KEEP, ranks=3, env=variables).finish(124)
    assert rescued(launch.folder / "kept/rescue.pt", 3) == 25
    assert steps(run, "rescue_saved") == [25]
    assert re.search(r"at risk +25 steps .*no checkpoint", run.stderr)


@pytest.mark.long
def test_a_preempted_job_goes_on_where_it_was(launch):
    runs = []
    for step, everyone in ((5, False), (15, True)):
        runs.append(run := launch.torchrun(SCRIPT, KEEP, env={"STEP_S": 0.3}))
        run.await_output(f"rank 0 step {step}")
        run.signal_all(signal.SIGTERM) if everyone else run.process.terminate()
        run.finish(143)
        saved = rescued(launch.folder / "kept/rescue.pt", 2, buffers=False)
        assert saved == max(steps(run, "rescue_saved")) > step
    finished_alike(last := launch.torchrun(SCRIPT, KEEP), 2)
    assert steps_done_again(*runs, last) <= 2


OWN_HANDLERS = """
def handlers():
    for handler in (signal.SIG_IGN, signal.SIG_DFL, lambda *_: print("handled", flush=True)):
        signal.signal(signal.SIGTERM, handler)
        time.sleep(1.5 * (handler == signal.SIG_IGN))
    os.kill(os.getpid(), signal.SIGTERM)
handlers()
"""


@pytest.mark.long
def test_a_script_that_sets_its_own_sigterm_is_not_taken_for_signalled(launch):
    run = launch.run(with_code(OWN_HANDLERS))
    finished_alike(run, 1)
    assert run.stdout.startswith("handled")


@pytest.mark.long
def test_nodes_need_no_shared_disk(loopback):
    flags = ["--max-restarts=2", KEEP]
    faults = {"FAULTS": "kill:0@8 deadlock:0@16"}
    runs = [
        loopback.start(
            n, *DDPWATCH, "torchrun", *flags, *loopback.static(n, 2), script=SCRIPT, env=faults
        )
        for n in range(2)
    ]
    for run in runs:
        finished_alike(run, 2, local=1)
        assert steps(run, "rescue_loaded") == [8, 16]
    assert steps(runs[0], "rescue_saved") == [16]


@pytest.mark.long
def test_a_sidecar_has_its_trainer_save_and_resume(launch):
    pod = Pod(launch)
    sidecar = pod.sidecar("--hang-timeout=3")
    script = launch.script(SCRIPT)
    pod.trainer(sys.executable, script, env={"FAULTS": "forward:0@12"}).process.wait(180)
    sidecar.await_event("job_finished")
    second = pod.trainer(sys.executable, script)
    assert second.finish(0).stdout.startswith("rank 0 step 12\n")
    assert float(second.stdout.split()[-1]) == undisturbed(1)[1]
    wait_for(lambda: len(sidecar.events("job_finished")) == 2)
    assert not list(pod.volume.rglob("rescue.pt"))


@pytest.mark.long
def test_it_saves_on_request_and_on_a_period_and_leaves_training_alone(launch):
    variables = {"FAULTS": "wait:0@20", "STEP_S": 0.1}
    run = launch.run(SCRIPT, KEEP, "--rescue-every=0.5", env=variables)
    run.await_output("step 19")
    path = launch.folder / "kept/rescue.pt"
    assert 0 < min(wait_for(lambda: steps(run, "rescue_saved"))) < 20
    assert launch.ddpwatch("save").finish(0).stdout == f"step 20 is in {path}\n"
    assert rescued(path, 1) == 20
    assert "since the last checkpoint, kept/rescue.pt" in launch.ddpwatch("status").finish(0).stdout
    run.type("\n")
    finished_alike(run, 1)


@pytest.mark.long
def test_save_says_why_it_cannot(launch):
    run = launch.run("import ddpwatch; ddpwatch.heartbeat(); print('up', flush=True); input()")
    run.await_output("up")
    assert "neither --rescue nor ddpwatch.resume()" in launch.ddpwatch("save").finish(1).stderr


HALF_UPDATE = """
adam = sys.modules["torch.optim.adam"]
whole = adam.adam
def half(parameters, *others, **options):
    if due("update"):
        parameters[0].data.add_(1)
        raise MemoryError
    whole(parameters, *others, **options)
adam.adam = half
"""


@pytest.mark.ruined
def test_no_wrong_state_replaces_a_sound_one(launch):
    faults = "raise:0@5 update:0@8 unscheduled:0@9 nan:0@10"
    run = launch.run(with_code(HALF_UPDATE), KEEP, "--max-restarts=3", env={"FAULTS": faults})
    run.finish(1)
    assert rescued(launch.folder / "kept/rescue.pt", 1) == 5
    reasons = " ".join(event["reason"] for event in run.events("rescue_failed"))
    assert re.search("middle of step 9.*`schedule` may not have been.*is not finite", reasons)


@pytest.mark.long
def test_another_jobs_rescue_and_a_damaged_one_are_kept_and_not_loaded(launch):
    path = launch.folder / "kept/rescue.pt"
    launch.run(SCRIPT, KEEP, env={"FAULTS": "raise:0@5"}).finish(1)
    sound = path.read_bytes()
    other = launch.run(
        SCRIPT.replace("lr=0.01", "lr=0.02"), KEEP, "--max-restarts=1", env={"FAULTS": "raise:0@9"}
    )
    assert other.finish(0).stdout.count("step 0\n") == 2
    assert "another job's" in other.stderr
    assert path.read_bytes() == sound

    path.write_bytes(sound[:-200])
    assert "is damaged" in launch.run(SCRIPT, KEEP).finish(2).stderr
    weight = undisturbed(1)[0][5]["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(decayed := sound.replace(weight, weight[::-1]))
    refused = launch.run(SCRIPT, KEEP).finish(1)
    assert "a checksum is wrong" in refused.stderr
    assert (refused.stdout, path.read_bytes()) == ("", decayed)


def test_the_sample_of_format_1_is_resumed_from(launch):
    shutil.copytree(SAMPLE.parent, launch.folder / "kept")
    run = launch.run(SCRIPT, KEEP).finish(0)
    assert run.stdout.startswith("rank 0 step 12\n")
    assert float(run.stdout.split()[-1]) == pytest.approx(undisturbed(1)[1], abs=0.01)


SHARDED = """
    import ddpwatch, os, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    dist.init_process_group("gloo")
    model, kind = torch.nn.Linear(8, 8), ddpwatch.attempt()
    if kind == 0:
        fully_shard(model)
    if kind == 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:  # the last is a layer that each rank has a slice of, with collectives of its own
        optimizer = torch.optim.Adam(model.parameters())
    for step in range(4 + kind):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    dist.barrier()
    raise ValueError
"""


@pytest.mark.long
def test_a_shard_is_never_passed_off_as_the_whole(launch):
    run = launch.torchrun(SHARDED, KEEP, "--max-restarts=2").finish(1)
    reasons = {event["attempt"]: event["reason"] for event in run.events("rescue_failed")}
    assert re.search("FSDP.*ZeRO.*tensor or pipeline", " ".join(reasons.values()))
    assert not list(launch.folder.rglob("*rescue.pt*"))


GUEST = """
    import copy, gc, pickle, signal, warnings, weakref, torch, ddpwatch
    warnings.simplefilter("error", UserWarning)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    model = torch.compile(net, backend="eager", fullgraph=True)
    optimizer = torch.optim.Adam(net.parameters())
    start = ddpwatch.resume(0, model=model, optimizer=optimizer)
    for step in range(start, 9):
        loss = model(torch.ones(2, 8)).sum()
        assert (ddpwatch.attempt(), step) != (0, 5)
        loss.backward()
        optimizer.step()
    assert (start, net[1].num_batches_tracked) == (5, 9)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert b"ddpwatch" not in pickle.dumps(copy.deepcopy(net))
    freed = weakref.ref(net[0].weight)
    del net, model, optimizer, loss
    torch._dynamo.reset()
    gc.collect()
    assert freed() is None
"""


COMPILES_LATER = """
    import torch, ddpwatch, safetensors.torch
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    assert ddpwatch.resume(0, net=model) == 3 * ddpwatch.attempt()
    for step in range(3):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(torch.ones(8))
    safetensors.torch.save_file(model.state_dict(), "weights")
    opener = safetensors.torch.safe_open
    assert isinstance(opener("weights", framework="pt"), opener | None)
    assert ddpwatch.attempt()
"""


@pytest.mark.long
def test_our_hooks_are_no_obstacle_to_compiling_later_or_to_safetensors(launch):
    launch.run(COMPILES_LATER, "--max-restarts=1").finish(0)


@pytest.mark.long
def test_a_compiled_model_is_rescued_and_the_script_sees_no_change(launch):
    launch.run(GUEST, "--max-restarts=1").finish(0)


# Each attempt is given a new seed. One rank dies after a random time, or inside a random function.
AT_RANDOM = """
import random, shutil
draw = random.Random(int(os.environ["SEED"]) + ddpwatch.attempt())
if RANK == 0 and os.path.exists("kept/rescue.pt"):
    shutil.copy("kept/rescue.pt", f"left-by-{ddpwatch.attempt()}.pt")
places = [None, "_single_tensor_adam", "persistent_id", None, "check_finite", "step"]
target = places[ddpwatch.attempt()]
saving = target in ("persistent_id", "check_finite")  # which only rank 0 is asked to do
calls, victim = draw.randrange(2, 12), 0 if saving else draw.randrange(2)

def trace(frame, event, _):
    global calls
    if frame.f_code.co_name == target and (calls := calls - 1) < 0:
        return lambda *_: die() if draw.random() < 0.1 else frame.f_trace

if RANK == victim and target:
    sys.settrace(trace)
    saver = sys.modules["_ddpwatch_probe.rescue.saver"].Save
    saver.write = (lambda write: lambda self: sys.settrace(trace) or write(self))(saver.write)
    calls = 0 if target == "check_finite" else calls
elif RANK == victim:
    threading.Timer(draw.uniform(0.1, 1.0), die).start()
"""


@pytest.mark.long
def test_ranks_that_die_at_random_moments_leave_a_true_rescue_or_none(launch):
    variables = {"SEED": 7, "STEPS": 200, "STEP_S": 0.02}
    flags = KEEP, "--rescue-every=0.3", "--max-restarts=5"
    run = launch.torchrun(with_code(AT_RANDOM), *flags, env=variables).finish(1)
    left = [*sorted(launch.folder.glob("left-by-*.pt")), launch.folder / "kept/rescue.pt"]
    claimed = [rescued(path, 2, buffers=False) for path in left]
    assert len(run.events("rank_crashed")) == 6
    assert claimed == sorted(claimed) and len(set(claimed)) >= 5
