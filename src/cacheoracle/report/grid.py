"""The error by layer and position, from what the comparison already binned. No file is read again."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple, TypeGuard

import numpy as np

from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.report.sentences import origin
from cacheoracle.tensors.dtypes import Array

# A cell is one of these, or else its RMS error over the oracle's RMS. Cells merge by maximum, so nothing is lost.
ABSENT, EQUAL, HASH_ONLY, BITS_ONLY, NON_FINITE = -3.0, -2.0, -1.0, 0.0, math.inf
MEANINGS = {
    EQUAL: "equal",
    HASH_ONLY: "hash differs",
    BITS_ONLY: "zero sign or subnormal",
    NON_FINITE: "NaN or infinity",
}
_PANELS = "keys", "values", "other"


class Grid(NamedTuple):
    title: str
    row_axis: str
    column_axis: str
    rows: list[str]
    edges: list[int]  # the first index of each column, and one past the last
    cells: Array
    marked: tuple[int, int] | None = None  # the cell of the first difference


def edges_of(length: int, most: int) -> Array:
    """Return the edges of at most `most` bins, such that index `i` falls in bin `i * count // length`."""
    count = min(length, most)
    return -(-np.arange(count + 1) * length // count)


def has_size(cell: float | None) -> TypeGuard[float]:
    return cell is not None and BITS_ONLY < cell < NON_FINITE


def span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first}-{last}"


def relative_cells(differing: Array, squares: Array, counts: Array, scale: float) -> Array:
    """Any error in an all-zero oracle counts as 1."""
    with np.errstate(all="ignore"):
        error = np.sqrt(squares / counts) / scale if scale else np.sign(squares)
    return np.where(differing > 0, np.nan_to_num(error, nan=1.0, posinf=1e30), EQUAL)


def layer_grids(result: Result, stage: str | None, most_rows: int, most_columns: int) -> list[Grid]:
    """Return one grid each for the keys, the values and the other tensors with positions, with the same rows."""
    found = [each.comparison for each in result.outcomes if each.comparison.pair.stage == stage]
    found = [each for each in found if each.pair.position_axis is not None and each.pair.b.size]
    layered = [each for each in found if each.pair.oracle.layer is not None]
    found = layered or found
    if all(each.differing == 0 for each in found):
        return []
    names = list(dict.fromkeys(map(row_name, found)))
    source = origin(result)
    bands = _bands(len(names), most_rows, names.index(row_name(source)) if source and source in found else None)
    band_of = {name: bisect_right(bands, number) - 1 for number, name in enumerate(names)}
    rows = [span(names[first], names[stop - 1]) for first, stop in pairwise(bands)]
    edges = edges_of(max(map(_length, found)), most_columns)
    start, first = min(each.pair.start for each in found), result.first
    grids: list[Grid] = []
    for panel in _PANELS:
        members = [each for each in found if (each.pair.oracle.role or "other") == panel]
        if not members:
            continue
        cells, marked = np.full((len(rows), len(edges) - 1), ABSENT), None
        for each in members:
            row = band_of[row_name(each)]
            cells[row] = np.maximum(cells[row], _columns(each, edges))
            if each is first and each.elements:
                position = each.elements[0].index[each.pair.position_axis or 0] - start
                marked = row, int(np.searchsorted(edges, position, "right")) - 1
        title = panel if panel != "other" else "other tensors" if grids else "all tensors"
        row_axis = "layer" if layered else "tensor"
        grids.append(Grid(title, row_axis, "position", rows, (edges + start).tolist(), cells, marked))
    return grids


def _bands(count: int, most: int, origin_row: int | None) -> list[int]:
    """Return the edges of the rows. The origin keeps its own row, and earlier layers share as few as they can."""
    if origin_row is None or count <= most or most < 3:
        return list(edges_of(count, most).tolist())
    later = count - origin_row - 1
    before = max(most - 1 - later, 1) if origin_row else 0
    earlier = edges_of(origin_row, before).tolist() if before else [0]
    return [*earlier, *(origin_row + 1 + edges_of(later, most - 1 - before)).tolist()] if later else [*earlier, count]


def row_name(found: Comparison) -> str:
    key = found.pair.oracle.key
    return key.name if key.layer is None else f"mtp {key.layer}" if key.mtp else str(key.layer)


def _length(found: Comparison) -> int:
    return found.pair.shape[found.pair.position_axis or 0]


def _columns(found: Comparison, edges: Array) -> Array:
    """Each column takes the worst of the tensor's bins that it overlaps."""
    length = _length(found)
    if found.binned_differing is None or found.binned_error_squares is None or found.differing == 0:
        bins = np.array([HASH_ONLY if found.differing is None else EQUAL])
    else:
        counts = np.diff(edges_of(length, len(found.binned_differing))) * (found.pair.b.size // length)
        bins = relative_cells(found.binned_differing, found.binned_error_squares, counts, found.scale)
        if found.non_finite:  # the bins leave such elements out of their sums
            bins[bins == BITS_ONLY] = NON_FINITE
    covered = edges[:-1] < length
    firsts = edges[:-1][covered] * len(bins) // length
    lasts = (np.minimum(edges[1:][covered], length) - 1) * len(bins) // length
    columns = np.full(len(edges) - 1, ABSENT)
    columns[covered] = np.maximum(np.maximum.reduceat(bins, firsts), bins[lasts])
    return columns
