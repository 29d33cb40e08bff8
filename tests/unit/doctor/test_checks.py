import io
import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from ddpwatch import cli
from ddpwatch.commands import doctor
from ddpwatch.doctor import machine
from ddpwatch.doctor.checks import Check, CheckStatus, judge_gpu, judge_torch
from ddpwatch.doctor.stress import GpuReadings, Peak, Result, judge_stage, plan
from ddpwatch.doctor.torch_facts import TorchFacts
from ddpwatch.model import GpuSample, Throttle, UsageError, Xid, encode
from ddpwatch.observe.stacks import PTRACE_ADVICE, Dump

OK, SKIPPED, WARNING, PROBLEM = CheckStatus
MIB, GIB = 2**20, 2**30
GPU = GpuSample(
    0, "GPU-a", name="H100", capability=(9, 0), temperature_c=40, slowdown_c=89, pids=()
)
CUDA = TorchFacts(
    "2.11.0",
    recorders=("gloo", "nccl"),
    nccl=True,
    cuda="12.8",
    architectures="sm_80 sm_90",
    complete=True,
    driver_cuda=(12, 8),
    gpus=(GPU,),
    cudnn="9.10.2",
)
NEWER_GPU = (replace(GPU, name="B200", capability=(10, 0)),)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], (False, None)),
        (["--stress", "2m", "--json"], (True, 120)),
        (["--stress=5"], (False, 5)),
    ],
)
def test_arguments(arguments, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(doctor, "_diagnose", lambda s, json, _: asked.append((json, s)) or [])
    assert (cli.dispatch(["doctor", *arguments]), asked) == (0, [expected])


@pytest.mark.parametrize("words", ["--stress", "--stress soon", "--stress 0", "--json=1", "now"])
def test_bad_arguments_are_named(words):
    with pytest.raises(UsageError, match=words.split()[0]):
        cli.dispatch(["doctor", *words.split()])


@pytest.mark.parametrize(
    ("changes", "present", "expected"),
    [
        ({}, 1, {}),
        ({}, 0, {}),  # NVML may be missing where CUDA works
        ({"driver_cuda": (12, 2)}, 1, {}),
        ({"gpus": (), "cuda_error": "no driver"}, 0, {"CUDA": SKIPPED}),
        ({"gpus": (), "cuda_error": "unknown error"}, 1, {"CUDA": PROBLEM}),
        ({"gpus": (), "cuda": None}, 0, {"CUDA": SKIPPED}),
        ({"gpus": (), "cuda": None}, 1, {"CUDA": WARNING}),
        ({"gpus": (), "complete": False}, 0, {"CUDA": PROBLEM}),
        ({"cudnn": None}, 1, {"cuDNN": WARNING}),
        ({"cudnn_error": "version incompatibility"}, 1, {"cuDNN": PROBLEM}),
        ({"gpus": NEWER_GPU}, 1, {"architecture": PROBLEM}),
        ({"gpus": NEWER_GPU, "architectures": "sm_90 compute_90"}, 1, {"architecture": WARNING}),
        ({"recorders": ("nccl",)}, 1, {"Flight Recorder": WARNING}),
        ({"recorders": ("gloo",), "nccl": False}, 1, {}),
        ({"distributed": False}, 1, {"Flight Recorder": WARNING}),
    ],
)
def test_torch_is_judged_against_the_machine(changes, present, expected):
    checks = [c for c in judge_torch(replace(CUDA, **changes), present) if c.status is not OK]
    assert {check.name: check.status for check in checks} == expected
    assert all(check.advice for check in checks if check.status is not SKIPPED)


def test_an_old_driver_is_told_which_build_fits():
    facts = replace(CUDA, gpus=(), driver_cuda=(11, 4))
    (check,) = (check for check in judge_torch(facts, 1) if check.status is PROBLEM)
    assert "too old" in check.detail and "CUDA 11" in check.advice


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, OK),
        ({"temperature_c": None, "name": None}, OK),
        ({"throttle": (Throttle.POWER_CAP,)}, OK),
        ({"xids": (Xid(13),)}, OK),
        ({"temperature_c": 88}, WARNING),
        ({"throttle": (Throttle.POWER_BRAKE,)}, WARNING),
        ({"remap_pending": True}, WARNING),
        ({"temperature_c": 91, "throttle": (Throttle.THERMAL,)}, PROBLEM),
        ({"xids": (Xid(79),)}, PROBLEM),
        ({"lost": True}, PROBLEM),
        ({"unresponsive": True}, PROBLEM),
    ],
)
def test_gpu_health(changes, status):
    assert judge_gpu(replace(GPU, **changes)).status is status


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"memory_used": 500 * MIB}, OK, "none"),
        ({"pids": None}, SKIPPED, "does not list"),
        ({"memory_used": 30 * GIB}, WARNING, "30.0 GiB in use by no visible process"),
        ({"pids": (1,)}, WARNING, "1 (not visible from here)"),  # the host's PID 1, not ours
    ],
)
def test_leftovers(changes, status, words):
    check = machine.check_leftovers([replace(GPU, **changes)])
    assert check.status is status and words in check.detail


