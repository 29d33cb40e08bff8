"""Scripts under Trainer and Lightning that know nothing of ddpwatch."""

import re

MODULES = ("transformers.trainer", "lightning", "torch.utils.tensorboard")
_COMMON = """
import os, sys, faults, torch
from torch import nn
EPOCHS, SAVE_STEPS = int(os.environ["EPOCHS"]), int(os.environ.get("SAVE_STEPS", 0))
callbacks = []
"""
TRAINER = (
    _COMMON
    + """
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint
# With several ranks on the CPU, transformers 4 asks torch to load onto a device named "cpu:0".
torch.serialization.register_package(9, lambda _: None, lambda s, at: s if at == "cpu:0" else None)
# CALLBACKS

class Net(nn.Sequential):
    def forward(self, x, labels=None):
        self.training and faults.point(1000 * fold + trainer.state.global_step)
        return {"loss": (super().forward(x) - x[:, :1].sin()).pow(2).mean()}

class Own(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        if os.environ.get("DIES_SAVING") == str(self.state.global_step):
            os.environ["DDPWATCH_ATTEMPT"] == "0" and os.kill(os.getpid(), 9)
        super()._save_optimizer_and_scheduler(folder)

for fold in range(int(os.environ.get("FOLDS", 1))):
    set_seed(fold)
    rows = [{"x": x, "labels": x[0]} for x in torch.randn(160, 8)]
    net = Net(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
    args = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo" if "RANK" in os.environ else None,
        per_device_train_batch_size=4, num_train_epochs=EPOCHS, learning_rate=0.01,
        save_steps=SAVE_STEPS or 5000, save_total_limit=3, eval_strategy="epoch", logging_steps=4,
        disable_tqdm=True, report_to=["tensorboard"],
    )
    trainer = Own(net, args, train_dataset=rows, eval_dataset=rows[:8], callbacks=callbacks)
    os.makedirs("out", exist_ok=True)
    asks = os.environ.get("ASKS")
    outcome = trainer.train(get_last_checkpoint("out") if asks == "latest" else asks or None)
    history = [[e["step"], e.get("loss"), e.get("eval_loss")] for e in trainer.state.log_history]
    if "FOLDS" in os.environ:
        history = []  # Trainer's resume from its very last step leaves out the last evaluation
    faults.result(net, history, round(outcome.training_loss, 6))
"""
)
LIGHTNING = (
    _COMMON
    + """
import lightning
from lightning.pytorch import callbacks as kinds, loggers
from torch.utils.data import DataLoader

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
    def training_step(self, x):
        faults.point(1000 * fold + self.global_step)
        loss = (self.layers(x) - x[:, :1].sin()).pow(2).mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss
    def validation_step(self, x):
        self.log("score", self.layers(x + torch.randn(8)).mean(), sync_dist=True)
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "score"}
# CALLBACKS

for fold in range(int(os.environ.get("FOLDS", 1))):
    lightning.seed_everything(fold)
    net, rows = Net(), torch.randn(160 if "RANK" in os.environ else 80, 8)
    workers = int(os.environ.get("WORKERS", 0))
    loader = DataLoader(rows, 4, True, num_workers=workers, persistent_workers=workers > 0)
    own = [kinds.ModelCheckpoint(every_n_train_steps=SAVE_STEPS or None)]
    own += [kinds.WeightAveraging()] if hasattr(kinds, "WeightAveraging") else []
    trainer = lightning.Trainer(
        accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)), max_epochs=EPOCHS,
        logger=getattr(loggers, os.environ.get("LOGGER", "TensorBoardLogger"))("out"),
        log_every_n_steps=3, callbacks=[*own, *callbacks], enable_progress_bar=False,
    )
    trainer.fit(net, loader, DataLoader(rows[:8], 4))
    faults.result(net, trainer.global_step)
"""
)
# As the recipes of the last release had users paste them.
CALLBACKS = {
    "Trainer": """
import ddpwatch
from transformers import TrainerCallback
class Rescue(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        state.global_step = ddpwatch.resume(
            state.global_step, model=model, optimizer=optimizer, schedule=lr_scheduler
        )
callbacks.append(Rescue())
""",
    "Lightning": """
import ddpwatch
class Rescue(lightning.Callback):
    def on_train_start(self, trainer, module):
        schedules = {
            f"schedule{n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)
        }
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        steps.total.completed = ddpwatch.resume(
            trainer.global_step, model=module, optimizer=trainer.optimizers[0], **schedules
        )
callbacks.append(Rescue())
""",
}


def files_in(folder):
    """Lists an output folder, without what is named after the time."""
    paths = (
        str(path.relative_to(folder)) for path in folder.rglob("*") if "tfevents" not in path.name
    )
    return sorted(re.sub(r"runs/.*", "runs/RUN", path) for path in paths)


def scalars_in(folder):
    """Reads the losses and scores that TensorBoard shows, for each run."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = []
    for run in sorted({path.parent for path in folder.rglob("*tfevents*")}):
        events = EventAccumulator(str(run)).Reload()
        tags = [tag for tag in events.Tags()["scalars"] if re.search("loss|score", tag)]
        found.append({t: [(e.step, f"{e.value:.4g}") for e in events.Scalars(t)] for t in tags})
    return found


def imported_by(script):
    """Returns the modules that a fork server should have loaded for this script."""
    is_used = any(name in script for name in ("lightning", "torchmetrics", "transformers"))
    return MODULES if is_used else ()
