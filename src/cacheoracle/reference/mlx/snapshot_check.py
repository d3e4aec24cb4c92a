"""Put given bits in a real mlx-lm cache, to see what a snapshot, a restore and later writes do to them."""

import tempfile
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, KVCache

from cacheoracle.reference.entries import copy_entry
from cacheoracle.reference.mlx.arrays import MxArray, from_bits, restore_array, snapshot_array, to_bits
from cacheoracle.tensors.dtypes import Array, DType
from cacheoracle.tensors.sources import Shape


@dataclass(frozen=True)
class SnapshotCheck:
    banked: Array  # the snapshot's bits, read after both caches were written to
    restored: Array
    source_intact: bool
    bank_intact: bool
    offsets_intact: bool


def try_policy(bits: Array, dtype: DType, as_rows: bool, policy: str, clone: bool) -> SnapshotCheck:
    """Snapshot, restore and overwrite the bits. They go in a KVCache with `as_rows`, else in recurrent state."""

    def bank_of(entry: Any) -> Any:
        return copy_entry(entry, lambda array: snapshot_array(array, policy))

    def read(entry: Any) -> Array:
        return _read(entry, bits.shape)

    # Reading a lazy snapshot would evaluate it, so what it should hold is read from a twin.
    undisturbed = read(bank_of(_installed(bits, dtype, as_rows)))
    source = _installed(bits, dtype, as_rows)
    bank = bank_of(source)
    borrower = copy_entry(bank, lambda array: restore_array(array, clone))
    restored, offsets = read(borrower), [_offset(borrower)]
    _overwrite(borrower)
    source_intact = np.array_equal(read(source), bits)
    offsets.append(_offset(source))
    _overwrite(source)
    banked = read(bank)
    rows = bits.shape[2] if as_rows else None
    offsets_intact = all(offset == rows for offset in (*offsets, _offset(bank)))
    return SnapshotCheck(banked, restored, source_intact, np.array_equal(banked, undisturbed), offsets_intact)


def through_cache(bits: Array, dtype: DType) -> Array:
    return _read(_installed(bits, dtype, as_rows=True), bits.shape)


def through_cast(bits: Array, dtype: DType) -> Array:
    """Cast to float32 and back by MLX's own `astype`, as a script that exports by hand would."""
    return to_bits(from_bits(bits, dtype).astype(mx.float32).astype(from_bits(bits, dtype).dtype))[0]


def through_file(bits: Array, dtype: DType) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        mx.save_safetensors(path := f"{folder}/patterns.safetensors", {"x": from_bits(bits, dtype)})
        return to_bits(mx.load(path)["x"])[0]


def _installed(bits: Array, dtype: DType, as_rows: bool) -> Any:
    array = from_bits(bits, dtype)
    if as_rows:
        entry = KVCache()
        entry.update_and_fetch(array, array)
    else:
        entry = ArraysCache(1)
        entry[0] = array
    mx.eval(_live(entry))
    return entry


def _live(entry: Any) -> MxArray:
    return entry.keys[..., : entry.offset, :] if isinstance(entry, KVCache) else entry[0]


def _read(entry: Any, shape: Shape) -> Array:
    """Return the rows that were installed, wherever the offset now is."""
    return to_bits(entry.keys[..., : shape[2], :] if isinstance(entry, KVCache) else entry[0])[0]


def _offset(entry: Any) -> int | None:
    return entry.offset if isinstance(entry, KVCache) else None


def _overwrite(entry: Any) -> None:
    """Write other bits in place, as decoding after a rollback does."""
    if isinstance(entry, KVCache):
        last, dtype = to_bits(_live(entry)[..., -1:, :])
        entry.trim(1)
        for _ in range(2):
            mx.eval(entry.update_and_fetch(*[from_bits(last ^ 1, dtype)] * 2))
    else:
        held, dtype = to_bits(entry[0])
        entry[0][...] = from_bits(np.asarray(held ^ 1), dtype)
        mx.eval(entry[0])
