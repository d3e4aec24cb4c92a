"""Limits on what a file may claim. They lie well above real use; past them a file is refused at once."""

import math

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.sources import Shape

MOST_HEADER_BYTES = 100_000_000
MOST_AXES = 16
MOST_TENSORS = 1_000_000
MOST_ELEMENTS = 1 << 48
MOST_LAYERS = 10_000
MOST_CELLS = 1 << 24  # of a llama.cpp cache, and tokens of any list
MOST_NPY_HEADER_BYTES = 10_000
MOST_INFLATED_PICKLE_BYTES = 1 << 18  # unless its file is as large; each byte of a pickle can make an object
MOST_INFLATED_BYTES = 256 << 30  # of one compressed archive


def checked_shape(shape: object, where: str) -> Shape:
    if not isinstance(shape, list | tuple) or not all(type(size) is int and size >= 0 for size in shape):
        raise CacheOracleError(f"{where} has the shape {shape!r:.80}, which is not a list of sizes. Write it again.")
    if len(shape) > MOST_AXES:
        raise CacheOracleError(f"{where} has {len(shape):,} axes; the limit is {MOST_AXES}.")
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise CacheOracleError(f"{where} has the shape {list(shape)}; the limit is {MOST_ELEMENTS:,} elements.")
    return tuple(shape)


def check_count(count: int, where: object) -> None:
    if count > MOST_TENSORS:
        raise CacheOracleError(f"{where} holds {count:,} tensors; the limit is {MOST_TENSORS:,}.")
