"""Fitting a rotation where no config gives the oracle's frequencies."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.rope.config import PLAIN, RopeSchedule
from cacheoracle.causes.rope.fit import FREE, ROUND_BASES, Phases, RopeFault, base_penalty, grid_minimize, roundest
from cacheoracle.causes.rope.hypotheses import faults_of
from cacheoracle.tensors.dtypes import Array


def frequencies(phases: Phases) -> Iterator[RopeFault]:
    """The slopes are the difference of two geometric series, so they show the oracle's base too."""
    if phases.gain != 1 and not phases.is_rotated:
        return
    dims, slopes, weights = phases.pairing.dims, phases.slopes, phases.weights

    def scaled_cost(bases: Array) -> Array:
        units = PLAIN.frequencies(dims, bases)
        multiples = units @ (weights * slopes) / np.maximum(units**2 @ weights, 1e-300)
        return phases.slope_cost(multiples[:, None] * units)

    def based_cost(bases: Array) -> Array:
        """For each base of the oracle, find the native's best base by Gauss-Newton steps on its logarithm."""
        wanted, powers = PLAIN.frequencies(dims, bases) + slopes, -np.arange(0, dims, 2) / dims
        grid = np.geomspace(11, 3e9, 40)
        own = grid[(weights * (PLAIN.frequencies(dims, grid) - wanted[:, None]) ** 2).sum(-1).argmin(1)]
        for _ in range(5):
            table = PLAIN.frequencies(dims, own)
            step = ((wanted - table) * table * powers) @ weights / np.maximum((table * powers) ** 2 @ weights, 1e-300)
            own = own * np.exp(step.clip(-1, 1))
        return np.asarray((PLAIN.frequencies(dims, own) - wanted) ** 2 @ weights)

    for cost in (scaled_cost, based_cost):
        base, digits = roundest(grid_minimize(cost), cost, phases.slack)
        for each in faults_of(phases, RopeSchedule(base)):
            if each.kind != kinds.ROPE_MISSING or phases.slopes[0] < -th.MISSING_SLOPE:
                note = " (inferred without a config.json, for an oracle that does not scale)" if each.params else ""
                fault = replace(
                    each, summary=each.summary + note, complexity=each.complexity + digits + base_penalty(base)
                )
                # Models have round bases. Others suggest an oracle with scaling, which makes the parameters false.
                both_round = digits <= 2 and ("base" not in each.params or each.complexity == 1)
                trusted = not each.params or both_round or (digits == 1 and f"{base:.0e}"[0] in "15")
                yield fault if trusted else replace(fault, params={}, summary="rotates at other frequencies")


def frequency_tables(first: Phases, onset: int) -> list[tuple[Array, int]]:
    """Guess frequencies from one shifted row. Its first pair rotates one radian per position, so few offsets fit."""
    dims, tried = first.pairing.dims, np.array(sorted(range(-4096, 4097), key=abs)[1:])
    turns = np.angle(first.products[0])
    miss = np.abs(np.angle(np.exp(1j * (turns[0] - tried))))
    possible = np.append(tried[miss < th.OFFSET_ANGLE], -onset if onset else 1)

    def cost_of(offset: int) -> Callable[[Array], Array]:
        return lambda bases: first.cost(offset * PLAIN.frequencies(dims, bases)[:, None])

    with_round_bases = min(possible.tolist(), key=lambda offset: cost_of(offset)(ROUND_BASES).min())
    tables = []
    for offset in dict.fromkeys([with_round_bases, *possible[:3].tolist()]):
        base, digits = roundest(grid_minimize(cost_of(offset)), cost_of(offset), th.ONE_ROW_SLACK * first.slack)
        tables.append((PLAIN.frequencies(dims, np.array([base]))[0], digits + base_penalty(base)))
    # Scaled frequencies follow no base, but they fall from pair to pair, which undoes the wrapping of a small offset.
    small, unwrapped = int(possible[0]), np.unwrap(turns[::-1])[::-1]
    if abs(unwrapped[0] - small) < th.OFFSET_ANGLE and (np.diff(unwrapped / small) < th.FREQUENCY_RISE).all():
        tables.append((unwrapped / small, FREE))
    return tables


def unknown_offset(onset: int) -> str:
    return f"shifts its positions from position {onset} on, by an amount that only the model's config can give"


def steady_rotation(phases: Phases, onset: int) -> Iterator[RopeFault]:
    """All rows from `onset` on are rotated alike, as by an offset whose size only the frequencies could tell."""
    after = phases.sample.positions >= onset
    turns = np.angle(phases.products[after].sum(0))
    # Whatever the offset, the slowest pairs barely rotate. A change of sign rotates them all.
    slow = abs(turns[-1]) < min(th.SLOWEST_PAIR_ANGLE, th.SLOWEST_PAIR_SHARE * np.abs(turns).max())
    if slow and np.count_nonzero(after) >= th.OFFSET_ROWS:
        apply = phases.rotation(lambda at: np.where(at >= onset, turns, 0))
        yield RopeFault(kinds.ROPE_OFFSET, {"position": onset}, unknown_offset(onset), apply, FREE)
