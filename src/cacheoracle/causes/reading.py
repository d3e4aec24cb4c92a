"""Choosing, reading and measuring some rows of a tensor, so that a large one is never in memory whole."""

import math
from collections.abc import Iterable

import numpy as np

from cacheoracle.tensors.bits import values
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Source, boxes, whole, with_range
from cacheoracle.tensors.views import Reshaped

ROW = 2  # the axis of rows
BLOCK_ELEMENTS = 1 << 18
Span = tuple[int, int]  # the first row, and one past the last


def folded(source: Source, position_axis: int | None) -> Source:
    """View any tensor as [batch, head, row, dim]."""
    shape, axis = source.shape, position_axis
    if axis == ROW and len(shape) == 4:
        return source
    if axis is not None:
        return Reshaped(source, (1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    width = max(shape[-1], 1) if shape else 1
    if width > BLOCK_ELEMENTS:
        width = next(divisor for divisor in range(4096, 0, -1) if width % divisor == 0)
    return Reshaped(source, (1, 1, math.prod(shape) // width, width))


def read_rows(source: Source, span: Span) -> Array:
    """Return the bits of some rows as [head, row, dim]. The heads of a batch's sequences follow one another."""
    batch, heads, _, dims = source.shape
    return source.read(with_range(whole(source.shape), ROW, *span)).reshape(batch * heads, span[1] - span[0], dims)


def read_numbers(source: Source, *spans: Span) -> Array:
    parts = [read_rows(source, span) for span in spans]
    return values(np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, 1), source.dtype)


def first_elements(source: Source, most: int) -> Array:
    return values(np.ascontiguousarray(source.read(next(boxes(source.shape, most)))), source.dtype).ravel()


def spread_rows(rows: int, most: int, around: Iterable[int] = ()) -> list[Span]:
    """Choose about `most` rows: the first, the last, some runs between them, and those around the given rows."""
    if rows <= most:
        return [(0, rows)]
    runs = min(8, max(most // 8, 2))
    run = max(most // (runs + 2), 1)
    spans = [(0, 3 * run), *((rows * n // (runs - 1) - run, rows * n // (runs - 1)) for n in range(1, runs))]
    return merged([*spans, *((at - 2, at + min(run, 16) + 1) for at in around)], rows)


def merged(spans: Iterable[Span], rows: int) -> list[Span]:
    """Sort the spans, join those that touch, and cut them to a tensor with this many rows."""
    joined: list[Span] = []
    for start, stop in sorted((max(start, 0), min(stop, rows)) for start, stop in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def rows_in(spans: Iterable[Span]) -> Array:
    return np.concatenate([np.arange(*span) for span in spans])


def bin_span(index: int, bins: int, rows: int) -> Span:
    """Return the rows in one of a comparison's bins."""
    return -(-index * rows // bins), -(-(index + 1) * rows // bins)


def finite(native: Array, oracle: Array) -> tuple[Array, Array]:
    """Return both as float64, with zeros wherever either is not finite. Values are capped so that squares are too."""
    usable = np.isfinite(native) & np.isfinite(oracle)
    native, oracle = (np.where(usable, side, 0).astype(np.float64).clip(-1e140, 1e140) for side in (native, oracle))
    return native, oracle


def distance(native: Array, oracle: Array) -> float:
    """Return the relative L2 error over the elements that are finite on both sides."""
    native, oracle = finite(native, oracle)
    return relative_l2(float(np.square(native - oracle).sum()), float(np.square(oracle).sum()))


def median(numbers: Array) -> float:
    """Return the lower median. NumPy's own imports its masked arrays, which takes longer than a small diff."""
    at = (numbers.size - 1) // 2
    return float(np.partition(numbers, at, axis=None)[at]) if numbers.size else 0.0
