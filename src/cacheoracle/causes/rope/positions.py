"""Rotations at the right frequencies but the wrong positions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.rope.config import PLAIN, RopeSchedule
from cacheoracle.causes.rope.fit import ROUND_BASES, Phases, RopeFault, base_penalty
from cacheoracle.causes.rope.hypotheses import NOT_ROTATED
from cacheoracle.causes.rope.no_config import frequency_tables, unknown_offset
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array, DType

_Shift = Callable[[Array], Array]  # from positions to what the native adds to them
_FARTHEST = 1 << 17
_SEVERAL = ", and by other amounts later"
_ROUNDED = {  # whether positions, frequencies and their product are rounded
    "positions": (True, False, False),
    "angles": (False, False, True),
    "frequencies": (False, True, False),
    "positions and frequencies": (True, True, False),
    "frequencies and angles": (False, True, True),
    "positions, frequencies and angles": (True, True, True),
}


def offsets(phases: Phases, ropes: list[RopeSchedule], onset: int) -> Iterator[RopeFault]:
    """From the position `onset` on, rows are rotated by a whole number of positions."""
    for fault in _offsets(phases, ropes, onset):
        # Angles wrap, so a small offset under a scaling that nobody stated looks like a large one with an odd base.
        offset = fault.params.get("offset", 0)
        if not ropes and abs(offset) > th.LARGE_OFFSET and offset != -onset and fault.complexity > 2:
            at = fault.params["position"]
            yield replace(fault, params={"position": at}, summary=unknown_offset(at))
        else:
            yield fault


def _offsets(phases: Phases, ropes: list[RopeSchedule], onset: int) -> Iterator[RopeFault]:
    positions = phases.sample.positions
    if not (positions == onset).any():
        return
    first = Phases(phases.sample.rows(positions == onset), phases.pairing)
    tables = [(rope.frequencies(phases.pairing.dims), 0) for rope in ropes] or frequency_tables(first, onset)
    for table, complexity in tables:
        offset = int(_offsets_of(first.products, table, min(max(8192, 2 * int(positions[-1])), _FARTHEST))[0])
        if offset == 0:
            continue
        if onset == 1:  # the keys of an attention sink may be too small to show a rotation
            text = f"shifts all its positions by {offset:+}"
            apply = phases.rotation(partial(_shift_angles, np.ones_like, offset * table))
            yield RopeFault(kinds.ROPE_OFFSET, {"offset": offset, "position": 0}, text, apply, complexity)
        shapes: dict[str, _Shift] = {"": partial(_stepped, np.array([0, onset]), np.array([0, offset]))}
        if offset == -onset:
            shapes[f", starting again every {onset}"] = lambda at: at % onset - at
        by_row = _offsets_of(phases.products, table, min(int(positions[-1]) + abs(offset) + 64, 1024))
        if offset == -1 and onset == 1:  # positions that never advance from 0
            yield RopeFault(kinds.ROPE_MISSING, {}, NOT_ROTATED, phases.linear_rotation(-table), complexity)
        else:
            stuck = f", and then stays at position {onset + offset}"
            shapes[stuck] = partial(_stuck, onset, onset + offset)
        if 1 < (steps := np.count_nonzero(np.diff(by_row, prepend=0))) <= np.count_nonzero(positions >= onset) // 2:
            shapes[_SEVERAL] = partial(_stepped, positions, by_row)
        for rank, (how, shift) in enumerate(shapes.items()):
            text = f"shifts its positions by {offset:+} from position {onset} on{how}"
            apply = phases.rotation(partial(_shift_angles, shift, table))
            params, numbers = {"offset": offset, "position": onset}, 2 * int(steps) if how == _SEVERAL else 2
            yield RopeFault(kinds.ROPE_OFFSET, params, text, apply, complexity + 1 + rank, numbers)


def _stuck(onset: int, position: int, at: Array) -> Array:
    return np.where(at >= onset, position - at, 0)


def _stepped(starts: Array, offsets: Array, at: Array) -> Array:
    return np.asarray(offsets[(np.searchsorted(starts, at, "right") - 1).clip(0)])


def _shift_angles(shift: _Shift, table: Array, at: Array) -> Array:
    return np.asarray(shift(at) * table)


def _offsets_of(products: Array, table: Array, farthest: int) -> Array:
    """Return for each row the whole number of positions that best explains its angles."""
    best, scores = np.zeros(len(products), np.int64), np.full(len(products), -np.inf)
    steps = np.arange(min(2 * farthest + 1, 1024))
    turns = np.exp(-1j * table[:, None] * steps)
    for start in range(-farthest, farthest + 1, steps.size):
        tried, agreement = start + steps, (products * np.exp(-1j * table * start) @ turns).real
        better = agreement.max(1) > scores
        best[better], scores[better] = tried[agreement.argmax(1)][better], agreement.max(1)[better]
    return np.where(np.abs(products).any(1), best, 0)


def precision(phases: Phases, ropes: list[RopeSchedule]) -> Iterator[RopeFault]:
    dims, few = phases.pairing.dims, Phases(phases.sample.thinned(47), phases.pairing)
    at = few.sample.positions[:, None].astype(np.float64)
    bases = np.array([rope.base for rope in ropes]) if ropes else ROUND_BASES
    tables = np.stack([rope.frequencies(dims) for rope in ropes]) if ropes else PLAIN.frequencies(dims, bases)
    if not ropes and (table := _table_from_rounding(phases)) is not None:
        bases, tables = np.append(bases, 1.0), np.concatenate([tables, table[None]])
    for dtype, (rank, (what, rounded)) in itertools.product((BFLOAT16, FLOAT16), enumerate(_ROUNDED.items())):
        best = int(np.argmin(few.cost(_angle_errors(at, tables[:, None], dtype, rounded))))
        angles = partial(_angle_errors, table=tables[best], dtype=dtype, rounded=rounded)
        params = {"dtype": dtype.name, "rounded": what}
        complexity, text = rank + base_penalty(float(bases[best])), f"holds its {what} in {dtype}"
        yield RopeFault(kinds.ROPE_POSITION_PRECISION, params, text, phases.rotation(angles), complexity)


def _table_from_rounding(phases: Phases) -> Array | None:
    """A row that bfloat16 moves by one position is rotated by the frequencies themselves, however they are scaled."""
    moved = _angle_errors(phases.sample.positions.astype(np.float64), np.ones(1), BFLOAT16, _ROUNDED["positions"])
    turns = phases.products[moved == 1].sum(0) + phases.products[moved == -1].conj().sum(0)
    return np.asarray(np.angle(turns)) if turns.any() else None


def _angle_errors(at: Array, table: Array, dtype: DType, rounded: tuple[bool, ...]) -> Array:
    """Return how far the angles that are computed with these roundings are from the true ones."""

    def held(numbers: Array, narrow: bool) -> Array:
        return values(round_to(numbers, dtype), dtype) if narrow else numbers.astype(np.float32)

    return np.asarray(held(held(at, rounded[0]) * held(table, rounded[1]), rounded[2]) - at * table)
