"""A job that resumes from its checkpoint, and meets the fault that is planned for each attempt.

Usage: victim.py FOLDER. It reads plan.json there, and notes in log.jsonl what happens to it.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

FOLDER = Path(sys.argv[1])
PLAN = json.loads((FOLDER / "plan.json").read_text())
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ.get("DDPWATCH_ATTEMPT", "0"))
FAULT = PLAN["faults"][ATTEMPT] if len(PLAN["faults"]) > ATTEMPT else None
MINE = FAULT and FAULT["rank"] == RANK


def note(what, **fields):
    with (FOLDER / "log.jsonl").open("a") as log:
        log.write(json.dumps({"what": what, "attempt": ATTEMPT, "rank": RANK, **fields}) + "\n")


def strike():
    note("struck")
    if FAULT["kind"] == "exception":
        raise RuntimeError("a planned fault")
    if FAULT["kind"] == "mismatch":
        dist.barrier()
    elif FAULT["kind"] == "lock":
        lock = threading.Lock()
        with lock:
            lock.acquire()
    else:
        os.kill(os.getpid(), signal.Signals[FAULT["kind"]])


def reach(moment, taken=0):
    if MINE and (FAULT["moment"], FAULT["step"]) == (moment, taken):
        if FAULT["kind"].startswith("SIG"):  # a little later, wherever the rank is by then
            threading.Timer(FAULT["delay_s"], strike).start()
        else:
            strike()


def idle(until):
    """All ranks make progress together, with no effect on the weights."""
    ready = torch.zeros(1)
    while not ready:
        ready.fill_(until())
        dist.all_reduce(ready, dist.ReduceOp.MIN)
        threading.Event().wait(0 if ready else 0.1)


def save(state):
    torch.save(state, FOLDER / "checkpoint.part")
    (FOLDER / "checkpoint.part").replace(FOLDER / "checkpoint.pt")


note("started", pid=os.getpid(), scratch=os.environ.get("DDPWATCH_JOB"))
reach("import")
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

reach("init")
dist.init_process_group("gloo")
torch.manual_seed(0)
# With one parameter, the order of a sum does not depend on when DDP rebuilds its buckets.
layer = torch.nn.Linear(8, 8, bias=False)
reach("model")
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
first = 0
if (FOLDER / "checkpoint.pt").exists():
    first, weights, momentum = torch.load(FOLDER / "checkpoint.pt")
    layer.load_state_dict(weights)
    optimizer.load_state_dict(momentum)
steps = torch.utils.data.DataLoader(range(first, PLAN["steps"]), batch_size=None, num_workers=1)
for taken, step in enumerate(steps):
    if taken == 0:
        note("training", pids=[child.pid for child in torch.multiprocessing.active_children()])
    if FAULT and taken == 3:
        idle((FOLDER / f"go-{ATTEMPT}").exists)
    if FAULT and taken == FAULT["step"] + PLAN["slack"]:
        idle(lambda: False)  # a signal that is late must not find the job finished
    reach("forward", taken)
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + RANK))
    optimizer.zero_grad()
    loss = (model(batch) - batch.flip(1)).pow(2).mean()
    loss.register_hook(lambda _, taken=taken: reach("backward", taken))
    loss.backward()
    reach("optimizer", taken)
    optimizer.step()
    if RANK == 0 and step % 3 == 0:
        save([step + 1, layer.state_dict(), optimizer.state_dict()])
note("finished", weights=layer.weight.tolist())
dist.destroy_process_group()
