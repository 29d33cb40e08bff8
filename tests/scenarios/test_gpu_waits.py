"""Waits for the GPU that no name in the source shows, on the NCCL stand-in."""

import shlex

import pytest

from tests.scenarios.test_sidecar_isolation import mounted, need_namespaces
from tests.support import nccl
from tests.support.jobs import blame, ended, job, marked, unharmed
from tests.support.pods import Pod, clean, finished

pytestmark = pytest.mark.skipif(not nccl.AVAILABLE, reason="needs torch 2.16: make test-newest")

# No native dump succeeds, and the default limits are some seconds in place of a minute.
PRELUDE = """
from ddpwatch.diagnose.decide import policy
from ddpwatch.observe import stacks
policy.STUCK_S, policy.REPORT_S, spy = 6.0, 5.0, stacks.spy
stacks.spy = lambda pid, native=False, **k: stacks.Dump(error="no") if native else spy(pid, **k)
"""
_START = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
RANK, steps = dist.get_rank(), iter(range(999))

def in_each_step():
    if next(steps) == 8:
        torch.cuda.synchronize()
        FAULT

def once_told():
    while not os.path.exists("go"):
        time.sleep(0.1)

def compiler(graph, _inputs):
    return lambda *inputs: (nccl_stand_in.launch_kernel(HOLDS_GIL_S), graph(*inputs))[1]

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))

layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
layers = torch.compile(layers, backend=compiler) if HOLDS_GIL_S else layers
if HOLDS_GIL_S:  # the first launch after backward, which may come before the next forward pass
    from torch.optim.optimizer import register_optimizer_step_post_hook
    scale = torch.compile(lambda x: 2 * x, backend=compiler)
    register_optimizer_step_post_hook(lambda *_: scale(rows))
rows = torch.randn(160, 8)
"""
LIBRARIES = {
    "transformers.trainer": """
from transformers import Trainer, TrainingArguments

class Net(torch.nn.Sequential):
    def forward(self, x):
        in_each_step()
        return {"loss": super().forward(x).pow(2).mean()}

args = TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, num_train_epochs=1,
    save_strategy="no", report_to=[], ddp_find_unused_parameters=False,
    logging_nan_inf_filter=not HOLDS_GIL_S,
)
Trainer(Net(layers), args, train_dataset=[{"x": x} for x in rows]).train()
""",
    "lightning": """
import lightning

