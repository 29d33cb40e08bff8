"""A job of two nodes with spares, whose script waits for the test before each of its faults."""

from tests.support import rescued
from tests.support.harness import DDPWATCH, wait_for

# Until the test has made the file `go`, steps are slow and never run out.
SCRIPT = rescued.script("""
    attempt, go = ddpwatch.attempt(), os.path.join(os.pardir, "go")
    fails = os.environ.get("BAD_NODE") or os.environ.get("BAD_RANK") == str(faults.RANK)
    for step in resumable(range(200), model=model, optimizer=optimizer):
        train(torch.randn(4, 8), step)
        os.write(1, f"attempt {attempt} has stepped at {time.time()}\\n".encode())
        is_saved = torch.tensor(float(bool(faults.report().get("whole"))))
        dist.all_reduce(is_saved, dist.ReduceOp.MIN)
        time.sleep(0 if is_saved or "DDPWATCH_ATTEMPT" not in os.environ else 0.05)
        if is_saved and not os.path.exists(go):
            os.write(1, b"saved\\n")
            while not os.path.exists(go):
                ddpwatch.heartbeat()
                time.sleep(0.05)
        if os.path.exists("broken") and not attempt:
            raise RuntimeError(open("broken").read() or "CUDA error: unspecified launch failure")
        if fails and is_saved:
            os.kill(os.getpid(), signal.SIGKILL)
""")


def start_agent(cluster, node, *flags, nodes=2, env=None):
    cluster.launch.within(f"node{node}").script(rescued.FAULTS, "faults.py")
    meeting = cluster.c10d(node, nodes, "last_call_timeout=1")
    return cluster.start(node, *DDPWATCH, "torchrun", *meeting, *flags, script=SCRIPT, env=env)


def start_with_spare(cluster, *flags, envs=(None, None, None)):
    """Nodes 0 and 1 train and have a snapshot, and node 2 waits."""
    runs = [start_agent(cluster, node, *flags, env=envs[node]) for node in range(2)]
    for run in runs:
        run.await_output("saved")
    runs.append(start_agent(cluster, 2, *flags, env=envs[2]))
    runs[2].await_event("node_waiting")
    wait_for(lambda: any(run.events("spares_changed") for run in runs[:2]))
    return runs


def go(cluster):
    (cluster.launch.folder / "go").touch()


def undisturbed(cluster):
    go(cluster)
    return rescued.undisturbed(cluster.launch, SCRIPT, ranks=2)


def everywhere(runs, name):
    return [event for run in runs for event in run.events(name)]
