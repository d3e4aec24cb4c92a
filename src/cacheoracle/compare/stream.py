"""The comparison: one pass over a pair, in chunks, that hashes both sides and measures what differs."""

from collections.abc import Callable, Iterator

import numpy as np

from cacheoracle.compare.comparison import LISTED_ELEMENTS, POSITION_BINS, Comparison, Element, Tolerance
from cacheoracle.compare.pair import Pair
from cacheoracle.tensors.bits import convert, values, widen
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hashes import RawHash
from cacheoracle.tensors.health import Health, health_of
from cacheoracle.tensors.sources import Box, boxes


def compare(
    pair: Pair, tolerance: Tolerance | None = None, advance: Callable[[int], None] = lambda _: None
) -> Comparison:
    found = _compare_bytes(pair, tolerance, advance) if pair.has_bytes else _compare_hashes(pair)
    pair.native.check_hash(found.raw_a)
    pair.oracle.check_hash(found.raw_b)
    return found


def differences(pair: Pair) -> Iterator[tuple[Array, Array, Array]]:
    """Every differing element, a chunk at a time in row-major order: indices, native bits, oracle bits."""
    for box in boxes(pair.shape):
        a, b = pair.bits(box)
        unequal = a != b
        if unequal.any():
            yield np.argwhere(unequal) + np.array(_corner(pair, box), np.int64), a[unequal], b[unequal]


def _compare_bytes(pair: Pair, tolerance: Tolerance | None, advance: Callable[[int], None]) -> Comparison:
    found = Comparison(pair)
    dtype_a, dtype_b = pair.a.dtype, pair.b.dtype
    hash_b, health_a, health_b = RawHash(), Health(), Health()
    hash_a = hash_b if dtype_a == dtype_b else RawHash()  # one state serves both until their bytes part
    for box in boxes(pair.shape):
        stored_a, stored_b = pair.a.data.read(box), pair.b.data.read(box)
        a, b = widen(stored_a, dtype_a, pair.dtype), widen(stored_b, dtype_b, pair.dtype)
        unequal = a != b
        health = health_of(stored_b, dtype_b)
        health_b += health
        if unequal.any():
            hash_a = hash_b.copy() if hash_a is hash_b else hash_a
            health = health_of(stored_a, dtype_a)
            _measure(found, box, np.atleast_1d(a), np.atleast_1d(b), np.atleast_1d(unequal), tolerance)
        health_a += health
        hash_b.update(stored_b)
        if hash_a is not hash_b:
            hash_a.update(stored_a)
        advance(b.size)
    found.raw_a, found.health_a = (hash_a.hexdigest(), health_a) if pair.a is pair.native else _survey(pair.native)
    found.raw_b, found.health_b = (hash_b.hexdigest(), health_b) if pair.b is pair.oracle else _survey(pair.oracle)
    return found


def _measure(found: Comparison, box: Box, a: Array, b: Array, unequal: Array, tolerance: Tolerance | None) -> None:
    pair = found.pair
    count = int(np.count_nonzero(unequal))
    found.differing = (found.differing or 0) + count
    x, y = values(a, pair.dtype), values(b, pair.dtype)
    with np.errstate(all="ignore"):
        error = x - y
        squares = error * error
        oracle_squares = float((y * y).sum())
        if not np.isfinite(float(squares.sum()) + oracle_squares):
            finite = np.isfinite(x) & np.isfinite(y)
            found.non_finite += int(np.count_nonzero(unequal & ~finite))
            error = np.where(finite, x.astype(np.float64) - y, 0.0)
            squares = error * error
            oracle_squares = float(np.square(y[finite], dtype=np.float64).sum())
        if tolerance is not None and pair.dtype.is_float:
            wide = y.astype(np.float64)
            gap = np.abs(x - wide)
            count = int(
                np.count_nonzero(
                    unequal & ~(np.isfinite(gap) & (gap <= tolerance.atol + tolerance.rtol * np.abs(wide)))
                )
            )
        found.outside += count
        found.max_error = max(found.max_error, float(error.max()), -float(error.min()))
        found.error_squares += float(squares.sum())
        found.oracle_squares += oracle_squares
        found.oracle_count += b.size
        if (axis := pair.position_axis) is not None:
            _bin_by_position(found, box[axis], axis, unequal, squares)
    _list_earliest(found, box, a, b, unequal)


def _bin_by_position(found: Comparison, rows: slice, axis: int, unequal: Array, squares: Array) -> None:
    length = found.pair.shape[axis]
    count = min(length, POSITION_BINS)
    if found.binned_differing is None or found.binned_error_squares is None:
        found.binned_differing, found.binned_error_squares = np.zeros(count), np.zeros(count)
    bins = np.arange(rows.start, rows.stop) * count // length
    others = tuple(other for other in range(unequal.ndim) if other != axis)
    found.binned_differing += np.bincount(bins, unequal.sum(others, np.int32), count)
    found.binned_error_squares += np.bincount(bins, squares.sum(others), count)


def _list_earliest(found: Comparison, box: Box, a: Array, b: Array, unequal: Array) -> None:
    axis, corner = found.pair.position_axis or 0, _corner(found.pair, box)
    if not box:
        found.elements = [Element((), int(a[0]), int(b[0]))]
        return
    if len(found.elements) == LISTED_ELEMENTS and corner[axis] >= found.elements[-1].index[axis]:
        return
    by_position = np.moveaxis(unequal, axis, 0)
    for flat in np.flatnonzero(by_position)[:LISTED_ELEMENTS]:
        position, *others = map(int, np.unravel_index(flat, by_position.shape))
        local = (*others[:axis], position, *others[axis:])
        index = tuple(start + step for start, step in zip(corner, local, strict=True))
        found.elements.append(Element(index, int(a[local]), int(b[local])))
    found.elements = sorted(found.elements, key=lambda element: (element.index[axis], element.index))[:LISTED_ELEMENTS]


def _corner(pair: Pair, box: Box) -> list[int]:
    return [part.start + pair.start * (axis == pair.position_axis) for axis, part in enumerate(box)]


def _compare_hashes(pair: Pair) -> Comparison:
    found = Comparison(pair)
    found.raw_a, found.health_a = _survey(pair.native)
    found.raw_b, found.health_b = _survey(pair.oracle)
    if pair.native.shape != pair.oracle.shape:
        same = False
    elif pair.native.dtype == pair.oracle.dtype:
        same = found.raw_a == found.raw_b
    else:
        _ = pair.dtype  # refuses dtypes that cannot be compared
        held, hashed = (pair.native, pair.oracle) if pair.native.source else (pair.oracle, pair.native)
        same = _hash_as(held, hashed) == hashed.raw
    found.differing = 0 if same else None
    return found


def _hash_as(tensor: Tensor, other: Tensor) -> str | None:
    """The hash that `tensor` would have in the dtype of `other`; None if that dtype would lose a bit."""
    state = RawHash()
    for chunk in tensor.data.chunks():
        converted, lost = convert(chunk, tensor.dtype, other.dtype)
        if lost.any():
            return None
        state.update(converted)
    return state.hexdigest()


def _survey(tensor: Tensor) -> tuple[str, Health | None]:
    if tensor.source is None:
        return str(tensor.raw), tensor.health
    state, health = RawHash(), Health()
    for chunk in tensor.source.chunks():
        state.update(chunk)
        health += health_of(chunk, tensor.dtype)
    return state.hexdigest(), health
