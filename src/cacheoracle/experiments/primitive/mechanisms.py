"""How a wrong gradient is wrong. Each explanation is tried on the failing elements, and given only if it fits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.slopes import slopes_of
from cacheoracle.experiments.primitive.truth import Formula
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Tensor

_REPLAYED_POINTS = 16


def explain(case: Case, number: int, formula: Formula, points: Array, found: Array, slope: Array) -> str:
    """Return the end of the sentence "The gradient is not the slope of the forward", or nothing."""
    assert case.incoming is not None
    relative = 8 * case.dtype.epsilon
    factors = _factors(case, number, case.numbers(case.incoming), lambda array: array.ravel()[points])
    reason = _mechanism(found, slope, factors, 0.01 + relative / 4)
    if not case.elementwise:
        few = slice(_REPLAYED_POINTS)
        return reason or _dropped_input(case, number, formula, points[few], found[few], relative)
    if np.unique(case.arguments[number].ravel()[points]).size <= 2:
        reason += ". The forward is smooth here, so look for a tie inside it, as in maximum(x, 0) or abs(x)"
    return reason


def _factors(case: Case, number: int, incoming: Array, pick: Callable[[Array], Array]) -> dict[str, Array]:
    """Return the arrays that a backward may have failed to multiply by, at the failing elements."""
    shape = case.inputs[number].shape
    named = {"the incoming gradient": incoming} | {each.name: case.numbers(each) for each in case.inputs}
    fitting = {name: array for name, array in named.items() if array.shape == shape[len(shape) - array.ndim :]}
    return {name: pick(np.broadcast_to(array, shape)) for name, array in fitting.items()}


def _mechanism(found: Array, slope: Array, factors: dict[str, Array], tolerance: float) -> str:
    ratio = found / slope

    def mostly(matches: Array) -> bool:
        return bool(matches.mean() >= 0.9)

    if mostly(found == 0):
        return ": it is zero"
    if found.size < 4:
        return ""
    middle = float(np.median(ratio))
    if mostly(np.abs(ratio - middle) <= tolerance * min(abs(middle), abs(middle - 1) * 10)):
        if abs(middle + 1) <= tolerance:
            return ": its sign is wrong"
        return f": it is {middle:.4g} times the slope, so a constant factor of {1 / middle:.4g} is lost"
    for name, factor in factors.items():
        if mostly(np.abs(ratio * factor - 1) <= tolerance):
            return f": it lacks a multiplication by {name}"
    return ""


def _dropped_input(case: Case, number: int, formula: Formula, points: Array, found: Array, relative: float) -> str:
    """A norm's gain enters its gradient inside sums, so its loss shows only by replaying the slope without it."""
    assert case.incoming is not None
    for other, tensor in enumerate(case.inputs):
        if other != number and tensor.dtype.is_float and points.size >= 4:
            ones = Tensor.of(tensor.name, np.ones(tensor.shape))
            without = replace(case, inputs=[ones if each is tensor else each for each in case.inputs])
            slopes, typical = slopes_of(without, number, formula, case.numbers(case.incoming), points)
            if slopes.smooth.mean() >= 0.5 and not slopes.contradict(found, relative, relative * typical / 2).any():
                return f": it is what the slope would be if {tensor.name} were all ones, so that gain is dropped"
    return ""
