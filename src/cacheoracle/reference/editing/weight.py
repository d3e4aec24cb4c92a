"""A weight, which stays with the library that multiplies it. Only activations come to the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import Array, DType

Matrix = Any  # a float32 array of a weight's library
Rows = slice | Array


@dataclass(frozen=True)
class ArrayLibrary:
    """What NumPy, MLX and PyTorch spell differently."""

    functions: Any  # the module, for abs, floor, round, where, clip and stack
    largest: Callable[[Matrix], Matrix]  # of each row, with its axis kept
    rounded: Callable[[Matrix, DType], Matrix]  # to a narrower dtype and back
    put: Callable[[Array], Matrix]
    get: Callable[[Matrix], Array]


NUMPY = ArrayLibrary(
    np,
    lambda matrix: matrix.max(-1, keepdims=True),
    lambda matrix, dtype: values(round_to(matrix, dtype), dtype),
    np.asarray,
    np.asarray,
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [out, in], or one for each expert. It is widened to float32 a block of rows at a time."""

    shape: tuple[int, ...]
    read: Callable[[Rows], Matrix]  # a part of the first axis
    library: ArrayLibrary
    bits: int | None = None  # of its codes, if it is stored quantized
    unrounded: "Weight | None" = None  # as it is stored, where this run rounds it to a narrower dtype

    def product(self, x: Array, rows: Rows, transposed: bool = False) -> Array:
        """Return `x` through these rows of the matrix, or through one expert's matrix."""
        matrix = self.read(rows)
        matrix = matrix[0] if len(self.shape) == 3 else matrix
        if transposed:
            return self.library.get(self.library.put(x) @ matrix)
        # With few rows, this order is up to twice as fast on a CPU.
        return np.ascontiguousarray(self.library.get(matrix @ self.library.put(x).T).T)

    def by_rows(self, change: Callable[[Matrix], Matrix]) -> "Weight":
        """Return the weight with a change that treats each row on its own."""
        return replace(self, read=lambda rows: change(self.read(rows)), unrounded=None)

    def by_matrix(self, change: Callable[[Matrix], Matrix]) -> "Weight":
        """Return the weight with a change that needs a whole matrix and keeps its shape."""
        if len(self.shape) == 3:
            return self.by_rows(lambda experts: self.library.functions.stack([change(each) for each in experts]))
        changed = cache(lambda: change(self.read(slice(None))))
        return replace(self, read=lambda rows: changed()[index(rows, self.library)], unrounded=None)


def index(rows: Rows, library: ArrayLibrary) -> Any:
    return rows if isinstance(rows, slice) else library.put(rows)
