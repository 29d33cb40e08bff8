"""`ddpwatch run`, under the launchers and frameworks that people use."""

import signal
import sys

import psutil
import pytest

from tests.support.harness import free_port, wait_for
from tests.support.jobs import IMPATIENT, blame, ended, marked

SPAWN = """
    import os, signal, time
    import torch
    import torch.distributed as dist

    def train(rank):
        fault = os.environ["FAULT"] if rank == 1 else ""
        if fault == "early":
            time.sleep(999)  # here
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
        if fault == "raise":
            raise ValueError("corrupt sample")  # here
        if fault == "kill":
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=os.environ["METHOD"])
"""


@pytest.mark.parametrize(
    ("method", "fault", "code", "expected"),
    [
        ("spawn", "early", 124, ("silent", "startup_blocked", [1])),
        ("spawn", "raise", 1, ("crash", "exception", [1])),
        ("fork", "raise", 1, ("crash", "exception", [1])),
        ("fork", "kill", 1, ("crash", "signal", [1])),
    ],
)
def test_mp_spawn(launch, method, fault, code, expected):
    run = launch.run(SPAWN, *IMPATIENT, env={"METHOD": method, "FAULT": fault})
    verdict = ended(run, code)
    assert blame(verdict) == expected
    assert fault == "kill" or marked(verdict)
    assert [rank["rank"] for rank in run.incidents()[0]["ranks"]] == [0, 1]


@pytest.mark.parametrize("culprit", [0, 1])
def test_spawned_ranks_that_join_and_fail_between_two_ticks(launch, culprit):
    waits = """
    if __name__ != "__main__":
        print("imported", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)
    """
    script = SPAWN.replace("rank == 1", f"rank == {culprit}") + waits
    run = launch.run(script, env={"METHOD": "spawn", "FAULT": "raise"})
    run.await_output(r"(?s)imported.*imported")
    (command,) = run.processes(lambda p: p.cmdline()[1:2] == [f"{launch.folder}/train.py"])
    assert launch.ddpwatch("status").finish(0)  # so the loop has run since the ranks first reported
    run.process.send_signal(signal.SIGSTOP)
    (launch.folder / "go").touch()
    wait_for(lambda: command.status() == psutil.STATUS_ZOMBIE)
    run.process.send_signal(signal.SIGCONT)
    verdict = ended(run, 1)
    assert blame(verdict) == ("crash", "exception", [culprit])
    assert verdict["exception"]["type"] == "ValueError"


def test_one_process_with_no_group(launch):
    script = """
        import threading, torch
        model = torch.nn.DataParallel(torch.nn.LSTM(8, 8))
        out, _ = model(torch.randn(5, 4, 8))
        out.register_hook(lambda _: threading.Event().wait())  # here
        out.sum().backward()
    """
    verdict = ended(launch.run(script, *IMPATIENT), 124)
    assert blame(verdict) == ("stuck", "stuck_in_backward", [0])
    assert marked(verdict)


def test_stages_of_a_shell_script_are_watched_in_turn_and_a_tolerated_failure_ends_nothing(launch):
    script = launch.script("import time\ntime.sleep(999)  # here\n")
    line = '"$0" -c "import time; time.sleep(1); 1/0"; sleep 2; "$0" "$1"'
    run = launch.ddpwatch("--hang-timeout=3", "run", "sh", "-c", line, sys.executable, script)
    assert marked(ended(run, 124))
    assert len(run.incidents()) == 1


# Each hangs on rank 1 in its first attempt, and is healthy in its second.
MAYBE_HANG = """
    import threading, ddpwatch, torch

    def maybe_hang(rank, step):
        if (ddpwatch.attempt(), rank, step) == (0, 1, 5):
            threading.Event().wait()  # here
"""
LIGHTNING = """
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
        def training_step(self, batch, step):
            maybe_hang(self.global_rank, step)
            return self.layer(batch).pow(2).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4))
    print("finished")
"""
ACCELERATE = """
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(10):
        maybe_hang(accelerator.process_index, step)
        accelerator.backward(model(torch.randn(4, 8)).pow(2).mean())
        optimizer.step()
    accelerator.end_training()
    print("finished")
"""
TRANSFORMERS = """
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Hang(TrainerCallback):
        def on_step_begin(self, arguments, state, control, **_):
            maybe_hang(arguments.process_index, state.global_step)

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 8))]
    arguments = TrainingArguments("out", max_steps=10, use_cpu=True, ddp_backend="gloo")
    Trainer(model, arguments, train_dataset=data, callbacks=[Hang()]).train()
    print("finished")
"""


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
@pytest.mark.starts_early
def test_a_framework_hung_and_then_healthy(launch, framework):
    # On CPUs, `accelerate launch` starts several ranks only through this flag.
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    body, words = {
        "lightning": (LIGHTNING, ["run", "--", sys.executable]),
        "accelerate": (
            ACCELERATE,
            ["run", "--", sys.executable, *accelerate, f"--main_process_port={free_port()}"],
        ),
        "transformers": (TRANSFORMERS, ["torchrun", "--standalone", "--nproc-per-node=2"]),
    }[framework]
    run = launch.ddpwatch(*IMPATIENT, "--max-restarts=1", *words, launch.script(MAYBE_HANG + body))
    assert run.finish(0).stdout.count("finished") == 2
    (hang,) = (i["verdict"] for i in run.incidents() if i["action"] != "report")
    assert blame(hang) == ("silent", "holdout_blocked", [1])
    assert marked(hang)
