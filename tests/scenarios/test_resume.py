"""`ddpwatch.resume`, and --rescue for an unchanged script, whose boundaries are inferred."""

import shutil

import pytest
import torch

from tests.support.harness import ROOT
from tests.support.rescued import (
    COUNTED,
    UNCHANGED,
    assert_exact,
    first_step,
    own_events,
    results,
    script,
    start,
    steps,
    undisturbed,
)

SAMPLES = ROOT / "tests/promises"
GAN = """
    critic = nn.Linear(1, 1)
    critic_optimizer = torch.optim.Adam(critic.parameters())
    def play(step):
        for _ in range(3):
            critic_optimizer.zero_grad()
            critic(torch.randn(4, 1)).pow(2).mean().backward()
            critic_optimizer.step()
        train(torch.randn(4, 8), step)
    named = dict(model=model, optimizer=optimizer, critic=critic, critic_optimizer=critic_optimizer)
    step = ddpwatch.resume(0, **named)
"""
EXACT = {
    "draws before and after the update": """
        def main():
            first = ddpwatch.resume(0, model=model)
            for step in range(first + 1, 201):
                train(torch.randn(4, 8), step)
                net[0].bias.data += 0.01 * torch.randn(16)
        main()
    """,
    "optimizers at different rates": GAN
    + """
    for step in range(step, 200):
        play(step)
    faults.result(critic)
    """,
    "epochs, with a schedule by epochs": """
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        done = ddpwatch.resume(0, model=model, optimizer=optimizer, schedule=schedule)
        for epoch in range(done // 2, 100):
            for index in range(done - 2 * epoch, 2):
                train(torch.randn(4, 8), done)
                done += 1
            schedule.step()
    """,
    "a compiled model": """
        import warnings
        warnings.simplefilter("error", UserWarning)
        model = torch.compile(net, backend="eager", fullgraph=True)
        step = ddpwatch.resume(0, model=model, optimizer=optimizer)
        while step < 200:
            train(torch.randn(4, 8), step)
            step += 1
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    """,
    "a scaler that skips, with a fused optimizer": """
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu")
        step = ddpwatch.resume(0, model=model, optimizer=optimizer, scaler=scaler)
        while step < 200:
            faults.point(step)
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 8)).mean() * (1 if step % 9 else 1e38)).backward()
            scaler.step(optimizer), scaler.update()
            step += 1
    """,
}


@pytest.mark.parametrize("name", EXACT)
def test_it_ends_with_the_undisturbed_result(launch, name):
    assert_exact(launch, script(EXACT[name]), "kill:0@12")


def test_optimizers_at_different_rates_need_a_counted_loop(launch):
    source = script(GAN + "\n    while step < 9:\n        play(step := step + 1)")
    run = start(launch, source).finish(0)
    assert "different rates" in run.events("rescue_failed")[0]["reason"]


@pytest.mark.parametrize("own_is_ahead", [False, True])
def test_the_later_of_a_snapshot_and_the_scripts_own_checkpoint_is_taken(launch, own_is_ahead):
    source = script(f"""
        first = 0
        if os.path.exists("own"):
            first, weights, moments = torch.load("own")
            net.load_state_dict(weights), optimizer.load_state_dict(moments)
        for step in range(ddpwatch.resume(first, model=model, optimizer=optimizer), 600):
            torch.manual_seed(step)
            train(torch.randn(4, 8), step)
            if {own_is_ahead} or step == 1:
                torch.save((step + 1, net.state_dict(), optimizer.state_dict()), "own")
            saved = faults.report().get("step") or 0
            assert ddpwatch.attempt() or not 2 < saved < step - 2
    """)
    env = {"FAULTS": "nothing:0@999", "FIRED_AS": "attempt"}
    run = start(launch, source, "--max-restarts=1", env=env).finish(0)
    assert results(run) == undisturbed(launch, source)
    assert len(run.events("rescue_loaded")) == (not own_is_ahead)
    assert not run.events("checkpoint_kept") and run.stdout.count("step 2\n") == 1


def test_the_script_sees_no_change(launch):
    source = script("""
        import copy, gc, pickle, weakref
        def main():
            for step in range(ddpwatch.resume(0, model=model, optimizer=optimizer), 900):
                large = torch.ones(9)
                freed = weakref.ref(large)
                train(torch.randn(4, 8), step)
                assert b"ddpwatch" not in pickle.dumps(copy.deepcopy(net))
                if step:
                    assert before() is None
                before = freed
                if (faults.report()["step"] or 999) < step - 2:
                    return
        main()
        torch.export.export(net.eval(), (rows,))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert pickle.loads(pickle.dumps(open)) is open
        weight = weakref.ref(net[0].weight)
        model = net = optimizer = nn.Identity()
        torch._dynamo.reset(), gc.collect()
        assert weight() is None
    """)
    run = start(launch, source, "--rescue=kept", faults="nothing:0@999").finish(0)
    assert not run.events("rescue_failed") and not run.events("probe_error")


