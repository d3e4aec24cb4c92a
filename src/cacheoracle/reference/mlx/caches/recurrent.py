"""Convolution windows and recurrent state. The slots have numbers only: each architecture gives them its meaning."""

from collections.abc import Iterable
from typing import Any

from cacheoracle.reference.logical import LogicalState, Part


def arrays(entry: Any) -> LogicalState:
    return _slots(entry, entry.cache)


def owned(entry: Any) -> LogicalState:
    return _slots(entry, entry.state)


def _slots(entry: Any, slots: Iterable[Any]) -> LogicalState:
    parts = {f"state.{slot}": Part(array) for slot, array in enumerate(slots) if array is not None}
    marks = {name: getattr(entry, name, None) for name in ("left_padding", "lengths")}
    return LogicalState("recurrent", parts, {name: mark.tolist() for name, mark in marks.items() if mark is not None})
