"""Estimating angles, frequencies and bases from two sides' keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cacheoracle.causes.rotary import Frame
from cacheoracle.tensors.dtypes import Array

Cost = Callable[[Array], Array]  # of each of several values

ROUND_BASES = np.array([lead * 10.0**power for power in range(3, 8) for lead in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5, 8)])
_BASES = np.sort(np.concatenate([ROUND_BASES, np.geomspace(11, 3e9, 60)]))


@dataclass(frozen=True, eq=False)
class Sample:
    """Finite keys as [head, row, dim], with the position of each row."""

    a: Array
    b: Array
    positions: Array

    def rows(self, chosen: Array | slice) -> "Sample":
        return Sample(self.a[:, chosen], self.b[:, chosen], self.positions[chosen])

    def thinned(self, most: int) -> "Sample":
        """Half of the rows spread over the sample, and half where it differs most."""
        count = self.positions.size
        if count <= most:
            return self
        worst = np.argsort(np.square(self.a - self.b).sum((0, 2)))[-(most // 2) :]
        return self.rows(np.array(sorted({*worst.tolist(), *np.linspace(0, count - 1, most // 2, dtype=int).tolist()})))


@dataclass(frozen=True, eq=False)
class Phases:
    """By how much each pair of the native is turned from the oracle's, where both sides pair the same dims."""

    sample: Sample
    frame: Frame

    @cached_property
    def products(self) -> Array:
        """[row, pair]: the angle is the turn, and the magnitude its weight."""
        return np.asarray((self.frame.points(self.sample.a) * self.frame.points(self.sample.b).conj()).sum(0))

    @cached_property
    def gain(self) -> float:
        """YaRN scales the rotary dims a little. A larger factor is no part of a rotation."""
        a, b = (float(np.square(side[..., self.frame.start : self.frame.stop]).sum()) for side in self._sides)
        gain = math.sqrt(a / b) if b else 1.0
        return gain if 0.015 < abs(math.log(gain or 1)) < 0.45 else 1.0

    @cached_property
    def unexplained(self) -> float:
        """The squared error that no turn of these pairs can remove."""
        turned = self.frame.turned(self.sample.b, np.angle(self.products), self.gain)
        return float(np.square(self.sample.a - turned).sum())

    @cached_property
    def turned(self) -> bool:
        """Whether the native is turned by more than noise."""
        return bool(self.cost(np.zeros(1)) > 2 * self.unexplained)

    @property
    def slack(self) -> float:
        """An added squared error that noise would hide."""
        return 0.02 * self.unexplained + 1e-15 * float(np.abs(self.products).sum())

    def cost(self, angles: Array) -> Array:
        """The squared error that these turns, [..., row, pair], add to what is unexplained."""
        return np.asarray(
            (4 * np.abs(self.products) * np.sin((np.angle(self.products) - angles) / 2) ** 2).sum((-2, -1))
        )

    @cached_property
    def slopes(self) -> Array:
        """The turn of each pair for each position. Angles wrap, so near rows fix it roughly, and far rows finely."""
        products, positions = self.products, self.sample.positions
        adjacent = np.flatnonzero(np.diff(positions) == 1)
        slopes = np.angle((products[adjacent + 1] * products[adjacent].conj()).sum(0))
        from_first = products * products[0].conj() if positions[0] else products
        reach = positions - positions[0]
        for most in 16 * 4 ** np.arange(max(math.ceil(math.log(max(reach[-1], 16) / 16, 4)), 0) + 1):
            slopes = _refined(slopes, from_first[reach <= most], reach[reach <= most])
        return _refined(slopes, products, positions)

    def slope_cost(self, slopes: Array) -> Array:
        """As `cost`, for turns in proportion to the position, [..., pair]."""
        return np.asarray((self.weights * np.square(slopes - self.slopes)).sum(-1))

    @cached_property
    def weights(self) -> Array:
        return np.asarray(np.square(self.sample.positions.astype(np.float64)) @ np.abs(self.products))

    @property
    def _sides(self) -> tuple[Array, Array]:
        return self.sample.a, self.sample.b


def _refined(slopes: Array, products: Array, positions: Array) -> Array:
    at = positions.astype(np.float64)
    left = np.angle(products * np.exp(-1j * at[:, None] * slopes))
    return np.asarray(slopes + at @ (np.abs(products) * left) / np.maximum(at**2 @ np.abs(products), 1e-300))


def least(cost: Cost, grid: Array = _BASES, rounds: int = 10) -> float:
    """The positive value with the least cost, by ever finer grids."""
    for _ in range(rounds):
        at = int(np.argmin(cost(grid)))
        best = float(grid[at])
        lower, upper = grid[max(at - 1, 0)], grid[min(at + 1, grid.size - 1)]
        grid = np.concatenate([np.linspace(lower, best, 5)[:-1], np.linspace(best, upper, 5)])
    return best


def roundest(value: float, cost: Cost, slack: float) -> tuple[float, int]:
    """The value with the fewest digits that the data cannot tell from it, and how many digits that is."""
    rounded = np.array([*(float(f"{value:.{digits}g}") for digits in range(1, 8)), value])
    costs = cost(rounded)
    same_in_float32 = np.abs(rounded - value) <= 2e-6 * abs(value)  # frequencies are computed to no more than that
    at = int(np.argmax((costs <= costs[-1] + slack) | same_in_float32))
    return float(rounded[at]), at + 1


def shared_frequencies(sample: Sample, ours: Frame, theirs: Frame, start: Array) -> Array:
    """The frequencies under which two pairings undo to the same keys, by Gauss-Newton steps over ever more rows."""
    frequencies, pairs = start, start.size
    for most in (1, 1, 1, 2, 2, 4, 4, 8, 16, 32, 64, 256, math.inf, math.inf):
        part = sample.rows(sample.positions <= most)
        at = part.positions[:, None].astype(np.float64)
        undone, slopes = [], []
        for frame, side in ((ours, part.a), (theirs, part.b)):
            undone.append(frame.turned(side, -at * frequencies))
            owner = np.zeros((side.shape[2], pairs))
            owner[frame.halves[0]] = owner[frame.halves[1]] = np.eye(pairs)
            slopes.append((at * frame.turned(undone[-1], np.full(pairs, -math.pi / 2)), owner))
        signed = [slopes[0], (-slopes[1][0], slopes[1][1])]
        normal = sum((p.T * (x * y).sum((0, 1))) @ q for x, p in signed for y, q in signed)
        gradient = sum((x * (undone[0] - undone[1])).sum((0, 1)) @ p for x, p in signed)
        damping = 1e-9 * np.trace(normal) + 1e-300
        if np.isfinite(damping) and np.isfinite(gradient).all():
            frequencies = frequencies - np.linalg.solve(normal + damping * np.eye(pairs), gradient)
    return frequencies
