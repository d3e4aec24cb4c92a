"""Conversions against ml_dtypes and NumPy, which share no code with ours."""

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3

from cacheoracle.tensors.bits import convert, round_to, values, widen
from cacheoracle.tensors.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, wider
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.health import Health

NARROW = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
}
narrow_floats = pytest.mark.parametrize("name", NARROW)
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def every_pattern(name):
    dtype = DTYPES[name]
    return np.arange(2 * dtype.sign_bit).astype(dtype.storage), dtype


@narrow_floats
def test_every_pattern_has_its_value(name):
    bits, dtype = every_pattern(name)
    expected = bits.view(NARROW[name]).astype(np.float32)
    np.testing.assert_array_equal(values(bits, dtype), expected)
    np.testing.assert_array_equal(np.signbit(values(bits, dtype)), np.signbit(expected))


@narrow_floats
@pytest.mark.parametrize("wide", [FLOAT32, FLOAT64], ids=str)
def test_widening_keeps_every_pattern_apart_and_can_be_undone(name, wide):
    bits, dtype = every_pattern(name)
    widened = widen(bits, dtype, wide)
    back, lost = convert(widened, wide, dtype)
    assert np.unique(widened).size == bits.size
    assert not lost.any()
    np.testing.assert_array_equal(back, bits)


@narrow_floats
def test_narrowing_reports_each_lost_bit(name):
    bits, dtype = every_pattern(name)
    assert convert(widen(bits, dtype, FLOAT32) ^ 1, FLOAT32, dtype)[1].all()


@narrow_floats
def test_rounding_goes_to_nearest_and_ties_to_even(name):
    bits, dtype = every_pattern(name)
    grid = bits[: dtype.first_non_finite].view(NARROW[name]).astype(np.float64)
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    numbers = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])
    np.testing.assert_array_equal(round_to(numbers, dtype), numbers.astype(NARROW[name]).view(dtype.storage))


@narrow_floats
def test_health_counts_nans_and_infinities(name):
    bits, dtype = every_pattern(name)
    numbers = bits.view(NARROW[name]).astype(np.float32)
    expected = Health(np.isnan(numbers).sum(), np.isinf(numbers).sum(), all_zero=False)
    assert Tensor.of("x", bits, dtype).measured().health == expected
    assert Tensor.of("x", bits[[0, dtype.sign_bit]], dtype).measured().health == Health(0, 0, all_zero=True)


def test_dtypes_meet_only_where_nothing_is_lost():
    assert wider(BFLOAT16, FLOAT16) == FLOAT32
    assert wider(DTYPES["int8"], DTYPES["uint32"]) == DTYPES["int64"]
    assert wider(DTYPES["int64"], DTYPES["uint64"]) is None
    assert wider(DTYPES["int32"], FLOAT32) is None


def test_the_raw_hash_is_blake3_of_little_endian_row_major_bytes():
    array = np.random.default_rng(0).normal(size=(3, 700, 500)).astype("<f4")
    expected = blake3(array.tobytes()).hexdigest()
    assert Tensor.of("x", array).measured().raw == expected
    assert Tensor.of("x", np.asfortranarray(array.astype(">f4"))).measured().raw == expected


def test_the_value_hash_is_blind_to_width_zero_sign_and_nan_payload_alone():
    def hashes(patterns, dtype):
        measured = Tensor.of("x", np.array(patterns, dtype.storage), dtype).measured()
        return measured.raw, measured.value

    raw, value = hashes([0x3F80, 0x0000, 0x7FC0], BFLOAT16)
    for other in (
        hashes([0x3F80, 0x8000, 0x7FC0], BFLOAT16),
        hashes([0x3F80, 0x0000, 0xFF81], BFLOAT16),
        hashes([0x3C00, 0x8000, 0x7C01], FLOAT16),
        hashes([0x3FF << 52, 1 << 63, (0x7FF << 52) + 1], FLOAT64),
    ):
        assert other[0] != raw
        assert other[1] == value
    assert hashes([0x3F81, 0x0000, 0x7FC0], BFLOAT16)[1] != value
