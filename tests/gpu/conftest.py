"""Tests for a machine with an NVIDIA GPU: `pytest tests/gpu`. One GPU is enough.

With KEEP_EVIDENCE=DIR, each test leaves its incidents, events and output in a folder under DIR.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EVIDENCE = ("incident.json", "stacks.txt", "events*.jsonl", "gpus.json", "*.err", "*.out", "*.py")
LIST_GPUS = """
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
"""


@pytest.fixture(scope="session")
def gpus():
    """The UUIDs of the GPUs that torch can use, in CUDA's order."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU, and nvidia-smi is not on PATH")
    listed = subprocess.run(
        [sys.executable, "-c", LIST_GPUS], capture_output=True, text=True, timeout=120, check=True
    )
    return listed.stdout.split() or pytest.skip("needs an NVIDIA GPU, and torch can use none")


@pytest.fixture(autouse=True)
def on_a_gpu(gpus, request, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    yield
    if keep := os.environ.get("KEEP_EVIDENCE"):
        folder = Path(keep) / re.sub(r"\W+", "-", request.node.name).strip("-")
        for path in (path for pattern in EVIDENCE for path in tmp_path.rglob(pattern)):
            copy = folder / path.relative_to(tmp_path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _take_turn(tmp_path_factory, ours, theirs):
    """Run beside tests of our kind, never beside the other kind.

    NVML measures a whole GPU, so under xdist one test's matmuls would pass for another's work.
    """
    shared = tmp_path_factory.getbasetemp().parent
    with (shared / f"{ours}.lock").open("w") as own:
        with (shared / "gate.lock").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            with (shared / f"{theirs}.lock").open("w") as other:
                fcntl.flock(other, fcntl.LOCK_EX)
            fcntl.flock(own, fcntl.LOCK_SH)
        yield


@pytest.fixture
def quiet_gpu(tmp_path_factory):
    yield from _take_turn(tmp_path_factory, "quiet", "loaded")


@pytest.fixture
def loaded_gpu(tmp_path_factory):
    yield from _take_turn(tmp_path_factory, "loaded", "quiet")
