"""The inputs: every pattern of a narrow float, the edge classes of float32, and seeded arrays."""

import re
from dataclasses import dataclass

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.bits import round_to
from cacheoracle.tensors.dtypes import INT32, Array, DType
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import Shape

ELEMENTWISE_INPUTS = 1 << 16
MOST_ELEMENTS = 1 << 20
KINDS = ("normal", "positive", "unit", "index")

# How the first input of an array operation is varied. At 2**7 a plain exp overflows float32, and a square float16.
ARRAY_CASES = {"ordinary": 1.0, "ties": 1.0, "zeros": 0.0, "small": 2.0**-10, "wide": 2.0**4, "large": 2.0**7}


@dataclass(frozen=True)
class Input:
    shape: Shape
    kind: str = "normal"

    @classmethod
    def parse(cls, text: str) -> "Input":
        match = re.fullmatch(rf"([1-9][0-9]{{0,7}}(?:,[1-9][0-9]{{0,7}}){{0,7}})?(?::({'|'.join(KINDS)}))?", text)
        shape = tuple(map(int, match[1].split(","))) if match and match[1] else ()
        if not match or np.prod(shape, dtype=float) > MOST_ELEMENTS:
            raise CacheOracleError(
                f"--input {text} is no SHAPE[:KIND]. Write it like 4,32 or 32:positive, with at most "
                f"{MOST_ELEMENTS:,} elements and one of the kinds {', '.join(KINDS)}."
            )
        return cls(shape, match[2] or "normal")


def elementwise_inputs(count: int, dtype: DType, seed: int) -> list[Tensor]:
    """Each input takes every pattern once. With several, the edge classes then meet in pairs."""
    rng = np.random.default_rng(seed)
    patterns = np.arange(1 << 16, dtype=dtype.storage) if dtype.size == 2 else _float32_sample(dtype, rng)
    columns = [patterns, *(rng.permutation(patterns) for _ in range(count - 1))]
    if count > 1:
        edges = _edge_classes(dtype)
        met = [np.repeat(edges, edges.size), *[np.tile(edges, edges.size)] * (count - 1)]
        # Shuffled patterns seldom meet at a like size, which is where most operations do their work.
        alike = [round_to(2 * rng.standard_normal(4096), dtype) for _ in range(count)]
        columns = [np.concatenate(parts) for parts in zip(columns, met, alike, strict=True)]
    return [Tensor.of(f"input.{number}", column, dtype) for number, column in enumerate(columns)]


def array_inputs(inputs: list[Input], case: str, dtype: DType, seed: int) -> list[Tensor]:
    rng = np.random.default_rng(seed)
    tensors = []
    for number, wanted in enumerate(inputs):
        name = f"input.{number}"
        if wanted.kind == "index":
            classes = inputs[0].shape[-1] if number and inputs[0].shape else 8
            tensors.append(Tensor.of(name, np.asarray(rng.integers(classes, size=wanted.shape), np.int32), INT32))
            continue
        if wanted.kind == "normal":
            numbers = rng.standard_normal(wanted.shape)
        else:
            low, high = (0.5, 2.0) if wanted.kind == "positive" else (0.05, 0.95)
            numbers = rng.uniform(low, high, wanted.shape)
        if number == 0 and case == "ties":
            numbers = np.floor(2 * numbers) / 2 + 0.25
        elif number == 0 and (wanted.kind == "normal" or (wanted.kind == "positive" and case != "zeros")):
            numbers = numbers * ARRAY_CASES[case] + 0.0  # the sum clears the sign of zero
        tensors.append(_rounded(name, numbers, dtype))
    return tensors


def incoming_gradient(output: Tensor, seed: int) -> Tensor:
    """It is never 1 and has either sign, so that a backward that ignores it cannot be right."""
    rng = np.random.default_rng([seed, 1])
    sizes = np.where(rng.random(output.shape) < 0.5, *(rng.uniform(low, 1.5 * low, output.shape) for low in (0.4, 1.4)))
    return _rounded("incoming", sizes * rng.choice([-1, 1], output.shape), output.dtype)


def _rounded(name: str, numbers: Array | float, dtype: DType) -> Tensor:
    return Tensor.of(name, round_to(np.ravel(numbers), dtype).reshape(np.shape(numbers)), dtype)


def _edge_classes(dtype: DType) -> Array:
    normal, infinity = 1 << dtype.mantissa, dtype.first_non_finite
    one, *plain = map(int, round_to(np.array([1, 0.5, 2, 3]), dtype))
    nans = infinity + 1, infinity + normal // 2
    positive = [0, 1, normal - 1, normal, one - 1, one, one + 1, *plain, infinity - 1, infinity, *nans]
    return np.array([*positive, *(pattern | dtype.sign_bit for pattern in positive)], dtype.storage)


def _float32_sample(dtype: DType, rng: np.random.Generator) -> Array:
    """Return the edges, each power of two with its neighbours, the quarters to 128, and random patterns and values."""
    powers = np.arange(1, 255, dtype=np.int64) << dtype.mantissa
    around = np.concatenate([powers - 1, powers, powers + 1])
    quarters = round_to(np.arange(-512, 513) / 4, dtype)
    ordinary = round_to(rng.standard_normal(1 << 14) * rng.choice([1, 8], 1 << 14), dtype)
    fixed = np.concatenate([_edge_classes(dtype), around, around | dtype.sign_bit, quarters, ordinary])
    random = rng.integers(1 << 32, size=ELEMENTWISE_INPUTS - fixed.size)
    return np.concatenate([fixed, random]).astype(dtype.storage)
