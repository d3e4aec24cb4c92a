"""Estimating angles, frequencies and bases from two sides' keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.rope.config import Pairing
from cacheoracle.tensors.dtypes import Array

Cost = Callable[[Array], Array]  # of each of several values
Rotation = Callable[[Array, Array], Array]  # gives the native's keys from the oracle's and their positions
FREE = 20  # the complexity of a table of frequencies that were fitted one by one

ROUND_BASES = np.array([lead * 10.0**power for power in range(3, 8) for lead in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5, 8)])
_BASES = np.sort(np.concatenate([ROUND_BASES, np.geomspace(11, 3e9, 60)]))


@dataclass(frozen=True)
class RopeFault:
    kind: str
    params: dict[str, Any]
    summary: str  # what the native does, to follow "In layer 3 the native"
    apply: Rotation
    complexity: int = 0  # in fitted digits; of two faults that fit alike, the simpler is taken
    fitted_numbers: int = 1


@dataclass(frozen=True, eq=False)
class KeySample:
    """Finite keys as [head, row, dim], with the position of each row."""

    native: Array
    oracle: Array
    positions: Array

    def rows(self, chosen: Array | slice) -> "KeySample":
        return KeySample(self.native[:, chosen], self.oracle[:, chosen], self.positions[chosen])

    def thinned(self, most: int) -> "KeySample":
        """Keep `most` rows: half spread over the sample, and half where it differs most."""
        count = self.positions.size
        if count <= most:
            return self
        worst = np.argsort(np.square(self.native - self.oracle).sum((0, 2)))[-(most // 2) :]
        return self.rows(np.array(sorted({*worst.tolist(), *np.linspace(0, count - 1, most // 2, dtype=int).tolist()})))


@dataclass(frozen=True, eq=False)
class Phases:
    """The angles between the native's pairs and the oracle's, where both sides pair the same dims."""

    sample: KeySample
    pairing: Pairing

    @cached_property
    def products(self) -> Array:
        """One complex number for each [row, pair]. It holds the angle, and its magnitude is the angle's weight."""
        native, oracle = map(self.pairing.points, (self.sample.native, self.sample.oracle))
        return np.asarray((native * oracle.conj()).sum(0))

    @cached_property
    def gain(self) -> float:
        """YaRN scales the rotary dims a little. A larger factor is no part of a rotation."""
        rotary = slice(self.pairing.start, self.pairing.stop)
        native, oracle = (float(np.square(x[..., rotary]).sum()) for x in (self.sample.native, self.sample.oracle))
        gain = math.sqrt(native / oracle) if oracle else 1.0
        return gain if th.LEAST_ROPE_GAIN < abs(math.log(gain or 1)) < th.MOST_ROPE_GAIN else 1.0

    @cached_property
    def unexplained(self) -> float:
        """The squared error that no rotation of these pairs can remove."""
        rotated = self.pairing.rotate(self.sample.oracle, np.angle(self.products), self.gain)
        return float(np.square(self.sample.native - rotated).sum())

    @cached_property
    def is_rotated(self) -> bool:
        """Whether the native is rotated by more than noise."""
        return bool(self.cost(np.zeros(1)) > th.ROTATED * self.unexplained)

    @property
    def slack(self) -> float:
        """An added squared error that noise would hide."""
        return th.FIT_SLACK * self.unexplained + 1e-15 * float(np.abs(self.products).sum())

    def cost(self, angles: Array) -> Array:
        """Return the squared error that these angles, [..., row, pair], add to what is unexplained."""
        misses = np.angle(self.products) - angles
        return np.asarray((4 * np.abs(self.products) * np.sin(misses / 2) ** 2).sum((-2, -1)))

    @cached_property
    def slopes(self) -> Array:
        """Each pair's angle per position. Angles wrap, so near rows fix it roughly, and far rows finely."""
        products, positions = self.products, self.sample.positions
        adjacent = np.flatnonzero(np.diff(positions) == 1)
        slopes = np.angle((products[adjacent + 1] * products[adjacent].conj()).sum(0))
        from_first = products * products[0].conj() if positions[0] else products
        reach = positions - positions[0]
        for most in 16 * 4 ** np.arange(max(math.ceil(math.log(max(reach[-1], 16) / 16, 4)), 0) + 1):
            slopes = _refined(slopes, from_first[reach <= most], reach[reach <= most])
        return _refined(slopes, products, positions)

    def slope_cost(self, slopes: Array) -> Array:
        """Return the cost of angles that grow with the position at these rates, [..., pair]."""
        return np.asarray((self.weights * np.square(slopes - self.slopes)).sum(-1))

    @cached_property
    def weights(self) -> Array:
        return np.asarray(np.square(self.sample.positions.astype(np.float64)) @ np.abs(self.products))

    def rotation(self, angles: Callable[[Array], Array], gain: float = 1.0) -> Rotation:
        """`angles` is given the positions as a column."""
        return lambda keys, at: self.pairing.rotate(keys, angles(at[:, None].astype(np.float64)), gain)

    def linear_rotation(self, slopes: Array, gain: float = 1.0) -> Rotation:
        return self.rotation(lambda at: at * slopes, gain)


def _refined(slopes: Array, products: Array, positions: Array) -> Array:
    at = positions.astype(np.float64)
    left = np.angle(products * np.exp(-1j * at[:, None] * slopes))
    return np.asarray(slopes + at @ (np.abs(products) * left) / np.maximum(at**2 @ np.abs(products), 1e-300))


def grid_minimize(cost: Cost, grid: Array = _BASES, rounds: int = 10) -> float:
    """Return the positive value with the least cost, found on ever finer grids."""
    for _ in range(rounds):
        at = int(np.argmin(cost(grid)))
        best = float(grid[at])
        lower, upper = grid[max(at - 1, 0)], grid[min(at + 1, grid.size - 1)]
        grid = np.concatenate([np.linspace(lower, best, 5)[:-1], np.linspace(best, upper, 5)])
    return best


def roundest(value: float, cost: Cost, slack: float) -> tuple[float, int]:
    """Round a value to the fewest digits that the data cannot tell from it. Return it with that number of digits."""
    rounded = np.array([*(float(f"{value:.{digits}g}") for digits in range(1, 8)), value])
    costs = cost(rounded)
    same_in_float32 = np.abs(rounded - value) <= 2e-6 * abs(value)  # frequencies are computed to no more than that
    at = int(np.argmax((costs <= costs[-1] + slack) | same_in_float32))
    return float(rounded[at]), at + 1


def base_penalty(base: float) -> int:
    """Return the complexity that a base adds. Bases that models really have are preferred."""
    return 0 if 5e3 <= base <= 2e7 else 4
