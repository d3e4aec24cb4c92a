"""The cache of deepseek_v41: a sliding window, closed compressed groups, and the rows of the group still open."""

from typing import Any

from cacheoracle.reference.logical import LogicalState, Part

_SECOND_AXIS = {
    "window": "position",
    "compress_kv": "group",
    "index_k": "group",
    "pending_kv": "row",
    "pending_gate": "row",
}


def compressed(entry: Any) -> LogicalState:
    parts = {
        name: Part(array, ("batch", axis, "dim"))
        for name, axis in _SECOND_AXIS.items()
        if (array := getattr(entry, name)) is not None
    }
    return LogicalState("attention", parts, {"offset": entry.offset, "max_size": entry.window_size})
