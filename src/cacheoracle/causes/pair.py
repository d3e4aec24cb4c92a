"""A pair of tensors in the one shape that every detector works on: [batch, head, row, dim]."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.reading import BLOCK_ELEMENTS, ROW, Span, distance, folded, read_numbers, read_rows, spread_rows
from cacheoracle.compare.comparison import Comparison
from cacheoracle.compare.stream import compare
from cacheoracle.tensors.bits import widen
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array, wider
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES, TensorKey
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import Shape, Source
from cacheoracle.tensors.views import Rows

WIDEST_ROW = 1 << 21  # a row is read whole, so a tensor with wider ones is cut into rows that are not positions


@dataclass(frozen=True, eq=False)
class TensorPair:
    """`native` and `oracle` hold the rows that both sides have."""

    key: TensorKey
    stored: Pair  # as it was compared; for a quantized tensor, its codes
    native: Source
    oracle: Source
    comparison: Comparison | None  # None once a replay has replaced a side
    positional: bool  # whether each row belongs to one token
    positions: Positions
    uncut: tuple[Source, Source] | None = None  # both sides with all their rows, where their lengths differ
    parts: tuple[Comparison, ...] = ()  # the codes, scales and biases of a quantized tensor
    code_bits: int = 0
    step: float = 0.0  # of the coarser side's grid if it is quantized, over the root mean square
    same_codes: bool = False  # both sides are quantized, and in the same way

    @classmethod
    def of(cls, comparison: Comparison) -> "TensorPair":
        """Both sides of the comparison must have their bytes."""
        pair = comparison.pair
        axis, shape = pair.position_axis, pair.shape
        if axis is not None and math.prod(shape[:axis] + shape[axis + 1 :]) > WIDEST_ROW:
            axis = None
        uncut = None
        if pair.lengths and axis is not None and pair.declared_rows is None and pair.a.dtype == pair.native.dtype:
            uncut = folded(pair.native.data, axis), folded(pair.oracle.data, axis)
        sides = folded(pair.a.data, axis), folded(pair.b.data, axis)
        return cls(pair.oracle.key, pair, *sides, comparison, axis is not None, pair.positions, uncut)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def layer(self) -> int | None:
        return self.key.layer

    @property
    def role(self) -> str | None:
        """This is "keys" or "values" for a whole tensor of them with a row for each position."""
        return self.key.role if self.positional and self.key.is_kv else None

    @property
    def cache(self) -> str:
        """What the names of keys and values that belong together share. A layer may have several caches."""
        return self.name.rpartition(".")[0]

    @property
    def shape(self) -> Shape:
        return self.oracle.shape

    @property
    def rows(self) -> int:
        return self.shape[ROW]

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The number of elements in a row, over all heads."""
        return self.shape[0] * self.shape[1] * self.shape[3]

    @property
    def numeric(self) -> bool:
        return self.oracle.dtype.is_float and self.size > 0

    @property
    def equal(self) -> bool:
        comparisons = self.parts or ([self.comparison] if self.comparison else [])
        return bool(comparisons) and all(each.equal for each in comparisons)

    @property
    def compared_error(self) -> float:
        """The error as the comparison estimated it, which costs no reading."""
        found = self.comparison
        return relative_l2(found.error_squares, found.scale**2 * self.size) if found else 0.0

    def replaced(self, *, native: Source | None = None, oracle: Source | None = None) -> "TensorPair":
        return replace(self, native=native or self.native, oracle=oracle or self.oracle, comparison=None, parts=())

    def cut(self, stop: int, start: int = 0) -> "TensorPair":
        """Return the rows from `start` up to `stop`."""
        if stop >= self.rows and not start:
            return self
        native, oracle = (Rows(side, ROW, [(start, min(stop, self.rows))]) for side in (self.native, self.oracle))
        return replace(self.replaced(native=native, oracle=oracle), positions=self.positions.from_row(start))

    def compared(self) -> "TensorPair":
        return replace(self, comparison=compare(self._as_pair()))

    def marked_if_equal(self) -> "TensorPair":
        """Return the pair marked as equal if every bit is. This stops at the first block that differs."""
        if self.equal or (dtype := wider(self.native.dtype, self.oracle.dtype)) is None:
            return self
        for span in self.blocks([(0, self.rows)]):
            native, oracle = (widen(read_rows(side, span), side.dtype, dtype) for side in (self.native, self.oracle))
            if not np.array_equal(native, oracle):
                return self
        return replace(self, comparison=Comparison(self._as_pair()))

    def blocks(self, spans: Iterable[Span]) -> Iterator[Span]:
        step = max(1, BLOCK_ELEMENTS // max(1, self.width))
        for start, stop in spans:
            yield from ((at, min(at + step, stop)) for at in range(start, stop, step))

    def numbers(self, *spans: Span) -> tuple[Array, Array]:
        """Return both sides' values in these rows, as [head, row, dim]."""
        return read_numbers(self.native, *spans), read_numbers(self.oracle, *spans)

    def sample_rows(self) -> list[Span]:
        """Return a few rows on which an idea can be tried cheaply."""
        return spread_rows(self.rows, max((1 << 14) // self.width, 8))

    def sample_error(self) -> float:
        return distance(*self.numbers(*self.sample_rows()))

    def row_of(self, index: tuple[int, ...]) -> int:
        """Return the row of an element that the comparison lists."""
        pair = self.comparison.pair if self.comparison else self.stored
        local = [at - pair.start if axis == pair.position_axis else at for axis, at in enumerate(index)]
        flat = int(np.ravel_multi_index(local, pair.shape)) if local else 0
        return flat // self.shape[3] % self.rows

    def index_of(self, row: int, column: int) -> list[int]:
        """Return the coordinates in the oracle's tensor of one element of a row."""
        flat, pair = (column // self.shape[3] * self.rows + row) * self.shape[3] + column % self.shape[3], self.stored
        index = [int(at) for at in np.unravel_index(flat, pair.shape)] if pair.shape else []
        return [at + pair.start if axis == pair.position_axis else at for axis, at in enumerate(index)]

    def cause(self, kind: str, proof: Proof, summary: str, advice: str, **params: Any) -> Cause:
        """Return a cause that arises in this tensor."""
        return Cause(kind, proof, params, self.stored.stage, self.stored.name, summary, advice)

    def _as_pair(self) -> Pair:
        native, oracle = (Tensor(self.name, x.dtype, x.shape, x, axes=KV_AXES) for x in (self.native, self.oracle))
        return Pair(native, oracle)
