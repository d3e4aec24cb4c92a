"""Conversions between bit patterns. Hardware casts rewrite NaNs, so these use integer operations."""

from functools import cache

import numpy as np

from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, dtype_named, holds


def from_numpy(array: Array) -> tuple[Array, DType]:
    """Return the bits and dtype of a NumPy array, `ml_dtypes` arrays included."""
    dtype = dtype_named(array.dtype.name)
    if array.dtype.byteorder == ">":
        return array.view(dtype.storage).byteswap(), dtype
    return array.view(dtype.storage), dtype


def widen(bits: Array, dtype: DType, target: DType) -> Array:
    """Return the same values in a dtype that holds them. Distinct patterns stay distinct."""
    if dtype == target:
        return bits
    if not dtype.is_float:
        return _integers(bits, dtype).astype(f"<i{target.size}").view(target.storage)
    single = _to_float32(bits, dtype)
    if target == FLOAT32:
        return single
    return _float32_to_float64(single) if target == FLOAT64 else _from_float32(single, target)


def convert(bits: Array, dtype: DType, target: DType) -> tuple[Array, Array]:
    """Return the bits in `target`, and a mask of the elements that it cannot hold. Floats go to floats only."""
    if holds(target, dtype):
        return widen(bits, dtype, target), np.zeros(bits.shape, bool)
    if not dtype.is_float:
        source = _integers(bits, dtype)
        converted = source.astype(f"<i{target.size}").view(target.storage)
        lost = _integers(converted, target) != source
        return converted, lost | (converted > 1) if target.kind == "bool" else lost
    single = _float64_to_float32(bits) if dtype == FLOAT64 else _to_float32(bits, dtype)
    converted = _from_float32(single, target)
    if dtype == FLOAT64:
        return converted, widen(converted, target, FLOAT64) != bits
    return converted, _to_float32(converted, target) != single


def values(bits: Array, dtype: DType) -> Array:
    """Return numbers to compute with: float32 for the floats that it holds, else float64."""
    if dtype == FLOAT64:
        return bits.view("<f8")
    if dtype.is_float:
        return _to_float32(bits, dtype).view("<f4")
    return _integers(bits, dtype).astype(np.float64)


def round_to(numbers: Array, dtype: DType) -> Array:
    """Round to the nearest value of a float dtype, ties to even, and return its bits. Narrow ones go via float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == FLOAT64:
            return numbers.astype("<f8").view("<u8")
        single = numbers.astype("<f4")
        if dtype in (FLOAT32, FLOAT16):
            return np.asarray(single.astype(f"<f{dtype.size}").view(dtype.storage))
    pattern = single.view("<u4")
    if dtype == BFLOAT16:
        rounded = (pattern + (0x7FFF + ((pattern >> 16) & 1))) >> 16
        return np.asarray(np.where(np.isnan(single), (pattern >> 16) | 0x40, rounded), "<u2")
    finite = _float32_patterns(dtype)[: dtype.first_non_finite].view("<f4").astype(np.float64)
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    midpoints = (steps[1:] + steps[:-1]) / 2
    with np.errstate(invalid="ignore"):
        below, above = np.searchsorted(midpoints, np.abs(single)), np.searchsorted(midpoints, np.abs(single), "right")
    magnitude = np.where(np.isnan(single), dtype.sign_bit - 1, np.where(below % 2 == 0, below, above))
    return np.asarray(magnitude | (pattern >> 31) * dtype.sign_bit, dtype.storage)


def magnitudes(bits: Array, dtype: DType) -> Array:
    """Return float patterns without their sign."""
    return np.asarray(bits & (dtype.sign_bit - 1))


def is_nan(bits: Array, dtype: DType) -> Array:
    return magnitudes(bits, dtype) >= dtype.first_nan if dtype.is_float else np.zeros(bits.shape, bool)


def describe(pattern: int, dtype: DType) -> str:
    """Write a pattern's value with the sign of zero and enough digits to tell neighbours apart."""
    bits = np.array([pattern], dtype.storage)
    if not dtype.is_float:
        return str(int(_integers(bits, dtype)[0]))
    sign = "-" if pattern & dtype.sign_bit else "+"
    return sign + str(values(magnitudes(bits, dtype), dtype)[0])


def _integers(bits: Array, dtype: DType) -> Array:
    return bits.view(f"<i{dtype.size}") if dtype.kind == "int" else bits


@cache
def _float32_patterns(dtype: DType) -> Array:
    """Return the float32 pattern of every pattern of a narrow float. It ascends, so a search inverts it."""
    patterns = np.arange(dtype.sign_bit, dtype=np.int64)
    exponent, mantissa = patterns >> dtype.mantissa, patterns & ((1 << dtype.mantissa) - 1)
    bias = (1 << (dtype.exponent - 1)) - 1
    significand = np.where(exponent > 0, mantissa + (1 << dtype.mantissa), mantissa)
    finite = np.ldexp(significand.astype(np.float64), np.maximum(exponent, 1) - bias - dtype.mantissa).astype("<f4")
    # The one NaN of a dtype without infinities has no payload, so it becomes the usual quiet NaN.
    special = 0x7F800000 | (mantissa << (23 - dtype.mantissa)) if dtype.has_infinity else 0x7FC00000
    positive = np.where(patterns >= dtype.first_non_finite, special, finite.view("<u4")).astype("<u4")
    return np.concatenate([positive, positive | np.uint32(0x80000000)])


def _to_float32(bits: Array, dtype: DType) -> Array:
    if dtype == FLOAT32:
        return bits
    if dtype == BFLOAT16:
        return np.asarray(np.left_shift(bits, 16, dtype="<u4"))
    return np.asarray(_float32_patterns(dtype).take(bits))


def _from_float32(single: Array, dtype: DType) -> Array:
    """The result is exact where `dtype` holds the value. Elsewhere it is some other pattern."""
    if dtype == FLOAT32:
        return single
    if dtype == BFLOAT16:
        return np.asarray(single >> 16, "<u2")
    table = _float32_patterns(dtype)
    return np.asarray(np.minimum(np.searchsorted(table, single), table.size - 1), dtype.storage)


def _float32_to_float64(single: Array) -> Array:
    with np.errstate(invalid="ignore"):
        cast = single.view("<f4").astype("<f8").view("<u8")
    wide = single.astype("<u8")
    nan = (wide >> 31 << 63) | (0x7FF << 52) | ((wide & 0x7FFFFF) << 29)
    return np.where(is_nan(single, FLOAT32), nan, cast)


def _float64_to_float32(double: Array) -> Array:
    nan = (double >> 63 << 31) | 0x7F800000 | ((double >> 29) & 0x7FFFFF)
    return np.where(is_nan(double, FLOAT64), nan, round_to(double.view("<f8"), FLOAT32)).astype("<u4")
