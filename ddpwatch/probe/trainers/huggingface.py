"""The adapter for transformers' Trainer, and for its subclasses such as TRL's."""

from __future__ import annotations

import json
import os
import sys
import zipfile
from typing import Any, Callable

from ..snapshots import call_sites
from ..snapshots.state import models, objects
from ..snapshots.state.training import Trainables
from .adapter import BaseAdapter, replaced

STATE_FILE = "trainer_state.json"
_SETTINGS = (
    "learning_rate",
    "weight_decay",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
    "lr_scheduler_type",
    "warmup_steps",
    "optim",
    "seed",
    "data_seed",
)
# Trainer averages its logged losses with these, and starts them afresh when it resumes.
_LOSS_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def _is_sound(file: str) -> bool:
    if not file.endswith(".json"):
        return zipfile.is_zipfile(file)
    try:
        with open(os.open(file, os.O_RDONLY), "rb") as text:
            return "global_step" in json.load(text)
    except (OSError, ValueError):
        return False


class TrainerAdapter(BaseAdapter):
    KNOWN = (4, 57), (6,)

    def applies(self, arguments: dict[str, Any]) -> bool:
        # A restart of a search draws other hyperparameters, and its trials have their own folders.
        return arguments.get("trial") is None

    def has_finished(self) -> bool:
        state = self.trainer.state
        return state.global_step >= state.max_steps or not self.host.is_warned()

    def install(self, arguments: dict[str, Any]) -> None:
        trainer = self.trainer
        ledger = self.ledger
        self._loss: Any = None
        self._last_step = -1
        self._unlogged_loss = 0.0  # of the steps between the last log and the checkpoint
        self._save = trainer._save_checkpoint
        asked = self._asked(arguments.get("resume_from_checkpoint"))
        parameters = list(trainer.model.parameters()) if trainer.model is not None else []
        layout = [list(getattr(each, "ds_shape", each.shape)) for each in parameters]
        settings = [str(getattr(trainer.args, name, None)) for name in _SETTINGS]
        ledger.state_bytes = self._state_bytes
        ledger.start(self._recovery.next_call(), layout, settings, asked)
        # A folder that has only weights is the script's way to start from them.
        is_broken = bool(asked and os.path.basename(asked).startswith("checkpoint-")) and (
            os.path.isdir(asked or "") and not _is_sound(f"{asked}/{STATE_FILE}")
        )
        self.resumed = record = ledger.choose(asked, _is_sound, is_broken=is_broken)
        if record:
            arguments["resume_from_checkpoint"] = record["path"]
            self.host.note("loaded", record["path"], record["step"])
            self._continue_logs(record["extras"], record["step"])
        elif is_broken and ledger.has_begun(asked):
            arguments["resume_from_checkpoint"] = None
        self.around(trainer, "_maybe_log_save_evaluate", self._after_step)
        self.around(trainer.callback_handler, "on_train_begin", self._begin)
        self.around(trainer, "_save_checkpoint", self._save_own)
        if ledger.takes_snapshots:
            self.host.hold_signals(ledger.schedule)

    def _asked(self, choice: Any) -> str | None:
        if choice is True:
            folder = self.trainer.args.output_dir
            latest = sys.modules["transformers.trainer_utils"].get_last_checkpoint
            choice = latest(folder) if os.path.isdir(folder) else None
        return os.path.abspath(choice) if choice else None

    def _state_bytes(self) -> int:
        """Adam keeps two moments. Of a PEFT model, only what is trained is saved."""
        parameters = list(self.trainer.model.parameters())
        weight = 0 if hasattr(self.trainer.model, "peft_config") else 1
        sizes = (
            getattr(each, "ds_numel", each.numel()) * each.element_size() for each in parameters
        )
        return sum(size * (3 if p.requires_grad else weight) for size, p in zip(sizes, parameters))

    # Each step

    def _after_step(
        self, original: Callable[..., Any], loss: Any, *words: Any, **named: Any
    ) -> Any:
        """Trainer calls this after each step, and once more at the end of each epoch."""
        self._loss = loss
        if self._unlogged_loss:
            loss += self._unlogged_loss
        self.has_stepped = True
        self._unlogged_loss = 0.0
        result = original(loss, *words, **named)
        if not self.has_failed:
            with self.guarded():
                self._at_boundary()
        return result

    def _at_boundary(self) -> None:
        trainer = self.trainer
        state = trainer.state
        control = trainer.control
        step = state.global_step
        is_epochs_end = state.global_step == self._last_step
        self._last_step = step
        # A resume from an epoch's last step would leave out the evaluation at its end.
        is_whole_epoch = abs(state.epoch - round(state.epoch)) < 1e-9
        is_stopping = control.should_training_stop or control.should_epoch_stop
        if is_stopping or step >= state.max_steps or is_whole_epoch != is_epochs_end:
            return
        if self.ledger.is_due(step, int(is_epochs_end)):
            is_sound = Trainables([trainer.model]).are_finite()
            self.ledger.snapshot(step, self._extras(), self._save_ours, is_sound=is_sound)

    def _last_files(self, path: str) -> list[str]:
        args = self.trainer.args
        names = [f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"]
        names += [STATE_FILE] if args.should_save else []
        return [f"{path}/{name}" for name in names]

    def _save_own(self, original: Callable[..., Any], *words: Any, **named: Any) -> Any:
        trainer = self.trainer
        record = None
        if not (self.has_failed or trainer.args.save_only_model):
            with self.guarded():
                step = trainer.state.global_step
                path = os.path.abspath(f"{trainer.args.output_dir}/checkpoint-{step}")
                record = self.ledger.begin_own(path, step, self._last_files(path), self._extras())
        result = original(*words, **named)
        if record:
            with self.guarded():
                self.ledger.end_own(record)
        return result

    def _save_ours(self, folder: str) -> tuple[str, list[str]]:
        """Nothing of the script's sees it: no rotation, no upload, no callback, no best model."""
        trainer = self.trainer
        state = self.trainer.state
        path = f"{folder}/checkpoint-{state.global_step}"
        settings = {"output_dir": folder, "push_to_hub": False, "save_only_model": False}
        best = state.best_model_checkpoint
        callbacks = objects.copied(state.stateful_callbacks)
        with replaced(trainer.args, **settings), replaced(state, stateful_callbacks=callbacks):
            try:
                self._save(trainer.model_wrapped, None)
            finally:
                is_moved = state.best_model_checkpoint != best
                state.best_model_checkpoint = best
            if is_moved and trainer.args.should_save:
                state.save_to_json(f"{path}/{STATE_FILE}")
        return path, self._last_files(path)

    # What Trainer's checkpoint lacks

    def _callbacks(self, name: str) -> list[Any]:
        return [each for each in self.trainer.callback_handler.callbacks if models.is_a(each, name)]

    def _extras(self) -> dict[str, Any]:
        trainer = self.trainer
        states = [each.state()["attributes"] for each in self._callbacks("ExportableState")]
        boards = (each.tb_writer for each in self._callbacks("TensorBoardCallback"))
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)
        flows = (each._ml_flow.active_run() for each in self._callbacks("MLflowCallback"))
        return {
            "loss": None if self._loss is None else self._loss.item(),
            "counters": {
                name: vars(trainer)[name] for name in _LOSS_COUNTERS if name in vars(trainer)
            },
            "callbacks": json.loads(json.dumps(states, default=float)),
            "tensorboard": next((each.get_logdir() for each in boards if each), None),
            "wandb": wandb_run.id if wandb_run and self._callbacks("WandbCallback") else None,
            "mlflow": next((each.info.run_id for each in flows if each), None),
            "logging_dir": vars(trainer.args).get("logging_dir"),
            "arguments": self._arguments_digest(),
        }

    def _arguments_digest(self) -> str | None:
        if not self._callbacks("MLflowCallback"):
            return None
        arguments = self.trainer.args.to_dict()
        return call_sites.digest({**arguments, "logging_dir": None})

    def _begin(self, original: Callable[..., Any], *words: Any, **named: Any) -> Any:
        control = original(*words, **named)
        if self.resumed:
            with self.guarded():
                self._restore_extras(self.resumed["extras"])
        return control

    def _restore_extras(self, extras: dict[str, Any]) -> None:
        trainer = self.trainer
        if extras["loss"] is not None:
            vars(trainer).update(extras["counters"])
            if trainer.state.global_step < trainer.state.max_steps:
                self._unlogged_loss = extras["loss"]
            else:
                trainer._total_loss_scalar += extras["loss"]
        for callback, attributes in zip(self._callbacks("ExportableState"), extras["callbacks"]):
            vars(callback).update(attributes)

    def _continue_logs(self, extras: dict[str, Any], step: int) -> None:
        """Has each logger go on in its earlier run, unless the script has chosen a run itself."""
        args = self.trainer.args
        for board in self._callbacks("TensorBoardCallback") if extras["tensorboard"] else ():
            chosen = getattr(board, "logging_dir", None) or extras["tensorboard"]
            if board.tb_writer is None and chosen == extras["tensorboard"]:
                # TensorBoard then drops what the last attempt logged after the checkpoint.
                board.tb_writer = board._SummaryWriter(log_dir=chosen, purge_step=step + 1)
        has_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None
        if extras["wandb"] and not has_wandb_run and "WANDB_RUN_ID" not in os.environ:
            self.set_variable("WANDB_RUN_ID", extras["wandb"])
            if "WANDB_RESUME" not in os.environ:
                self.set_variable("WANDB_RESUME", "allow")
        flows = self._callbacks("MLflowCallback")
        is_free = "MLFLOW_RUN_ID" not in os.environ and flows and not flows[0]._ml_flow.active_run()
        # MLflow raises an error if a run's parameters change, and these are the arguments.
        if extras["mlflow"] and is_free and extras["arguments"] == self._arguments_digest():
            self.set_variable("MLFLOW_RUN_ID", extras["mlflow"])
            if extras["logging_dir"]:
                args.logging_dir = extras["logging_dir"]
