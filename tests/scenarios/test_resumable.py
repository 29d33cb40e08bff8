"""`ddpwatch.resumable`: after any fault, a job ends with the result that it would have had."""

import re
import signal

import pytest

from tests.support.rescued import (
    EPOCHS,
    FAULTS,
    assert_exact,
    assert_quiet,
    first_step,
    own_events,
    results,
    script,
    start,
    steps,
    steps_done_again,
    undisturbed,
)


def test_each_kind_of_fault_ends_with_the_undisturbed_result(launch):
    run = assert_exact(launch, EPOCHS, "deadlock:1@45 kill:0 abrt:1@90 raise:0", ranks=2)
    assert steps(run, "rescue_loaded") == sorted(set(steps(run, "rescue_loaded")))
    assert re.search(r"at risk +\d+ steps? .* since the last snapshot", run.stderr)


@pytest.mark.parametrize("how", ["preempt", "warn", "everyone"])
def test_an_announced_stop_loses_no_step(launch, how):
    first = start(
        launch,
        EPOCHS,
        "--rescue=kept",
        faults=f"{how}!:0@7".replace("everyone", "nothing"),
        ranks=2,
    )
    if how == "everyone":
        first.await_output("rank 0 step 7")
        first.signal_all(signal.SIGTERM)
    first.finish(138 if how == "warn" else 143)
    last = start(launch, EPOCHS, "--rescue=kept", ranks=2).finish(0)
    assert steps(last, "rescue_loaded") == steps(first, "rescue_kept") == [first_step(last)]
    assert first_step(last) > 7 and steps_done_again(first, last) == 0
    assert results(last) == undisturbed(launch, EPOCHS, ranks=2)
    assert_quiet(last)
    assert not list((launch.folder / "kept").iterdir())


def test_a_stop_does_not_wait_for_a_snapshot_that_was_planned_at_a_faster_pace(launch):
    source = script("""
        for step in resumable(range(1 << 40), model=model, optimizer=optimizer):
            optimizer.step()
            schedule = sys.modules["_ddpwatch_probe"]._probe.recovery._current.schedule
            call = schedule._rounds.call
            is_far = bool(call and call.position[0] > step + 150)
            slow = torch.tensor(int(is_far or os.path.exists("slow")))
            dist.all_reduce(slow)
            # On a busy machine the usual lead is under 150 steps, so it grows until a call is far.
            module = sys.modules[schedule.__module__]
            usual_s = usual_s if step else module.LEAD_S
            module.LEAD_S = usual_s * (1 if slow else 1 + step / 200)
            if slow:
                os.makedirs("slow", exist_ok=True)
                os.write(1, f"slow at {step}\\n".encode()), time.sleep(0.3)
    """)
    run = start(launch, source, ranks=2)
    slow_at = int(run.await_output(r"slow at (\d+)")[1])
    run.process.terminate()
    assert steps(run.finish(143), "rescue_kept")[0] > slow_at


LOADERS = {
    "workers": "DataLoader(rows, 4, shuffle=True, num_workers=2)",
    "own generator": "DataLoader(rows, 4, True, num_workers=1, generator=torch.Generator())",
    "stateful": "StatefulDataLoader(rows, 4, shuffle=True)",
    "stateful workers": "StatefulDataLoader(rows, 4, shuffle=True, num_workers=1)",
    "stream": "DataLoader(Stream(), 4)",
    "stateful stream": "StatefulDataLoader(Stream(), 4)",
}
WITH_LOADER = """
    from torchdata.stateful_dataloader import StatefulDataLoader
    class Stream(torch.utils.data.IterableDataset):
        at = 0
        def __iter__(self):
            while self.at < len(rows):
                self.at += 1
                yield rows[self.at - 1]
            self.at = 0
        def state_dict(self):
            return {{"at": self.at}}
        def load_state_dict(self, state):
            self.at = state["at"]
    loader, seen = {loader}, []
    for epoch in resumable(range(5), model=model, optimizer=optimizer, seen=seen{more}):
        for {target} in resumable({iterable}):
            train(x, len(seen))
            seen.append(x[0, 0].item())
    faults.result(seen)
"""


