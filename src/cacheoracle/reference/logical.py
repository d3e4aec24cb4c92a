"""A cache entry's logical state is its live rows, oldest first, with its offsets, cursors and flags."""

from dataclasses import dataclass, field
from typing import Any

from cacheoracle.tensors.dump import State
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.positions import Positions

DeviceArray = Any  # an array of the back end's framework


@dataclass(frozen=True)
class Part:
    array: DeviceArray
    axes: tuple[str, ...] | None = None
    positions: Positions = field(default_factory=Positions)
    quantization: Quantization | None = None
    unused: DeviceArray | None = None  # the buffer's rows beyond the live ones


@dataclass(frozen=True)
class LogicalState:
    group: str  # "attention" or "recurrent"
    parts: dict[str, Part]
    state: State
    note: str | None = None


def first_rows(buffer: DeviceArray, rows: int, axes: tuple[str, ...] | None = None, **fields: Any) -> Part:
    """Return the live rows of a buffer whose last axis but one is the position."""
    rows = max(rows, 0)
    unused = buffer[..., rows:, :] if rows < buffer.shape[-2] else None
    return Part(buffer[..., :rows, :], axes, unused=unused, **fields)


def buffers(entry: Any) -> dict[str, Any]:
    """Return the entry's keys and values, or nothing if no token has reached it yet."""
    return {role: buffer for role in ("keys", "values") if (buffer := getattr(entry, role)) is not None}
