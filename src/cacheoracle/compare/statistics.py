"""Measures the size and place of the differences in one chunk, and sums them over a pair."""

import math
from dataclasses import dataclass

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.compare.comparison import LISTED_ELEMENTS, POSITION_BINS, Comparison, Element, Tolerance
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Box

_LEAST_FLOAT32_SUM = 1e-25  # below this, the squares may have underflowed


@dataclass(frozen=True)
class ChunkStatistics:
    box: Box
    size: int
    differing: Array  # by position; one entry where there are no positions
    error_squares: Array  # likewise
    oracle_squares: float
    max_error: float
    non_finite: int
    outside: int
    elements: list[Element]

    def add_to(self, found: Comparison) -> None:
        found.differing = (found.differing or 0) + int(self.differing.sum())
        found.outside += self.outside
        found.non_finite += self.non_finite
        found.max_error = max(found.max_error, self.max_error)
        found.error_squares += float(self.error_squares.sum(dtype=np.float64))
        found.oracle_squares += self.oracle_squares
        found.oracle_count += self.size
        axis = found.pair.position_axis
        if self.elements:
            earliest = sorted(
                found.elements + self.elements, key=lambda each: (each.index[axis or 0 :][:1], each.index)
            )
            found.elements = earliest[:LISTED_ELEMENTS]
        if axis is not None:
            length = found.pair.shape[axis]
            count = min(length, POSITION_BINS)
            if found.binned_differing is None or found.binned_error_squares is None:
                found.binned_differing, found.binned_error_squares = np.zeros(count), np.zeros(count)
            bins = np.arange(self.box[axis].start, self.box[axis].stop) * count // length
            found.binned_differing += np.bincount(bins, self.differing, count)
            found.binned_error_squares += np.bincount(bins, self.error_squares, count)


def corner(pair: Pair, box: Box) -> list[int]:
    """Return the index, in the oracle's whole tensor, of the box's first element."""
    return [part.start + pair.start * (axis == pair.position_axis) for axis, part in enumerate(box)]


def measure_chunk(found: Comparison, box: Box, a: Array, b: Array, tolerance: Tolerance | None) -> ChunkStatistics:
    """`a` and `b` are bits at the pair's dtype."""
    pair, axis = found.pair, found.pair.position_axis
    folded = (1, 1, b.size) if axis is None else (math.prod(b.shape[:axis]), b.shape[axis], -1)
    unequal = (a != b).reshape(folded)
    count = int(np.count_nonzero(unequal))
    x, y = (values(side.reshape(folded), pair.dtype) for side in (a, b))
    non_finite = 0
    with np.errstate(all="ignore"):
        outside = count if tolerance is None or not pair.dtype.is_float else _outside(x, y, unequal, tolerance)
        error = x - y
        error_squares, oracle_squares = _squares(error), _squares(y)
        if not all(_LEAST_FLOAT32_SUM < sums.sum() < math.inf for sums in (error_squares, oracle_squares)):
            finite = np.isfinite(x) & np.isfinite(y)
            non_finite = int(np.count_nonzero(unequal & ~finite))
            x, y = (np.where(finite, side, 0).astype(np.float64) for side in (x, y))
            error = x - y
            error_squares, oracle_squares = _squares(error), _squares(y)
        total = float(oracle_squares.sum(dtype=np.float64))
    return ChunkStatistics(
        box,
        b.size,
        _counts(unequal),
        error_squares,
        total,
        max(float(error.max()), -float(error.min())),
        non_finite,
        outside,
        _earliest(found, box, a, b, unequal.reshape(b.shape)),
    )


def _squares(folded: Array) -> Array:
    return np.asarray(np.einsum("opi,opi->p", folded, folded))


def _counts(unequal: Array) -> Array:
    """Count differences by position. Counting the set bits of words is several times faster than summing flags."""
    if unequal.shape[2] % 8 == 0 and unequal.flags.c_contiguous:
        unequal = np.bitwise_count(unequal.view(np.uint64))
    return np.asarray(np.einsum("opi->p", unequal.astype(np.int32)))


def _outside(x: Array, y: Array, unequal: Array, tolerance: Tolerance) -> int:
    wide = y.astype(np.float64)
    gap = np.abs(x - wide)
    accepted = np.isfinite(gap) & (gap <= tolerance.atol + tolerance.rtol * np.abs(wide))
    return int(np.count_nonzero(unequal & ~accepted))


def _earliest(found: Comparison, box: Box, a: Array, b: Array, unequal: Array) -> list[Element]:
    if not box:
        return [Element((), int(a), int(b))]
    axis, start, listed = found.pair.position_axis or 0, corner(found.pair, box), found.elements
    if len(listed) == LISTED_ELEMENTS and start[axis] >= listed[-1].index[axis]:
        return []  # the list holds earlier chunks only, so it wins a tie
    by_position = np.moveaxis(unequal, axis, 0)
    flags = by_position.ravel()
    first = int(flags.argmax())
    nearby = np.flatnonzero(flags[first : first + 1024])
    offsets = nearby if nearby.size >= LISTED_ELEMENTS else np.flatnonzero(flags[first:])
    positions, *others = np.unravel_index(first + offsets[:LISTED_ELEMENTS], by_position.shape)
    local = (*others[:axis], positions, *others[axis:])
    indices = map(tuple, (np.array(local).T + start).tolist())
    return list(map(Element, indices, a[local].tolist(), b[local].tolist()))
