"""Reads the Flight Recorder of a rank that holds the GIL. See probe/recorder/server.py."""

import contextlib
import http.client
import json
import socket
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from ddpwatch import background
from ddpwatch.model import Group, Op, RankSample, decode, encode, members_of
from ddpwatch.observe.heartbeats import Heartbeats, ProcessId, validate_spans
from ddpwatch.probe.recorder import entries
from ddpwatch.probe.recorder.server import GROUPS_SUFFIX, SOCKET_SUFFIX

INTERVAL_S = 1.0
MAX_AGE_S = 6.0
TIMEOUT_S = 3.0
MAX_DUMP_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class _Description:
    """What the rank wrote while it could still run Python."""

    recorders: dict[str, bool]  # for each, whether it numbers its operations from 0
    groups: tuple[Group, ...]
    began_ns: int  # older entries are of an earlier world
    captures: tuple[tuple[int, int], ...]  # entries of these times are in graphs, and never retire

    def counts(self, entry: entries.Entry) -> bool:
        created_ns = entry["time_created_ns"]
        captured = any(began <= created_ns <= ended for began, ended in self.captures)
        return created_ns >= self.began_ns and (entry["retired"] or not captured)


def _dump(heartbeats: Heartbeats, sender: ProcessId, recorder: str) -> Any:
    handler = f"fr_trace_json?backend={quote(recorder)}"
    if recorder == "nccl":
        handler = "dump_nccl_trace_json?includecollectives=true&onlyactive=false"
    with contextlib.closing(http.client.HTTPConnection("rank")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(TIMEOUT_S)
        heartbeats.connect(connection.sock, f"{sender}{SOCKET_SUFFIX}")
        connection.request("POST", f"/handler/{handler}")
        return json.loads(connection.getresponse().read(MAX_DUMP_BYTES))


def groups_of(description: _Description, dumps: dict[str, Any], now_ns: int) -> tuple[Group, ...]:
    """torch may serve only unfinished entries. Raises KeyError if one is of an unknown group."""
    known = {group.name: group for group in description.groups}
    found: list[Group] = []
    highest = 0  # of the collectives in groups that show no entry
    for recorder, dump in dumps.items():
        listed: dict[tuple[str, int], list[entries.Entry]] = defaultdict(list)
        for entry in filter(description.counts, dump.get("entries", ())):
            listed[entry["process_group"][0], entry["pg_id"]].append(entry)
        # A destroyed group's name is used again; the higher number is the later group.
        latest = dict(sorted(listed))
        for name, number in latest.items():
            members = members_of(known[name].spans)
            kept, cut = entries.select(entries.operations(listed[name, number], members, now_ns))
            ops = decode(encode(kept), tuple[Op, ...])
            found.append(replace(known[name], backend=recorder, ops=ops, cut=cut))
        for number, status in dump["pg_status"].items():
            if int(number) not in latest.values():
                issued = int(status["last_enqueued_collective"]) + description.recorders[recorder]
                highest = max(highest, issued)
    unlisted = known.keys() - {group.name for group in found}
    return (*found, *(replace(known[name], ops=(), overwritten=highest) for name in unlisted))


class ServedRecorder:
    """For one silence of one rank's probe. The loop calls `add_to`, which never waits."""

    def __init__(self, heartbeats: Heartbeats, sender: ProcessId) -> None:
        self._heartbeats = heartbeats
        self._sender = sender
        self._task: Future[None] | None = None
        self._next_at = 0.0
        self._reading: tuple[float, tuple[Group, ...]] | None = None

    def add_to(self, now: float, sample: RankSample) -> RankSample:
        if now >= self._next_at and (self._task is None or self._task.done()):
            self._next_at = now + INTERVAL_S
            self._task = background.start(self._read)
        reading = self._reading
        if reading is None or now - reading[0] > MAX_AGE_S:
            return sample
        ages = [op.age_s for group in reading[1] for op in group.ops or () if not op.done]
        return replace(sample, groups=reading[1], waiting_s=min(ages, default=None))

    def _read(self) -> None:
        """Any error leaves the recorder unread, as it is when the rank has no server."""
        began = time.monotonic()
        text = self._heartbeats.read_file(f"{self._sender}{GROUPS_SUFFIX}")
        description = decode(text, _Description)
        validate_spans([span for group in description.groups for span in group.spans])
        if not all(
            hooked or name in ("gloo", "nccl") for name, hooked in description.recorders.items()
        ):
            return  # the server would answer with gloo's recorder
        dumps = {
            name: _dump(self._heartbeats, self._sender, name) for name in description.recorders
        }
        self._reading = began, groups_of(description, dumps, time.time_ns())
