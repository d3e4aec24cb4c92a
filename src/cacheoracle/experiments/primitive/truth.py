"""What an operation should give: its own formula in float64, and how far rounding its inputs would move that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType

Formula = Callable[[list[Array]], Array]
_NUDGES_OF_AN_ARRAY = 6


@dataclass(frozen=True, eq=False)
class Truth:
    values: Array
    play: Array  # the most that a value moves when the inputs move by their last bit; not finite at a domain's edge
    posed: Array  # where the inputs behind a value are finite
    nonzero: Array  # where a value is surely not zero: neither beside a root, nor the rounding error of float64
    typical: float  # the size of a value for inputs of ordinary size


def truth_of(formula: Formula, case: Case) -> Truth:
    arguments = case.arguments
    exact = formula(arguments)
    around = np.array([formula(nudged) for nudged in _nudges(case)])
    play = np.abs(around - exact).max(axis=0)
    if case.elementwise:  # a steep tail falls by the factor by which it rises; beside a root it falls by far more
        nonzero = (around / exact > 0).all(axis=0) & (np.prod(around / exact, axis=0) > 0.75)
    else:
        nonzero = np.abs(exact) > 8 * play
    typical = typical_size(exact, case)
    moved = formula([each * (1 + 2.0**-20) if each.dtype.kind == "f" else each for each in arguments])
    follows = (moved != exact) & (np.abs(moved - exact) < 2.0**-8 * np.abs(exact))
    nonzero &= follows | (np.abs(exact) > 1e-9 * typical)
    return Truth(exact, play, posed(case, exact.shape), nonzero, typical)


def posed(case: Case, shape: tuple[int, ...]) -> Array:
    finite = [np.isfinite(numbers) for numbers in case.arguments]
    return np.all(finite, axis=0) if case.elementwise else np.full(shape, all(each.all() for each in finite))


def typical_size(numbers: Array, case: Case) -> float:
    usable = np.isfinite(numbers)
    if not case.elementwise:
        return float(np.sqrt(np.mean(numbers[usable] ** 2))) if usable.any() else 0.0
    for argument in case.arguments:
        usable &= (np.abs(argument) >= 0.25) & (np.abs(argument) <= 2)
    return float(np.quantile(np.abs(numbers[usable]), 0.75)) if usable.any() else 0.0


def precision_of(numbers: Array) -> DType:
    """Return the coarsest dtype that holds every value: a formula may narrow its float64 inputs itself."""
    finite = numbers[np.isfinite(numbers)]
    narrow = (
        each for each in (BFLOAT16, FLOAT16, FLOAT32) if np.array_equal(values(round_to(finite, each), each), finite)
    )
    return next(narrow, FLOAT64)


def largest(dtype: DType) -> float:
    return float(values(np.array([dtype.first_non_finite - 1], dtype.storage), dtype)[0])


def smallest_normal(dtype: DType) -> float:
    return float(values(np.array([1 << dtype.mantissa], dtype.storage), dtype)[0])


def _nudges(case: Case) -> Iterator[list[Array]]:
    arguments, rng = case.arguments, np.random.default_rng(0)
    floats = [number for number, tensor in enumerate(case.inputs) if tensor.dtype.is_float]
    step = min(case.dtype.epsilon, BFLOAT16.epsilon)
    if case.elementwise:
        for number in floats:
            for factor in (1 - step, 1 + step):
                yield [each * factor if at == number else each for at, each in enumerate(arguments)]
        return
    for _ in range(_NUDGES_OF_AN_ARRAY):
        yield [
            each * (1 + step * rng.uniform(-1.5, 1.5, each.shape)) if at in floats else each
            for at, each in enumerate(arguments)
        ]
