"""How the ranks talk about snapshots: through the key-value store of their process group.

No collective is used. One of ours could pair up with one of the script's after the ranks have
fallen out of step, and it would need a device. The messages are JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import weakref
from datetime import timedelta
from time import monotonic, sleep
from typing import Any, Callable, Iterable, Iterator

from .. import torch_api
from .storage.parts import CHUNK_BYTES, RescueError

_PREFIX = "ddpwatch/snapshots"
_LONGEST_NAP_S = 0.05
_DEFAULT_TIMEOUT_S = 1800.0


class _OwnStore:
    """Stands in for the store in a process that has no peers."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self.set = self._values.__setitem__
        self.get = self._values.__getitem__

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def add(self, key: str, amount: int) -> int:
        self._values[key] = int(self._values.get(key, 0)) + amount
        return int(self._values[key])

    def compare_set(self, key: str, _expected: str, value: str) -> Any:
        return self._values.setdefault(key, value)

    def delete_key(self, key: str) -> None:
        self._values.pop(key, None)


def world_size() -> int:
    return torch_api.rank_and_size()[1] if torch_api.default_group() is not None else 1


class Peers:
    """The ranks of one call of `resumable` or `resume`. They must all call `meet` first."""

    def __init__(self, patience_s: float | None = None) -> None:
        """A rank waits for the others as long as a collective would, or else for `patience_s`."""
        self.rank, self.size = torch_api.rank_and_size() if world_size() > 1 else (0, 1)
        self._own = _OwnStore()
        self._group = weakref.ref(torch_api.default_group()) if self.size > 1 else None
        self._in_background = patience_s is not None
        self._timeout_s = patience_s or torch_api.group_timeout(None) or _DEFAULT_TIMEOUT_S
        self.session = os.urandom(4).hex()
        self._decisions = 0

    @property
    def _store(self) -> Any:
        """It is looked up each time, since a store that we held would keep its port."""
        if self._group is None:
            return self._own
        if (store := torch_api.group_store(self._group())) is None:
            raise RescueError("the process group has been destroyed")
        return store

    def meet(self) -> None:
        """Agrees on a new session. A store may still hold the keys of an attempt that has died."""
        if self.rank:
            token = self.session
            self._store.set(f"{_PREFIX}/hello/{self.rank}", token)
            self._wait(f"{_PREFIX}/welcome/{token}")
            self.session = self._store.get(f"{_PREFIX}/welcome/{token}").decode()
            self._store.set(self._key(f"met/{self.rank}"), "")
            return

        def has_met(rank: int) -> bool:
            if self._store.check([hello := f"{_PREFIX}/hello/{rank}"]):
                self._store.set(
                    f"{_PREFIX}/welcome/{self._store.get(hello).decode()}", self.session
                )
            return self.has(f"met/{rank}")

        missing = list(range(1, self.size))
        for _ in self._naps():
            if not (missing := [rank for rank in missing if not has_met(rank)]):
                return

    def _naps(self) -> Iterator[None]:
        began = monotonic()
        while (waited_s := monotonic() - began) < self._timeout_s:
            yield
            sleep(min(_LONGEST_NAP_S, 0.001 + waited_s / 10))
        raise RescueError("some ranks did not get this far; every rank must make the same calls")

    def _wait(self, key: str) -> None:
        if self._in_background:  # a blocking wait would keep the script from using the store
            next(None for _ in self._naps() if self._store.check([key]))
        elif not self._store.check([key]):
            self._store.wait([key], timedelta(seconds=self._timeout_s))

    def _key(self, name: str) -> str:
        return f"{_PREFIX}/{self.session}/{name}"

    def has(self, name: str) -> bool:
        return bool(self._store.check([self._key(name)]))

    def get(self, name: str) -> Any:
        self._wait(self._key(name))
        return json.loads(self._store.get(self._key(name)))

    def put(self, name: str, value: object) -> None:
        self._store.set(self._key(name), json.dumps(value))

    def first(self, name: str, value: object) -> Any:
        """Returns the value of whichever rank came first."""
        return json.loads(self._store.compare_set(self._key(name), "", json.dumps(value)))

    def add(self, name: str, amount: int) -> int:
        return int(self._store.add(self._key(name), amount))

    def put_bytes(self, name: str, data: bytes) -> None:
        self._store.set(self._key(name), data)

    def get_bytes(self, name: str) -> bytes:
        self._wait(self._key(name))
        return bytes(self._store.get(self._key(name)))

    def forget(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(RuntimeError):  # not every kind of store can
                self._store.delete_key(self._key(name))

    def decide(self, own: object, choose: Callable[[list[Any]], object]) -> Any:
        """Every rank gives a value, and gets what rank 0's `choose` makes of them all."""
        self._decisions += 1
        name = f"decision/{self._decisions}"
        self.put(f"{name}/{self.rank}", own)
        if not self.rank:
            names = [f"{name}/{rank}" for rank in range(self.size)]
            self.put(name, choose([self.get(each) for each in names]))
            self.forget(*names)
        return self.get(name)

    def send(self, name: str, chunks: Iterable[bytes], receivers: int) -> None:
        """Passes a file on, a chunk at a time, so that the store never holds much of it."""
        for number, chunk in enumerate(chunks):
            self.put_bytes(f"{name}/{number}", chunk)
            self.get(f"{name}/{number}/taken/{receivers}")
            self.forget(f"{name}/{number}")

    def receive(self, name: str, size: int) -> Iterator[bytes]:
        for number in range(-(-size // CHUNK_BYTES)):
            chunk = self.get_bytes(f"{name}/{number}")
            self.put(f"{name}/{number}/taken/{self.add(f'{name}/{number}/count', 1)}", True)
            yield chunk
