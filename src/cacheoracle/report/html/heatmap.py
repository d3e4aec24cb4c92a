"""Grids as SVG geometry, on one logarithmic colour scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from markupsafe import Markup

from cacheoracle.report.grid import ABSENT, BITS_ONLY, EQUAL, HASH_ONLY, MEANINGS, NON_FINITE, Grid, has_size, span
from cacheoracle.text import clipped, percent, safe

SHADES = 16  # as many as the style sheet has
WIDTH = 500
_MOST_CELLS_WITH_TIPS = 2600
KINDS = {EQUAL: "equal", HASH_ONLY: "hashed", BITS_ONLY: "bits", NON_FINITE: "broken"}

Tick = tuple[float, str]


@dataclass(frozen=True)
class Heatmap:
    grid: Grid
    left: float
    cell_width: float
    cell_height: float
    paths: dict[str, Markup]  # by class, in units of cells
    row_ticks: list[Tick]
    column_ticks: list[Tick]
    tips: list[tuple[int, int, str]]
    width: int


@dataclass(frozen=True)
class Heatmaps:
    maps: list[Heatmap]
    kinds: dict[str, str]  # the classes in use that are no shade, with their meanings
    ticks: list[str]  # evenly spaced along the shades; empty if none is in use


def heatmaps(grids: Sequence[Grid]) -> Heatmaps:
    """The scale always ends at 100%, so noise is pale on any page."""
    errors = np.concatenate(
        [grid.cells[(grid.cells > BITS_ONLY) & (grid.cells < NON_FINITE)] for grid in grids] or [np.empty(0)]
    )
    decades = min(max(math.ceil(-math.log10(np.quantile(errors, 0.05))), 2), 8) if errors.size else 0
    decades += decades % 2 * (decades > 4)
    ticks = [decade(power, -decades) for power in range(-decades, 1, 1 + (decades > 4))] if decades else []
    rows = max((len(grid.rows) for grid in grids), default=0)
    height = min(24 * rows, max(200, 4.5 * rows))
    maps = [_heatmap(grid, decades, WIDTH if len(grids) > 1 else 2 * WIDTH, height) for grid in grids]
    kinds = {kind: MEANINGS[cell] for cell, kind in KINDS.items() if any(kind in each.paths for each in maps)}
    return Heatmaps(maps, kinds, ticks)


def decade(power: int, lowest: int) -> str:
    """Label a power of ten. A scale uses percentages, unless it reaches too low for them."""
    return percent(10.0**power) if lowest >= -4 else f"1e{power}" if power else "1"


def round_step(length: float, most: float) -> int:
    """Return the smallest of 1, 2, 5, 10 ... that cuts `length` into at most `most` parts."""
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    return int(next(step for step in steps if length <= most * step))


def _heatmap(grid: Grid, decades: int, width: int, height: float) -> Heatmap:
    rows = [clipped(safe(row), 22) for row in grid.rows]
    left = 26 + 6.4 * max(2, *map(len, rows))
    columns = len(grid.edges) - 1
    cell_width, cell_height = (width - left - 10) / columns, height / len(rows)
    strokes: dict[str, list[str]] = {}
    tips = []
    for y, cells in enumerate(grid.cells.tolist()):
        x = 0
        for kind, run in groupby(_class_of(cell, decades) for cell in cells):
            length = len(list(run))
            if kind:
                strokes.setdefault(kind, []).append(f"M{x} {y}h{length}v1h-{length}z")
            x += length
        if np.count_nonzero(grid.cells > EQUAL) <= _MOST_CELLS_WITH_TIPS:
            tips += [(x, y, _tip(grid, y, x)) for x, cell in enumerate(cells) if cell > EQUAL]
    every = round_step(len(rows), len(rows) * cell_height / 15)
    row_ticks = [((y + 0.5) * cell_height, rows[y]) for y in range(0, len(rows), every)]
    first, length = grid.edges[0], grid.edges[-1] - grid.edges[0]
    step = round_step(length, 8)
    indices = range(-(-first // step) * step, grid.edges[-1], step)
    column_ticks = [((index - first + 0.5) / length * columns * cell_width, str(index)) for index in indices]
    paths = {kind: Markup("".join(parts)) for kind, parts in strokes.items()}
    return Heatmap(grid, left, cell_width, cell_height, paths, row_ticks, column_ticks, tips, width)


def _class_of(cell: float, decades: int) -> str:
    if has_size(cell):
        return f"s{min(max(math.floor(SHADES * (1 + math.log10(cell) / decades)), 0), SHADES - 1)}"
    return "" if cell == ABSENT else KINDS[cell]


def _tip(grid: Grid, row: int, column: int) -> str:
    """Row labels may be long names, which would weigh on every cell."""
    cell = float(grid.cells[row, column])
    place = f"{grid.column_axis:.8} {span(grid.edges[column], grid.edges[column + 1] - 1)}"
    if grid.rows[row][:1].isdigit() and len(grid.rows[row]) < 16:
        place = f"{grid.row_axis:.8} {grid.rows[row]}, {place}"
    return f"{place}: {MEANINGS.get(cell) or percent(cell)}"
