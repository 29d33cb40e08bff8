"""gloo's abort on mismatched collectives is a mismatch, and other deaths are not."""

from tests.support.jobs import blame, ended, marked

START = """\
import ctypes, os, signal, sys, torch
import torch.distributed as dist
dist.init_process_group("gloo")
RANK = dist.get_rank()
"""
FRAMEWORK = """\
import torch
import torch.distributed as dist

def reduce(size):
    dist.all_reduce(torch.ones(size))

def fit(logs):
    if logs:
        reduce(1)
    reduce(900)
"""


def test_under_a_framework_every_rank_is_at_one_line_of_the_script(launch):
    launch.within("site-packages").script(FRAMEWORK, "framework.py")
    body = """
sys.path.append("site-packages")
import framework
dist.barrier()
framework.fit(logs=RANK == 0)  # here
"""
    verdict = ended(launch.torchrun(START + body), 1)
    assert (*blame(verdict), verdict["suspects"]) == ("crash", "collective_mismatch", [], [0, 1])
    assert "different collective calls" in verdict["summary"]
    assert marked(verdict)


def test_one_call_with_two_sizes(launch):
    body = "dist.barrier()\ndist.all_reduce(torch.ones(10 + 900 * RANK))  # here\n"
    verdict = ended(launch.torchrun(START + body), 1)
    assert (*blame(verdict), verdict["suspects"]) == ("crash", "collective_mismatch", [], [0, 1])
    assert "one shape" in verdict["advice"]
    assert marked(verdict)


def test_an_abort_by_an_extensions_thread_is_no_mismatch(launch):
    body = """
dist.barrier()
if RANK == 1:
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    signal.pause()
dist.all_reduce(torch.ones(1))
"""
    verdict = ended(launch.torchrun(START + body), 1)
    assert verdict["cause"] in ("signal", "peer_lost")
    assert 0 not in verdict["culprits"]
