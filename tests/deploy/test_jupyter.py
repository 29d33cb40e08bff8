"""Real kernels, Jupyter's and Spyder's: with `watch()` in a cell, and started under `run`.

Spyder's needs `pip install spyder-kernels`, which takes an older ipykernel.
"""

import json
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from tests.support.harness import DDPWATCH, Run, free_port, wait_for
from tests.support.idle import stays_idle

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

MODULES = {"jupyter": "ipykernel_launcher", "spyder": "spyder_kernels.console"}
WATCH = "import ddpwatch; ddpwatch.watch()"
TRAIN = """
    import threading, torch, torch.distributed as dist
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def train():
        for _ in range(5):
            layer(torch.ones(2)).sum().backward()
            optimizer.step()
"""
STALL = """
    def hook(gradient):
        threading.Event().wait()  # here

    handle = layer.weight.register_hook(hook)
    train()
"""
RANKS = """
    def work(rank, planted):
        dist.init_process_group("gloo", rank=rank, world_size=3)
        if planted and rank == 1:
            dist.barrier()  # here
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.destroy_process_group()

    def launch(planted):
        torch.multiprocessing.start_processes(work, (planted,), 3, start_method="fork")
"""


class Kernel(Run):
    """Started from a kernel spec, as a notebook's server would."""

    def __init__(self, folder, words, monkeypatch):
        self.folder, self.token = folder, uuid.uuid4().hex
        spec = folder / "kernels/watched/kernel.json"
        spec.parent.mkdir(parents=True)
        argv = [*words, "-f", "{connection_file}"]
        fields = {"display_name": "watched", "language": "python", "interrupt_mode": "message"}
        spec.write_text(json.dumps({"argv": argv, **fields}))
        variables = {
            "JUPYTER_PATH": folder,
            "IPYTHONDIR": folder,
            "TEST_MARK": self.token,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._err = folder / "stderr"
        with monkeypatch.context() as patch, self._err.open("wb") as stderr:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            self.manager = jupyter_client.KernelManager(kernel_name="watched", ip="127.0.0.1")
            self.manager.shutdown_wait_time = 120
            self.manager.start_kernel(cwd=folder, stderr=stderr)
        self.process = self.manager.provisioner.process
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def cell(self, source, until=None):
        """Its output, once that holds `until`; or else once it has run, with no error."""
        # Otherwise a cell that was interrupted would cancel the next.
        sent, output = self.client.execute(textwrap.dedent(source), stop_on_error=False), ""
        while until is None or until not in output:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") == sent:
                assert message["msg_type"] != "error", content
                output += content.get("text", "")
                if content.get("execution_state") == "idle":
                    assert until is None, output
                    break
        return output

    def interrupt(self):
        self.manager.interrupt_kernel()
        while self.client.get_iopub_msg(timeout=120)["content"].get("execution_state") != "idle":
            pass

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
        wait_for(lambda: not self.processes())
        assert not self.events("watchdog_error") + self.events("probe_error")


@pytest.fixture(params=MODULES)
def start(request, tmp_path, monkeypatch):
    module, kernels = MODULES[request.param], []
    pytest.importorskip(module.partition(".")[0])

    def started(*prefix):
        kernels.append(Kernel(tmp_path, [*prefix, sys.executable, "-m", module], monkeypatch))
        return kernels[0]

    yield started
    for kernel in kernels:
        kernel.close()


def test_a_stall_is_shown_in_its_cell_and_the_kernel_lives_on(start):
    kernel = start()
    kernel.cell(TRAIN)
    kernel.cell(WATCH)
    kernel.cell("train()")
    stays_idle(kernel.folder, 12, "its user")
    for count in (1, 2):
        shown = kernel.cell(STALL, until="evidence")
        assert "threading.Event().wait()  # here  (backward)" in shown
        kernel.interrupt()
        wait_for(lambda count=count: len(kernel.events("stall_cleared")) == count)
        kernel.cell("handle.remove()")
    kernel.close()
    assert len(kernel.events("stall_detected")) == len(kernel.incidents()) == 2
    assert [event["exit_code"] for event in kernel.events("job_finished")] == [0]


def test_a_deadlock_of_ranks_that_a_cell_starts_is_shown_in_it(start):
    kernel = start()
    for source in (WATCH, TRAIN, RANKS, "launch(False)"):
        kernel.cell(source)
    stays_idle(kernel.folder, 1, "its user")
    shown = kernel.cell("launch(True)", until="evidence")
    assert "dist.barrier()  # here" in shown
    assert (kernel.verdict["cause"], kernel.verdict["culprits"]) == ("collective_mismatch", [1])
    for process in kernel.processes():
        if process.ppid() == kernel.process.pid:
            process.kill()  # the ranks, which were left alone
    assert "lives" in kernel.cell("print('lives')")


def test_a_file_that_was_edited_shows_its_new_line(start):
    kernel = start()
    kernel.cell(WATCH)
    for name in ("first", "second"):
        source = f"import threading\n{name} = threading.Event()\n{name}.wait()\n"
        Path(kernel.folder, "edited.py").write_text(source)
        assert f"edited.py:3  {name}.wait()" in kernel.cell("%run edited.py", until="evidence")
        kernel.interrupt()
        stays_idle(kernel.folder, 1, "its user")


def test_under_run_an_idle_kernel_is_spared_and_a_deadlock_is_ended(start):
    kernel = start(*DDPWATCH, "--hang-timeout=5", "run", "--")
    stays_idle(kernel.folder, 7, "its user")
    for source in (WATCH, TRAIN, RANKS, "launch(False)", "train()"):
        kernel.cell(source)
    kernel.cell("print('in'); threading.Event().wait()", until="in")
    kernel.interrupt()
    stays_idle(kernel.folder, 12, "its user")
    kernel.client.execute("launch(True)")
    kernel.finish(124)
    assert (kernel.verdict["cause"], kernel.verdict["culprits"]) == ("collective_mismatch", [1])
    assert kernel.verdict["where"][0]["code"] == "dist.barrier()  # here"
    assert len(kernel.events("job_started")) == 1
