"""Carries DDP's order of gradients across a resume, so that it gives the same bits.

After its first step, DDP lays its buckets out in the order in which the gradients came. Among three
ranks or more, that layout decides the order of each sum, and so how it is rounded. Without this,
the first step after a resume would use the initial layout.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable

from .. import torch_api
from .models import Survey, torch

MIN_RANKS, OLDEST_TESTED = 3, (2, 13)
MAX_PARAMETERS = 8000  # a zip file's comment holds 64 KiB
MAX_TRIES = 10  # in some modes DDP never changes the order
_SPECIAL_MODES = (
    "_lazy_init_ran",  # it has run a forward pass
    "static_graph",
    "find_unused_parameters",
    "mixed_precision",
    "_comm_hooks",
    "_use_python_reducer",
    "_delay_all_reduce_params",
)


def _is_new_and_plain(ddp: Any) -> bool:
    """No GPU has run `_replay`, so it is kept to the CPU."""
    return (
        OLDEST_TESTED <= torch_api.release() <= torch_api.NEWEST_TESTED
        and not any(getattr(ddp, name, True) for name in _SPECIAL_MODES)
        and all(p.device.type == "cpu" and p.grad is None for p in ddp.parameters())
        and not any(getattr(module, "sparse", False) is True for module in ddp.modules())
    )


def _replay(ddp: Any, order: list[int]) -> None:
    """A backward pass that runs only DDP's own hooks, which average zeros and note the order."""

    def mark_ready(_gradient: object) -> None:
        for index in order:
            ddp.reducer._autograd_hook(index)

    with torch().enable_grad():
        leaf = torch().zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(mark_ready)
        ddp.reducer.prepare_for_backward([])
        leaf.backward()
    for parameter in ddp.parameters():
        parameter.grad = None


class BucketOrder:
    """For a script with one DDP, of at least MIN_RANKS ranks. Otherwise it does nothing."""

    def __init__(self, survey: Survey, world: int) -> None:
        kind = torch().nn.parallel.DistributedDataParallel
        found = [m for m in survey.modules if isinstance(m, kind) and "reducer" in vars(m)]
        self._matters = world >= MIN_RANKS
        self._ddp = weakref.ref(found[0]) if self._matters and len(found) == 1 else lambda: None
        self._order: list[int] = []
        self._tries_left = MAX_TRIES

    def learn(self) -> None:
        """On the training thread, after a step. DDP tells the order from its third forward pass on.

        Asking takes DDP's lock, which a backward pass holds while it waits for its peers. So a
        rescue can't ask, and neither can a step that is taken inside a backward pass.
        """
        if not self._tries_left or (ddp := self._ddp()) is None:
            return
        self._tries_left -= 1
        with contextlib.suppress(Exception):  # no rescue may fail for want of this
            if torch()._C._current_graph_task_id() == -1:
                buckets = ddp._get_ddp_logging_data()["rebuilt_per_bucket_param_indices"]
                order = [int(index) for index in buckets.replace(",", " ").split()]
                if 0 < len(order) <= MAX_PARAMETERS:
                    self._order, self._tries_left = order, 0

    def read(self) -> list[int]:
        """The parameters' indices, or none if they are not known yet."""
        return self._order

    def restore(self, own: object, maxima: Callable[..., list[int]]) -> None:
        """Every rank must call it. `own` is the order in this node's rescue, if it has one."""
        if not self._matters:
            return
        ddp = self._ddp()
        count = len(ddp.reducer.get_backward_stats()) if ddp and _is_new_and_plain(ddp) else 0
        most, least = maxima(count, -count)
        if not count or most != -least:
            return
        every = list(range(count))
        usable = isinstance(own, list) and len(own) == count and all(i in range(count) for i in own)
        order = maxima(*(own if isinstance(own, list) and usable else [0] * count))
        if sorted(order) == every:
            _replay(ddp, order)
            self._order = order
