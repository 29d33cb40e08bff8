"""Times its own snapshots under ddpwatch, beside a plain copy and `dcp.async_save`.

A third of the state is parameters, and the rest is the optimizer's two moments, as with Adam.
"""

import json
import sys
import time
from statistics import median

import psutil
import torch
import torch.distributed.checkpoint as dcp

import ddpwatch

megabytes, tensors, snapshots = map(int, sys.argv[1:4])
device = torch.device(sys.argv[4])


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


count = tensors // 3
model = torch.nn.ParameterList(
    torch.rand((megabytes << 18) // tensors, device=device) for _ in range(count)
)
optimizer = Idle(model.parameters(), {})
for parameter in model.parameters():
    optimizer.state[parameter] = {name: torch.rand_like(parameter) for name in ("mean", "square")}
state = [*model.parameters(), *(t for each in optimizer.state.values() for t in each.values())]


def timed(action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def used_mb() -> float:
    memory = psutil.Process().memory_info()
    return memory.rss / 1e6


optimizer.step()
before_mb, stalls, gaps_s, taken_at, whole = used_mb(), [], [], [], None
left = time.perf_counter()
for _ in ddpwatch.resumable(range(1 << 60), model=model, optimizer=optimizer):
    gaps_s.append(time.perf_counter() - left)
    time.sleep(0.02)
    optimizer.step()
    if (now := sys.modules["_ddpwatch_probe"]._probe.recovery.describe()["whole"]) != whole:
        whole = now
        stalls.append(max(gaps_s[-10:]))
        taken_at.append((time.perf_counter(), sum(gaps_s)))
    if len(stalls) > snapshots:
        added_mb = used_mb() - before_mb
        break
    left = time.perf_counter()

copies = [torch.zeros_like(tensor, device="cpu") for tensor in state]
with torch.no_grad():
    plain = [timed(lambda: list(map(torch.Tensor.copy_, copies, state))) for _ in range(5)]
saves = []
for _ in range(3 if tensors < 10_000 else 0):  # with more, it takes minutes
    named, futures = {str(n): tensor.detach() for n, tensor in enumerate(state)}, []
    saves.append(timed(lambda: futures.append(dcp.async_save(named, checkpoint_id="dcp"))))  # noqa: B023
    futures[0].result()
(first_at, first_s), (last_at, last_s) = taken_at[0], taken_at[-1]
figures = {
    "stall_s": median(stalls[1:]),
    "first_s": stalls[0],
    "copy_s": median(plain),
    "dcp_s": median(saves) if saves else None,
    "period_s": (last_at - first_at) / snapshots,
    "share": (last_s - first_s) / (last_at - first_at),
    "added_mb": added_mb,
}
print(json.dumps(figures))
