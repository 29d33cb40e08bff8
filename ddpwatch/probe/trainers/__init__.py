"""Recovery under Hugging Face's Trainer and Lightning, with their own writers and their own resume.

This file only notices that one of them is imported. The adapters are loaded when training begins.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from types import ModuleType
from typing import Any, Callable

# For each module that defines a Trainer: the method to wrap, and its adapter.
ADAPTERS = {
    "transformers.trainer": ("train", "huggingface.TrainerAdapter"),
    "lightning.pytorch.trainer.trainer": ("_run", "lightning.LightningAdapter"),
    "pytorch_lightning.trainer.trainer": ("_run", "lightning.LightningAdapter"),
}


def wrap(module: ModuleType, recovery: Callable[[], Any]) -> None:
    """`recovery` returns the process's Recovery."""
    name, place = ADAPTERS[module.__name__]
    file, _, kind = place.partition(".")
    trainer = vars(module).get("Trainer")
    original = getattr(trainer, "__dict__", {}).get(name)
    if original is None:
        return
    library = module.__name__.partition(".")[0]

    @functools.wraps(original)
    def adapted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        adapter = getattr(importlib.import_module(f"{__name__}.{file}"), kind)
        return adapter(recovery(), library, self).run(original, arguments, keywords)

    setattr(trainer, name, adapted)


def find_spec(name: str, finder: object, recovery: Callable[[], Any]) -> Any:
    """Returns the module's real spec, with a loader that wraps its Trainer once that is defined."""
    others = (each for each in sys.meta_path if each is not finder and hasattr(each, "find_spec"))
    path = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None)
    spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
    if spec is None or not hasattr(spec.loader, "exec_module"):
        return spec
    execute = spec.loader.exec_module

    def execute_and_wrap(module: ModuleType) -> None:
        vars(spec.loader).pop("exec_module", None)
        execute(module)
        if module.__name__ == name:
            wrap(module, recovery)

    with contextlib.suppress(AttributeError):
        spec.loader.exec_module = execute_and_wrap
    return spec
