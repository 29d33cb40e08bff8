"""Keeps a Lightning job's history in one piece: its loggers' runs, and its running metrics."""

from __future__ import annotations

import csv
import os
from typing import Any

from ..snapshots.state import objects
from ..snapshots.state.models import is_a, torch


def runs_of(trainer: Any) -> list[Any]:
    """Names each logger's run, and has it write out what it has logged so far."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    runs = []
    for logger in trainer.loggers:
        run = None
        if is_a(logger, "TensorBoardLogger") or is_a(logger, "CSVLogger"):
            run = logger._version
            if (writer := logger._experiment) is not None:
                writer.flush() if is_a(logger, "TensorBoardLogger") else writer.save()
        elif is_a(logger, "WandbLogger") and logger._experiment is not None:
            run = logger._experiment.id
        elif is_a(logger, "MLFlowLogger"):
            run = logger._run_id
        runs.append([type(logger).__name__, run if type(run) in (int, str) else None, step])
    return runs


def continue_runs(trainer: Any, runs: list[Any]) -> None:
    """Has each logger go on in its earlier run, unless the script has chosen a run itself."""
    for logger, (kind, run, step) in zip(trainer.loggers, runs):
        if run is None or kind != type(logger).__name__:
            continue
        if is_a(logger, "MLFlowLogger"):
            logger._run_id = logger._run_id or run
        elif logger._experiment is not None:
            continue
        elif is_a(logger, "WandbLogger"):
            if not logger._wandb_init.get("id") and "WANDB_RUN_ID" not in os.environ:
                logger._id = logger._wandb_init["id"] = run
        elif logger._version is None:
            logger._version = run
            if is_a(logger, "TensorBoardLogger"):
                logger._kwargs.setdefault("purge_step", step)  # drops what is logged again
            elif trainer.is_global_zero:
                _keep_rows(logger, step)


def _keep_rows(logger: Any, step: int) -> None:
    """A CSVLogger deletes the file that it finds, so it is given the earlier rows to write."""
    path = os.path.join(logger.log_dir, "metrics.csv")
    if os.path.isfile(path):
        with open(os.open(path, os.O_RDONLY), newline="") as file:
            rows = [row for row in csv.DictReader(file) if int(row["step"] or step) < step]
        logger.experiment.metrics.extend(rows)
        logger.experiment.save()


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if "_update_count" in vars(module)}


def metrics_of(trainer: Any) -> dict[str, Any]:
    """Copies the values that callbacks monitor, and the state of each torchmetrics metric."""
    monitored = {k: v for k, v in trainer.callback_metrics.items() if torch().is_tensor(v)}
    states = {
        name: {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
        for name, metric in _torchmetrics(trainer).items()
    }
    return {"monitored": objects.copied(monitored), "states": objects.copied(states)}


def restore_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    trainer.callback_metrics.update(saved["monitored"])
    for name, metric in _torchmetrics(trainer).items():
        for key, value in objects.copied(saved["states"].get(name, {})).items():
            setattr(metric, key, value)


def _running(trainer: Any) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    return {k: m for k, m in results.items() if m.is_tensor and m.meta.on_epoch and not m.has_reset}


def epoch_metrics_of(trainer: Any) -> dict[str, Any]:
    """Copies the sums behind `self.log(..., on_epoch=True)`."""
    return {
        key: objects.copied([metric.value, getattr(metric, "cumulated_batch_size", None)])
        for key, metric in _running(trainer).items()
    }


def add_epoch_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    """Call it after the first step, which makes the metrics anew."""
    for key, metric in _running(trainer).items():
        if key not in saved:
            continue
        value, count = saved[key]
        if metric.meta.is_max_reduction or metric.meta.is_min_reduction:
            metric.value = metric.meta.reduce_fx(metric.value, value)
            continue
        metric.value = metric.value + value
        if count is not None:
            metric.cumulated_batch_size = metric.cumulated_batch_size + count
