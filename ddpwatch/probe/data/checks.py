"""The hooks of the checks on the data, and what they have found."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from .. import frames, interruptions, torch_api
from ..process import ProbedProcess
from ..stacks import variables
from .batches import BatchSampler
from .order import EpochOrder

_DDP = "torch.nn.parallel.distributed", "DistributedDataParallel", "_post_forward"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState", "_post_forward"
_LOADER = "torch.utils.data.dataloader", "_BaseDataLoaderIter", "_next_index"


class DataChecks:
    """The hooks run on the script's threads and never raise. After an error, the checks stop."""

    def __init__(self, is_on: Callable[[], bool], may_read: Callable[[Any], bool]) -> None:
        self._is_on = is_on
        self._may_read = may_read

    def begin(self, process: ProbedProcess) -> None:
        """Starts afresh, as a forked child must."""
        self._process = process
        self._has_failed = False
        self._batches = BatchSampler(process.progress, self._may_read)
        self._order = EpochOrder(process.progress, self._may_read)

    def hook_ddp(self) -> bool:
        return _note_results(*_DDP, self._after_ddp)

    def hook_fsdp(self) -> bool:
        return _note_results(*_FSDP, self._after_fsdp)

    def hook_loaders(self) -> bool:
        return _note_results(*_LOADER, self._after_index)

    def _wants_batch(self) -> bool:
        return self._process.progress.eager_steps >= self._batches.due and self._is_on()

    def _after_ddp(self, output: Any, wrapper: Any, *_: Any) -> None:
        if self._wants_batch():
            self._contained(lambda: self._sample_ddp(wrapper, output))

    def _sample_ddp(self, wrapper: Any, output: Any) -> None:
        for frame in frames.walk(sys._getframe()):
            if frame.f_code.co_name == "forward" and frame.f_globals["__name__"] == _DDP[0]:
                given = variables.of(frame)
                inputs = given.get("inputs"), given.get("kwargs")
                self._batches.sample(wrapper.module, wrapper.process_group, inputs, output)
                return

    def _after_fsdp(self, output: Any, state: Any, *_: Any) -> None:
        if self._wants_batch() and state._is_root:
            self._contained(lambda: self._sample_fsdp(state, output))

    def _sample_fsdp(self, state: Any, output: Any) -> None:
        """Only the module's caller has the keyword arguments."""
        calls = (f for f in frames.walk(sys._getframe()) if f.f_code.co_name == "_call_impl")
        given = next(map(variables.of, calls), {})
        if given and (group := torch_api.shard_group(state)) is not None:
            inputs = given.get("args"), given.get("kwargs")
            self._batches.sample(given["self"], group, inputs, output)

    def _after_index(self, indices: Any, iterator: Any) -> None:
        if not self._has_failed and self._is_on():
            try:
                self._order.note(iterator, indices)
            except Exception as error:
                self._give_up(error)

    def _contained(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        interruptions.pass_on(error)
        self._has_failed = True
        self._batches.due = float("inf")
        self._process.error = frames.text(f"the data is no longer checked: {error!r}")

    def describe(self) -> dict[str, Any]:
        return {"batches": self._batches.describe(), "repeated": self._order.found}


def _note_results(module: str, owner: str, name: str, note: Callable[..., None]) -> bool:
    """Calls `note` with each result of a method, and its arguments. False if it is not defined."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(owner)
    if kind is None or name not in vars(kind) or not torch_api.can_hide():
        return False
    method = vars(kind)[name]
    hidden = torch_api.untraced(note)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        hidden(result, *arguments)
        return result

    torch_api.hide_from_dynamo(wrapper)
    setattr(kind, name, functools.wraps(method, updated=())(wrapper))
    return True
