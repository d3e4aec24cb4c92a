"""The layer-by-position map, in characters."""

from bisect import bisect_right

from cacheoracle.judge.result import Result
from cacheoracle.report.grid import ABSENT, BITS_ONLY, EQUAL, HASH_ONLY, MEANINGS, NON_FINITE, Grid, layer_grids
from cacheoracle.report.sentences import origin
from cacheoracle.text import clipped, percent, safe

FRAME_LINES = 3  # the titles, the positions and the legend
_COLUMNS = 80
_SHADES = "░▒▓█"
# Either scale keeps honest rounding in the lightest shade, or little above it.
_NARROW_STEPS, _WIDE_STEPS = (0.02, 0.1, 0.5), (1e-4, 1e-2, 0.1)
_MARKS = {ABSENT: " ", EQUAL: "·", HASH_ONLY: "?", BITS_ONLY: "+", NON_FINITE: "!"}


def render_map(result: Result, most_rows: int) -> str:
    """Draw the map. It is empty if no tensor with positions differs."""
    found = origin(result)
    if found is None:
        return ""
    stage = found.pair.stage
    tensors = (each.comparison.pair.oracle for each in result.outcomes)
    panels = {tensor.role for tensor in tensors if tensor.layer is not None and tensor.position_axis is not None}
    grids = layer_grids(result, stage, most_rows, _COLUMNS // max(len(panels), 2))
    if not grids:
        return ""
    coarsest = max(found.pair.a.dtype.epsilon, found.pair.b.dtype.epsilon, *result.explanation.floors.values(), 0)
    steps = _WIDE_STEPS if 0 < coarsest < 1e-4 else _NARROW_STEPS
    drawn = [["".join(_mark(cell, steps) for cell in row) for row in grid.cells.tolist()] for grid in grids]
    columns = [[grid.title, *rows, _positions(grid)] for grid, rows in zip(grids, drawn, strict=True)]
    labels = [grids[0].row_axis, *(clipped(safe(row), 14) for row in grids[0].rows), "position"]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        f"  {label:>{max(map(len, labels))}}  {'  '.join(map(str.ljust, cells, widths))}".rstrip()
        for label, *cells in zip(labels, *columns, strict=True)
    ]
    used = {mark for rows in drawn for row in rows for mark in row}
    if result.first and result.first.pair.stage != stage:
        lines[0] += f" in {safe(stage)}"
    return "\n".join([*lines, f"  {_legend(used, steps)}"])


def _mark(cell: float, steps: tuple[float, ...]) -> str:
    return _MARKS.get(cell) or _SHADES[bisect_right(steps, cell)]


def _positions(grid: Grid) -> str:
    first, last = str(grid.edges[0]), str(grid.edges[-1] - 1)
    return first if first == last else first + f" {last}".rjust(len(grid.edges) - 1 - len(first))


def _legend(used: set[str], steps: tuple[float, ...]) -> str:
    sizes = [*(f"under {percent(step)}" for step in steps), f"{percent(steps[-1])} or more"]
    meanings = {_MARKS[cell]: meaning for cell, meaning in MEANINGS.items()} | dict(zip(_SHADES, sizes, strict=True))
    return "  ".join(["error:", *(f"{mark} {meaning}" for mark, meaning in meanings.items() if mark in used)])
