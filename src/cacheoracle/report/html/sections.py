"""Cross sections of one tensor's error, from one pass over it in bounded memory."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cacheoracle.compare.comparison import Comparison
from cacheoracle.progress import progress
from cacheoracle.report.grid import NON_FINITE, Grid, edges_of, relative_cells, span
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Box, boxes

MOST_ROWS, MOST_COLUMNS = 64, 256


@dataclass
class _Section:
    """A section sums over every axis but two. Without a row axis it has one row."""

    axes: tuple[int | None, int]
    edges: tuple[Array, Array]
    sums: Array  # elements that differ, then squared errors

    def add(self, box: Box, unequal: Array, squares: Array) -> None:
        row_axis, column_axis = self.axes
        others = tuple(axis for axis in range(len(box)) if axis not in self.axes)
        row, column = (self._bins(box, axis, edges) for axis, edges in zip(self.axes, self.edges, strict=True))
        cells = (row[:, None] * self.sums.shape[2] + column).ravel()
        for total, terms in zip(self.sums, (unequal, squares), strict=True):
            plane = terms.sum(others, np.float64)
            plane = plane.T if row_axis is not None and row_axis > column_axis else plane
            total += np.bincount(cells, plane.ravel(), total.size).reshape(total.shape)

    @staticmethod
    def _bins(box: Box, axis: int | None, edges: Array) -> Array:
        indices = np.zeros(1, int) if axis is None else np.arange(box[axis].start, box[axis].stop)
        return np.asarray(np.searchsorted(edges, indices, "right") - 1)


def cross_sections(found: Comparison) -> list[Grid]:
    """Map head by dimension and position by dimension, or else the last two axes that are longer than 1."""
    pair = found.pair
    if not found.differing or not pair.shape:
        return []
    sections = []
    for axes in _planes(pair.oracle.axis_names, pair.shape):
        rows, columns = edges_of(_size(found, axes[0]), MOST_ROWS), edges_of(_size(found, axes[1]), MOST_COLUMNS)
        sections.append(_Section(axes, (rows, columns), np.zeros((2, len(rows) - 1, len(columns) - 1))))
    with progress("Drawing", pair.b.size) as advance, np.errstate(all="ignore"):
        for box in boxes(pair.shape):
            a, b = pair.bits(box)
            if (unequal := a != b).any():
                squares = np.square(values(a, pair.dtype).astype(np.float64) - values(b, pair.dtype))
                squares = np.where(unequal, np.nan_to_num(squares, nan=np.inf, posinf=np.inf), 0.0)
                for section in sections:
                    section.add(box, unequal, squares)
            advance(b.size)
    return [_grid(found, section) for section in sections]


def _planes(names: tuple[str, ...], shape: tuple[int, ...]) -> list[tuple[int | None, int]]:
    last = len(shape) - 1
    if "head" in names[:-1] and "position" in names[:-1]:
        return [(names.index("head"), last), (names.index("position"), last)]
    long = [axis for axis, size in enumerate(shape) if size > 1] or [last]
    return [(long[-2] if len(long) > 1 else None, long[-1])]


def _size(found: Comparison, axis: int | None) -> int:
    return 1 if axis is None else found.pair.shape[axis]


def _grid(found: Comparison, section: _Section) -> Grid:
    pair, (rows, columns) = found.pair, section.edges
    differing, squares = section.sums
    folded = pair.b.size // int(rows[-1] * columns[-1])
    cells = relative_cells(differing, squares, np.outer(np.diff(rows), np.diff(columns)) * folded, found.scale)
    if found.non_finite:
        cells[np.isinf(squares)] = NON_FINITE
    rows, columns = (
        edges + pair.start * (axis is not None and axis == pair.position_axis)
        for axis, edges in zip(section.axes, section.edges, strict=True)
    )
    first = [0 if axis is None else found.elements[0].index[axis] for axis in section.axes]
    marked = int(np.searchsorted(rows, first[0], "right")) - 1, int(np.searchsorted(columns, first[1], "right")) - 1
    row_axis, column_axis = ("" if axis is None else pair.oracle.axis_names[axis] for axis in section.axes)
    labels = [span(start, stop - 1) if row_axis else "" for start, stop in pairwise(rows)]
    title = f"{row_axis} by {column_axis}" if row_axis else f"along {column_axis}"
    return Grid(title, row_axis, column_axis, labels, columns.tolist(), cells, marked)
