"""Jobs that can never finish are ended on default settings."""

from tests.support.jobs import blame, ended, job, marked


def test_uneven_batches_are_told_once_after_the_ranks_are_gone(launch):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        train(1 if RANK == 1 else 2)
        dist.barrier()  # here
    """
    run = launch.torchrun(job(body), "--log-format=console", ranks=3)
    verdict = ended(run, 124)
    assert blame(verdict) == ("deadlock", "collective_mismatch", [1])
    assert marked(verdict)
    assert verdict["waiting"] == [0, 2]
    assert "join()" in verdict["advice"]
    assert run.stderr.count("ddpwatch: deadlock: rank 1 called barrier while ranks 0, 2") == 1
    assert "Traceback" not in run.stderr.partition("ddpwatch: deadlock")[2]
    stacks = run.incident_paths()[0].with_name("stacks.txt").read_text()
    assert stacks.index("=== rank 1 ") < stacks.index("=== ranks 0, 2 ")


def test_one_rank_uses_another_group(launch):
    body = """
        other = dist.new_group()
        if RANK == 2:
            dist.all_reduce(torch.ones(1), group=other)  # here
        dist.all_reduce(torch.ones(1))
    """
    verdict = ended(launch.torchrun(job(body), ranks=3), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [2])
    assert marked(verdict)


def test_both_send_first_so_neither_is_blamed(launch):
    verdict = ended(launch.torchrun(job("dist.send(torch.ones(4), 1 - RANK)  # here")), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [])
    assert verdict["suspects"] == [0, 1]
    assert marked(verdict)


def test_one_rank_alone_creates_a_group(launch):
    body = """
        if RANK == 0:
            dist.new_group([0, 1, 2])  # here
        train(1)
    """
    verdict = ended(launch.torchrun(job(body), ranks=3), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [0])
    assert marked(verdict)


def test_an_exception_hidden_by_finally_is_shown_without_its_secret(launch):
    body = """
        try:
            if RANK == 1:
                raise ValueError("bad \\x1b[2J sample at https://ann:hunter2@host/x")  # here
            train(1)
        finally:
            dist.barrier()
    """
    run = launch.torchrun(job(body), "--log-format=console")
    verdict = ended(run, 124)
    assert blame(verdict) == ("deadlock", "hidden_exception", [1])
    assert marked(verdict)
    assert "ValueError: bad \\x1b[2J sample at https://***@host/x" in run.stderr
    for path in (run.folder / "ddpwatch-runs").rglob("*.*"):
        assert "hunter2" not in path.read_text()


def test_a_script_that_ended_early_but_lingers(launch):
    body = """
        if RANK == 1:
            threading.Thread(target=lambda: threading.Event().wait()).start()
            sys.exit()
        train(1)
    """
    assert blame(ended(launch.torchrun(job(body)), 124)) == ("deadlock", "holdout_ended", [1])


def test_fsdp_on_a_device_mesh(launch):
    body = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 3))
        mesh = init_device_mesh("cpu", (1, WORLD), mesh_dim_names=("replicate", "shard"))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(3)
        if RANK == 1:
            model(torch.randn(4, 8))  # here
        dist.barrier()
    """
    verdict = ended(launch.torchrun(job(body), ranks=3), 124)
    assert (verdict["tier"], verdict["culprits"]) == ("deadlock", [1])
    assert marked(verdict)
