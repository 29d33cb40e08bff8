"""A script behaves the same with the probe as without it."""

import sys

import pytest

from tests.scenarios.test_sidecar_isolation import works
from tests.support.jobs import blame, ended

UNSHARE = "import ctypes, os; os._exit(bool(ctypes.CDLL(None).unshare(0x10000000)))"


def same_with_and_without(launch, script):
    watched = launch.run(script)
    plain = launch.command(sys.executable, launch.script(script, "plain.py"))
    assert watched.finish(0).stdout == plain.finish(0).stdout != ""
    assert not watched.events("probe_error")
    return watched


def test_a_step_is_compiled_whole_once_and_is_still_progress(launch):
    script = """
        import sys, time, torch
        from torch._dynamo.utils import counters

        class Sign(torch.optim.Optimizer):
            def step(self):
                with torch.no_grad():
                    for group in self.param_groups:
                        for weight in group["params"]:
                            weight.sub_(weight.grad.sign())

        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad, optimizer = torch.ones(2), Sign([weight], {})
        update = torch.compile(lambda: optimizer.step(), fullgraph=True, backend="eager")
        for _ in range(12):
            update()
        probe = sys.modules.get("_ddpwatch_probe")
        while probe and not probe._probe.process.progress.steps:
            time.sleep(0.05)
        print(weight.tolist(), counters["stats"]["unique_graphs"], dict(counters["graph_break"]))
    """
    same_with_and_without(launch, script)


def test_a_fork_under_gevent(launch):
    pytest.importorskip("gevent")
    script = """
        from gevent import monkey
        monkey.patch_all()
        import multiprocessing, time, ddpwatch

        def fetch(trains):
            trains and ddpwatch.heartbeat()
            time.sleep(0.5)

        for trains in (False, True):
            child = multiprocessing.Process(target=fetch, args=[trains])
            child.start()
            child.join()
            print(child.exitcode)
    """
    same_with_and_without(launch, script)


def test_children_enter_a_user_namespace(launch):
    if not works(sys.executable, "-c", UNSHARE):
        pytest.skip("needs user namespaces")
    script = f"""
        import multiprocessing, os, subprocess, sys
        if not (pid := os.fork()):
            {UNSHARE}
        child = multiprocessing.get_context("fork").Process(target=exec, args=[{UNSHARE!r}])
        child.start()
        child.join()
        started = subprocess.run([sys.executable, "-c", {UNSHARE!r}])
        print(os.waitpid(pid, 0)[1], child.exitcode, started.returncode)
    """
    assert same_with_and_without(launch, script).stdout == "0 0 0\n"


def test_ranks_that_a_script_forks_itself_are_still_watched(launch):
    script = """
        import multiprocessing, torch
        import torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=3)
            dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(4))

        for rank in range(3):
            multiprocessing.get_context("fork").Process(target=main, args=[rank]).start()
    """
    assert blame(ended(launch.run(script), 124)) == ("deadlock", "collective_mismatch", [1])


def test_a_mocked_open_does_not_blind_the_probe(launch):
    script = """
        import os, time, ddpwatch, torch
        from unittest import mock
        with mock.patch("builtins.open", mock.mock_open(read_data="lr: 0.1")) as opener:
            while not os.path.exists("seen"):
                ddpwatch.heartbeat()
                with ddpwatch.pause():
                    time.sleep(0.5)
        assert not opener.called
    """
    run = launch.job(script)
    run.await_event("job_paused")
    (launch.folder / "seen").touch()
    assert not run.finish(0).events("probe_error")


@pytest.mark.parametrize("only_in_rank", [False, True])
def test_a_secret_variable_that_an_error_quotes_reaches_no_file(launch, only_in_rank):
    script = """
        import os, torch
        os.environ.setdefault("COMET_KEY", open(".env").read())
        raise ValueError(os.environ["COMET_KEY"] + " was refused")
    """
    (launch.folder / ".env").write_text("Zx81hunter2")
    run = launch.job(script, env={} if only_in_rank else {"COMET_KEY": "Zx81hunter2"}).finish(1)
    assert "*** was refused" in run.events("rank_crashed")[0]["message"]
    files = (path for path in (launch.folder / "ddpwatch-runs").rglob("*") if path.is_file())
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def test_a_profiler_that_is_written_in_python_keeps_every_variable_bound(launch):
    script = """
        import profile, sys, threading, torch
        probe = sys.modules["_ddpwatch_probe"]
        sys.setswitchinterval(1e-5)

        def read(main):
            while True:
                for frame in probe.frames.walk(sys._current_frames()[main]):
                    probe.stacks.variables.of(frame)

        def count(total=0):
            for number in range(3000):
                total += abs(number)
            return total

        threading.Thread(target=read, args=[threading.get_ident()], daemon=True).start()
        print(profile.Profile().runcall(count))
    """
    assert launch.job(script).finish(0).stdout == "4498500\n"


@pytest.mark.parametrize("flag", ["--rescue=kept", "--check-weights=kill"])
def test_a_trained_model_is_exported_and_compiled_whole(launch, flag):
    script = """
        import torch
        model, x = torch.nn.Linear(8, 1), torch.randn(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(20):
            model(x).sum().backward()
            optimizer.step()
        torch.export.export(model.eval(), (x,), strict=True)
        torch.compile(model, fullgraph=True, backend="eager")(x)
    """
    assert not launch.job(script, flag).finish(0).events("probe_error")


def test_both_kinds_of_graph_are_followed(launch):
    script = """
        import torch, torch.distributed.fsdp, wave
        kinds = [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", torch.cuda.CUDAGraph)]
        assert all("_ddpwatch_probe" in kind.replay.__code__.co_filename for kind in kinds)
    """
    launch.run(script).finish(0)


def test_a_subinterpreter_ends_as_it_does_without_the_probe(launch):
    pytest.importorskip("_testcapi")
    same_with_and_without(launch, "import _testcapi; print(_testcapi.run_in_subinterp('pass'))")


@pytest.mark.parametrize("kind", ["Exception", "TimeoutError"])
def test_what_a_signal_handler_raises_during_a_snapshot_reaches_the_script(launch, kind):
    script = f"""
        import signal, time, ddpwatch, torch

        def stop(*_):
            raise {kind}("preempted")

        class Meter:
            def state_dict(self):
                if step > 3:
                    signal.raise_signal(signal.SIGUSR1)
                return {{}}
            def load_state_dict(self, state):
                pass

        signal.signal(signal.SIGUSR1, stop)
        model, step = torch.nn.Linear(2, 2), 0
        optimizer = torch.optim.SGD(model.parameters())
        try:
            for step in ddpwatch.resumable(range(300), model=model, meter=Meter(), sgd=optimizer):
                optimizer.step()
                time.sleep(0.1)
        except {kind} as error:
            print(error)
    """
    run = launch.run(script, "--max-restarts=1").finish(0)
    assert (run.stdout, run.events("rescue_failed")) == ("preempted\n", [])


@pytest.mark.cold
def test_reading_the_recorders_stacks_imports_nothing_and_sees_one_world(launch):
    script = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        process = sys.modules["_ddpwatch_probe"]._probe.process
        with process.lock:
            process.recorder.poll(0)
            history = process.recorder.history()
        print(history["sites"][0]["frames"][-1]["code"], process.recorder.is_reused("0"))
        print("torch._inductor" in sys.modules, torch._inductor.__name__)
    """
    assert launch.run(script).finish(0).stdout == "dist.barrier() False\nFalse torch._inductor\n"
