"""Rotations at the right frequencies but the wrong positions."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cacheoracle.causes.phases import ROUND_BASES, Phases, least, roundest
from cacheoracle.causes.rope_faults import FREE, Hypothesis, oddity, turning
from cacheoracle.causes.rotary import Rope
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array, DType

_PLAIN = Rope(1e4)  # whatever base is tried, with no scaling
_FARTHEST = 1 << 17
_ROUNDED = {  # whether positions, frequencies and their product are rounded
    "positions": (True, False, False),
    "angles": (False, False, True),
    "frequencies": (False, True, False),
    "positions and frequencies": (True, True, False),
    "frequencies and angles": (False, True, True),
    "positions, frequencies and angles": (True, True, True),
}


def offsets(phases: Phases, ropes: list[Rope], onset: int) -> Iterator[Hypothesis]:
    """From the position `onset` on, rows are turned by a whole number of positions."""
    positions = phases.sample.positions
    if not (positions == onset).any():
        return
    first = Phases(phases.sample.rows(positions == onset), phases.frame)
    tables = [(rope.frequencies(phases.frame.dims), 0) for rope in ropes] or _tables_for(first, onset)
    for table, complexity in tables:
        offset = int(_offsets_of(first.products, table, min(max(8192, 2 * int(positions[-1])), _FARTHEST))[0])
        if offset == 0:
            continue
        if onset == 1:  # the keys of an attention sink may be too small to show a turn
            text = f"shifts all its positions by {offset:+}"
            replay = turning(phases, partial(_shift_angles, np.ones_like, offset * table))
            yield Hypothesis("rope-offset", {"offset": offset, "position": 0}, text, replay, complexity)
        shapes: dict[str, Callable[[Array], Array]] = {
            "": partial(_stepped, np.array([0, onset]), np.array([0, offset]))
        }
        if offset == -onset:
            shapes[f", starting again every {onset}"] = lambda at: at % onset - at
        by_row = _offsets_of(phases.products, table, min(int(positions[-1]) + abs(offset) + 64, 1024))
        if offset == -1 and onset == 1:  # positions that never advance from 0
            yield Hypothesis(
                "rope-missing",
                {},
                "keys are not rotated at all",
                turning(phases, partial(_shift_angles, np.negative, table)),
                complexity,
            )
        elif offset == -1:
            shapes[", and no longer advances them"] = lambda at: np.minimum(onset - 1 - at, 0)
        if 1 < np.count_nonzero(np.diff(by_row, prepend=0)) <= np.count_nonzero(positions >= onset) // 2:
            shapes[", and by other amounts later"] = partial(_stepped, positions, by_row)
        for rank, (how, shift) in enumerate(shapes.items()):
            text = f"shifts its positions by {offset:+} from position {onset} on{how}"
            replay = turning(phases, partial(_shift_angles, shift, table))
            yield Hypothesis("rope-offset", {"offset": offset, "position": onset}, text, replay, complexity + 1 + rank)


def _stepped(starts: Array, offsets: Array, at: Array) -> Array:
    return np.asarray(offsets[(np.searchsorted(starts, at, "right") - 1).clip(0)])


def _shift_angles(shift: Callable[[Array], Array], table: Array, at: Array) -> Array:
    return np.asarray(shift(at) * table)


def _offsets_of(products: Array, table: Array, farthest: int) -> Array:
    """For each row, the whole number of positions that best explains its turns."""
    best, scores = np.zeros(len(products), np.int64), np.full(len(products), -np.inf)
    steps = np.arange(min(2 * farthest + 1, 1024))
    turns = np.exp(-1j * table[:, None] * steps)
    for start in range(-farthest, farthest + 1, steps.size):
        tried, agreement = start + steps, (products * np.exp(-1j * table * start) @ turns).real
        better = agreement.max(1) > scores
        best[better], scores[better] = tried[agreement.argmax(1)][better], agreement.max(1)[better]
    return np.where(np.abs(products).any(1), best, 0)


def _tables_for(first: Phases, onset: int) -> list[tuple[Array, int]]:
    """Without a config. The first pair turns one radian for each position, which leaves few offsets to try."""
    dims, tried = first.frame.dims, np.array(sorted(range(-4096, 4097), key=abs)[1:])
    turns = np.angle(first.products[0])
    miss = np.abs(np.angle(np.exp(1j * (turns[0] - tried))))
    possible = np.append(tried[miss < 0.06], -onset if onset else 1)

    def cost_of(offset: int) -> Callable[[Array], Array]:
        return lambda bases: first.cost(offset * _PLAIN.frequencies(dims, bases)[:, None])

    with_round_bases = min(possible.tolist(), key=lambda offset: cost_of(offset)(ROUND_BASES).min())
    tables = []
    for offset in dict.fromkeys([with_round_bases, *possible[:3].tolist()]):
        base, digits = roundest(least(cost_of(offset)), cost_of(offset), 10 * first.slack)
        tables.append((_PLAIN.frequencies(dims, np.array([base]))[0], digits + oddity(base)))
    # Scaled frequencies follow no base, but they fall from pair to pair, which undoes the wrapping of a small offset.
    small, unwrapped = int(possible[0]), np.unwrap(turns[::-1])[::-1]
    if abs(unwrapped[0] - small) < 0.06 and (np.diff(unwrapped / small) < 0.05).all():
        tables.append((unwrapped / small, FREE))
    return tables


def steady_turn(phases: Phases, onset: int) -> Iterator[Hypothesis]:
    """All rows from `onset` on are turned alike, as by an offset whose size the frequencies would tell."""
    after = phases.sample.positions >= onset
    turns = np.angle(phases.products[after].sum(0))
    # Whatever the offset, the slowest pairs barely turn. A change of sign turns them all.
    if np.count_nonzero(after) >= 4 and abs(turns[-1]) < min(0.3, np.abs(turns).max() / 8):
        text = f"shifts its positions from position {onset} on, by an amount that only the model's config can give"
        replay = turning(phases, lambda at: (at >= onset) * turns)
        yield Hypothesis("rope-offset", {"position": onset}, text, replay, FREE)


def precision(phases: Phases, ropes: list[Rope]) -> Iterator[Hypothesis]:
    dims, few = phases.frame.dims, Phases(phases.sample.thinned(47), phases.frame)
    at = few.sample.positions[:, None].astype(np.float64)
    bases = np.array([rope.base for rope in ropes]) if ropes else ROUND_BASES
    tables = np.stack([rope.frequencies(dims) for rope in ropes]) if ropes else _PLAIN.frequencies(dims, bases)
    if not ropes and (table := _table_from_slips(phases)) is not None:
        bases, tables = np.append(bases, 1.0), np.concatenate([tables, table[None]])
    for dtype, (rank, (what, rounded)) in itertools.product((BFLOAT16, FLOAT16), enumerate(_ROUNDED.items())):
        best = int(np.argmin(few.cost(_slip(at, tables[:, None], dtype, rounded))))

        angles = partial(_slip, table=tables[best], dtype=dtype, rounded=rounded)
        params = {"dtype": dtype.name, "rounded": what}
        complexity = rank + oddity(float(bases[best]))
        yield Hypothesis(
            "rope-position-precision", params, f"holds its {what} in {dtype}", turning(phases, angles), complexity
        )


def _table_from_slips(phases: Phases) -> Array | None:
    """A row that bfloat16 moves by one position is turned by the frequencies themselves, however they are scaled."""
    slips = _slip(phases.sample.positions.astype(np.float64), np.ones(1), BFLOAT16, _ROUNDED["positions"])
    turns = phases.products[slips == 1].sum(0) + phases.products[slips == -1].conj().sum(0)
    return np.asarray(np.angle(turns)) if turns.any() else None


def _slip(at: Array, table: Array, dtype: DType, rounded: tuple[bool, ...]) -> Array:
    """How far angles computed with these roundings are from the true ones."""

    def held(numbers: Array, narrow: bool) -> Array:
        return values(round_to(numbers, dtype), dtype) if narrow else numbers.astype(np.float32)

    return np.asarray(held(held(at, rounded[0]) * held(table, rounded[1]), rounded[2]) - at * table)
