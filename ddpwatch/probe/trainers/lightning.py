"""The adapter for Lightning's Trainer. It adds the loader's position and the random generators."""

from __future__ import annotations

import os
import zipfile
from typing import Any, Callable

from ..snapshots import positions, signals
from ..snapshots.named import Surroundings
from ..snapshots.state import models, objects
from ..snapshots.state.models import torch
from ..snapshots.state.training import Trainables
from . import lightning_logs
from .adapter import BaseAdapter, replaced

_TUNERS = ("LearningRateFinder", "BatchSizeFinder")


def _is_sound(path: str) -> bool:
    """A sharded checkpoint is a folder."""
    return os.path.isdir(path) or zipfile.is_zipfile(path)


class LightningAdapter(BaseAdapter):
    KNOWN = (2, 5), (3,)

    def applies(self, arguments: dict[str, Any]) -> bool:
        trainer = self.trainer
        tunes = any(models.is_a(each, name) for each in trainer.callbacks for name in _TUNERS)
        return trainer.state.fn == "fit" and not tunes and not trainer.fast_dev_run

    def has_finished(self) -> bool:
        loop = self.trainer.fit_loop
        has_run_out = loop.max_steps == self.trainer.global_step
        has_run_out = has_run_out or loop.max_epochs == self.trainer.current_epoch
        return has_run_out or not self.host.is_warned()

    def install(self, arguments: dict[str, Any]) -> None:
        trainer = self.trainer
        self._arguments = arguments
        self._before_iter: Any = None  # the surroundings as this epoch's iterator was made
        self._before_fetch: Any = None
        self._has_arrived = False
        self._epoch_metrics: dict[str, Any] = {}
        # After this call the process group exists, and no logger has chosen its run.
        self.around(trainer.strategy, "setup_environment", self._start)

    def _start(self, original: Callable[[], None]) -> None:
        original()
        with self.guarded():
            self._choose()
            self._hook()

    def _choose(self) -> None:
        trainer = self.trainer
        ledger = self.ledger
        path = self._arguments.get("ckpt_path")
        asked = os.path.abspath(path) if path and "://" not in str(path) else path and str(path)
        lazy = torch().nn.parameter.is_lazy
        module = trainer.lightning_module
        layout = [None if lazy(each) else list(each.shape) for each in module.parameters()]
        numbers = {k: v for k, v in module.hparams.items() if type(v) in (bool, int, float)}
        limits = [trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches]
        ledger.state_bytes = lambda: (
            3 * sum(p.numel() * p.element_size() for p in module.parameters())
        )
        ledger.start(self._recovery.next_call(), layout, [sorted(numbers.items()), limits], asked)
        is_broken = bool(
            asked and os.path.isfile(asked) and ledger.has_begun(asked)
        ) and not _is_sound(asked or "")
        record = ledger.choose(asked, _is_sound, is_broken=is_broken)
        if record and record["path"] != asked and not self._is_loadable(record["path"]):
            record = None
        self.resumed = record
        if record:
            self.host.note("loaded", record["path"], record["step"])
            lightning_logs.continue_runs(trainer, record["extras"]["loggers"])

    def _is_loadable(self, path: str) -> bool:
        """We don't have Lightning unpickle what the script has not allowed it to."""
        unsafe = getattr(torch().serialization, "get_unsafe_globals_in_checkpoint", None)
        is_checked = (
            unsafe and os.path.isfile(path) and self._arguments.get("weights_only") is not False
        )
        if names := unsafe(path) if unsafe and is_checked else []:
            self.warn(f"{path} holds a {names[0]}, which loads only with fit(weights_only=False)")
        return not names

    def _hook(self) -> None:
        trainer = self.trainer
        loop = trainer.fit_loop
        self.around(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        self.around(trainer._signal_connector, "register_signal_handlers", self._hold_signals)
        self.around(trainer, "save_checkpoint", self._save_own)
        self.around(loop, "_load_combined_loader_states", self._note_first_iter)
        self.around(loop.epoch_loop, "on_run_start", self._begin_epoch)
        self.around(loop.epoch_loop, "advance", self._advance)

    def _restore(
        self, original: Callable[..., None], path: Any = None, *words: Any, **named: Any
    ) -> None:
        original(self.resumed["path"] if self.resumed else path, *words, **named)

    def _hold_signals(self, original: Callable[[], None]) -> None:
        """Lightning's handler of SIGTERM ends the job with no checkpoint, so it must wait."""
        original()
        if self.ledger.takes_snapshots:
            self.host.hold_signals(self.ledger.schedule)
            signals.hold_handled()

    # The position in the data

    def _surroundings(self) -> Surroundings:
        loaders = self.trainer.fit_loop._combined_loader
        return Surroundings([] if loaders is None else loaders.flattened)

    def _note_first_iter(self, original: Callable[[], None]) -> None:
        """Lightning makes an iterator right after this, whenever it has asked for its loaders."""
        original()
        with self.guarded():
            self._before_iter = self._surroundings().state()

    def _begin_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        with self.guarded():
            if self.trainer.current_epoch > 0:
                self._before_iter = self._surroundings().state()
        original(fetcher)
        with self.guarded():
            is_arriving = self.resumed and not self._has_arrived
            self._has_arrived = True
            if is_arriving and self.resumed and self.resumed["step"] == self.trainer.global_step:
                self._arrive(fetcher, self.resumed["extras"])
            else:
                self._before_fetch = self._surroundings().state()

    def _arrive(self, fetcher: Any, extras: dict[str, Any]) -> None:
        trainer = self.trainer
        around = self._surroundings()
        loop = trainer.fit_loop
        done = loop.epoch_loop.batch_progress.current.completed
        # Lightning never rotates away the checkpoint that it was asked to resume from.
        trainer._checkpoint_connector._ckpt_path = self._arguments.get("ckpt_path")
        if self.ledger.is_resized:
            return
        restorer = objects.Restorer()
        is_stateful = bool(loop._combined_loader._state_dicts())
        if not done:
            around.restore(extras["now"], restorer)
            self._before_iter = around.state()
            iter(fetcher)
            self._before_fetch = around.state()
        else:
            self._before_iter = extras["before_iter"]
            self._before_fetch = extras["before_fetch"]
            if done < trainer.num_training_batches and not is_stateful:
                around.restore(self._before_iter, restorer)
                iter(fetcher)
                around.restore(self._before_fetch, restorer)
                self._skip(fetcher, done)
            around.restore(extras["now"], restorer)
            self._epoch_metrics = extras["epoch_metrics"]
        lightning_logs.restore_metrics(trainer, extras["metrics"])
        # Lightning saves at an epoch's end before it steps these schedules, and never catches up.
        schedules = trainer.lr_scheduler_configs
        if extras["is_epochs_end"] and not done and all(each.frequency == 1 for each in schedules):
            with replaced(loop.epoch_loop, _should_accumulate=bool):
                loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if self.resumed and self.resumed["is_ours"]:
            # Nothing is left to make up for, as there would be after a save inside a step.
            loop.restarting = False
            loop.epoch_loop.reset_restart_stage()

    def _skip(self, fetcher: Any, count: int) -> None:
        mode = fetcher.combined_loader._iterator
        if fetcher.length is not None and len(mode.iterators) == 1:
            mode.iterators[0] = positions.skip(mode.iterators[0], count, self.host.heartbeat)
            mode._idx += count
            fetcher.fetched += count
            return
        positions.skip(_Batches(fetcher), count, self.host.heartbeat)

    # Checkpoints

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Before a batch is fetched, the last one is done with, and so is any validation."""
        if self.has_stepped and not self.has_failed:
            with self.guarded():
                self._at_boundary(fetcher)
        fetched = fetcher.fetched
        original(fetcher)
        self.has_stepped = True
        if self.resumed and fetcher.fetched > fetched:
            self.trainer.fit_loop._restarting = False  # or this epoch's end would skip schedules
        if self._epoch_metrics:
            metrics = self._epoch_metrics
            self._epoch_metrics = {}
            with self.guarded():
                lightning_logs.add_epoch_metrics(self.trainer, metrics)

    def _at_boundary(self, fetcher: Any) -> None:
        trainer = self.trainer
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        if not done or done % trainer.accumulate_grad_batches or fetcher.done:
            return
        if self.ledger.is_due(trainer.fit_loop.epoch_loop.total_batch_idx + 1):
            is_sound = Trainables([trainer.lightning_module]).are_finite()
            self.ledger.snapshot(
                trainer.global_step, self._extras(), self._save_ours, is_sound=is_sound
            )

    def _extras(self) -> dict[str, Any]:
        epochs = self.trainer.fit_loop.epoch_progress.current
        return {
            "is_epochs_end": epochs.processed > epochs.completed,
            "now": self._surroundings().state(),
            "before_iter": self._before_iter,
            "before_fetch": self._before_fetch,
            "loggers": lightning_logs.runs_of(self.trainer),
            "metrics": lightning_logs.metrics_of(self.trainer),
            "epoch_metrics": lightning_logs.epoch_metrics_of(self.trainer),
        }

    def _last_files(self, path: str) -> list[str]:
        return [path] if self.trainer.is_global_zero else []

    def _save_own(
        self,
        original: Callable[..., None],
        filepath: Any,
        weights_only: Any = None,
        *words: Any,
        **named: Any,
    ) -> None:
        record = None
        is_local = "://" not in str(filepath)
        if self.has_stepped and is_local and not (weights_only or self.has_failed):
            with self.guarded():
                path = os.path.abspath(filepath)
                step = self.trainer.global_step
                record = self.ledger.begin_own(path, step, self._last_files(path), self._extras())
        original(filepath, weights_only or False, *words, **named)
        if record:
            with self.guarded():
                self.ledger.end_own(record)

    def _save_ours(self, folder: str) -> tuple[str, list[str]]:
        trainer = self.trainer
        path = f"{folder}/snapshot.ckpt"
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            checkpoint.pop(key, None)  # A resume reads neither, and they may need pickle.
        # A plug-in may write in the background, or upload.
        plugin = getattr(trainer.strategy, "_checkpoint_io", None)
        while getattr(plugin, "checkpoint_io", None):
            plugin = plugin.checkpoint_io  # type: ignore[union-attr]
        with replaced(trainer.strategy, _checkpoint_io=plugin):
            trainer.strategy.save_checkpoint(checkpoint, path)
        return path, self._last_files(path)


class _Batches:
    """Gives a fetcher's batches without calling `iter` on it, which would start the epoch anew."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return next(self._fetcher)
