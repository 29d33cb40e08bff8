"""Ranks that never meet are told which argument to mend. With it mended, they do meet."""

import re

from tests.support.harness import free_port
from tests.support.jobs import ended, unharmed

# FAULT changes one argument of each rank. The ranks are forked, to import torch only once.
SPAWNED = """
    import os, time
    import torch.distributed as dist, torch.multiprocessing

    def work(index):
        arguments = {"rank": index, "world_size": 3}
        exec(os.environ.get("FAULT", ""))
        dist.init_process_group("gloo", **arguments)
        dist.barrier()
        os.write(1, b"finished\\n")

    torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""
# The fault, the culprits, and patterns for the summary and the advice.
MISMATCHES = {
    "port": (
        "if index == 2: os.environ['MASTER_PORT'] = os.environ['OTHER_PORT']",
        [2],
        r"MASTER_PORT differs: \d+ on ranks 0, 1; \d+ on rank 2",
        "MASTER_PORT must be the same",
    ),
    "file": (
        "arguments['init_method'] = f'file://{os.getcwd()}/store{index == 1}'",
        [1],
        r"init_method differs: /\S+False on ranks 0, 2; /\S+True on rank 1",
        "init_method must be the same",
    ),
    "sizes": (
        "arguments['world_size'] += index == 0",
        [0],
        "world_size differs: 4 on rank 0; 3 on ranks 1, 2",
        "world_size must be the same",
    ),
    "too-few": (
        "arguments['world_size'] = 5",
        [],
        "world_size is 5, but ranks 3, 4 never came",
        "as many processes as world_size says",
    ),
}


def test_the_argument_that_differs_is_named(launch):
    runs = {
        name: launch.within(name).run(
            SPAWNED, "--hang-timeout=6", env={"FAULT": case[0], "OTHER_PORT": free_port()}
        )
        for name, case in MISMATCHES.items()
    }
    for name, run in runs.items():
        _, culprits, summary, advice = MISMATCHES[name]
        verdict = ended(run, 124)
        assert (verdict["cause"], verdict["culprits"]) == ("startup_mismatch", culprits), name
        assert re.search(summary, verdict["summary"])
        assert advice in verdict["advice"] and "firewall" not in verdict["advice"]


def test_one_rank_claimed_twice_ends_on_default_settings(launch):
    run = launch.run(SPAWNED, env={"FAULT": "arguments['rank'] = min(index, 1)"})
    verdict = ended(run, 124)
    assert (verdict["tier"], verdict["cause"]) == ("deadlock", "duplicate_rank")
    assert verdict["culprits"] == [2]
    assert "`rank=` must differ" in verdict["advice"]


def test_ranks_that_mend_a_duplicate_after_a_timeout_are_left_alone(launch):
    script = """
        import os
        from datetime import timedelta
        import torch.distributed as dist, torch.multiprocessing

        def work(index):
            try:
                limit = timedelta(seconds=9)
                dist.init_process_group("gloo", f"file://{os.getcwd()}/first", limit, 2, 0)
            except RuntimeError:
                dist.init_process_group("gloo", rank=index, world_size=2)
            dist.barrier()
            os.write(1, b"finished\\n")

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    run = launch.run(script)
    unharmed(run, pause_s=6)
    assert "its script catches" in run.incidents()[0]["verdict"]["unless"]


def test_a_store_that_starts_late_is_waited_for(launch):
    unharmed(launch.run(SPAWNED, env={"FAULT": "time.sleep(8 * (index == 0))"}), 3, pause_s=6)


def test_a_port_of_the_scripts_own_under_torchrun(launch):
    script = """
        import os, torch.distributed as dist
        os.environ["MASTER_PORT"] = os.environ.get("OWN_PORT", os.environ["MASTER_PORT"])
        dist.init_process_group("gloo")
    """
    port = free_port()
    verdict = ended(
        launch.torchrun(script, "--hang-timeout=4", ranks=1, env={"OWN_PORT": port}), 124
    )
    assert f"nobody serves 127.0.0.1:{port}" in verdict["summary"]
    assert "Leave MASTER_PORT" in verdict["advice"]
    launch.torchrun(script, ranks=1).finish(0)
