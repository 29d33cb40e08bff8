"""What a blocked call of init_process_group was given, read from torch's own frame."""

from __future__ import annotations

import os
import re
from types import FrameType
from typing import Any

from .. import frames, torch_api
from . import source

_URL = re.compile(r"(\w+)://(?:[^/?#]*@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?")
_NODE_COUNTS = ("NNODES", "GROUP_WORLD_SIZE", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")


def _number(*candidates: object) -> int | None:
    for value in candidates:
        if type(value) in (int, str) and str(value).isdecimal() and len(str(value)) < 8:
            return int(str(value))
    return None


def parse_method(url: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Says where an init_method points, without any password; and its query."""
    match = _URL.match(url)
    if match is None:
        return {"method": "unknown"}, {}
    method, location, path, query = match.groups("")
    host, _, port = location.rpartition(":")
    if method == "env":
        host = os.environ.get("MASTER_ADDR", "")
        port = os.environ.get("MASTER_PORT", "")
    found: dict[str, Any] = {"method": method}
    if method == "file":
        found["path"] = frames.text(path, 1000)
    elif method in ("env", "tcp"):
        found.update(host=frames.text(host.strip("[]")), port=_number(port))
    return found, dict(pair.partition("=")[::2] for pair in query.split("&"))


def _address(scope: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    url = scope.get("init_method")
    store = scope.get("store")
    found: dict[str, Any]
    query: dict[str, str]
    # These backends number the ranks themselves, and `_ranks` names a group of the caller's own.
    if scope.get("backend") in ("mpi", "fake") or scope.get("_ranks") is not None:
        found = {"method": "unknown"}
        query = {}
    elif type(url) is str:
        found, query = parse_method(url)
    else:
        found = {"method": "store", **torch_api.store_address(store)}
        query = {}
    try:
        links = " ".join(os.readlink(f"/proc/self/ns/{name}") for name in ("net", "mnt"))
    except OSError:
        links = ""
    return {**found, "namespaces": links, "has_store": store is not None}, query


def store_key(stack: list[FrameType]) -> str:
    """Equal in a machine's processes that meet at one store. Empty if that can't be told."""
    found = _address(torch_api.init_scope(stack) or {})[0]
    place = found.get("port") or found.get("path")
    # The script's own store may have a prefix, which can't be read.
    return f"{place} {found['namespaces']}" if place and found["method"] != "store" else ""


def read(stack: list[FrameType]) -> dict[str, Any] | None:
    scope = torch_api.init_scope(stack)
    variable = os.environ.get
    if scope is None:
        return None
    found, query = _address(scope)
    rank = _number(scope.get("rank"), query.get("rank"), variable("RANK"))
    size = _number(scope.get("world_size"), query.get("world_size"), variable("WORLD_SIZE"))
    if rank is None or size is None:
        return None
    counted = any((_number(variable(name)) or 0) > 1 for name in _NODE_COUNTS)
    return {
        **found,
        "rank": rank,
        "size": size,
        "agent_store": variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
        "env_rank": _number(variable("RANK")),
        "env_size": _number(variable("WORLD_SIZE")),
        "local_rank": _number(variable("LOCAL_RANK")),
        "spawn_index": torch_api.rank_in_frames(stack).get("spawn_index"),
        "several_nodes": counted or "NODE_RANK" in os.environ,
        "catches": source.catches_timeout(stack),
    }
