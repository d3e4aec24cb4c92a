"""A reader for each of mlx-lm's and MTPLX's cache classes. It gives an entry's logical state."""

from collections.abc import Callable
from typing import Any

from cacheoracle.reference.logical import LogicalState
from cacheoracle.reference.mlx.caches import compressed, keyed, mtplx, quantized, recurrent, rings, unknown

# By name, so that no runtime has to be imported in order to recognise its classes.
READERS: dict[str, Callable[[Any], LogicalState]] = {
    "KVCache": keyed.plain,
    "ConcatenateKVCache": keyed.plain,
    "ChunkedKVCache": keyed.chunked,
    "BatchKVCache": keyed.batched,
    "RotatingKVCache": rings.rotating,
    "BatchRotatingKVCache": rings.batched,
    "QuantizedKVCache": quantized.quantized,
    "ArraysCache": recurrent.arrays,
    "FixedArraysCache": recurrent.arrays,
    "OwnedRecurrentStateCache": recurrent.owned,
    "LayerCache": compressed.compressed,
    "QSACache": mtplx.sparse,
    "PendingHidden": mtplx.pending,
}
_PACKAGES = ("mlx_lm", "mtplx", "cacheoracle")


def logical_state(entry: Any) -> LogicalState:
    for kind in type(entry).__mro__:
        if kind.__name__ in READERS and kind.__module__.partition(".")[0] in _PACKAGES:
            return READERS[kind.__name__](entry)
        if "state" in vars(kind):  # a subclass with a state of its own may hold more than its parent
            break
    return unknown.through_state(entry)
