"""Caches that append keys and values to a buffer. Latent attention keeps its latent and its rotary part in one."""

from typing import Any

from cacheoracle.reference.logical import LogicalState, buffers, first_rows
from cacheoracle.tensors.positions import Positions


def plain(entry: Any) -> LogicalState:
    offset = int(entry.offset)
    parts = {role: first_rows(buffer, offset) for role, buffer in buffers(entry).items()}
    return LogicalState("attention", parts, {"offset": offset})


def chunked(entry: Any) -> LogicalState:
    offset, start = int(entry.offset), int(entry.start_position)
    parts = {
        role: first_rows(buffer, offset - start, positions=Positions.starting_at(start))
        for role, buffer in buffers(entry).items()
    }
    state = {"offset": offset, "chunk_size": entry.chunk_size, "start_position": start}
    note = (
        "A chunked cache starts beyond its own offset, so it has lost its rows. mlx-lm 0.31 does this in a second "
        "forward when a chunk is shorter than its buffer: upgrade it."
    )
    return LogicalState("attention", parts, state, note if start > offset else None)


def batched(entry: Any) -> LogicalState:
    parts = {role: first_rows(buffer, entry._idx) for role, buffer in buffers(entry).items()}
    state = {"offset": entry.offset.tolist(), "left_padding": entry.left_padding.tolist(), "cursor": entry._idx}
    return LogicalState("attention", parts, state)
