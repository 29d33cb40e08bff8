"""Turns one group's Flight Recorder entries into the operations that a diagnosis needs."""

from __future__ import annotations

import collections
import math
import re
from typing import Any, Dict

KEPT_FINISHED = 16
KEPT_PENDING = 32
KEPT_TRANSFERS = 4096
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+|\?)")

Entry = Dict[str, Any]
Op = Dict[str, Any]


def is_untracked(entry: Entry) -> bool:
    """Says whether torch retired the entry at once, since its Work can't report completion."""
    return bool(entry["retired"] and entry["state"] != "completed")


def is_live(op: Op) -> bool:
    """An operation that outlives its own timeout has failed, or was never really issued."""
    return not op["done"] and op["age_s"] <= (op["timeout_s"] or math.inf)


def operations(entries: list[Entry], members: list[int], now_ns: int) -> list[Op]:
    """Lists them, oldest first."""
    seq_counts = collections.Counter((e["collective_seq_id"], e["p2p_seq_id"]) for e in entries)
    ops = []
    batch = None
    for entry in reversed(entries):
        name = entry["profiling_name"].partition(":")[2]
        done = entry["retired"] or entry["state"] == "completed"
        seq_ids = entry["collective_seq_id"], entry["p2p_seq_id"]
        # The parts of a batch, or of an uneven all_gather or reduce_scatter, never retire: the
        # entry that closes them does so for all.
        if name.endswith("coalesced"):
            batch = seq_ids, done
            if entry["is_p2p"]:
                continue
        elif batch and batch[0] == seq_ids:
            done = done or batch[1]
            if not entry["is_p2p"]:
                continue
        elif entry["is_p2p"] and seq_counts[seq_ids] > 1 and not done:
            continue  # a batch with no closing entry was captured in a CUDA graph
        transfer = _TRANSFER.match(name)
        peer = int(transfer[2]) if transfer and transfer[2] != "?" else len(members)
        ops.append(
            {
                "seq": seq_ids[0],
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
    return ops[::-1]


def select(ops: list[Op]) -> tuple[list[Op], bool]:
    """Returns the ops to report, and whether a pending transfer had to be left out.

    Later collectives queue behind the first, but transfers don't: one is kept for each peer.
    """
    numbered = list(enumerate(ops))
    finished = [i for i, op in numbered if op["done"]]
    stale = [i for i, op in numbered if not op["done"] and not is_live(op)]
    live = [(i, op) for i, op in numbered if is_live(op)]
    collectives = [i for i, op in live if not op["p2p"]]
    transfers = {(op["name"], op["peer"]): i for i, op in reversed(live) if op["p2p"]}
    kept = {
        *finished[-KEPT_FINISHED:],
        *stale[-KEPT_FINISHED:],
        *collectives[:KEPT_PENDING],
        *sorted(transfers.values())[:KEPT_TRANSFERS],
        *[i for i, op in numbered if not op["p2p"]][-1:],
    }
    return [ops[i] for i in sorted(kept)], len(transfers) > KEPT_TRANSFERS
