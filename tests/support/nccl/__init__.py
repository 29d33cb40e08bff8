"""Runs a test's ranks on the NCCL stand-in, which needs torch's FlightRecorderHook."""

import atexit
import functools
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.nvml import StandIn, uuid_of

HERE = Path(__file__).parent
RELEASE = tuple(map(int, re.findall(r"\d+", version("torch"))[:2]))
AVAILABLE = RELEASE >= (2, 16)
BACKEND = "stand_in"


@functools.cache
def folder():
    """For PYTHONPATH. It is a `site-packages`, so that the stand-in's frames are a library's."""
    top = Path(tempfile.mkdtemp(prefix="nccl-stand-in-"))
    atexit.register(shutil.rmtree, top, ignore_errors=True)
    packages = top / "site-packages"
    packages.mkdir()
    shutil.copy(HERE / "stand_in.py", packages / "nccl_stand_in.py")
    library = packages / "nccl_stand_in_streams.so"
    # -Bsymbolic: a CUDA build of torch loads a function of the same name as one of the library's.
    flags = ["-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"]
    subprocess.run(["gcc", *flags, "-o", library, HERE / "streams.c"], check=True)
    return packages


def environment(scratch):
    """With one GPU for all ranks, which reads as a real one does while it waits for a peer."""
    machine = StandIn(scratch, count=1)
    machine.set(0, utilization=100, memory_utilization=0)
    return {**machine.env, "PYTHONPATH": str(folder()), "STAND_IN_GPU": uuid_of(0)[4:]}


def script(source, packages=None):
    """The script, on the stand-in in place of gloo. It finds the stand-in in `packages`."""
    path = f"import sys; sys.path.append({str(packages or folder())!r}); import nccl_stand_in\n"
    source = source.replace('group("gloo")', f'group("{BACKEND}")')
    source = source.replace('say("trained")', "torch.cuda.synchronize()")
    return path + source.replace('say("finished")', 'torch.cuda.synchronize(); say("finished")')
