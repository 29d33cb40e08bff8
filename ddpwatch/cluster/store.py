"""A connection to a TCPStore that never blocks its owner, and mends itself."""

import select
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from ddpwatch.model.nodes import NodeConfig

BLANK = b"-"
CONNECT_S = 3.0
RETRY_S = 0.25
ADMISSION_POLL_S = 0.05
STUCK_S = 10.0
MAX_THREADS = 4
LONGEST_TICK_S = 1.5  # a longer gap between calls is our own suspension, not the store's silence


class _Abandoned(Exception):
    """Ends a thread that was stuck and has been replaced."""


class Store:
    """A TCPStore whose reads never block: a key that does not exist reads as BLANK."""

    def __init__(self, store: Any, is_current: Callable[[], bool]) -> None:
        self._store = store
        self._is_current = is_current
        self._made: set[str] = set()

    def _call(self, name: str, *arguments: object) -> Any:
        result = getattr(self._store, name)(*arguments)
        if not self._is_current():
            raise _Abandoned  # what it has just learnt may be long out of date
        return result

    def write(self, values: Mapping[str, bytes]) -> None:
        self._call("multi_set", list(values), list(values.values()))

    def read(self, keys: Sequence[str]) -> list[bytes]:
        for key in set(keys) - self._made:
            self.swap(key, b"", BLANK)
            self._made.add(key)
        return list(self._call("multi_get", list(keys))) if keys else []

    def swap(self, key: str, expected: bytes, wanted: bytes) -> bytes:
        """Returns what the key holds afterwards."""
        return bytes(self._call("compare_set", key, expected, wanted))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", key, amount))

    def delete(self, key: str) -> None:
        self._made.discard(key)
        self._call("delete_key", key)


class StoreConnection:
    """Reconnects by itself. The loop calls `check` every tick, and reads `silent_s`."""

    def __init__(self, config: NodeConfig, sync: Callable[[Store], float | None]) -> None:
        """`sync` runs again and again on the connection's thread, and returns how long to wait.

        It returns None for a round that does not count, since this node has yet to be admitted.
        """
        self._config = config
        self._sync = sync
        self._server: Any = None
        self._wake = threading.Event()
        self._threads: list[threading.Thread] = []
        self._closed = self._ready = False
        self._checked_at = time.monotonic()
        self._rounds_seen = 0
        self._stuck_s = 0.0
        self.rounds = 0
        self.store_restarts = 0  # how often the server has been seen to go
        self.silent_s = 0.0
        self.error: str | None = None

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def check(self) -> None:
        """Count the silence, and replace a thread that is stuck: torch's client has no deadline."""
        now = time.monotonic()
        passed_s = min(now - self._checked_at, LONGEST_TICK_S)
        self._checked_at = now
        if self.rounds != self._rounds_seen or not self._ready:
            self._rounds_seen = self.rounds
            self.silent_s = 0.0
            self._stuck_s = 0.0
            return
        self.silent_s += passed_s
        self._stuck_s += passed_s
        if self._stuck_s >= STUCK_S:
            self._stuck_s = 0.0
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if 0 < len(self._threads) < MAX_THREADS:
                self.start()

    def start(self) -> None:
        self._current = threading.Thread(target=self._run, name="ddpwatch-store", daemon=True)
        self._threads.append(self._current)
        self._current.start()

    def _is_current(self) -> bool:
        return not self._closed and threading.current_thread() is self._current

    def _run(self) -> None:
        try:
            from torch.distributed import TCPStore
        except Exception as error:
            self.error = _first_line(error)
            self.silent_s = float("inf")
            return
        finally:
            self._ready = True
        while self._is_current():
            try:
                self._serve(TCPStore)
                self._connect_and_sync(TCPStore)
            except _Abandoned:
                return
            except Exception as error:
                self.error = _first_line(error)
                time.sleep(RETRY_S)

    def _serve(self, kind: Any) -> None:
        """Starts the store, unless another job's ddpwatch still serves one at the same --store."""
        if self._config.starts_store and self._server is None:
            with socket.socket() as trial:
                if trial.connect_ex(("localhost", self._config.port)) == 0:
                    return
            self._server = kind(
                "localhost", self._config.port, is_master=True, wait_for_workers=False
            )

    def _connect_and_sync(self, kind: Any) -> None:
        host = "localhost" if self._config.starts_store else self._config.host
        port = self._config.port
        # torch prints a native stack for each failure, so an idle socket of ours finds out first.
        closed = select.poll()
        try:
            monitor_socket = socket.create_connection((host, port), CONNECT_S)
        except OSError:
            self.store_restarts += self.rounds > 0
            raise
        with monitor_socket:
            closed.register(monitor_socket, select.POLLIN)
            try:
                client = kind(
                    host, port, timeout=timedelta(seconds=STUCK_S), wait_for_workers=False
                )
                self._run_rounds(Store(client, self._is_current), lambda: bool(closed.poll(0)))
            finally:
                self.store_restarts += bool(closed.poll(0))

    def _run_rounds(self, store: Store, is_closed: Callable[[], bool]) -> None:
        while self._is_current():
            if is_closed():
                raise ConnectionError("it has closed the connection")
            self._wake.clear()
            rest_s = self._sync(store)
            self.rounds += rest_s is not None
            self._wake.wait(ADMISSION_POLL_S if rest_s is None else rest_s)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