class Net(lightning.LightningModule):
    def training_step(self, x):
        in_each_step()
        loss = self.layers(x).pow(2).mean()
        HOLDS_GIL_S or self.log("loss", loss, prog_bar=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

net = Net()
net.layers = layers
lightning.Trainer(
    accelerator="cpu", devices=dist.get_world_size(), max_epochs=1, logger=False,
    enable_checkpointing=False,
).fit(net, torch.utils.data.DataLoader(rows, 4))
""",
}


@pytest.fixture
def start(launch):
    def run(source, *flags, ranks=2, prelude="", **options):
        options |= {"env": nccl.environment(launch.folder), "prelude": PRELUDE + prelude}
        # The stand-in's gradients arrive after the update, so its replicas do drift apart.
        flags = "--check-weights=off", *flags
        return launch.job(nccl.script(source), *flags, ranks=ranks, **options)

    return run


@pytest.fixture(params=LIBRARIES)
def under_trainer(request, start):
    pytest.importorskip(request.param.partition(".")[0])

    def run(fault, holds_gil_s, *flags, **options):
        source = _START.replace("FAULT", fault) + LIBRARIES[request.param] + 'print("finished")'
        source = source.replace("HOLDS_GIL_S", str(holds_gil_s))
        return start(source, *flags, modules=list(LIBRARIES), **options)

    return run


EAGER_AND_COMPILED = pytest.mark.parametrize("holds_gil_s", [0, 999], ids=["eager", "compiled"])


@EAGER_AND_COMPILED
def test_an_all_reduce_that_never_ends_is_ended_by_default(under_trainer, holds_gil_s):
    run = under_trainer("nccl_stand_in.cut_link()", holds_gil_s)
    verdict = ended(run, 124)
    assert (*blame(verdict), verdict["suspects"]) == ("stuck", "collective_never_ends", [], [])
    ranks = run.incidents()[-1]["ranks"]
    assert not any(thread["native"] for rank in ranks for thread in rank["threads"])
    assert [rank["fresh"] for rank in ranks] == [not holds_gil_s] * 2


@EAGER_AND_COMPILED
def test_a_lone_barrier_is_proved(under_trainer, holds_gil_s):
    run = under_trainer("RANK == 2 and (once_told(), dist.barrier())  # here", holds_gil_s, ranks=3)
    run.await_event("stall_detected")  # by now, victims that hold the GIL have fallen silent
    (run.folder / "go").touch()
    verdict = ended(run, 124)
    assert blame(verdict) == ("deadlock", "collective_mismatch", [2]) and marked(verdict)
    assert run.incidents()[-1]["ranks"][0]["fresh"] == (not holds_gil_s)


@EAGER_AND_COMPILED
def test_a_holdout_is_named_and_not_its_victim(under_trainer, holds_gil_s):
    run = under_trainer("time.sleep(999 * RANK)  # here", holds_gil_s, "--hang-timeout=6")
    verdict = ended(run, 124)
    assert blame(verdict) == ("silent", "holdout_blocked", [1]) and marked(verdict)


@pytest.mark.parametrize("holds_gil_s", [0, 4], ids=["eager", "compiled"])
def test_a_wait_for_a_rank_that_works_is_left_alone(under_trainer, holds_gil_s):
    # The stand-in finishes nothing while the GIL is held, so the timeout must outlast one hold.
    run = under_trainer("compute(15 * RANK)", holds_gil_s, "--hang-timeout=9")
    unharmed(run)
    assert "WorkerServer" not in run.stderr


def test_victims_whose_recorders_cannot_be_read_are_no_suspects(start):
    body = """
        for _ in range(30):  # long enough for each probe to report its GPU
            train(1)
            time.sleep(0.1)
        torch.cuda.synchronize()
        dist.barrier() if RANK == 2 else dist.all_reduce(torch.ones(4))
        nccl_stand_in.launch_and_keep_gil()
    """
    prelude = "from ddpwatch.observe import heartbeats; del heartbeats.Heartbeats.connect"
    verdict = ended(start(job(body), "--hang-timeout=4", ranks=3, prelude=prelude), 124)
    assert (*blame(verdict), verdict["suspects"]) == ("silent", "unrecorded_wait", [], [])
    assert "ranks 0, 1 are waiting for a GPU with the GIL held" in verdict["summary"]


@pytest.mark.parametrize("read", ["float(loss)", "if loss: pass"])
def test_a_cycle_of_ranks_that_read_a_number_is_proved(start, read):
    body = f"""
        other, loss = dist.new_group(), torch.ones(1)
        dist.all_reduce(loss, group=other if RANK == 2 else None)
        {read}  # here
    """
    verdict = ended(start(job(body), ranks=3), 124)
    assert blame(verdict) == ("deadlock", "wait_cycle", [2]) and marked(verdict)


def test_a_long_native_call_beside_a_pending_operation_is_no_deadlock(start):
    body = """
        import hashlib
        side, began = dist.new_group(), time.process_time()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)
        rounds = int(100_000 * 5 / (time.process_time() - began))
        if RANK == 0:
            work = dist.all_reduce(torch.ones(4), group=side, async_op=True)
            hashlib.pbkdf2_hmac("sha256", b"", b"", rounds)
            dist.barrier()
            work.wait()
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(4), group=side)
    """
    run = start(job(body))
    unharmed(run)
    assert "may be in a long native call" in run.events("stall_detected")[0]["unless"]


def test_the_recorders_server_leaves_no_trace_in_the_script(start):
    body = """
        probe = sys.modules["_ddpwatch_probe"]._probe
        assert os.path.exists(probe.process.mailbox.path(".socket"))
        ignored = int(open("/proc/self/status").read().split("SigIgn:")[1].split()[0], 16)
        assert not ignored >> signal.SIGPIPE - 1 & 1
    """
    source = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n" + job(body)
    assert "WorkerServer" not in start(source).finish(0).stderr


@pytest.mark.parametrize("wait", ["float(loss)", "nccl_stand_in.launch_kernel(999)"])
def test_a_sidecar_in_another_mount_namespace(launch, wait):
    need_namespaces()
    pod, packages = Pod(launch), launch.folder / "site-packages"
    packages.mkdir()
    body = f"""
        while not os.path.exists("seen"):
            time.sleep(0.05)
        nccl_stand_in.cut_link()
        dist.all_reduce(loss := torch.ones(1))
        {wait}
    """
    env = nccl.environment(launch.folder)
    del env["PYTHONPATH"]
    only_here = (
        f"mount -t tmpfs none {packages}; cp {shlex.quote(str(nccl.folder()))}/*.* {packages}"
    )
    sidecar = pod.sidecar("--hang-timeout=8")
    trainer = pod.torchrun(nccl.script(job(body), packages), under=mounted(only_here), env=env)
    sidecar.await_event("job_started")
    (pod.folder / "seen").touch()
    assert finished(sidecar) == 124 and trainer.process.wait(60) != 0
    verdict = sidecar.verdict
    assert (*blame(verdict), verdict["suspects"]) == ("stuck", "collective_never_ends", [], [])
    assert verdict["unless"] is None
    clean(sidecar)
