"""Turns state into a JSON tree and a table of tensors, and back. Nothing is pickled.

In the tree, a list or a JSON scalar stands for itself. Any other value is an object with one key,
which names its kind.
"""

from __future__ import annotations

import collections
import importlib
import json
import pathlib
import sys
from typing import Any, Callable, NamedTuple

from ..storage.parts import RescueError
from . import shards
from .models import torch

OWN, LEARNT, LARGE, FROZEN = TENSOR_SECTIONS = "own", "learnt", "large", "frozen"
LARGE_BYTES = 1 << 20
ALIGNMENT = 64
SCALARS = frozenset((type(None), bool, int, float, str))
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "dict": dict,
}


class Inner(NamedTuple):
    """The state of an object, such as a model or a generator, inside a named dict or list."""

    state: Any


class Learnt(NamedTuple):
    """Marks parameters and optimizers' state, which data-parallel ranks usually have in common."""

    value: Any
    frozen: bool = False


class Entry(NamedTuple):
    data: Any  # the tensor, with its dimensions in the order of its memory
    offset: int
    size: int


class Encoder:
    """Lays one snapshot out. It copies no tensor: `entries` lists what the writer must copy."""

    def __init__(self, is_frozen: Callable[[Any], bool]) -> None:
        self._is_frozen = is_frozen
        self._layouts = shards.Layouts()
        self._seen: dict[object, int] = {}
        self._plain = (torch().Tensor, torch().nn.Parameter)
        self.table: list[dict[str, Any]] = []
        self.entries: dict[str, list[Entry]] = {name: [] for name in TENSOR_SECTIONS}
        self.sizes = dict.fromkeys(TENSOR_SECTIONS, 0)
        self.keys: collections.Counter[object] = collections.Counter()  # of all dicts
        self.sharded = self.has_frozen = False

    def document(self, state: Any) -> bytes:
        tree = self._encode(state, "", OWN)
        return json.dumps({"state": tree, "tensors": self.table}, separators=(",", ":")).encode()

    def _encode(self, value: Any, path: str, section: str) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if isinstance(value, self._plain):
            return self._tensor(value, path, section)
        if kind is Learnt:
            self.has_frozen = self.has_frozen or value.frozen
            frozen = value.frozen and self._is_frozen(shards.local(value.value))
            return self._encode(value.value, path, FROZEN if frozen else LEARNT)
        if kind is Inner:
            return {"inner": self._encode(value.state, path, section)}
        if isinstance(value, dict):
            self.keys.update(value.keys())
            items = [self._encode(item, f"{path}.{key}", section) for key, item in value.items()]
            name = next(name for name, base in _MAPPINGS.items() if isinstance(value, base))
            return {name: [self._items(value, path, section), items]}
        if isinstance(value, list):
            return self._items(value, path, section)
        if isinstance(value, collections.deque):
            return {"deque": [self._items(value, path, section), value.maxlen]}
        for name, base in _COLLECTIONS.items():
            if isinstance(value, base):
                return {name: self._items(value, path, section)}
        return self._leaf(value, path, section)

    def _items(self, values: Any, path: str, section: str) -> list[Any]:
        if SCALARS.issuperset(map(type, values)):
            return list(values)
        return [self._encode(item, f"{path}.{n}", section) for n, item in enumerate(values)]

    def _leaf(self, value: Any, path: str, section: str) -> Any:
        numpy = sys.modules.get("numpy")
        is_numpy = numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))
        if is_numpy and value.dtype.kind not in "OV":
            facts = [value.dtype.str, list(value.shape), isinstance(value, numpy.generic)]  # type: ignore[union-attr]
            data = torch().from_numpy(value.reshape(-1).copy().view("u1"))
            return {"array": [*facts, self._tensor(data, path, section)]}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": value.hex()}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, pathlib.PurePath):
            return {"path": str(value)}
        if isinstance(value, (torch().dtype, torch().device)):
            return {type(value).__name__: str(value)}
        raise _unserved(path, f"a {type(value).__name__}")

    def _tensor(self, tensor: Any, path: str, section: str) -> Any:
        layout = None
        if type(tensor) not in self._plain and shards.is_sharded(tensor):
            layout = self._layouts.of(tensor)
            tensor = shards.local(tensor)
            self.sharded = True
        if tensor.layout == torch().sparse_coo:
            pieces = [tensor._indices(), tensor._values(), list(tensor.shape)]
            return {"sparse": self._items(pieces, path, section)}
        data = tensor.detach() if tensor.requires_grad else tensor
        if data.layout != torch().strided or data.is_quantized or data.is_meta or data.is_nested:
            raise _unserved(path, "a quantized, compressed, nested or meta tensor")
        if type(data) not in self._plain:
            raise _unserved(path, f"a {type(data).__name__}")
        size = data.numel() * data.element_size()
        shape = data.shape
        strides = data.stride()
        # Tied weights are stored once. Empty tensors all have the same address.
        identity = (data.data_ptr(), shape, strides, data.dtype, data.device, data.is_conj())
        if size and identity in self._seen:
            return {"tensor": self._seen[identity]}
        self._seen[identity] = len(self.table)
        section = LARGE if section == OWN and size >= LARGE_BYTES else section
        record = {
            "section": section,
            "offset": self.sizes[section],
            "size": size,
            "dtype": str(data.dtype)[len("torch.") :],
            "shape": list(shape),
            "device": str(data.device),
        }
        if not data.is_contiguous():
            order = sorted(range(len(shape)), key=lambda dimension: -strides[dimension])
            record["order"] = order
            data = data.permute(order)
        if layout:
            record["layout"] = layout
        self.entries[section].append(Entry(data, self.sizes[section], size))
        self.sizes[section] += size + -size % ALIGNMENT
        self.table.append(record)
        return {"tensor": len(self.table) - 1}


