"""Reads the saved state of each of mlx-lm's cache classes, under the names that a live capture gives."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cacheoracle.formats.limits import MOST_CELLS
from cacheoracle.tensors.bits import is_nan, values
from cacheoracle.tensors.dump import State, Tensor
from cacheoracle.tensors.hints import Hints, Quantization
from cacheoracle.tensors.names import KV_AXES, ROLES
from cacheoracle.tensors.positions import Positions, ring_order
from cacheoracle.tensors.sources import boxes
from cacheoracle.tensors.views import Rows

# The arrays of deepseek_v41's cache, in the order of its `state`, each with the name of its second axis.
COMPRESSED_AXES = {"window": "position", "compress_kv": "group", "index_k": "group"}
COMPRESSED_AXES |= {"pending_kv": "row", "pending_gate": "row"}


class MalformedCache(Exception):
    """The saved fields are not those of the class."""


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    fields: dict[str, Any]  # its `state`, by index
    facts: dict[str, Any] | None  # its `meta_state`, which only 0.31 has

    def numbers(self, old: str, new: str) -> dict[str, int]:
        """Return its whole numbers. `old` names them in the order of 0.31's facts, and `new` of 0.32's last fields."""
        names = (new if self.facts is None else old).split()
        source = self.fields if self.facts is None else self.facts
        first = len(source) - len(names) if self.facts is None else 0
        found = {}
        for index, name in enumerate(names, first):
            text = str(source.get(str(index)))
            if not re.fullmatch("[0-9]{1,15}|True|False", text):
                raise MalformedCache(f"the {name} of {self.name}, a {self.kind}, is {text:.40}")
            found[name] = int(text == "True") if text.isalpha() else int(text)
        return found

    def expect_fields(self, old: int, new: int) -> None:
        if len(self.fields) != (count := new if self.facts is None else old):
            raise MalformedCache(f"{self.name}, a {self.kind}, has {len(self.fields)} fields and not {count}")

    def buffers(self) -> dict[str, Tensor]:
        found = {role: self.fields.get(str(index)) for index, role in enumerate(ROLES)}
        return {role: self.buffer(leaf) for role, leaf in found.items() if leaf is not None}

    def buffer(self, leaf: object) -> Tensor:
        if not isinstance(leaf, Tensor) or len(leaf.shape) != len(KV_AXES):
            raise MalformedCache(f"{self.name}, a {self.kind}, holds something other than [batch, head, position, dim]")
        return leaf

    @property
    def rows(self) -> int:
        return next((buffer.shape[2] for buffer in self.buffers().values()), 0)


@dataclass
class SavedState:
    state: State
    parts: dict[str, Tensor] = field(default_factory=dict)
    unused_nans: list[str] = field(default_factory=list)  # the parts with NaN in rows that are not live
    note: str | None = None

    def add_rows(self, buffers: dict[str, Tensor], ranges: list[tuple[int, int]], **fields: Any) -> "SavedState":
        for part, buffer in buffers.items():
            size, end = buffer.shape[2], max(stop for _, stop in ranges)
            if not all(0 <= start <= stop <= size for start, stop in ranges):
                raise MalformedCache(f"{buffer.name} has {size:,} rows, which its offset or cursor does not fit")
            source = buffer.data if ranges == [(0, size)] else Rows(buffer.data, 2, ranges)
            self.parts[part] = buffer.viewed(
                source, axes=KV_AXES, group="attention", hints=Hints(engine="mlx-lm", own_window=True), **fields
            )
            unused = Rows(buffer.data, 2, [(end, size)])
            if any(is_nan(chunk, buffer.dtype).any() for chunk in unused.chunks()):
                self.unused_nans.append(part)
        return self


def whole_numbers(leaf: object) -> list[int]:
    if not isinstance(leaf, Tensor) or leaf.size > MOST_CELLS or (leaf.dtype.is_float and leaf.size):
        raise MalformedCache("something else stands where a few whole numbers should")
    return [int(number) for number in leaf.values().ravel()]


def _plain(entry: Entry) -> SavedState:
    entry.expect_fields(2, 3)
    offset = entry.numbers("", "offset").get("offset", entry.rows)
    return SavedState({"offset": offset}).add_rows(entry.buffers(), [(0, offset)])


def _concatenated(entry: Entry) -> SavedState:
    entry.expect_fields(2, 2)
    return SavedState({"offset": entry.rows}).add_rows(entry.buffers(), [(0, entry.rows)])


def _quantized(entry: Entry) -> SavedState:
    entry.expect_fields(2, 5)
    state = entry.numbers("offset group_size bits", "offset group_size bits")
    buffers: dict[str, Tensor] = {}
    for index, role in enumerate(ROLES):
        triple = entry.fields.get(str(index)) or {}
        if not isinstance(triple, dict) or not triple.keys() <= {"0", "1", "2"}:
            raise MalformedCache(f"the {role} of {entry.name} are not codes, scales and biases")
        buffers |= {f"{role}.{('codes', 'scales', 'biases')[int(at)]}": entry.buffer(triple[at]) for at in triple}
    quantization = Quantization(state["bits"], state["group_size"])
    return SavedState({**state}).add_rows(buffers, [(0, state["offset"])], quantization=quantization)


def _chunked(entry: Entry) -> SavedState:
    entry.expect_fields(2, 5)
    if entry.facts and entry.facts.get("0") == "None":  # Swift allows one without chunks
        return _concatenated(entry)
    state = entry.numbers("chunk_size start_position", "offset chunk_size start_position")
    start, buffers, note = state["start_position"], entry.buffers(), None
    if "offset" in state or not start:
        rows = state.setdefault("offset", entry.rows) - start
    else:
        rows = max(map(_written_rows, buffers.values()), default=0)
        note = "mlx-lm 0.31 does not save a chunked cache's offset, so the zero rows at its end were taken as unused."
    return SavedState({**state}, note=note).add_rows(
        buffers, [(0, max(rows, 0))], positions=Positions.starting_at(start)
    )


def _written_rows(buffer: Tensor) -> int:
    used = ((box, values(buffer.data.read(box), buffer.dtype).any((0, 1, 3))) for box in boxes(buffer.shape))
    return max((box[2].start + int(np.flatnonzero(rows)[-1]) + 1 for box, rows in used if rows.any()), default=0)


def _rotating(entry: Entry) -> SavedState:
    entry.expect_fields(2, 6)
    state = entry.numbers("keep max_size offset cursor", "offset keep max_size cursor")
    cursor, offset = state["cursor"], state["offset"]
    return _ring(SavedState({**state}), entry, cursor, cursor < offset, state["keep"], offset)


def _batch_rotating(entry: Entry) -> SavedState:
    entry.expect_fields(4, 8)
    state = entry.numbers("max_size steps cursor rotated", "max_size steps cursor rotated")
    found = SavedState({**state, **_batch_state(entry), "rotated": bool(state["rotated"])})
    return _ring(found, entry, state["cursor"], bool(state["rotated"]), 0, state["steps"])


def _ring(found: SavedState, entry: Entry, cursor: int, wrapped: bool, keep: int, written: int) -> SavedState:
    ranges, positions = ring_order(entry.rows, cursor, wrapped, keep, written)
    return found.add_rows(entry.buffers(), ranges, positions=positions)


def _batched(entry: Entry) -> SavedState:
    entry.expect_fields(4, 5)
    cursor = entry.numbers("", "cursor").get("cursor", entry.rows)
    return SavedState({**_batch_state(entry), "cursor": cursor}).add_rows(entry.buffers(), [(0, cursor)])


def _batch_state(entry: Entry) -> State:
    return {"offset": whole_numbers(entry.fields.get("2")), "left_padding": whole_numbers(entry.fields.get("3"))}


def _arrays(entry: Entry) -> SavedState:
    found, slots = SavedState({}), entry.fields
    if entry.facts is None:
        slots = entry.fields.get("0", {})
        marks = {"left_padding": entry.fields.get("1"), "lengths": entry.fields.get("2")}
        found.state = {name: whole_numbers(mark) for name, mark in marks.items() if mark is not None}
    if not isinstance(slots, dict) or not all(isinstance(slot, Tensor | None) for slot in slots.values()):
        raise MalformedCache(f"{entry.name}, a {entry.kind}, holds something other than arrays")
    found.parts = {f"state.{at}": replace(slot, group="recurrent") for at, slot in slots.items() if slot is not None}
    return found


def _compressed(entry: Entry) -> SavedState:
    """Read the cache of deepseek_v41. Its last field is the offset."""
    if len(entry.fields) != len(COMPRESSED_AXES) + 1:
        return _unknown(entry)
    offset = whole_numbers(entry.fields.get(str(len(COMPRESSED_AXES))))
    found = SavedState({"offset": offset[0]} if len(offset) == 1 else {})
    for index, (name, axis) in enumerate(COMPRESSED_AXES.items()):
        if isinstance(leaf := entry.fields.get(str(index)), Tensor) and len(leaf.shape) == 3:
            first = offset[0] - leaf.shape[1] if axis == "position" and len(offset) == 1 else 0
            positions = Positions.starting_at(first)
            found.parts[name] = replace(leaf, axes=("batch", axis, "dim"), group="attention", positions=positions)
        elif leaf is not None:
            raise MalformedCache(f"the {name} of {entry.name} is not [batch, row, dim]")
    return found


def _unknown(entry: Entry) -> SavedState:
    note = f"the cache class {entry.kind} is unknown, so its `state` was read as saved. Some rows may be unused."
    found = SavedState({}, note=note)
    for name, leaf in [*_leaves("state", entry.fields), *_leaves("meta", entry.facts or {})]:
        if isinstance(leaf, Tensor):
            found.parts[name] = leaf
        elif leaf is not None and leaf != "" and not (isinstance(leaf, float) and not math.isfinite(leaf)):
            found.state[name] = leaf
    return found


def _leaves(name: str, node: object) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict):
        yield name, node
        return
    for key, child in node.items():
        yield from _leaves(f"{name}.{key}" if key else name, child)


_READERS: dict[str, Callable[[Entry], SavedState]] = {
    "KVCache": _plain,
    "ConcatenateKVCache": _concatenated,
    "ChunkedKVCache": _chunked,
    "BatchKVCache": _batched,
    "RotatingKVCache": _rotating,
    "BatchRotatingKVCache": _batch_rotating,
    "QuantizedKVCache": _quantized,
    "ArraysCache": _arrays,
    "MambaCache": _arrays,
    "LayerCache": _compressed,
}


def saved_state(entry: Entry) -> SavedState:
    return _READERS.get(entry.kind, _unknown)(entry)
