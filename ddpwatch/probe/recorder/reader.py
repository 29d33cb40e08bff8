"""Turns the Flight Recorder's status and entries into progress and pending operations."""

from __future__ import annotations

import os
from time import monotonic, time_ns
from typing import Any, Dict, Iterable, Tuple

from .. import frames, torch_api
from ..hooks.graphs import Graphs
from . import entries, history
from .entries import Entry
from .groups import KnownGroups

MIN_QUIET_S = 0.2
REDUMP_AFTER_S = 10.0
CLOCK_STEP_S = 1.0
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

Key = Tuple[str, int]  # the recorder, and its number for the group, which is local to the process
Counters = Dict[Key, Tuple[int, int]]  # enqueued, completed


def spans(ranks: Iterable[int]) -> list[list[int]]:
    """Compresses ranks into [start, stop, step] ranges."""
    result: list[list[int]] = []
    for rank in ranks:
        last = result[-1] if result else None
        if last and last[1] - last[0] == 1 and rank > last[0]:
            last[1:] = [rank + 1, rank - last[0]]
        elif last and rank == last[1] - 1 + last[2]:
            last[1] = rank + 1
        else:
            result.append([rank, rank + 1, 1])
    return result


def counters(recorder: str, dump: dict[str, Any]) -> Counters:
    shift = torch_api.is_hooked(recorder)  # the hook numbers operations from 0, and the rest from 1
    return {
        (recorder, int(number)): (
            int(status["last_enqueued_collective"]) + shift,
            int(status["last_completed_collective"]) + shift,
        )
        for number, status in dump.get("pg_status", {}).items()
    }


def _uses_blocking_wait(found: Counters) -> bool:
    """Under blocking wait, the old NCCL backend counts nothing, and a dump queries freed events."""
    asked = any(os.environ.get(name, "").lower() in ("1", "true") for name in _BLOCKING_WAIT)
    return bool(found) and (asked or all(enqueued < 0 for enqueued, _ in found.values()))


