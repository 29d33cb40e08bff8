"""Writes rescue.pt, the copy of a rescue that `torch.load(weights_only=True)` opens.

The watchdog may have no torch, as in a sidecar, and must not spend a scheduler's grace on
importing it. So it writes torch's format itself: a zip file of a pickle and the tensors' bytes.
"""

import contextlib
import json
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ddpwatch.probe.snapshots.storage import parts
from ddpwatch.watchdog.recovery.archive import Rescue

FILE = "rescue.pt"
FORMAT = 1
_ALIGNMENT = 64
_LOCAL_HEADER_BYTES = 30 + 20  # with its zip64 field
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def _scalar(value: object) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


def _global(module: str, name: str) -> bytes:
    if not name.isidentifier():
        raise ValueError("a tensor has an unknown type")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(arguments) + pickle.REDUCE


class _Pickler:
    """Pickles a snapshot's tree. What `weights_only` has no type for becomes a list or a string."""

    def __init__(self, table: list[dict[str, Any]]) -> None:
        self._table = table
        self.used: set[int] = set()

    def dump(self, node: Any) -> bytes:
        if isinstance(node, list):
            items = b"".join(map(self.dump, node))
            return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS
        if not isinstance(node, dict):
            return _scalar(node)
        ((kind, value),) = node.items()
        match kind:
            case "tensor":
                return self._tensor(value, self._table[value])
            case "dict" | "OrderedDict" | "Counter":
                pairs = b"".join(
                    self.dump(each) for pair in zip(*value, strict=True) for each in pair
                )
                mapping = pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
                return _call("collections", kind, mapping) if kind == "Counter" else mapping
            case "tuple" | "frozenset":
                return _tuple(map(self.dump, value))
            case "deque":
                return self.dump(value[0])
            case "array":
                return self._array(*value)
        return self.dump(value)

    def _array(self, dtype: str, shape: list[int], _is_scalar: bool, data: Any) -> bytes:
        if dtype[1] not in _NUMPY_KINDS:
            return self.dump(data)
        name = f"{_NUMPY_KINDS[dtype[1]]}{8 * int(dtype[2:])}"
        return self._tensor(
            data["tensor"], {**self._table[data["tensor"]], "dtype": name, "shape": shape}
        )

    def _tensor(self, number: int, record: dict[str, Any]) -> bytes:
        self.used.add(number)
        shape = record["shape"]
        order = list(record.get("order") or range(len(shape)))
        strides = [
            math.prod(shape[d] for d in order[order.index(n) + 1 :]) for n in range(len(shape))
        ]
        facts = _scalar(str(number)), _scalar("cpu"), _scalar(record["size"])
        storage = _tuple([_scalar("storage"), _global("torch.storage", "UntypedStorage"), *facts])
        return _call(
            "torch._utils",
            "_rebuild_tensor_v3",
            storage + pickle.BINPERSID,
            _scalar(0),
            _tuple(map(_scalar, shape)),
            _tuple(map(_scalar, strides)),
            pickle.NEWFALSE,
            _call("collections", "OrderedDict"),
            _global("torch", record["dtype"]),
        )


def _add(archive: zipfile.ZipFile, name: str, chunks: Iterable[bytes]) -> None:
    """Pads the header as torch does, so that a tensor which is mapped from the file is aligned."""
    entry = zipfile.ZipInfo(f"rescue/{name}")
    assert archive.fp
    padding = -(archive.fp.tell() + _LOCAL_HEADER_BYTES + len(entry.filename) + 4) % _ALIGNMENT
    entry.extra = struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    with archive.open(entry, "w", force_zip64=True) as file:
        for chunk in chunks:
            file.write(chunk)


def _bytes_of(descriptor: int, record: dict[str, Any]) -> Iterator[bytes]:
    for start in range(0, record["size"], parts.CHUNK_BYTES):
        count = min(parts.CHUNK_BYTES, record["size"] - start)
        yield os.pread(descriptor, count, record["offset"] + start)


def is_replicated(rescue: Rescue) -> bool:
    """Says whether the visible ranks have equal weights, so that rank 0's part is the model."""
    heads = rescue.heads
    if 0 not in heads or heads[0]["sharded"] or "folders" in heads[0]:
        return False
    if len(heads) < min(2, heads[0]["world"]):
        return False
    files = (rescue.folder / section["file"] for section in heads[0]["sections"].values())
    learnt = {head["sections"].get("learnt", {}).get("sha256") for head in heads.values()}
    return len(learnt) == 1 and "tree" in heads[0]["sections"] and all(map(Path.exists, files))


def comment_of(path: Path) -> dict[str, Any] | None:
    """An exported file's comment names its job's `folder`. Returns None if there is no zip file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.comment or b"{}"))
    except (OSError, ValueError, TypeError, zipfile.BadZipFile):
        return None


def write(rescue: Rescue, replaceable: set[Path]) -> Path:
    """A file in its place that is no copy, and not `replaceable`, is kept under another name."""
    path = rescue.folder.parent / FILE
    sections = rescue.heads[0]["sections"]
    comment = {"folder": rescue.folder.name, "set": str(rescue.name)}
    if comment_of(path) == comment:
        return path
    tree = sections["tree"]
    document = json.loads(parts.read_file(str(rescue.folder / tree["file"]), tree["size"]))
    keys = ["format", "step"]
    values = [FORMAT, rescue.step]
    for level in dict(zip(*document["state"]["dict"], strict=True))["objects"]:
        keys += level["dict"][0]
        values += level["dict"][1]
    pickler = _Pickler(document["tensors"])
    data = pickle.PROTO + b"\x02" + pickler.dump({"dict": [keys, values]}) + pickle.STOP
    with parts.draft(str(path.parent)) as (descriptor, temporary), contextlib.ExitStack() as stack:
        sources = {}
        for name, section in sections.items():
            sources[name] = parts.open_plain(str(rescue.folder / section["file"]))
            stack.callback(os.close, sources[name])
        with open(descriptor, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = json.dumps(comment).encode()
            for name, contents in (
                ("data.pkl", data),
                ("byteorder", b"little"),
                ("version", b"3\n"),
            ):
                _add(archive, name, [contents])
            for number in sorted(pickler.used):
                record = document["tensors"][number]
                _add(
                    archive, f"data/{number}", _bytes_of(sources.get(record["section"], -1), record)
                )
        os.fsync(descriptor)
        is_copy = "folder" in (comment_of(path) or {}) or not os.access(path, os.R_OK)
        if not is_copy and path not in replaceable:
            path.rename(path.with_name(f"rescue-{os.urandom(4).hex()}.pt"))
        os.replace(temporary, path)
    return path