@pytest.mark.parametrize("counts", [False, True], ids=["plain", "enumerated"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_from_its_place(launch, name, counts):
    words = {"target": "_, x", "iterable": "enumerate(loader)"} if counts else {}
    words = {"target": "x", "iterable": "loader", **words}
    more = ", loader=loader" * (counts and "stateful" in name)
    source = script(WITH_LOADER.format(loader=LOADERS[name], more=more, **words))
    assert_exact(launch, source, "kill:0@65")


def test_batches_that_are_done_are_not_loaded_and_the_length_is_what_is_left(launch):
    source = script("""
        class Counting(list):
            def __getitem__(self, index):
                print("loads")
                return super().__getitem__(index)
        loop = resumable(DataLoader(Counting(rows), 1), model=model, optimizer=optimizer)
        print("left", len(loop), "of", len(loop.dataset))
        for x in loop:
            train(x.repeat(2, 1), 0)
    """)
    run = start(launch, source, "--max-restarts=1", faults="kill:0").finish(0)
    (step,) = steps(run, "rescue_loaded")
    assert re.findall(r"left (\d+) of 160", run.stdout) == ["160", str(160 - step)]
    assert run.stdout.rpartition("left")[2].count("loads") == 160 - step + 1  # and the first


def test_a_loop_prepared_by_accelerate(launch):
    source = script("""
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        loader = DataLoader(rows, batch_size=4, shuffle=True)
        model, optimizer, loader, schedule = accelerator.prepare(net, optimizer, loader, schedule)
        for epoch in resumable(range(9), model=model, optimizer=optimizer, schedule=schedule):
            for index, x in resumable(enumerate(loader)):
                faults.point(epoch * len(loader) + index)
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).pow(2).mean())
                    optimizer.step(), schedule.step(), optimizer.zero_grad()
    """).replace(
        "model = nn.parallel.DistributedDataParallel(net) if SEVERAL else net", "model = net"
    )
    assert_exact(launch, source, "kill:1@55", ranks=2, modules=["accelerate"])


def test_plain_values_are_restored_in_place(launch):
    source = script("""
        import collections
        total = torch.zeros(2)
        Pair = collections.namedtuple("Pair", "count last")
        values = {
            "total": total, "best": net.state_dict(), "zeros": [torch.zeros(1)] * 2,
            "recent": collections.deque(maxlen=3), "counts": collections.defaultdict(int),
            "pair": Pair(0, None), "set": set(), 7: numpy.zeros(2), "nested": [{"a": b"x"}],
            "generator": random.Random(1), "half": torch.zeros(2, 3, dtype=torch.bfloat16).t(),
        }
        for step in resumable(range(200), model=model, optimizer=optimizer, values=values):
            train(torch.randn(4, 8), step)
            total += step
            if step == 3:
                values["best"] = {k: v.clone() for k, v in net.state_dict().items()}
            values["zeros"][1] = values["zeros"][1] + 1
            values["recent"].append(values["generator"].random())
            values["counts"][step % 3] += 1
            values["pair"] = Pair(values["pair"].count + 1, float("inf"))
            values["set"].add(step % 5)
            values[7] += 1
            values["half"][step % 3] += 1
        values["counts"]["new"] += 1
        del values["generator"]
        faults.result(values, total)
    """)
    assert_exact(launch, source, "kill:0@10")


def test_a_loop_that_is_left_early_under_a_progress_bar_in_a_folder_of_its_own(launch):
    source = script("""
        import tempfile, tqdm
        home = os.getcwd()
        os.chdir(tempfile.mkdtemp(dir="."))  # as Hydra does
        for epoch in tqdm.tqdm(resumable(range(20), model=model, optimizer=optimizer)):
            os.chdir(home)
            batches = iter(resumable(enumerate(DataLoader(rows, 4, shuffle=True))))
            for index, x in batches:
                train(x, 10 * epoch + index)
                if index == 9:
                    break
    """)
    assert_exact(launch, source, "kill:0@45")


def test_a_loop_that_trains_nothing_goes_on_too(launch):
    source = script("""
        answers = []
        for number in resumable(range(200), answers=answers):
            faults.point(number)
            answers.append(random.random())
        faults.result(answers)
    """)
    assert_exact(launch, source, "kill:0")


def test_a_fold_that_the_script_skips_does_not_shift_the_others(launch):
    source = script("""
        for fold in range(3):
            if os.path.exists(f"fold-{fold}"):
                continue
            torch.manual_seed(fold)
            model = nn.Linear(8, 1)
            optimizer = torch.optim.Adam(model.parameters())
            for step in resumable(range(100), model=model, optimizer=optimizer):
                train(torch.randn(4, 8), 1000 * fold + step) if fold else optimizer.step()
            faults.result(model)
            os.mkdir(f"fold-{fold}")
    """)
    run = assert_exact(launch, source, "kill:0@1000")
    assert run.stdout.count("step 1000\n") == run.stdout.count("step 2000\n") == 1


@pytest.mark.parametrize(
    "header",
    [
        "for _ in enumerate(resumable(rows)):",
        "for _ in zip(rows, resumable(rows)):",
        "loop = resumable(rows)\nfor _ in itertools.islice(loop, 3):",
        "loop = tqdm(resumable(rows))\nfor _ in enumerate(loop):",
    ],
    ids=["enumerate", "zip", "islice", "progress bar"],
)
def test_a_counter_around_it_is_refused_at_once_and_not_restarted(launch, header):
    source = script(f"import itertools\nfrom tqdm import tqdm\n{header}\n    print('trains')")
    run = start(launch, source, "--max-restarts=2").finish(1)
    assert re.search(r"Put it inside, as in resumable\((enumerate|zip|islice)\(", run.stderr)
    assert "trains" not in run.stdout and len(run.events("job_started")) == 1


LOOP = "for step in resumable(range(60), model=model{}):\n    train(torch.randn(4, 8), step)\n"
NAMED = ", optimizer=optimizer"
REFUSED = {
    "an optimizer (Adam) takes steps": LOOP.format(""),
    "a learning-rate schedule": "plan = torch.optim.lr_scheduler.StepLR(optimizer, 9)\n"
    + LOOP.format(NAMED),
    "`values.lock` is a lock": "import threading\n"
    + LOOP.format(NAMED + ", values={'lock': threading.Lock()} if faults.RANK else {'lock': 0}"),
    "not by next()": """
def batches():
    yield from resumable(rows.split(4), model=model, optimizer=optimizer)
stream = batches()
for step in range(30):
    train(next(stream), step)
""",
    "sharded by FSDP1": "class FullyShardedDataParallel(nn.Identity): pass\n"
    + LOOP.format(NAMED + ", other=FullyShardedDataParallel() if faults.RANK else nn.Identity()"),
}


@pytest.mark.parametrize(
    "reason", REFUSED, ids=["optimizer", "schedule", "value", "next", "sharding"]
)
def test_what_cannot_be_served_is_refused_by_all_ranks_and_the_job_goes_on(launch, reason):
    source = script(REFUSED[reason] + "assert not faults.report().get('whole')")
    run = start(launch, source, faults="nothing:0@999", ranks=2).finish(0)
    (event,) = run.events("rescue_failed")
    assert reason in event["reason"]
    assert results(run) == undisturbed(launch, source, ranks=2)


def test_data_that_does_not_repeat_is_reported(launch):
    source = EPOCHS.replace("shuffle=True", "sampler=random.SystemRandom().sample(range(160), 160)")
    run = start(launch, source, "--max-restarts=1", faults="kill:0").finish(0)
    (step,) = steps(run, "rescue_loaded")
    assert steps(run, "resume_inexact") == [step] * bool(step % 40)


def test_weights_that_are_not_finite_never_replace_a_sound_snapshot(launch):
    source = script("""
        for step in resumable(range(900), model=model, optimizer=optimizer):
            train(torch.randn(4, 8), step)
            if faults.report()["whole"] and not ddpwatch.attempt():
                net[0].bias.data[0] = float("nan")
                assert not faults.report()["outcomes"]
        assert net[0].bias.isfinite().all()
    """)
    env = {"FAULTS": "nothing:0@999", "FIRED_AS": "attempt"}
    run = start(launch, source, "--max-restarts=1", "--check-weights=off", env=env).finish(0)
    assert "not finite" in run.events("rescue_failed")[0]["reason"]
    assert len(run.events("rescue_loaded")) == 1


SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    torch.manual_seed(0)
    model = net = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
    if SEVERAL and dist.get_world_size() == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(net, mesh["tensor"], plan), mesh=mesh["data"])
    elif SEVERAL:
        fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for step in resumable(range(200), model=model, optimizer=optimizer):
        faults.result(net, optimizer.state_dict()["state"], step)
        if os.environ.get("ONE_STEP"):
            break
        train(torch.randn(4, 8, generator=torch.Generator().manual_seed(step)), step)
"""


def test_a_snapshot_after_an_evaluation_leaves_gathered_weights_as_they_are(launch):
    source = script("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        model = net = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 1))
        fully_shard(net, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=False)
        optimizer, gathered = torch.optim.Adam(net.parameters(), lr=0.01), None
        for step in resumable(range(150), model=model, optimizer=optimizer):
            assert gathered is None or net[0].weight is gathered
            train(torch.randn(4, 8), step)
            with torch.no_grad():
                net(rows)
            gathered = net[0].weight
    """)
    assert_exact(launch, source, "kill:1@30", ranks=2)


