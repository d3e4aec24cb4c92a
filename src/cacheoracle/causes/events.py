"""Finding events: the few large, isolated differences that a tie in routing or pooling makes."""

import math
from dataclasses import dataclass, field

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.noise import epsilon_of
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.precision import precision_of
from cacheoracle.causes.reading import finite, median, spread_rows
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array

LISTED_EVENTS = 8
_MOST_KEPT = 1 << 16
_Place = tuple[int, int, float]  # a row, a column of it, and the error there


@dataclass(frozen=True)
class Event:
    index: tuple[int, ...]  # of its largest error
    position: int | None
    error: float
    paired: bool = False  # a value that one side put here and the other there: +v and -v
    whole_row: bool = False


@dataclass(frozen=True)
class Events:
    count: int = 0
    elements: int = 0
    listed: list[Event] = field(default_factory=list)
    # The tensor's statistics without the events.
    max_error: float = 0.0
    relative_error: float = 0.0
    scale: float = 0.0
    pairs: int = 0
    rows: int = 0


def find_events(found: Comparison) -> Events:
    """Return the events of a comparison. Differences that are large but many stay in the statistics."""
    estimated = relative_l2(found.error_squares, found.scale**2 * found.pair.b.size)
    plain = Events(max_error=found.max_error, relative_error=estimated, scale=found.scale)
    if not found.differing or not found.pair.has_bytes or not found.pair.dtype.is_float:
        return plain
    with np.errstate(all="ignore"):
        return events_in(TensorPair.of(found), found.max_error) or plain


def events_in(pair: TensorPair, max_error: float = math.inf) -> Events | None:
    native, oracle = pair.numbers(*spread_rows(pair.rows, max((1 << 18) // pair.width, 8)))
    epsilon = max(map(epsilon_of, map(precision_of, (native, oracle), (pair.native.dtype, pair.oracle.dtype))))
    native, oracle = finite(native, oracle)
    live = (native != 0) | (oracle != 0)  # gradients are often mostly zeros, which say nothing of the noise
    scale = math.sqrt(np.square(oracle).mean())
    typical = median(np.abs(native - oracle)[live])
    least = max(th.EVENT_SIZE * typical, scale / th.EVENT_RANGE, th.EVENT_EPSILONS * epsilon * scale)
    if max_error <= least:
        return None

    lone: list[_Place] = []
    rows: list[_Place] = []
    elements, largest, error_squares, oracle_squares = 0, 0.0, 0.0, 0.0
    for span in pair.blocks([(0, pair.rows)]):
        native, oracle = (x.transpose(1, 0, 2).reshape(span[1] - span[0], -1) for x in finite(*pair.numbers(span)))
        error = native - oracle
        out = np.abs(error) > least + th.EVENT_ROUNDING * epsilon * np.abs(oracle)
        whole = out.sum(1) > max(th.WHOLE_ROW * pair.width, th.LONE_ELEMENTS)
        out[whole] = False
        if len(lone) + len(rows) + np.count_nonzero(out) + np.count_nonzero(whole) > _MOST_KEPT:
            return None
        rows += _described(span[0], error, np.flatnonzero(whole), np.abs(error[whole]).argmax(1))
        lone += _described(span[0], error, *np.nonzero(out))
        out[whole] = True
        elements += int(np.count_nonzero(out))
        error[out] = 0
        largest = max(largest, float(np.abs(error).max()))
        error_squares += float(np.square(error).sum())
        oracle_squares += float(np.square(oracle).sum())
    most_lone = max(th.EVENT_ELEMENTS * pair.size, 2) if pair.size > 4 else 0
    if not elements or len(rows) > th.EVENT_ROWS * pair.rows or len(lone) > most_lone:
        return None

    def event(place: _Place, **kind: bool) -> Event:
        position = pair.positions.of(place[0]) if pair.positional else None
        return Event(tuple(pair.index_of(*place[:2])), position, place[2], **kind)

    twins, singles = _paired(lone, max(th.PAIRED_EPSILONS * epsilon, th.PAIRED_ERROR))
    listed = [event(place, whole_row=True) for place in rows[:LISTED_EVENTS]]
    listed += [event(place, paired=True) for place in twins[:LISTED_EVENTS]]
    listed += map(event, singles[:LISTED_EVENTS])
    count, rest = len(rows) + len(twins) + len(singles), relative_l2(error_squares, oracle_squares)
    scale = math.sqrt(oracle_squares / pair.size)
    return Events(count, elements, listed[:LISTED_EVENTS], largest, rest, scale, len(twins), len(rows))


def _described(start: int, error: Array, rows: Array, columns: Array) -> list[_Place]:
    return list(zip((start + rows).tolist(), columns.tolist(), error[rows, columns].tolist(), strict=True))


def _paired(places: list[_Place], tolerance: float) -> tuple[list[_Place], list[_Place]]:
    """Return the first of each two errors that cancel, and the errors that are left."""
    twins, singles = [], []
    waiting = sorted(places, key=lambda place: abs(place[2]))
    while waiting:
        place = waiting.pop()
        near = range(len(waiting) - 1, max(len(waiting) - 5, -1), -1)
        twin = next((at for at in near if abs(place[2] + waiting[at][2]) <= tolerance * abs(place[2])), None)
        if twin is None:
            singles.append(place)
        else:
            twins.append(min(place, waiting.pop(twin)))
    return sorted(twins), sorted(singles)
