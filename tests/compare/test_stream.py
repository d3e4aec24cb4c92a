"""The streamed figures against the same figures from whole arrays."""

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3

from cacheoracle.align.pair import Pair
from cacheoracle.compare.comparison import LISTED_ELEMENTS, POSITION_BINS, Tolerance
from cacheoracle.compare.stream import compare, differences
from cacheoracle.tensors.dump import Tensor


def pair_of(a, b, name="layers.0.keys", **fields):
    return Pair(Tensor.of(name, a), Tensor.of(name, b), **fields)


@pytest.mark.parametrize("shape", [(1, 3, 9000, 64), (2, 2, 5, 7), (2, 1, 3, 600_001)])
@pytest.mark.parametrize("share", [1.0, 0.01, 1e-5])
@pytest.mark.parametrize("native_dtype", [ml_dtypes.bfloat16, np.float32])
def test_statistics_hashes_and_earliest_elements(shape, share, native_dtype):
    random = np.random.default_rng(1)
    b = random.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
    changed = random.random(shape, np.float32) < share
    changed[-1, -1, -1, -1] = True
    a = (b.view(np.uint16) + changed).view(ml_dtypes.bfloat16).astype(native_dtype)
    error = a.astype(np.float64) - b.astype(np.float64)

    found = compare(pair_of(a, b))

    assert (found.raw_a, found.raw_b) == (blake3(a.tobytes()).hexdigest(), blake3(b.tobytes()).hexdigest())
    assert found.differing == found.outside == changed.sum()
    assert found.max_error == np.abs(error).max()
    assert found.error_squares == pytest.approx(np.square(error).sum(), rel=1e-3)
    earliest = np.argwhere(np.moveaxis(changed, 2, 0)[: 8 + int(8 / share)])[:LISTED_ELEMENTS, [1, 2, 0, 3]]
    assert [list(element.index) for element in found.elements] == earliest.tolist()
    bins = np.arange(shape[2]) * min(shape[2], POSITION_BINS) // shape[2]
    np.testing.assert_array_equal(found.binned_differing, np.bincount(bins, changed.sum((0, 1, 3))))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_relative_error_holds_at_any_magnitude(scale):
    b = np.full((1, 1, 4, 8), scale, np.float32)
    assert compare(pair_of(b * np.float32(1.5), b)).relative_error == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize(
    ("a", "b", "accepted"),
    [
        (1.25, 1.0, True),
        (1.75, 1.0, False),
        (-0.0, 0.0, True),
        (np.nan, 1.0, False),
        (1.0, np.nan, False),
        (-np.nan, np.nan, False),
        (1.0, np.inf, False),
        (-np.inf, np.inf, False),
    ],
)
def test_a_tolerance_accepts_finite_errors_alone(a, b, accepted):
    pair = pair_of(np.array([a], np.float32), np.array([b], np.float32), "x")
    assert compare(pair, Tolerance(atol=0.25, rtol=0.25)).within_tolerance is accepted


def test_no_tolerance_accepts_another_integer():
    assert not compare(pair_of(np.array([5]), np.array([6]), "tokens"), Tolerance(atol=100)).within_tolerance


def test_a_declared_range_is_reported_in_the_oracles_coordinates_with_whole_hashes():
    b = np.arange(80, dtype=np.float32).reshape(1, 2, 10, 4)
    a = b[:, :, 3:8].copy()
    a[0, 1, 2, 3] = -1
    pair = pair_of(a, b, declared_rows=(3, 8))
    found = compare(pair)
    assert [element.index for element in found.elements] == [(0, 1, 5, 3)]
    assert [indices.tolist() for indices, _, _ in differences(pair)] == [[[0, 1, 5, 3]]]
    assert found.raw_b == blake3(b.tobytes()).hexdigest()
