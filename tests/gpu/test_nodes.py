"""Two agents on loopback, each with one NCCL rank."""

import signal

from tests.support.gpu_jobs import IMPATIENT, LIMIT_S, ended, job, place


def test_a_remote_rank_is_named_and_both_nodes_restart(loopback, quiet_gpu):
    script = job("""
        if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
            time.sleep(999)
        train(5)
    """)
    runs = loopback.torchrun(script, *IMPATIENT, "--max-restarts=1", nodes=2)
    for run in runs:
        verdict = ended(run, 0)
        assert (verdict["tier"], verdict["culprits"], verdict["waiting"]) == ("silent", [1], [0])
        assert place(verdict, 1) == ("script", "time.sleep(999)")
    assert {gpu["host"] for gpu in runs[0].incidents()[-1]["gpus"]} == {runs[0].events()[0]["node"]}


def test_a_frozen_node_is_named_though_the_waiter_spins(loopback, quiet_gpu):
    script = job("""
        print("ready", flush=True)
        train_for(999)
    """)
    runs = loopback.torchrun(script, *IMPATIENT, nodes=2)
    runs[1].await_output("ready")
    runs[1].signal_all(signal.SIGSTOP)
    runs[0].finish(124, LIMIT_S)
    assert (runs[0].verdict["cause"], runs[0].verdict["culprits"]) == ("node_unreachable", [1])
