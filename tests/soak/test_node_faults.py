"""Seeded faults of whole nodes, on three hosts in network namespaces. One is always a spare."""

import itertools
import os
import random
import re
import signal

from tests.support import rescued, spares
from tests.support.harness import DDPWATCH, wait_for

FAULTS, SEED = int(os.environ.get("SOAK_NODE_FAULTS", 20)), int(os.environ.get("SOAK_SEED", 0))
STEPS = 200 * FAULTS
SCRIPT = rescued.script(f"""
    for step in resumable(range({STEPS}), model=model, optimizer=optimizer):
        train(torch.randn(4, 8), step)
        if "DDPWATCH_ATTEMPT" in os.environ and not os.path.exists("../go"):
            time.sleep(0.1)
        if faults.report().get("whole"):
            os.write(1, f"saved in attempt {{ddpwatch.attempt()}}\\n".encode())
        if os.path.exists("broken"):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
""")


def test_the_job_ends_with_the_undisturbed_weights_and_excludes_no_sound_node(namespaces):
    """A host that was lost or excluded is replaced by one of another name, with an empty disk."""
    rng, names, started = random.Random(SEED), itertools.count(), []

    def start(node):
        name = f"machine{next(names)}"
        namespaces.launch.within(name).script(rescued.FAULTS, "faults.py")
        words = [*DDPWATCH, "torchrun", *namespaces.c10d(node, 2), f"--max-restarts={FAULTS}"]
        started.append(namespaces.start(node, *words, script=SCRIPT, host=name))
        return started[-1]

    def training(attempt):
        nodes = [n for n, run in agents.items() if f"saved in attempt {attempt}\n" in run.stdout]
        counts = [
            e for e in spares.everywhere(started, "spares_changed") if e["attempt"] == attempt
        ]
        return len(nodes) == 2 and counts and counts[-1]["spares"] and nodes

    agents = {node: start(node) for node in (0, 1)}
    agents[0].await_output("saved")
    agents[2] = start(2)
    broken, crashed = [], None
    for attempt in range(FAULTS):
        nodes = wait_for(lambda attempt=attempt: training(attempt))
        # The job does not outlive node 0, which serves the store. Two crashes make a streak.
        kind = rng.choice(["lost", "broken"] + ["crash"] * (crashed != attempt - 1))
        node = rng.choice(nodes) if kind == "crash" else max(nodes)
        run = agents[node]
        print(f"fault {attempt}: {kind}, node {node}", flush=True)
        if kind == "crash":
            crashed = attempt
            run.processes(lambda p: "RANK" in p.environ())[0].kill()
            continue
        if kind == "broken":
            broken.append(run.folder.name)
            (run.folder / "broken").touch()
            wait_for(lambda run=run: any(e["excluded"] for e in run.events("node_waiting")))
        run.signal_all(signal.SIGKILL)
        agents[0].await_output(f"saved in attempt {attempt + 1}\n")
        agents[node] = start(node)
    wait_for(lambda: training(FAULTS))
    spares.go(namespaces)
    for run in agents.values():
        run.finish(0, 600)
    assert rescued.results(*started) == rescued.undisturbed(namespaces.launch, SCRIPT, ranks=2)
    assert sorted(e["host"] for e in spares.everywhere(started, "node_excluded")) == sorted(broken)
    for name in ("restart_from_scratch", "resume_inexact", "watchdog_error", "probe_error"):
        assert not spares.everywhere(started, name)
    assert len(re.findall("rank 0 step 0\n", agents[0].stdout)) == 1