@pytest.mark.parametrize(
    ("total", "free", "status"),
    [(8 * GIB, 8 * GIB, OK), (0, 0, OK), (64 * MIB, 64 * MIB, WARNING), (8 * GIB, 0, PROBLEM)],
)
def test_shared_memory(tmp_path, monkeypatch, total, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, total - free, free))
    assert machine.check_shared_memory(str(tmp_path)).status is status


def test_what_is_missing_matters_only_where_it_is_needed(tmp_path):
    missing = str(tmp_path / "missing")
    assert machine.check_shared_memory(missing).status is PROBLEM
    assert machine.check_kernel_log(True, missing).status is WARNING
    assert machine.check_kernel_log(False, missing).status is SKIPPED
    monitor = SimpleNamespace(absent="no library", version_mismatch=False)
    assert [c.status for c in machine.check_gpus(monitor, (), has_cuda=True)] == [WARNING]
    assert [c.status for c in machine.check_gpus(monitor, (), has_cuda=False)] == [SKIPPED]


@pytest.mark.parametrize(
    ("program", "dump", "advice"),
    [
        (None, Dump(), "pip install py-spy"),
        ("py-spy", Dump(denied=True), PTRACE_ADVICE),
        ("py-spy", Dump(error="Unsupported version of Python"), "--upgrade"),
    ],
)
def test_each_failure_of_py_spy_has_its_advice(monkeypatch, program, dump, advice):
    monkeypatch.setattr(machine, "py_spy", lambda: program)
    monkeypatch.setattr(machine, "spy", lambda *_, **__: dump)
    check = machine.check_stacks()
    assert check.status is WARNING and advice in check.advice


def test_a_command_that_blocks_is_given_up_on():
    command = [sys.executable, "-S", "-c", "import signal; signal.pause()"]
    assert machine.run_command(command, 0.05) == (None, "")


def test_torchs_facts_are_found_among_other_output(monkeypatch):
    early = replace(CUDA, complete=False)
    output = f"a banner\n{encode(early).decode()}\n{{}}\nSegmentation fault\n"
    monkeypatch.setattr(machine, "run_command", lambda *_: (-11, output))
    assert machine.ask_torch() == early


@pytest.mark.parametrize(
    ("gpus", "stages"),
    [(0, [((), 60)]), (1, [((0,), 60)]), (2, [((0,), 15), ((1,), 15), ((0, 1), 30)])],
)
def test_each_gpu_runs_alone_and_then_all_together(gpus, stages):
    assert [(stage.devices, stage.seconds) for stage in plan(gpus, 60)] == stages


def test_a_stage_remembers_the_worst_after_the_gpu_has_cooled():
    readings = GpuReadings()
    for degrees, throttle in ((None, ()), (93, (Throttle.THERMAL,)), (88, ()), (50, ())):
        readings.add([replace(GPU, temperature_c=degrees, throttle=throttle)])
    assert readings.peaks == (Peak(0, "GPU-a", 93),)
    assert [check.status for check in readings.findings(plan(1, 60)[0])] == [PROBLEM]


def test_a_failed_stage_gives_the_verdict_or_else_the_last_output(tmp_path):
    result = Result("cuda:0", "nccl", 124, 3.0, 7, (), str(tmp_path))
    (tmp_path / "output.txt").write_text("starting\nno port\n")
    check = judge_stage(result, GpuReadings())
    assert check.status is PROBLEM and check.detail.endswith("exit code 124: no port")

    verdict = {"tier": "stuck", "cause": "stall", "summary": "rank 0 stands still"}
    incident = {"schema": 1, "attempt": 0, "action": "kill", "verdict": verdict, "ranks": []}
    (tmp_path / "incident.json").write_text(json.dumps(incident))
    assert judge_stage(result, GpuReadings()).detail.endswith("stuck: rank 0 stands still")


def test_text_from_outside_stays_text():
    console = Console(file=io.StringIO())
    doctor.show([Check("GPU 0", OK, "[red]x[/bold] :smile: \x1b[2J " + "y" * 200)], console)
    (line,) = console.file.getvalue().splitlines()
    assert line.endswith("[red]x[/bold] :smile: \\x1b[2J " + "y" * 200)
