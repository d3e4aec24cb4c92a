"""Errors along an axis as SVG geometry: a logarithmic plot, with a lane below it for what has no size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from markupsafe import Markup

from cacheoracle.report.grid import MEANINGS, NON_FINITE, edges_of, has_size
from cacheoracle.report.html.heatmap import KINDS, Tick, decade, round_step
from cacheoracle.text import clipped, percent, safe

WIDTH, LEFT, RIGHT, TOP, BOTTOM, LANE = 1000, 62, 984, 22, 212, 236
MOST_POINTS = 300
_MOST_DECADES = 14

Values = Sequence[float | None]  # a relative error, one of the grid's codes, or nothing


@dataclass(frozen=True)
class Line:
    name: str
    path: Markup
    points: list[tuple[float, float, str, str]]  # x, y, class, tip


@dataclass(frozen=True)
class Plot:
    axis: str
    lines: list[Line]
    noise: Markup  # the area under the noise floor
    limit: Markup
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: list[tuple[float, str, str]]  # x, class, label
    slanted: bool
    radius: float
    frame: tuple[int, ...] = WIDTH, LEFT, RIGHT, TOP, BOTTOM, LANE

    @property
    def kinds(self) -> dict[str, str]:
        """Return the classes of the points that have no size, with their meanings."""
        used = {kind for line in self.lines for _, _, kind, _ in line.points}
        return {kind: MEANINGS[cell] for cell, kind in KINDS.items() if kind in used}


def plot(
    axis: str,
    labels: Sequence[str],
    series: Mapping[str, Values],
    noise: Values = (),
    limit: Values = (),
    marks: Sequence[tuple[int, str, str]] = (),
) -> Plot:
    """Where there are too many points to draw, each stands for the worst of its neighbours."""
    edges = edges_of(len(labels), MOST_POINTS).tolist()
    count = len(edges) - 1

    def thinned(values: Values) -> list[float | None]:
        groups = (values[start:stop] for start, stop in pairwise(edges))
        return [max((value for value in group if value is not None), default=None) for group in groups]

    drawn = {name: thinned(values) for name, values in series.items()}
    noise, limit = thinned(noise), thinned(limit)
    sizes = [each for values in (*drawn.values(), noise, limit) for each in values if has_size(each)]
    high = math.floor(math.log10(max(sizes, default=0.1))) + 1
    low = max(min(math.floor(math.log10(min(sizes, default=0.01))), high - 2), high - _MOST_DECADES)

    def x_of(at: float) -> float:
        return LEFT + (at + 0.5) / count * (RIGHT - LEFT)

    def y_of(size: float) -> float:
        return BOTTOM - (min(max(math.log10(size), low), high) - low) / (high - low) * (BOTTOM - TOP)

    def runs(values: Values, reach: float) -> list[list[tuple[float, float]]]:
        """Return stretches of values that have a size. `reach` lengthens each at both ends."""
        found = []
        present = ((at, value) for at, value in enumerate(values) if value is not None)
        for _, group in groupby(present, lambda item: has_size(item[1])):
            if run := [(at, y_of(size)) for at, size in group if has_size(size)]:
                ends = [(run[0][0] - reach, run[0][1]), *run, (run[-1][0] + reach, run[-1][1])]
                found.append([(x_of(at), y) for at, y in ends])
        return found

    names = [clipped(safe(labels[start]), 26) for start in edges[:-1]]
    lines = []
    for number, (name, values) in enumerate(drawn.items()):
        aside, points = (number - (len(drawn) - 1) / 2) * min(11.0, 700 / count / len(drawn)), []
        for at, value in enumerate(values):
            if has_size(value):
                points.append((x_of(at), y_of(value), "", f"{names[at]}: {percent(value)}"))
            elif value is not None:
                y = TOP if value == NON_FINITE else LANE
                points.append((x_of(at) + aside, y, KINDS[value], f"{names[at]}: {MEANINGS[value]}"))
        lines.append(Line(name, _path(runs(values, 0)), points))
    widest = 7 * sorted(map(len, names))[count * 3 // 4 if axis else -1] + 20
    slanted = widest > 60 and widest * count > RIGHT - LEFT and not axis
    every = round_step(count, (RIGHT - LEFT) / (20 if slanted else widest))
    ticks = [(x_of(at), names[at]) for at in range(0, count, every)]
    area = [[(run[0][0], BOTTOM), *run, (run[-1][0], BOTTOM)] for run in runs(noise, 0.5)]
    return Plot(
        axis,
        lines,
        _path(area),
        _path(runs(limit, 0.5)),
        ticks if slanted else _apart(ticks),
        [(y_of(10.0**power), decade(power, low)) for power in range(high, low - 1, -1 - (high - low > 8))],
        list(dict.fromkeys((x_of(at * count // len(labels)), kind, label) for at, kind, label in marks)),
        slanted,
        4.0 if count <= 48 else 2.5 if count <= 120 else 1.5,
    )


def _apart(ticks: list[Tick]) -> list[Tick]:
    """Drop the labels that would overlap the one before."""
    kept = ticks[:1]
    for x, label in ticks[1:]:
        if x - kept[-1][0] > 3.3 * len(label + kept[-1][1]) + 4:
            kept.append((x, label))
    return kept


def _path(runs: Sequence[Sequence[tuple[float, float]]]) -> Markup:
    return Markup("".join("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in run) for run in runs))