def _unserved(path: str, what: str) -> RescueError:
    return RescueError(
        f"`{path.split('.', 3)[-1]}` is {what}, which can't be saved. Use tensors, arrays, numbers,"
        " strings, lists and dicts, or an object with state_dict and load_state_dict"
    )


def view(buffer: Any, offset: int, dtype: Any, shape: Any) -> Any:
    """Returns a tensor that shares the buffer's memory."""
    count = torch().Size(shape).numel()
    if not count:
        return torch().empty(shape, dtype=dtype, device="cpu")
    return torch().frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(shape)


class SavedTensor(NamedTuple):
    """A saved tensor. Its data is mapped from the snapshot, so whoever keeps it must copy it."""

    data: Any
    device: str


class Decoder:
    """Reads one rank's part. `peers` gives the decoders of all ranks, for another world size."""

    def __init__(self, buffers: dict[str, Any], peers: Callable[[], list[Decoder]]) -> None:
        document = json.loads(buffers["tree"][:])
        self._buffers = buffers
        self._peers = peers
        self._tree = document["state"]
        self._table = document["tensors"]
        self._sharded = [n for n, record in enumerate(self._table) if "layout" in record]
        self._shard_numbers = {index: number for number, index in enumerate(self._sharded)}

    def state(self) -> Any:
        return self._decode(self._tree)

    def _data(self, record: dict[str, Any]) -> Any:
        order = record.get("order") or range(len(record["shape"]))
        shape = [record["shape"][dimension] for dimension in order]
        buffer = self._buffers.get(record["section"])
        data = view(buffer, record["offset"], getattr(torch(), record["dtype"]), shape)
        return data.permute([list(order).index(dimension) for dimension in range(len(shape))])

    def _shards(self, number: int) -> list[Any]:
        """Every rank has the same DTensors in the same order, whatever else it has."""
        records = [(peer, peer._table[peer._sharded[number]]) for peer in self._peers()]
        return [(peer._data(record), record["layout"]) for peer, record in records]

    def _decode(self, node: Any) -> Any:
        if type(node) is list:
            return [self._decode(item) for item in node]
        if type(node) is not dict:
            return node
        ((kind, value),) = node.items()
        if kind == "tensor":
            record = self._table[value]
            if "layout" not in record:
                return SavedTensor(self._data(record), record["device"])
            number = self._shard_numbers[value]
            return shards.Shard(self._data(record), record["layout"], lambda: self._shards(number))
        value = self._decode(value)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(*value)))
        return _BUILDERS[kind](value)


def _array(words: list[Any]) -> Any:
    dtype, shape, is_scalar, saved = words
    numpy = importlib.import_module("numpy")
    array = numpy.frombuffer(saved.data.numpy().tobytes(), dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


def _sparse(words: list[Any]) -> SavedTensor:
    indices, values, shape = words
    data = torch().sparse_coo_tensor(indices.data, values.data, shape, check_invariants=True)
    return SavedTensor(data, values.device)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "inner": Inner,
    "deque": lambda words: collections.deque(*words),
    "array": _array,
    "sparse": _sparse,
    "bytes": bytes.fromhex,
    "complex": lambda words: complex(*words),
    "range": lambda words: range(*words),
    "path": pathlib.Path,
    "dtype": lambda name: getattr(torch(), name[len("torch.") :]),
    "device": lambda name: torch().device(name),
}
