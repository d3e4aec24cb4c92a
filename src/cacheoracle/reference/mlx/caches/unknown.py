"""A cache class that has no reader is taken at its word: whatever its `state` gives."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.logical import LogicalState, Part
from cacheoracle.tensors.dump import State


def through_state(entry: Any) -> LogicalState:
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
