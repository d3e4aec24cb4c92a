"""Read the logical state of mlx-lm's and MTPLX's cache classes."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.mlx_lm.caches import COMPRESSED_AXES
from cacheoracle.reference.logical import LogicalState, Part, buffers, first_rows
from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.tensors.dump import State
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.positions import Positions, ring_order


def _plain(entry: Any) -> LogicalState:
    offset = int(entry.offset)
    parts = {role: first_rows(buffer, offset) for role, buffer in buffers(entry).items()}
    return LogicalState("attention", parts, {"offset": offset})


def _chunked(entry: Any) -> LogicalState:
    offset, start = int(entry.offset), int(entry.start_position)
    positions = Positions.starting_at(start)
    parts = {role: first_rows(buffer, offset - start, positions=positions) for role, buffer in buffers(entry).items()}
    state = {"offset": offset, "chunk_size": entry.chunk_size, "start_position": start}
    note = (
        "A chunked cache starts beyond its own offset, so it has lost its rows. mlx-lm 0.31 does this in a second "
        "forward when a chunk is shorter than its buffer: upgrade it."
    )
    return LogicalState("attention", parts, state, note if start > offset else None)


def _batched(entry: Any) -> LogicalState:
    parts = {role: first_rows(buffer, entry._idx) for role, buffer in buffers(entry).items()}
    return LogicalState("attention", parts, _batch_state(entry))


def _batch_state(entry: Any) -> State:
    return {"offset": entry.offset.tolist(), "left_padding": entry.left_padding.tolist(), "cursor": entry._idx}


def _rotating(entry: Any) -> LogicalState:
    """Read a ring. After a forward of several tokens it can hold more rows than its window."""
    offset, cursor, keep = int(entry.offset), int(entry._idx), int(entry.keep)
    parts = {role: _in_order(buffer, cursor, cursor < offset, keep, offset) for role, buffer in buffers(entry).items()}
    state = {"offset": offset, "cursor": cursor, "keep": keep, "max_size": entry.max_size}
    return LogicalState("attention", parts, state)


def _batched_rotating(entry: Any) -> LogicalState:
    rotated = bool(entry.rotated)
    parts = {role: _in_order(buffer, entry._idx, rotated, 0, entry._offset) for role, buffer in buffers(entry).items()}
    state = _batch_state(entry) | {"max_size": entry.max_size, "steps": entry._offset, "rotated": rotated}
    return LogicalState("attention", parts, state)


def _in_order(buffer: MxArray, cursor: int, wrapped: bool, keep: int, written: int) -> Part:
    ranges, positions = ring_order(buffer.shape[2], cursor, wrapped, keep, written)
    if len(ranges) == 1:
        return first_rows(buffer, ranges[0][1], positions=positions)
    return Part(mx.concatenate([buffer[..., start:stop, :] for start, stop in ranges], axis=2), positions=positions)


def _quantized(entry: Any) -> LogicalState:
    offset, packing = int(entry.offset), {"bits": entry.bits, "group_size": entry.group_size}
    parts = {
        f"{role}.{name}": first_rows(buffer, offset, quantization=Quantization(**packing))
        for role, triple in buffers(entry).items()
        for name, buffer in zip(("codes", "scales", "biases"), triple, strict=False)  # some modes have no biases
    }
    return LogicalState("attention", parts, {"offset": offset, **packing})


def _arrays(entry: Any) -> LogicalState:
    return _slots(entry, entry.cache)


def _owned(entry: Any) -> LogicalState:
    return _slots(entry, entry.state)


def _slots(entry: Any, slots: Iterable[Any]) -> LogicalState:
    """Read convolution windows and recurrent state. Each architecture gives the numbered slots their meaning."""
    parts = {f"state.{slot}": Part(array) for slot, array in enumerate(slots) if array is not None}
    marks = {name: getattr(entry, name, None) for name in ("left_padding", "lengths")}
    return LogicalState("recurrent", parts, {name: mark.tolist() for name, mark in marks.items() if mark is not None})


def _compressed(entry: Any) -> LogicalState:
    """Read the cache of deepseek_v41: a window, closed compressed groups, and the rows of the open group."""
    parts = {
        name: Part(
            array,
            ("batch", axis, "dim"),
            Positions.starting_at(entry.offset - array.shape[1] if axis == "position" else 0),
        )
        for name, axis in COMPRESSED_AXES.items()
        if (array := getattr(entry, name)) is not None
    }
    return LogicalState("attention", parts, {"offset": entry.offset, "max_size": entry.window_size})


def _sparse(entry: Any) -> LogicalState:
    """Read a QSACache: keys and values, the indexer's key for each token, and a pooled key for each block."""
    offset, parts = int(entry.offset), _plain(entry.kv).parts
    blocks = min(int(entry.pooled_len), offset // entry.ratio)
    if entry.raw_keys is not None:
        parts["index_keys"] = first_rows(entry.raw_keys, offset, ("batch", "position", "dim"))
    if entry.pooled is not None and blocks:
        parts["index_blocks"] = first_rows(entry.pooled, blocks, ("batch", "block", "dim"))
    return LogicalState("attention", parts, {"offset": offset, "blocks": blocks, "block_size": entry.ratio})


def _paged(entry: Any) -> LogicalState:
    """Read MTPLX's paged cache. Its pool is [page, slot, head, dim], and one sequence fills the pages in order."""
    if entry.turboquant or entry.kv_quant:
        raise CacheOracleError("MTPLX's quantized pages cannot be read. Unset the switch that quantizes the cache.")
    offset, pools = int(entry.offset), {"keys": entry.key_cache, "values": entry.value_cache}
    parts = {
        role: Part(pool.reshape(-1, *pool.shape[2:])[:offset].transpose(1, 0, 2)[None])
        for role, pool in pools.items()
        if pool is not None
    }
    return LogicalState("attention", parts, {"offset": offset})


def _pending(entry: Any) -> LogicalState:
    parts = {} if entry.hidden is None else {"hidden": Part(entry.hidden, ("batch", "position", "dim"))}
    return LogicalState("recurrent", parts, {})


def _unknown(entry: Any) -> LogicalState:
    """Read a class that has no reader of its own, through whatever its `state` gives."""
    kind = type(entry).__name__
    if not hasattr(type(entry), "state") and not hasattr(entry, "state"):
        raise CacheOracleError(f"A {kind} is no cache that can be read. Give it a `state` that returns its arrays.")
    offset = getattr(entry, "offset", None)
    state: State = {"offset": offset} if type(offset) is int else {}
    parts = {}
    unused = hasattr(entry, "keys") and entry.keys is None  # its `state` would fail
    for name, leaf in tree_flatten(
        {} if unused else {"state": entry.state, "meta": getattr(entry, "meta_state", None)}
    ):
        if isinstance(leaf, mx.array):
            parts[name] = Part(leaf)
        elif isinstance(leaf, int | float | str) and leaf != "":
            state[name] = leaf
    rows = [part.array.shape[2] if part.array.ndim == 4 else None for part in parts.values()]
    if hasattr(entry, "update_and_fetch") and rows == [state.get("offset", -1)] * 2:
        parts = dict(zip(("keys", "values"), parts.values(), strict=True))
    note = (
        f"The cache class {kind} is unknown, so it was captured through its `state`. "
        "Its rows may be out of order, and some may be unused."
    )
    return LogicalState("attention" if hasattr(entry, "update_and_fetch") else "recurrent", parts, state, note)


# By name, so that no runtime has to be imported in order to recognise its classes.
READERS: dict[str, Callable[[Any], LogicalState]] = {
    "KVCache": _plain,
    "ConcatenateKVCache": _plain,
    "ChunkedKVCache": _chunked,
    "BatchKVCache": _batched,
    "RotatingKVCache": _rotating,
    "BatchRotatingKVCache": _batched_rotating,
    "QuantizedKVCache": _quantized,
    "ArraysCache": _arrays,
    "FixedArraysCache": _arrays,
    "OwnedRecurrentStateCache": _owned,
    "LayerCache": _compressed,
    "QSACache": _sparse,
    "VllmMetalPagedKVCache": _paged,
    "TailOwnedKVCache": _plain,
    "BlockOwnedKVCache": _plain,
    "PendingHidden": _pending,
}
_PACKAGES = ("mlx_lm", "mtplx", "cacheoracle")


def logical_state(entry: Any) -> LogicalState:
    for kind in type(entry).__mro__:
        if kind.__name__ in READERS and kind.__module__.partition(".")[0] in _PACKAGES:
            return READERS[kind.__name__](entry)
        if "state" in vars(kind):  # a subclass with a state of its own may hold more than its parent
            break
    return _unknown(entry)
