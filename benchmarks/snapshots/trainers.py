"""Trains under Trainer or Lightning for a while, and prints the time that lies between steps."""

import json
import sys
import time

import torch

library, seconds = sys.argv[1], float(sys.argv[2])
net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
rows = torch.randn(4096, 1024)
gaps_s, marks = [], {}


def begin() -> None:
    if "ended" in marks:
        gaps_s.append(time.perf_counter() - marks["ended"])
    marks.setdefault("began", time.perf_counter())


def end() -> bool:
    marks["ended"] = time.perf_counter()
    return marks["ended"] - marks["began"] > seconds


if library == "Trainer":
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            begin()

        def on_step_end(self, _args, _state, control, **__):
            control.should_training_stop = end()

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    options = {"save_strategy": "no", "report_to": [], "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=1 << 30, per_device_train_batch_size=64, **options
    )
    data = [{"x": row} for row in rows]
    transformers.Trainer(Model(net), args, train_dataset=data, callbacks=[Timer()]).train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_start(self, *_):
            begin()

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = end()

    trainer = lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=1 << 20)
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, 64))
usual_s = sorted(gaps_s)[len(gaps_s) // 2]
stalls = [gap_s for gap_s in gaps_s if gap_s > usual_s + 0.02]
figures = {
    "share": sum(gap_s - usual_s for gap_s in stalls) / seconds,
    "usual_s": usual_s,
    "step_s": seconds / len(gaps_s),
    "stalls": len(stalls),
    "stall_s": max(stalls, default=0),
}
print(f"\n{json.dumps(figures)}")
