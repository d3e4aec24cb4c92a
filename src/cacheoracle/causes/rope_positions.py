"""Rotations at the right frequencies but the wrong positions."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from cacheoracle.causes.phases import ROUND_BASES, Phases, least, roundest
from cacheoracle.causes.rope_faults import Hypothesis, oddity, turning
from cacheoracle.causes.rotary import Rope
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array, DType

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
    tables = [(rope.frequencies(phases.frame.dims), 0) for rope in ropes] or _tables_for(first, phases, onset)
    for table, complexity in tables:
        offset = int(_offsets_of(first.products, table, min(max(8192, 2 * int(positions[-1])), _FARTHEST))[0])
        if offset == 0:
            continue
        shapes: dict[str, Callable[[Array], Array]] = {"": lambda at, by=offset: by * (at >= onset)}  # type: ignore[misc]
        if offset == -onset:
            shapes[f", starting again every {onset}"] = lambda at: at % onset - at
        by_row = _offsets_of(phases.products, table, min(int(positions[-1]) + abs(offset) + 64, 1024))
        if offset == -1:
            shapes[", and no longer advances them"] = lambda at: np.minimum(onset - 1 - at, 0)
        if 1 < np.count_nonzero(np.diff(by_row, prepend=0)) <= np.count_nonzero(positions >= onset) // 2:
            shapes[", and by other amounts later"] = lambda at, known=by_row: known[  # type: ignore[misc]
                (np.searchsorted(positions, at, "right") - 1).clip(0)
            ]
        for rank, (how, shift) in enumerate(shapes.items()):
            text = f"shifts its positions by {offset:+} from position {onset} on{how}"
            replay = turning(phases, lambda at, shift=shift, table=table: shift(at) * table)  # type: ignore[misc]
            yield Hypothesis("rope-offset", {"offset": offset, "position": onset}, text, replay, complexity + 1 + rank)


def _offsets_of(products: Array, table: Array, farthest: int) -> Array:
    """For each row, the whole number of positions that best explains its turns."""
    best, scores = np.zeros(len(products), np.int64), np.full(len(products), -np.inf)
    for start in range(-farthest, farthest + 1, 2048):
        tried = np.arange(start, min(start + 2048, farthest + 1))
        agreement = (products @ np.exp(-1j * table[:, None] * tried)).real
        better = agreement.max(1) > scores
        best[better], scores[better] = tried[agreement.argmax(1)][better], agreement.max(1)[better]
    return np.where(np.abs(products).any(1), best, 0)


def _tables_for(first: Phases, phases: Phases, onset: int) -> list[tuple[Array, int]]:
    """Without a config. The first pair turns one radian for each position, which leaves few offsets to try."""
    dims, tried = first.frame.dims, np.array(sorted(range(-4096, 4097), key=abs)[1:])
    miss = np.abs(np.angle(first.products[0, 0] * np.exp(-1j * tried)))
    suspects = [*tried[miss < 0.06][:24].tolist(), *tried[np.argsort(miss)[:8]].tolist(), *[-onset] * (onset > 0)]

    def cost_of(offset: int) -> Callable[[Array], Array]:
        return lambda bases: first.cost(offset * Rope(1e4).frequencies(dims, bases)[:, None])

    fitted = [(least(cost_of(offset), rounds=3), offset) for offset in dict.fromkeys(suspects)]
    _, offset = min(fitted, key=lambda each: float(cost_of(each[1])(np.array([each[0]]))[0]))
    base, digits = roundest(least(cost_of(offset)), cost_of(offset), 10 * first.slack)
    tables = [(Rope(base).frequencies(dims), digits + oddity(base))]
    # Scaled frequencies follow no base, but a small offset does not wrap, so the turns give them directly.
    after = phases.products[phases.sample.positions >= onset].sum(0)
    small = int(tried[np.argmax(miss < 0.06)])
    if miss.min() < 0.06 and abs(small) <= 32:
        turns = np.unwrap(np.angle(after)[::-1])[::-1] if abs(small) > 3 else np.angle(after)
        guess = Rope(least(cost_of(small), rounds=3)).frequencies(dims) * small
        turns += 2 * np.pi * np.round((guess - turns) / (2 * np.pi))
        tables.append((turns / small, 20))
    return tables


def precision(phases: Phases, ropes: list[Rope]) -> Iterator[Hypothesis]:
    dims, few = phases.frame.dims, Phases(phases.sample.thinned(47), phases.frame)
    at = few.sample.positions[:, None].astype(np.float64)
    bases = np.array([rope.base for rope in ropes]) if ropes else ROUND_BASES
    tables = np.stack([rope.frequencies(dims) for rope in ropes]) if ropes else Rope(1e4).frequencies(dims, bases)
    if np.abs(phases.products).size == 0:
        return
    for dtype, (rank, (what, rounded)) in itertools.product((BFLOAT16, FLOAT16), enumerate(_ROUNDED.items())):
        best = int(np.argmin(few.cost(_slip(at, tables[:, None], dtype, rounded))))

        def angles(
            at: Array, table: Array = tables[best], how: tuple[DType, tuple[bool, ...]] = (dtype, rounded)
        ) -> Array:
            return _slip(at, table, *how)

        params = {"dtype": dtype.name, "rounded": what}
        complexity = rank + oddity(float(bases[best]))
        yield Hypothesis(
            "rope-position-precision", params, f"holds its {what} in {dtype}", turning(phases, angles), complexity
        )


def _slip(at: Array, table: Array, dtype: DType, rounded: tuple[bool, ...]) -> Array:
    """How far angles computed with these roundings are from the true ones."""

    def held(numbers: Array, narrow: bool) -> Array:
        return values(round_to(numbers, dtype), dtype) if narrow else numbers.astype(np.float32)

    return np.asarray(held(held(at, rounded[0]) * held(table, rounded[1]), rounded[2]) - at * table)
