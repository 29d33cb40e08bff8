"""A transformer of 85 million parameters, whose loop never waits for the GPU by itself.

With Adam's moments its state is 1 GB. Steps are timed by the GPU's own clock.
"""

import itertools
import json
import sys
import time

import torch

import ddpwatch

WARM_UP_STEPS = 20
loop, seconds = sys.argv[1], float(sys.argv[2])
layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
batch = torch.randn(32, 512, 768, device="cuda")

steps = itertools.count()
if loop == "resumable":
    steps = ddpwatch.resumable(steps, model=model, optimizer=optimizer)
marks, deadline = [], float("inf")
for step in steps:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    if step == WARM_UP_STEPS:
        deadline = time.monotonic() + seconds
    if step >= WARM_UP_STEPS:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    if time.monotonic() > deadline:
        break
torch.cuda.synchronize()
spent_s = sorted(a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(marks))
print(json.dumps({"mean_s": sum(spent_s) / len(spent_s), "longest_s": spent_s[:-5:-1]}))
