"""GPU graphs: a replay is progress, and no recorder may query an event during a capture."""

from __future__ import annotations

import collections
import functools
from _thread import allocate_lock
from time import time_ns
from typing import Any, Callable

from .. import torch_api


class Graphs:
    """Wraps a graph's methods, since torch's own hooks fire only once a capture is live.

    The wrappers run on the script's threads; no capture begins while the recorder holds `lock`.
    """

    def __init__(self) -> None:
        self.lock = allocate_lock()
        self.has_replayed = False
        self._began_ns: dict[int, int] = {}  # by the graph's id
        self._captures: collections.deque[tuple[int, int]] = collections.deque(maxlen=256)

    @property
    def capturing(self) -> bool:
        return bool(self._began_ns)

    @property
    def captures(self) -> list[tuple[int, int]]:
        """Returns when the latest captures began and ended, in nanoseconds."""
        return list(self._captures)

    def was_captured(self, created_ns: int) -> bool:
        return any(began <= created_ns <= ended for began, ended in self.captures)

    def install(
        self,
        module: str,
        name: str,
        replayed: Callable[[], None],
        before_capture: Callable[[], None],
    ) -> bool:
        """Returns False if torch has not yet defined that class."""
        graph_class = torch_api.graph_class(module, name)
        if graph_class is None:
            return torch_api.is_fully_imported()  # an older torch has no such class
        begin = graph_class.capture_begin
        end = graph_class.capture_end
        launch = graph_class.replay

        def capture_begin(graph: object, *args: Any, **kwargs: Any) -> Any:
            with self.lock:
                self._began_ns[id(graph)] = time_ns()
                before_capture()
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                self._ended(graph)
                raise

        def capture_end(graph: object, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                self._ended(graph)

        def replay(graph: object, *args: Any, **kwargs: Any) -> Any:
            result = launch(graph, *args, **kwargs)
            self.has_replayed = True
            replayed()
            return result

        for wrapper, method in ((capture_begin, begin), (capture_end, end), (replay, launch)):
            torch_api.hide_from_dynamo(wrapper)
            setattr(graph_class, wrapper.__name__, functools.wraps(method)(wrapper))
        return True

    def _ended(self, graph: object) -> None:
        if began_ns := self._began_ns.get(id(graph)):
            self._captures.append((began_ns, time_ns()))
            del self._began_ns[id(graph)]
