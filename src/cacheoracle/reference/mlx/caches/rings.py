"""Caches that overwrite their oldest rows. After a forward of several tokens they can hold more than their window."""

from typing import Any

import mlx.core as mx

from cacheoracle.reference.logical import LogicalState, Part, buffers, first_rows
from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.logical import LogicalState, Part, buffers, first_rows
from cacheoracle.tensors.positions import ring_order


def rotating(entry: Any) -> LogicalState:
    offset, cursor, keep = int(entry.offset), int(entry._idx), int(entry.keep)
    parts = {role: _in_order(buffer, cursor, cursor < offset, keep, offset) for role, buffer in buffers(entry).items()}
    return LogicalState(
        "attention", parts, {"offset": offset, "cursor": cursor, "keep": keep, "max_size": entry.max_size}
    )


def batched(entry: Any) -> LogicalState:
    rotated = bool(entry.rotated)
    parts = {role: _in_order(buffer, entry._idx, rotated, 0, entry._offset) for role, buffer in buffers(entry).items()}
    state = {
        "offset": entry.offset.tolist(),
        "left_padding": entry.left_padding.tolist(),
        "cursor": entry._idx,
        "max_size": entry.max_size,
        "steps": entry._offset,
        "rotated": rotated,
    }
    return LogicalState("attention", parts, state)


def _in_order(buffer: MxArray, cursor: int, wrapped: bool, keep: int, written: int) -> Part:
    ranges, positions = ring_order(buffer.shape[2], cursor, wrapped, keep, written)
    if len(ranges) == 1:
        return first_rows(buffer, ranges[0][1], positions=positions)
    return Part(mx.concatenate([buffer[..., start:stop, :] for start, stop in ranges], axis=2), positions=positions)
