"""Errors that take several ranks. Each script follows its advice when it is restarted."""

import contextlib

import pytest

from tests.scenarios.test_mismatch_advice import plain
from tests.support import servers
from tests.support.jobs import marked

WRAPPER = """
    (model.module if CURED else model).reset_parameters()  # here
"""
MIXED = """
    from torch.distributed.fsdp import fully_shard
    sharded = fully_shard(torch.nn.Linear(8, 8))
    (sharded if CURED else sharded.forward)(torch.ones(2, 8))  # here
"""
FOLDER = """
    RANK and dist.barrier()
    os.makedirs("results", exist_ok=CURED)  # here
    RANK or dist.barrier()
    dist.barrier()
"""
PATH = """
    names = [f"run-{os.getpid()}"]
    if CURED:
        dist.broadcast_object_list(names)
    if RANK == 0:
        os.mkdir(names[0])
    dist.barrier()
    open(f"{names[0]}/log{RANK}", "w").close()  # here
    dist.barrier()
"""
CACHE = """
    def fill():
        os.makedirs(".cache/tool", exist_ok=True)
        open(".cache/tool/kernel.so", "w").close()

    if RANK == 0 and CURED:
        fill()
    dist.barrier()
    if RANK == 1:
        open(".cache/tool/kernel.so").close()  # here
    dist.barrier()
"""
IN_WORKER = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return {"x": 1}["x" if CURED or RANK == 0 else "y"]  # here

    list(torch.utils.data.DataLoader(Rows(), num_workers=1))
    dist.barrier()
"""
CASES = {
    "a method of the wrapped model": (WRAPPER, "wrapper_misused", ".module"),
    "a plain tensor and a DTensor": (MIXED, "dtensor_mixed", "as module(x)"),
    "every rank makes one folder": (FOLDER, "file_race", "exist_ok=True"),
    "a path that differs by rank": (PATH, "path_differs", "broadcast_object_list"),
    "a race in a cache": (CACHE, "cache_race", "on one rank only"),
    "an error in a worker": (IN_WORKER, "exception", ""),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_named_and_the_advice_cures_it(launch, name):
    body, cause, advice = CASES[name]
    verdict = launch.torchrun(plain(body), "--max-restarts=1").finish(0).verdict
    assert (verdict["cause"], marked(verdict)) == (cause, True)
    assert advice in verdict["advice"]


@pytest.mark.parametrize(
    ("status", "cause", "retry"),
    [(None, "remote_unavailable", "yes"), (403, "remote_refused", "no")],
)
def test_a_store_that_times_out_is_worth_a_retry_and_one_that_refuses_is_not(
    launch, status, cause, retry
):
    with contextlib.closing(servers.Http(status)) as server:
        script = f"""
            import urllib.request
            urllib.request.urlopen("http://{server.address}/shard", b"", timeout=2)
        """
        verdict = launch.run(script, "--max-restarts=1").finish(0).verdict
    assert (verdict["cause"], verdict["retry"]) == (cause, retry)
