"""What MTPLX keeps beside keys and values."""

from typing import Any

from cacheoracle.reference.logical import LogicalState, Part, first_rows
from cacheoracle.reference.mlx.caches.keyed import plain


def sparse(entry: Any) -> LogicalState:
    """A QSACache: keys and values, the indexer's key for each token, and its pooled key for each full block."""
    offset, parts = int(entry.offset), plain(entry.kv).parts
    blocks = min(int(entry.pooled_len), offset // entry.ratio)
    if entry.raw_keys is not None:
        parts["index_keys"] = first_rows(entry.raw_keys, offset, ("batch", "position", "dim"))
    if entry.pooled is not None and blocks:
        parts["index_blocks"] = first_rows(entry.pooled, blocks, ("batch", "block", "dim"))
    return LogicalState("attention", parts, {"offset": offset, "blocks": blocks, "block_size": entry.ratio})


def pending(entry: Any) -> LogicalState:
    parts = {} if entry.hidden is None else {"hidden": Part(entry.hidden, ("batch", "position", "dim"))}
    return LogicalState("recurrent", parts, {})
