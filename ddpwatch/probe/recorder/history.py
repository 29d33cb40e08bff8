"""Where and on which thread this rank made its recent collectives.

torch's recorder keeps the Python stack of each, so this costs nothing until it is asked for.
"""

from __future__ import annotations

import io
import math
import pickle
from typing import Any, Iterable

from .. import files, frames, torch_api
from .entries import Entry

MAX_SITES = 96
MAX_FRAMES = 60
KEPT_SIZES = 32


class _PlainData(pickle.Unpickler):
    """torch gives the stacks only as a pickle, made in this process. It names no class."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"the recorder's dump names {module}.{name}")


def entries_of(recorder: str) -> list[Entry]:
    dump = _PlainData(io.BytesIO(torch_api.recording_with_stacks(recorder))).load()
    return list(dump.get("entries", ()))


def _site(entry: Entry) -> dict[str, Any]:
    stack = [f for f in entry.get("frames", ()) if not f["filename"].startswith(frames.OURS)]
    if len(stack) > MAX_FRAMES:
        stack = stack[: MAX_FRAMES // 2] + stack[-MAX_FRAMES // 2 :]
    return {
        "name": entry["profiling_name"].partition(":")[2],
        "frames": [
            {
                "file": frames.text(frame["filename"], 1000),
                "line": frame["line"],
                "function": frames.text(frame["name"]),
                "code": frames.text(files.line(frame["filename"], frame["line"]).strip()) or None,
            }
            for frame in stack
        ],
    }


def describe(recorded: Iterable[Entry], groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`groups` identifies the groups of the present world, by name. Each keeps its latest calls."""
    numbers: dict[object, int] = {}
    sites: list[dict[str, Any]] = []
    found: dict[str, dict[str, Any]] = {}
    for entry in reversed([entry for entry in recorded if not entry["is_p2p"]]):
        name = entry["process_group"][0]
        seq = entry["collective_seq_id"]
        if name not in groups:
            continue
        group = found.setdefault(name, {**groups[name], "first": seq + 1, "calls": [], "sizes": []})
        # A repeated number is a part of a batch. After a gap come the calls of an earlier group.
        if seq != group["first"] - 1:
            continue
        # The dump shares one object between equal frames, and `recorded` keeps them alive.
        key = entry["profiling_name"], *map(id, entry.get("frames", ()))
        if key not in numbers:
            site = _site(entry)
            if site not in sites and len(sites) == MAX_SITES:
                break
            sites += [] if site in sites else [site]
            numbers[key] = sites.index(site)
        group["first"] = seq
        group["calls"].append(numbers[key])
        if len(group["sizes"]) < KEPT_SIZES:
            group["sizes"].append(sum(map(math.prod, entry["input_sizes"])))
    for group in found.values():
        group["calls"].reverse()
        group["sizes"].reverse()
    return {"sites": sites, "groups": list(found.values())}
