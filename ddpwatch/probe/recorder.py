"""Turns the Flight Recorder's status and entries into progress and pending operations."""

from __future__ import annotations

import math
import re
from time import monotonic, time_ns
from typing import Any, Dict, Iterable, Tuple

from . import torch_api

KEPT_FINISHED, KEPT_PENDING = 16, 32
SETTLE_S = 0.2
CLOCK_STEP_S = 1.0
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

Key = Tuple[str, int]  # the recorder, and its number for the group, which is local to the process
Counters = Dict[Key, Tuple[int, int]]  # enqueued, completed


def spans(ranks: Iterable[int]) -> list[list[int]]:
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
    return {
        (recorder, int(number)): (
            int(status["last_enqueued_collective"]),
            int(status["last_completed_collective"]),
        )
        for number, status in dump.get("pg_status", {}).items()
    }


def operations(
    entries: list[dict[str, Any]], members: list[int], now_ns: int
) -> list[dict[str, Any]]:
    """One group's entries as ops, oldest first: the last finished ones and the first pending."""
    ops = []
    batch = None
    for entry in reversed(entries):
        name = entry["profiling_name"].partition(":")[2]
        done = entry["retired"] or entry["state"] == "completed"
        numbers = entry["collective_seq_id"], entry["p2p_seq_id"]
        # The parts of a batch never retire: the "coalesced" entry after them does so for all.
        if name == "coalesced":
            batch = numbers, done
        elif batch and batch[0] == numbers:
            done = done or batch[1]
            if not entry["is_p2p"]:
                continue
        if name == "coalesced" and entry["is_p2p"]:
            continue
        transfer = _TRANSFER.match(name)
        peer = int(transfer[2]) if transfer else len(members)
        ops.append(
            {
                "seq": numbers[0],
                "name": transfer[1] if transfer else name,
                "done": done,
                "numel": sum(math.prod(size) for size in entry["input_sizes"]),
                "dtype": next(iter(entry.get("input_dtypes", ())), None),
                "p2p": entry["is_p2p"],
                "peer": members[peer] if peer < len(members) else None,
                "started": entry["state"] == "started",
                "age_s": max(0.0, (now_ns - entry["time_created_ns"]) / 1e9),
                "timeout_s": entry["timeout_ms"] / 1000 if entry.get("timeout_ms") else None,
            }
        )
    ops.reverse()
    pending = [i for i, op in enumerate(ops) if not op["done"]]
    finished = [i for i, op in enumerate(ops) if op["done"]]
    latest = [i for i, op in enumerate(ops) if not op["p2p"]][-1:]
    return [ops[i] for i in sorted({*finished[-KEPT_FINISHED:], *pending[:KEPT_PENDING], *latest})]


class Recorder:
    def __init__(self) -> None:
        self.counters: Counters = {}
        self._changed: dict[Key, float] = {}
        self._idle: Counters = {}  # counters that differ, though entries showed nothing pending
        self._dumped: Counters | None = None
        self._dumped_at = self._next_dump = 0.0
        self._groups: dict[str, tuple[list[Key], dict[str, Any]]] = {}
        self._offset_s, self._clock_was_set = time_ns() / 1e9 - monotonic(), False

    def _mind_clock(self) -> None:
        before, self._offset_s = self._offset_s, time_ns() / 1e9 - monotonic()
        self._clock_was_set |= abs(self._offset_s - before) > CLOCK_STEP_S

    def poll(self, now: float) -> None:
        self._mind_clock()
        for recorder in torch_api.recorders():
            for key, value in counters(recorder, torch_api.recording(recorder, False)).items():
                if self.counters.get(key) != value:
                    self.counters[key], self._changed[key] = value, now

    @property
    def completed(self) -> int | None:
        return sum(max(done, 0) for _, done in self.counters.values()) if self.counters else None

    @property
    def latest(self) -> int | None:
        """The number of the last collective that was issued in the group that moved last."""
        key = max(self._changed, key=self._changed.__getitem__, default=None)
        return None if key is None or self.counters[key][0] < 0 else self.counters[key][0]

    def unfinished(self) -> list[Key]:
        return [k for k, v in self.counters.items() if v[0] != v[1] and self._idle.get(k) != v]

    def waiting_s(self, now: float) -> float | None:
        return max((now - self._changed[key] for key in self.unfinished()), default=None)

    def groups(self, now: float, still_s: float) -> list[dict[str, Any]]:
        """Each group with its ops; `ops` is None where they are unknown or out of date."""
        # A dump holds the GIL, and on NCCL queries events, so it waits for the rank to stand still.
        settled = now - max(self._changed.values(), default=0.0) >= SETTLE_S or still_s >= 1
        outdated = self._dumped != self.counters or (
            self.unfinished() and now - self._dumped_at > 10
        )
        if settled and outdated and now >= self._next_dump:
            self._dump()
        dumped = self._dumped or {}
        complete = bool(dumped) and dumped.keys() == self.counters.keys()
        result = []
        for name, (members, default) in torch_api.groups().items():
            keys, group = self._groups.get(name, ([], {"ops": []}))
            valid = complete and all(dumped[key] == self.counters[key] for key in keys)
            ops = [
                {**op, "age_s": op["age_s"] + max(0.0, now - self._dumped_at)}
                for op in group["ops"]
            ]
            result.append(
                {
                    **group,
                    "name": name,
                    "default": default,
                    "spans": spans(members),
                    "ops": ops if valid else None,
                }
            )
        return result

    def _dump(self) -> None:
        began, now_ns = monotonic(), time_ns()
        before = dict(self.counters)
        named: dict[str, dict[Key, list[dict[str, Any]]]] = {}
        for recorder in {recorder for recorder, _ in before}:
            for entry in torch_api.recording(recorder, True).get("entries", ()):
                by_key = named.setdefault(entry["process_group"][0], {})
                by_key.setdefault((recorder, entry["pg_id"]), []).append(entry)
        self._mind_clock()
        self._groups = {}
        members = torch_api.groups()
        for name, by_key in named.items():
            if name in members:
                self._groups[name] = self._summarise(by_key, members[name][0], now_ns)
        live = {
            key
            for keys, group in self._groups.values()
            for key in keys
            if not all(op["done"] for op in group["ops"])
        }
        self._idle = {key: value for key, value in before.items() if key not in live}
        self._dumped, self._dumped_at = before, began
        self._next_dump = began + min(5.0, 50 * (monotonic() - began))

    def _summarise(
        self, by_key: dict[Key, list[dict[str, Any]]], members: list[int], now_ns: int
    ) -> tuple[list[Key], dict[str, Any]]:
        # A destroyed group's name is used again; the higher number is the later group. A group
        # with a backend for each device has separate sequences, of which one can be shown.
        keys = list({key[0]: key for key in sorted(by_key) if key in self.counters}.values())
        if not keys:
            return [], {"ops": []}
        ops = {key: operations(by_key[key], members, now_ns) for key in keys}
        for key in keys:
            # Entries bear the wall clock's time. An age that is too great would end a healthy wait.
            if self._clock_was_set:
                least_s = monotonic() - self._changed[key]
                ops[key] = [{**op, "age_s": least_s} for op in ops[key]]
            if key[0] == "nccl" and len(set(self.counters[key])) == 1:
                ops[key] = [{**op, "done": True} for op in ops[key]]
        shown = min(keys, key=lambda key: (all(op["done"] for op in ops[key]), key[0] != "nccl"))
        return keys, {"backend": shown[0], "ops": ops[shown], "reused": len(by_key) > len(keys)}
