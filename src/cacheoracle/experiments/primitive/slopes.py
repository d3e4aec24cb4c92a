"""Difference quotients of a forward in float64, at several steps, and what they agree on.

No one step suits every point: a large one steps over a kink, and a small one drowns in rounding. A slope is known
only where two steps in a row agree, and a gradient is wrong only if it agrees with no step at all.
"""

from dataclasses import dataclass

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.truth import Formula, precision_of, typical_size
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, Array

STEPS = np.e / 2.0 ** np.array([8, 12, 16, 20, 24])  # a multiple of no likely period
AGREEMENT = 1e-3
MOST_COORDINATES = 64


@dataclass(frozen=True, eq=False)
class Quotients:
    """Each is [ladder, step, point], and includes the incoming gradient. A ladder is one scale for the steps."""

    left: Array
    right: Array
    rounding: Array
    scale: Array  # of each ladder's steps


@dataclass(frozen=True, eq=False)
class Slopes:
    quotients: Quotients
    value: Array  # where it is smooth, the slope; at a kink, the steeper side
    smooth: Array
    kink: Array  # both sides have a slope, and they differ
    floor: float  # differences below this mean nothing

    def contradict(self, gradient: Array, relative: float = 0.0, absolute: Array | float = 0.0) -> Array:
        left, right = self.quotients.left, self.quotients.right
        allowed = (3 * AGREEMENT + relative) * np.abs(self.value) + 3 * self.floor + absolute
        agrees = [(np.abs(each - gradient) <= allowed).any(axis=(0, 1)) for each in (left, right, (left + right) / 2)]
        return np.asarray(self.smooth & np.isfinite(gradient) & np.isfinite(allowed) & ~np.any(agrees, axis=0))


def slopes_of(case: Case, number: int, formula: Formula, incoming: Array, points: Array) -> tuple[Slopes, float]:
    """Return the slopes at these flat indices of one input, and the size of a typical slope."""
    if case.elementwise:
        quotients = elementwise_quotients(formula, case, number, incoming)
    else:
        quotients = directional_quotients(formula, case, number, incoming, list(points[:, None]))
    rough = settle(quotients, 0.0)
    known = np.where(rough.smooth | rough.kink, rough.value, np.nan)
    typical = typical_size(known.reshape(incoming.shape) if case.elementwise else known, case)
    if not case.elementwise:  # a slope that is zero throughout is still a sum of terms of about this size
        inputs = float(np.abs(case.arguments[number]).max())
        typical = max(typical, float(np.abs(incoming).mean()) / max(inputs, 1.0) / case.inputs[number].size)
    typical = typical or 1.0
    return settle(quotients, typical), typical


def settle(quotients: Quotients, typical: float) -> Slopes:
    floor = 1e-5 * typical
    fine = floor / np.maximum(quotients.scale, 1)  # over a long enough step, any bounded function looks flat
    left, right = quotients.left, quotients.right

    def steady(ladders: Array) -> Array:
        finer = ladders[:, 1:]
        doubt = np.abs(finer - ladders[:, :-1]) + quotients.rounding[:, 1:]
        return np.asarray(np.isfinite(finer) & (doubt <= AGREEMENT * np.abs(finer) + fine))

    def steepest(ladders: Array, usable: Array) -> Array:
        candidates = np.where(usable, ladders, 0).reshape(-1, ladders.shape[-1])
        return np.asarray(np.take_along_axis(candidates, np.abs(candidates).argmax(axis=0)[None], 0)[0])

    central = (left + right) / 2
    level = np.abs(left - right)[:, 1:] <= 10 * AGREEMENT * np.abs(central[:, 1:]) + fine
    smooth, sided = steady(central) & level, steady(left) & steady(right) & ~level
    is_smooth = smooth.any(axis=(0, 1))
    steeper = np.where(np.abs(left) > np.abs(right), left, right)[:, 1:]
    value = np.where(is_smooth, steepest(central[:, 1:], smooth), steepest(steeper, sided))
    return Slopes(quotients, value, is_smooth, sided.any(axis=(0, 1)) & ~is_smooth, floor)


