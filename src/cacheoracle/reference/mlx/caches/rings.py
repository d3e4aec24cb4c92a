"""Caches that overwrite their oldest rows. After a forward of several tokens they can hold more than their window."""

from typing import Any

import mlx.core as mx

from cacheoracle.reference.mlx.arrays import MxArray
from cacheoracle.reference.mlx.caches.logical import Logical, Part, buffers, first_rows


def rotating(entry: Any) -> Logical:
    offset, cursor, keep = int(entry.offset), int(entry._idx), int(entry.keep)
    parts = {role: _in_order(buffer, cursor, cursor < offset, keep, offset) for role, buffer in buffers(entry).items()}
    return Logical("attention", parts, {"offset": offset, "cursor": cursor, "keep": keep, "max_size": entry.max_size})


def batched(entry: Any) -> Logical:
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
    return Logical("attention", parts, state)


def _in_order(buffer: MxArray, cursor: int, wrapped: bool, keep: int, written: int) -> Part:
    size = buffer.shape[2]
    rows = size if wrapped else cursor
    details = {"first_position": keep + written - rows, "keep": keep} if written > rows else {}
    if not wrapped or cursor == size:
        return first_rows(buffer, rows, None, **details)
    pieces = buffer[..., :keep, :], buffer[..., cursor:, :], buffer[..., keep:cursor, :]
    return Part(mx.concatenate(pieces, axis=2), details=details)
