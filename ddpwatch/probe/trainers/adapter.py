"""What the adapters have in common: when they act, and how they step aside."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterator

from .. import interruptions
from ..snapshots.storage.parts import RescueError
from .ledger import Ledger, Record

if TYPE_CHECKING:
    from ..snapshots.recovery import Recovery

_MISSING = object()
_MAY_PASS = re.compile(r"gloo|nccl|cuda|connection|timed? ?out|memory|Dist\w*Error", re.I)


class BaseAdapter:
    """One call of a trainer's `train` or `fit`. An error of its own never reaches the script."""

    KNOWN: tuple[tuple[int, ...], tuple[int, ...]]  # from this version, and up to before that one

    def __init__(self, recovery: Recovery, library: str, trainer: Any) -> None:
        self._recovery = recovery
        self.host = recovery.host
        self.library = library
        self.trainer = trainer
        self.ledger = Ledger(recovery.host)
        self.resumed: Record | None = None
        self.has_stepped = self.has_failed = False
        self._undo = contextlib.ExitStack()

    def applies(self, arguments: dict[str, Any]) -> bool:
        """Returns False for a call that is no training run of its own, such as a trial."""
        raise NotImplementedError

    def install(self, arguments: dict[str, Any]) -> None:
        """Hooks the trainer. It may change the arguments."""
        raise NotImplementedError

    def has_finished(self) -> bool:
        """Says whether training that returned has run to its end, and was not told to stop."""
        raise NotImplementedError

    def run(
        self, original: Callable[..., Any], words: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        try:
            bound = inspect.signature(original).bind(self.trainer, *words, **named)
            is_adapted = self._is_wanted() and self.applies(bound.arguments)
        except Exception:
            is_adapted = False
        if not is_adapted:
            with self._recovery.under_trainer(None):
                return original(self.trainer, *words, **named)
        with self._recovery.under_trainer(self.ledger), self._undo:
            with self.guarded():
                self.install(bound.arguments)
            try:
                result = original(*bound.args, **bound.kwargs)
            except Exception as error:
                # Any other error before the first step shows that the script can't resume this way.
                may_pass = isinstance(error, (OSError, RescueError)) or _MAY_PASS.search(
                    repr(error)
                )
                if self.resumed and not self.has_stepped and not may_pass:
                    self.ledger.mark_unusable(repr(error)[:300])
                raise
            with self.guarded():
                if self.ledger.job and self.has_finished():
                    self.ledger.job.mark_finished()
            return result

    def _is_wanted(self) -> bool:
        settings = self.host.settings
        restarts = (
            settings.get("restarts") or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        )
        if not settings.get("trainers") or not (restarts or settings.get("unchanged")):
            return False
        version = str(getattr(sys.modules.get(self.library), "__version__", ""))
        oldest, unknown = self.KNOWN
        if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < unknown:
            return True
        known = f"{'.'.join(map(str, oldest))} to {unknown[0] - 1}.x"
        self.warn(f"ddpwatch knows {self.library} {known}, and this is {version}")
        return False

    def warn(self, reason: str) -> None:
        self.host.note("skipped", "", None, f"{reason}, so the script is left as it is")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A rescue that is damaged does stop the job, as it does under `resumable`."""
        try:
            yield
        except RescueError as error:
            self.host.note("failed", self.host.places.disk, None, str(error))
            raise
        except Exception as error:
            interruptions.pass_on(error)
            if not self.has_failed:
                self.has_failed = True
                self.warn(f"the adapter for {self.library} has failed ({error!r})")
                self.ledger.schedule.refuse_quietly()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute until the call ends."""
        self._undo.enter_context(replaced(owner, **{name: value}))

    def around(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """Replaces one object's method with `hook(method, *arguments)` until the call ends."""
        method = getattr(owner, name)
        self.replace(owner, name, lambda *words, **named: hook(method, *words, **named))

    def set_variable(self, name: str, value: str) -> None:
        os.environ[name] = value
        self._undo.callback(os.environ.pop, name, None)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name, _MISSING) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                vars(owner).pop(name, None)
            else:
                setattr(owner, name, value)
