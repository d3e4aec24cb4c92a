"""The raw hash decides whether two tensors are equal. The value hash only describes."""

from collections.abc import Iterable

import numpy as np
from blake3 import blake3

from cacheoracle.tensors.bits import convert, is_nan, widen
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, Array, DType


class RawHash:
    """The raw hash is BLAKE3 of the little-endian row-major bytes."""

    def __init__(self, state: blake3 | None = None) -> None:
        self._state = blake3() if state is None else state

    def update(self, bits: Array) -> None:
        self._state.update(bits.ravel().view(np.uint8).data)

    def copy(self) -> "RawHash":
        return RawHash(self._state.copy())

    def hexdigest(self) -> str:
        return self._state.hexdigest()


class ValueHash:
    """This hashes floats as float32 (float64 if they need it) with one zero and one NaN, and integers as int64."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self._narrow = RawHash()
        self._wide = RawHash()
        self._needs_wide = False

    def update(self, bits: Array, has_nans: bool = True) -> None:
        dtype = self._dtype
        if not dtype.is_float:
            self._narrow.update((bits.view(f"<i{dtype.size}") if dtype.kind == "int" else bits).astype("<i8"))
            return
        plain = bits
        if has_nans:
            plain = np.where(is_nan(plain, dtype), dtype.first_non_finite | 1 << (dtype.mantissa - 1), plain)
        if (negative_zeros := bits == dtype.sign_bit).any():
            plain = np.where(negative_zeros, 0, plain)
        if dtype == FLOAT64:
            self._wide.update(plain)
            single, lost = convert(plain, dtype, FLOAT32)
            self._needs_wide |= bool(lost.any())
        else:
            single = widen(plain, dtype, FLOAT32)
        self._narrow.update(single)

    def hexdigest(self) -> str:
        return (self._wide if self._needs_wide else self._narrow).hexdigest()


def raw_hash(chunks: Iterable[Array], on_every_core: bool = False) -> str:
    state = RawHash(blake3(max_threads=blake3.AUTO if on_every_core else 1))
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()