def test_a_script_that_sets_its_own_sigterm_is_not_taken_for_signalled(launch):
    source = script("""
        first = ddpwatch.resume(0, model=model, optimizer=optimizer)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for step in range(first, 900):
            train(torch.randn(4, 8), step)
            if faults.report()["whole"]:
                break
        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        os.kill(os.getpid(), signal.SIGTERM)
    """)
    assert "handled" in start(launch, source, faults="nothing:0@999").finish(0).stdout


RECORDS = 'torch.save([net.state_dict(), optimizer.state_dict()], f"{step}.{faults.RANK}")\n    '


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if torch.is_tensor(value) else value


def test_an_unchanged_script_leaves_a_whole_step_that_resume_goes_on_from(launch):
    source = UNCHANGED.replace("train(torch.randn", RECORDS + "train(torch.randn")
    flags = "--rescue=kept", "--max-restarts=1"
    run = start(launch, source, *flags, faults="deadlock:1@70 raise!:0@45", ranks=2).finish(1)
    for mapped in (False, True):
        rescue = torch.load(launch.folder / "kept/rescue.pt", weights_only=True, mmap=mapped)
        assert list(rescue) == ["format", "step", "model", "optimizer"] and rescue["format"] == 1
        model, optimizer = torch.load(launch.folder / f"{rescue['step']}.0", weights_only=True)
        assert [plain(rescue["model"]), plain(rescue["optimizer"])] == [
            plain(model),
            plain(optimizer),
        ]
    (kept,) = run.events("rescue_kept")
    assert kept["step"] == rescue["step"] and "Call ddpwatch.resume()" in kept["message"]
    mended = start(launch, COUNTED, "--resume-from=kept/rescue.pt", ranks=2).finish(0)
    assert first_step(mended) == rescue["step"]
    assert results(mended) == undisturbed(launch, COUNTED, ranks=2)


def test_an_unchanged_script_whose_ranks_do_not_all_train_is_left_alone(launch):
    source = script("""
        model = net
        for step in range(30 * faults.RANK):
            train(torch.randn(4, 8), step)
    """)
    assert len(results(start(launch, source, "--rescue=kept", ranks=2).finish(0))) == 2


# The job that saved the samples.
SAMPLED = """
    import ddpwatch, torch
    torch.manual_seed(0)
    nn = torch.nn
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    start = ddpwatch.resume(0, model=net, optimizer=optimizer, schedule=schedule)
    for step in range(start, 30):
        torch.manual_seed(1000 * step)
        optimizer.zero_grad()
        (net(torch.randn(4, 8)) - 1).pow(2).mean().backward()
        optimizer.step()
        schedule.step()
        print("rank 0 step", step)
    print(net[0].weight.double().sum().item())
"""


def copy_sample(launch, name):
    shutil.copytree(SAMPLES / name, launch.folder / "kept")
    for path in (launch.folder / "kept", *(launch.folder / "kept").rglob("*")):
        path.chmod(0o700)


@pytest.mark.parametrize(
    ("sample", "flag"), [("rescue-v1", "--rescue=kept"), ("snapshot-v1", "--resume-from=kept")]
)
def test_the_sample_of_each_format_is_resumed_from(launch, sample, flag):
    copy_sample(launch, sample)
    run = launch.job(SAMPLED, flag).finish(0)
    calm = launch.within("calm").job(SAMPLED, watched=False).finish(0)
    assert first_step(run) == 12
    assert float(run.stdout.split()[-1]) == pytest.approx(float(calm.stdout.split()[-1]), abs=0.01)
    assert (launch.folder / "kept/rescue.pt").exists() is False


def test_another_jobs_released_rescue_is_neither_loaded_nor_lost(launch):
    copy_sample(launch, "rescue-v1")
    other = start(launch, COUNTED, "--rescue=kept", faults="raise:0").finish(1)
    assert first_step(other) == 0 and "another job's" in other.stderr
    owner = launch.job(SAMPLED, "--rescue=kept").finish(0)
    assert first_step(owner) == 12 and len(own_events(owner, "rescue_loaded")) == 1
    assert torch.load(launch.folder / "kept/rescue.pt")["step"] == steps(other, "rescue_kept")[0]