def test_a_shuffled_list_of_views_is_restored_without_a_write_into_their_base(launch):
    source = script("""
        total = torch.zeros(1)
        batches, sums = [(x, x[0]) for x in rows.split(4)], {"total": total}
        for epoch in resumable(range(6), net=net, optimizer=optimizer, data=batches, sums=sums):
            random.shuffle(batches)
            for index, (x, first) in resumable(enumerate(batches)):
                train(x, 40 * epoch + index)
                total += first[0]
        faults.result(rows, total)
    """)
    assert_exact(launch, source, "kill:0@50")


def test_a_sharded_rescue_loads_at_other_world_sizes_if_it_is_asked_for(launch):
    source = script(SHARDED)
    first = start(launch, source, "--name=wide", "--rescue=kept", faults="raise:3", ranks=4).finish(
        1
    )
    (kept,) = first.events("rescue_kept")
    assert not (launch.folder / "kept/rescue.pt").exists()  # a shard is not the whole
    expected = re.findall(r"rank 0 result (\w+)", first.stdout)[kept["step"]]
    for ranks in (3, 1):
        run = start(launch, source, "--resume-from=wide", ranks=ranks, env={"ONE_STEP": 1})
        assert re.search(r"rank 0 result (\w+)", run.finish(0).stdout)[1] == expected
    unasked = start(launch, source, "--rescue=kept", ranks=2, env={"ONE_STEP": 1}).finish(0)
    assert "its world size differs" in own_events(unasked, "rescue_failed")[0]["reason"]


def test_without_the_watchdog_it_yields_every_item_and_checks_its_arguments():
    import ddpwatch

    assert list(ddpwatch.resumable(range(3), values={}, more=[])) == [0, 1, 2]
    with pytest.raises(TypeError, match=r"`best` has no state_dict.*in a dict"):
        ddpwatch.resumable(range(3), best=0.5)
    with pytest.raises(TypeError, match=r"such as range\(steps\)"):
        ddpwatch.resumable(3)


def test_a_warm_restart_under_the_real_launcher(launch):
    launch.script(FAULTS, "faults.py")
    awaits_standby = """
    while step == 20 and os.environ["FAULTS"] and not os.path.exists("go"):
        ddpwatch.heartbeat()
        time.sleep(0.1)
"""
    source = EPOCHS.replace("    faults.point(step)", awaits_standby + "    faults.point(step)")
    flags = "--max-restarts=1", "--warm-restart"
    run = launch.torchrun(source, *flags, env={"FAULTS": "kill:1@21"})
    run.await_event("standby_ready")
    (launch.folder / "go").touch()
    assert results(run.finish(0)) == undisturbed(launch, source, ranks=2)
    assert run.events("warm_restart") and steps(run, "rescue_loaded")[0]
