"""A pair of tensors in the one shape that every cause works on: [batch, head, row, dim]."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cacheoracle.compare.comparison import Comparison
from cacheoracle.compare.pair import Pair
from cacheoracle.compare.stream import compare
from cacheoracle.tensors.bits import values, widen
from cacheoracle.tensors.dtypes import Array, wider
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES, split_name
from cacheoracle.tensors.sources import Shape, Source, boxes, whole, with_range
from cacheoracle.tensors.views import Reshaped, Rows

ROW = 2  # the axis of rows
BLOCK_ELEMENTS = 1 << 18
WIDEST_ROW = 1 << 21  # a row is read whole, so a tensor with wider ones is cut into rows that mean nothing
Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Exhibit:
    """Rows are positions where the tensor has them. `a` and `b` hold the rows that both sides have."""

    name: str
    pair: Pair  # as it was compared; of a quantized tensor, its codes
    a: Source
    b: Source
    found: Comparison | None  # of `a` with `b`; None once a replay has replaced one of them
    positional: bool
    first: int = 0  # the position in the sequence of row 0
    uncut: tuple[Source, Source] | None = None  # both sides with all their rows, where these are unequal in number
    parts: tuple[Comparison, ...] = ()  # the codes, scales and biases behind a quantized tensor
    code_bits: int = 0

    @property
    def shape(self) -> Shape:
        return self.b.shape

    @property
    def rows(self) -> int:
        return self.shape[ROW]

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The elements in a row, over all heads."""
        return self.shape[0] * self.shape[1] * self.shape[3]

    @cached_property
    def layer(self) -> int | None:
        return self.pair.oracle.layer

    @cached_property
    def block(self) -> str:
        """What the tensors of one layer share. A tensor outside the layers stands alone."""
        layered = split_name(self.name)
        return layered.prefix if layered else self.name

    @property
    def part(self) -> str:
        """What follows the layer in its name."""
        return self.name.removeprefix(self.block)

    @cached_property
    def role(self) -> str | None:
        """ "keys" or "values", for a whole tensor of them with a row for each position."""
        partial = self.name.endswith((".codes", ".scales", ".biases"))
        return self.pair.oracle.role if self.positional and not partial else None

    @property
    def numeric(self) -> bool:
        return self.b.dtype.is_float and self.size > 0

    @property
    def equal(self) -> bool:
        stored = self.parts or ([self.found] if self.found else [])
        return bool(stored) and all(each.equal for each in stored)

    @property
    def quantized_bits(self) -> int:
        """The width of the coarser side's codes; 0 if neither is quantized."""
        packings = (side.quantization for side in (self.pair.native, self.pair.oracle))
        stored = (packing.bits for packing in packings if packing and packing.decoded_from)
        return min((bits for bits in (self.code_bits, *stored) if isinstance(bits, int) and 0 < bits <= 16), default=0)

    def replayed(self, *, a: Source | None = None, b: Source | None = None) -> "Exhibit":
        return replace(self, a=a or self.a, b=b or self.b, found=None, parts=())

    def leading(self, rows: int) -> "Exhibit":
        if rows >= self.rows:
            return self
        return self.replayed(a=Rows(self.a, ROW, [(0, rows)]), b=Rows(self.b, ROW, [(0, rows)]))

    def compared(self) -> "Exhibit":
        """With every bit of `a` and `b` compared."""
        return replace(self, found=compare(self._as_pair()))

    def confirmed_equal(self) -> "Exhibit | None":
        """Marked as equal, if every bit is. It stops at the first block that is not."""
        dtype = wider(self.a.dtype, self.b.dtype)
        for span in self.blocks([(0, self.rows)]) if dtype else ():
            a, b = (widen(read_rows(side, span), side.dtype, dtype or side.dtype) for side in (self.a, self.b))
            if not np.array_equal(a, b):
                return None
        return replace(self, found=Comparison(self._as_pair())) if dtype else None

    def blocks(self, spans: Iterable[Span]) -> Iterator[Span]:
        step = max(1, BLOCK_ELEMENTS // max(1, self.width))
        for start, stop in spans:
            yield from ((at, min(at + step, stop)) for at in range(start, stop, step))

    def numbers(self, *spans: Span) -> tuple[Array, Array]:
        """Both sides' values in these rows, as [head, row, dim]."""
        return read_numbers(self.a, *spans), read_numbers(self.b, *spans)

    def row_of(self, index: tuple[int, ...]) -> int:
        """The row of one of `found`'s listed elements."""
        pair = self.found.pair if self.found else self.pair
        local = [at - pair.start * (axis == pair.position_axis) for axis, at in enumerate(index)]
        flat = int(np.ravel_multi_index(local, pair.shape)) if local else 0
        return flat // self.shape[3] % self.rows

    def index_of(self, row: int, column: int) -> list[int]:
        """The coordinates in the oracle's tensor of one of a row's elements."""
        flat = (column // self.shape[3] * self.rows + row) * self.shape[3] + column % self.shape[3]
        index = [int(at) for at in np.unravel_index(flat, self.pair.shape)] if self.pair.shape else []
        return [at + self.pair.start * (axis == self.pair.position_axis) for axis, at in enumerate(index)]

    def place(self) -> dict[str, Any]:
        return {"stage": self.pair.stage, "tensor": self.pair.name}

    def _as_pair(self) -> Pair:
        a, b = (Tensor(self.name, side.dtype, side.shape, side, axes=KV_AXES) for side in (self.a, self.b))
        return Pair(a, b)


def exhibit_of(found: Comparison) -> Exhibit:
    """Of a pair whose bytes are at hand."""
    pair = found.pair
    axis, shape = pair.position_axis, pair.shape
    if axis is not None and math.prod(shape[:axis] + shape[axis + 1 :]) > WIDEST_ROW:
        axis = None
    uncut = None
    if pair.lengths and axis is not None and pair.declared_rows is None and pair.a.dtype == pair.native.dtype:
        uncut = folded(pair.native.data, axis), folded(pair.oracle.data, axis)
    a, b = folded(pair.a.data, axis), folded(pair.b.data, axis)
    return Exhibit(pair.name, pair, a, b, found, axis is not None, pair.start, uncut)


def folded(source: Source, axis: int | None) -> Source:
    shape = source.shape
    if axis == ROW and len(shape) == 4:
        return source
    if axis is not None:
        return Reshaped(source, (1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    width = max(shape[-1], 1) if shape else 1
    if width > BLOCK_ELEMENTS:
        width = next(divisor for divisor in range(4096, 0, -1) if width % divisor == 0)
    return Reshaped(source, (1, 1, math.prod(shape) // width, width))


def read_rows(source: Source, span: Span) -> Array:
    """The bits of some rows, as [head, row, dim], with the heads of each sequence in a batch one after another."""
    batch, heads, _, dims = source.shape
    return source.read(with_range(whole(source.shape), ROW, *span)).reshape(batch * heads, span[1] - span[0], dims)


def read_numbers(source: Source, *spans: Span) -> Array:
    parts = [read_rows(source, span) for span in spans]
    return values(np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, 1), source.dtype)


def first_elements(source: Source, most: int) -> Array:
    return values(np.ascontiguousarray(source.read(next(boxes(source.shape, most)))), source.dtype).ravel()


def sampled_spans(rows: int, most: int, around: Iterable[int] = ()) -> list[Span]:
    """About `most` rows: the first ones, the last ones, runs spread between them, and those around some places."""
    if rows <= most:
        return [(0, rows)]
    runs = min(8, max(most // 8, 2))
    run = max(most // (runs + 2), 1)
    spans = [(0, 3 * run), *((rows * n // (runs - 1) - run, rows * n // (runs - 1)) for n in range(1, runs))]
    return merged([*spans, *((at - 2, at + min(run, 16) + 1) for at in around)], rows)


def merged(spans: Iterable[Span], rows: int) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted((max(start, 0), min(stop, rows)) for start, stop in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def rows_in(spans: Iterable[Span]) -> Array:
    return np.concatenate([np.arange(*span) for span in spans])


def bin_span(index: int, bins: int, rows: int) -> Span:
    """The rows in one of a comparison's bins."""
    return -(-index * rows // bins), -(-(index + 1) * rows // bins)


def finite(a: Array, b: Array) -> tuple[Array, Array]:
    """As float64, with zeros wherever either side is not finite. Magnitudes are capped so that squares stay finite."""
    usable = np.isfinite(a) & np.isfinite(b)
    x, y = (np.where(usable, side, 0).astype(np.float64).clip(-1e140, 1e140) for side in (a, b))
    return x, y


def relative(error_squares: float, oracle_squares: float) -> float:
    if not error_squares:
        return 0.0
    return math.sqrt(error_squares / oracle_squares) if oracle_squares else math.inf


def distance(a: Array, b: Array) -> float:
    """The relative L2 error of `a`, over the elements that are finite on both sides."""
    x, y = finite(a, b)
    return relative(float(np.square(x - y).sum()), float(np.square(y).sum()))


def middle(numbers: Array) -> float:
    """The lower median. NumPy's own imports its masked arrays, which takes longer than a small diff."""
    at = (numbers.size - 1) // 2
    return float(np.partition(numbers, at, axis=None)[at]) if numbers.size else 0.0