class Recorder:
    """Reads this process's Flight Recorders. Call `poll` and `groups` under the probe's lock."""

    def __init__(self, graphs: Graphs | None = None) -> None:
        self.known = KnownGroups()
        self._graphs = graphs or Graphs()
        self.counters: Counters = {}
        self._changed: dict[Key, float] = {}
        self._seen_at: dict[Key, float] = {}
        self._worlds = 0
        self._world_began_ns = 0
        self._pending: dict[Key, bool] = {}  # per the last dump; valid while counters match it
        self._dumped: Counters | None = None
        self._dumped_at = self._next_dump = 0.0
        self._lists: dict[str, list[tuple[Key, dict[str, Any]]]] = {}  # by the group's name
        self._overwritten: list[Key] = []  # groups with no entry left in the ring buffer
        self._groups: dict[str, dict[str, Any]] = {}  # the last that there were, for `history`
        self._identified: object = None
        self._offset_s = time_ns() / 1e9 - monotonic()
        self._clock_was_set = False

    def begin_world(self) -> None:
        """A new world's groups take the old one's names, whose last entries may never retire."""
        self._worlds += 1
        self._world_began_ns = time_ns() if self._worlds > 1 else 0
        self._dumped = None

    def _check_clock(self) -> None:
        before = self._offset_s
        self._offset_s = time_ns() / 1e9 - monotonic()
        self._clock_was_set |= abs(self._offset_s - before) > CLOCK_STEP_S

    def _give_up(self, recorder: str, why: str) -> None:
        self.known.unread.setdefault(recorder, frames.text(why))
        self.counters = {key: pair for key, pair in self.counters.items() if key[0] != recorder}

    def poll(self, now: float) -> None:
        self._check_clock()
        self.known.refresh(now)
        for recorder in {*torch_api.recorders(), *self.known.recorders}:
            try:
                found = counters(recorder, torch_api.recording(recorder, False))
            except Exception as error:
                self._give_up(recorder, f"the recorder of {recorder!r} can't be read ({error!r})")
                continue
            if recorder == "nccl" and _uses_blocking_wait(found):
                if any(name in os.environ for name in _BLOCKING_WAIT):
                    self._give_up(recorder, "under TORCH_NCCL_BLOCKING_WAIT, NCCL tracks no wait")
                continue
            for key, pair in found.items():
                if self.counters.get(key) != pair:
                    self.counters[key] = pair
                    self._changed[key] = now
                self._seen_at.setdefault(key, now)
        self.known.refresh(now)  # again, for a group that was made while its counters were read
        if self.known.by_name and self.known.by_name != self._identified:
            self._identified = dict(self.known.by_name)
            self._groups = {n: self.identify(n, *each) for n, each in torch_api.groups().items()}

    def check_entries(self) -> None:
        """Checks that an untested torch has its entries where its counters are."""
        if self.counters and self._dump() and not self._lists:
            for recorder, _ in list(self.counters):
                self._give_up(recorder, f"the recorder of {recorder!r} shows no entries")

    @property
    def completed(self) -> int | None:
        return sum(max(done, 0) for _, done in self.counters.values()) if self.counters else None

    @property
    def latest(self) -> int | None:
        """Returns the number of the last collective in the group that moved last."""
        key = max(self.counters, key=self._changed.__getitem__, default=None)
        return None if key is None or self.counters[key][0] < 0 else self.counters[key][0]

    def unfinished(self) -> list[Key]:
        """Entries overrule counters, whose `completed` is only the op that finished last."""
        dumped = self._dumped or {}
        unchanged = {key for key, pair in self.counters.items() if dumped.get(key) == pair}
        exact = {key: live for key, live in self._pending.items() if key in unchanged}
        return [key for key, pair in self.counters.items() if exact.get(key, pair[0] != pair[1])]

    def waiting_s(self, now: float) -> float | None:
        return max((now - self._changed[key] for key in self.unfinished()), default=None)

    def groups(self, now: float, still_s: float) -> list[dict[str, Any]]:
        """Returns each group, once for each backend that it has used.

        `ops` is None where the operations are unknown.
        """
        # A dump holds the GIL, and on NCCL queries events, so it waits for the rank to stand still.
        settled = now - max(self._changed.values(), default=0.0) >= MIN_QUIET_S or still_s >= 1
        outdated = (
            self._dumped != self.counters
            or (self.unfinished() and now - self._dumped_at > REDUMP_AFTER_S)
            # Transfers and collectives share the counters, so a new one may leave them as they are.
            or MIN_QUIET_S <= still_s < now - self._dumped_at
        )
        if settled and outdated and now >= self._next_dump:
            self._dump()
        dumped = self._dumped or {}
        complete = dumped.keys() == self.counters.keys() and bool(dumped or self.known.recorders)
        overwritten = [self.counters[key] for key in self._overwritten if key in self.counters]
        result = []
        for name, (members, default) in torch_api.groups().items():
            shared = self.identify(name, members, default)
            lists = [pair for pair in self._lists.get(name, ()) if self._is_current(name, pair[0])]
            for key, listed in lists:
                valid = complete and dumped.get(key) == self.counters.get(key)
                passed_s = max(0.0, now - self._dumped_at)
                ops = [{**op, "age_s": op["age_s"] + passed_s} for op in listed["ops"]]
                result.append({**shared, **listed, "ops": ops if valid else None})
            if not lists:
                valid = complete and not any(key in self._overwritten for key in self.unfinished())
                highest = max((enqueued for enqueued, _ in overwritten), default=0)
                result.append({**shared, "ops": [] if valid else None, "overwritten": highest})
        return result

    def history(self) -> dict[str, Any] | None:
        """Says where the recent collectives were made. It holds the GIL for some 50 ms."""
        if self.known.unread or not self.counters:
            return None
        found = []
        with self._graphs.lock:  # as in `_read`
            for recorder in () if self._graphs.capturing else {name for name, _ in self.counters}:
                found += history.entries_of(recorder)
        current = [entry for entry in found if entry["time_created_ns"] >= self.world_began_ns]
        return history.describe(sorted(current, key=lambda e: e["time_created_ns"]), self._groups)

    def identify(self, name: str, members: list[int], default: bool) -> dict[str, Any]:
        info = self.known.by_name.get(name)
        return {
            "name": name,
            "default": default,
            "spans": spans(members),
            "store": info.store if info else "",
            "foreign": bool(info and info.foreign),
        }

    def is_reused(self, name: str) -> bool:
        """Says whether a destroyed group may have had this name."""
        info = self.known.by_name.get(name)
        return self._worlds > 1 or bool(info and info.reused)

    @property
    def world_began_ns(self) -> int:
        """Entries that were made before this time are of an earlier world."""
        return 0 if self._clock_was_set else self._world_began_ns

    def _is_current(self, name: str, key: Key) -> bool:
        """Returns False for the key of a destroyed group whose name was used again."""
        info = self.known.by_name.get(name)
        return info is None or self._seen_at[key] >= info.seen_at

    def _read(self, recorder: str) -> list[Entry] | None:
        if torch_api.is_hooked(recorder) or recorder == "gloo":
            return list(torch_api.recording(recorder, True).get("entries", ()))
        # This dump queries CUDA events, which would invalidate a capture on any thread.
        with self._graphs.lock:
            if self._graphs.capturing:
                return None
            found = torch_api.recording(recorder, True).get("entries", ())
        captured = self._graphs.was_captured
        return [e for e in found if e["retired"] or not captured(e["time_created_ns"])]

    def _dump(self) -> bool:
        began = monotonic()
        now_ns = time_ns()
        before = dict(self.counters)
        lists: dict[str, list[tuple[Key, dict[str, Any]]]] = {}
        pending: dict[Key, bool] = {}
        overwritten = []
        for recorder in {recorder for recorder, _ in before}:
            try:
                found = self._read(recorder)
                if found is None:
                    return False
                self._check_clock()
                wrapped = bool(found) and found[0].get("record_id", 0) > 0
                listed = {(recorder, entry["pg_id"]) for entry in found}
                own = [key for key in before if key[0] == recorder]
                overwritten += [key for key in own if wrapped and key not in listed]
                pending.update({key: False for key in own if key in listed or not wrapped})
                for name, key, group in self._summarise(recorder, found, wrapped, now_ns):
                    lists.setdefault(name, []).append((key, group))
                    live = any(map(entries.is_live, group["ops"]))
                    pending[key] = live and self._is_current(name, key)
            except Exception as error:
                self._give_up(recorder, f"the recorder of {recorder!r} can't be read ({error!r})")
        self._lists = lists
        self._pending = pending
        self._overwritten = overwritten
        self._dumped = before
        self._dumped_at = began
        self._next_dump = began + min(5.0, 50 * (monotonic() - began))
        return True

    def _summarise(
        self, recorder: str, found: list[Entry], wrapped: bool, now_ns: int
    ) -> Iterable[tuple[str, Key, dict[str, Any]]]:
        hooked = torch_api.is_hooked(recorder)
        retired = [entry for entry in found if entry["retired"]] if hooked else []
        if retired and all(map(entries.is_untracked, retired)):
            why = f"the backend {recorder!r} does not tell torch when an operation finishes"
            self.known.unread.setdefault(recorder, why)
        named: dict[str, dict[int, list[Entry]]] = {}
        began_ns = self.world_began_ns
        for entry in (entry for entry in found if entry["time_created_ns"] >= began_ns):
            by_number = named.setdefault(entry["process_group"][0], {})
            by_number.setdefault(entry["pg_id"], []).append(entry)
        for name, (members, _) in torch_api.groups().items():
            # A destroyed group's name is used again; the higher number is the later group.
            key = recorder, max(named.get(name, ()), default=-1)
            if key not in self.counters:
                continue
            own = named[name][key[1]]
            ops = entries.operations(own, members, now_ns)
            # Entries carry wall-clock times, so after a clock step a live op could seem stale.
            if self._clock_was_set:
                ops = [{**op, "age_s": monotonic() - self._changed[key]} for op in ops]
            kept, cut = entries.select(ops)
            reused = self.is_reused(name) or len(named[name]) > 1
            cut = cut or (wrapped and any(map(entries.is_live, ops[:1])))
            untracked = hooked and entries.is_untracked(own[-1])
            flags = {"reused": reused, "cut": cut, "untracked": untracked}
            yield name, key, {"backend": recorder, "ops": kept, **flags}