def elementwise_quotients(formula: Formula, case: Case, number: int, incoming: Array) -> Quotients:
    """Take quotients at every element at once, with both relative and absolute steps."""
    arguments = case.arguments
    x, centre = arguments[number], formula(arguments)
    left, right, rounding = np.empty((3, 2, STEPS.size, x.size))
    epsilon = _epsilon(formula, arguments)
    scales = np.array([np.abs(x), np.ones(x.shape)])
    for ladder, scale in enumerate(scales):
        for rung, step in enumerate(STEPS):
            for side, moved in ((left, x - step * scale), (right, x + step * scale)):
                there = formula([moved if at == number else each for at, each in enumerate(arguments)])
                side[ladder, rung] = (incoming * (there - centre) / (moved - x)).ravel()
            rounding[ladder, rung] = _rounding(epsilon, np.abs(x), np.abs(incoming * centre), step * scale).ravel()
    return Quotients(left, right, rounding, scales.reshape(2, 1, -1))


def directional_quotients(
    formula: Formula, case: Case, number: int, incoming: Array, directions: list[Array]
) -> Quotients:
    """Take one quotient for each direction, which is a list of the elements that move together."""
    arguments = case.arguments
    x, centre = arguments[number], formula(arguments)
    scale = float(np.sqrt(np.mean(x**2))) or 1.0
    scales = [scale, 1.0] if scale > 4 else [scale]
    left, right, rounding = np.empty((3, len(scales), STEPS.size, len(directions)))
    epsilon = _epsilon(formula, arguments)
    for ladder, rung, point in np.ndindex(left.shape):
        step = STEPS[rung] * scales[ladder]
        for side, signed in ((left, -step), (right, step)):
            moved = x.copy()
            moved.flat[directions[point]] += signed
            change = formula([moved if at == number else each for at, each in enumerate(arguments)]) - centre
            side[ladder, rung, point] = np.sum(incoming * change) / signed
        rounding[ladder, rung, point] = _rounding(epsilon, np.abs(x).max(), np.abs(incoming * centre).max(), step)
    return Quotients(left, right, rounding, np.ones(()))


def coordinates(size: int) -> Array:
    """Choose all of a small input, or a seeded sample with both ends."""
    if size <= MOST_COORDINATES:
        return np.arange(size)
    return np.unique([0, size - 1, *np.random.default_rng(0).choice(size, MOST_COORDINATES - 2, replace=False)])


def _rounding(epsilon: float, x: Array, result: Array, step: Array) -> Array:
    """Return rounding's share of a quotient. A step smaller than the input's own rounding is useless."""
    return np.where(epsilon * x > AGREEMENT * step, np.inf, epsilon * result / step)


def _epsilon(formula: Formula, arguments: list[Array]) -> float:
    """Measure the formula's precision. It may narrow its inputs: MLX 0.32.2 runs a float64 `exp` in float32."""
    rng = np.random.default_rng(0)
    generic = [rng.uniform(0.1, 0.9, each.shape) if each.dtype.kind == "f" else each for each in arguments]
    results = formula(generic)
    if np.array_equal(results, np.round(results), equal_nan=True):  # whole numbers say nothing of it
        return FLOAT64.epsilon
    roughness = []
    for _ in range(8):
        # Too short for a curve to bend, but not for rounding to show.
        shifts = [rng.uniform(-1e-6, 1e-6, each.shape) if each.dtype.kind == "f" else 0 for each in generic]
        below, above = (formula([x + sign * by for x, by in zip(generic, shifts, strict=True)]) for sign in (-1, 1))
        roughness.append(np.abs(below + above - 2 * results) > 1e-9 * np.abs(results))
    return max(precision_of(results).epsilon, FLOAT32.epsilon if np.mean(roughness) > 0.1 else 0.0)
