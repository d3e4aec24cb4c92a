"""The shape of a pair's error: by row, by head and dim, and at its peaks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.precision import precision_of
from cacheoracle.causes.reading import Span, finite, rows_in
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array, DType


@dataclass(frozen=True, eq=False)
class Profile:
    """Sums of squares over the rows in `spans`. Elements that are not finite on both sides count as zeros."""

    spans: list[Span]
    row_error: Array
    row_oracle: Array
    # A row's peak is the element whose error most exceeds what rounding its own value could do.
    peak_error: Array
    peak_oracle: Array
    peak_column: Array
    channel_error: Array  # [head, dim]
    channel_oracle: Array
    largest_error: float
    product: float  # of the error with the oracle
    precisions: tuple[DType, DType]  # the narrowest dtypes that hold the native's and the oracle's values

    @cached_property
    def rows(self) -> Array:
        return rows_in(self.spans)

    @cached_property
    def error(self) -> float:
        return relative_l2(float(self.row_error.sum()), self.energy)

    @cached_property
    def energy(self) -> float:
        return float(self.row_oracle.sum())

    @property
    def scale(self) -> float:
        """The oracle's root mean square."""
        return math.sqrt(self.energy / (self.rows.size * self.channel_error.size))

    @property
    def gain(self) -> float:
        """The fraction by which the native's values are larger than the oracle's."""
        return self.product / self.energy if self.energy else 0.0

    @cached_property
    def by_row(self) -> Array:
        return _by_slice(self.row_error, self.row_oracle)

    @property
    def by_head(self) -> Array:
        return _by_slice(self.channel_error.sum(1), self.channel_oracle.sum(1))

    @property
    def by_channel(self) -> Array:
        return _by_slice(self.channel_error, self.channel_oracle)


def _by_slice(error: Array, oracle: Array) -> Array:
    """A slice of small values, such as an attention sink's, is measured against the average slice."""
    return np.asarray(np.sqrt(error / np.maximum(oracle, max(float(oracle.sum()) / oracle.size, 1e-300))))


def measure_errors(pair: TensorPair, spans: list[Span]) -> Profile:
    by_row: list[tuple[Array, ...]] = []
    by_channel = np.zeros((2, pair.width // pair.shape[3], pair.shape[3]))
    largest, product, dtypes = 0.0, 0.0, (pair.native.dtype, pair.oracle.dtype)
    slack = th.PEAK_ROUNDING * max(side.epsilon for side in dtypes)
    for span in pair.blocks(spans):
        native, oracle = pair.numbers(span)
        if not by_row:
            dtypes = precision_of(native, pair.native.dtype), precision_of(oracle, pair.oracle.dtype)
        for widened in (False, True):
            error, energy = native - oracle, oracle * oracle
            squares = error * error
            row_error, row_oracle = squares.sum((0, 2)), energy.sum((0, 2))
            if widened or (row_oracle.max() > 1e-15 and np.isfinite(row_error.sum() + row_oracle.sum())):
                break
            native, oracle = finite(native, oracle)  # in float64, squares neither overflow nor vanish
        by_channel += squares.sum(1), energy.sum(1)
        largest = max(largest, math.sqrt(squares.max()))
        product += float((error * oracle).sum())
        rows, dims = np.arange(oracle.shape[1]), oracle.shape[2]
        columns = (squares - slack**2 * energy).transpose(1, 0, 2).reshape(rows.size, -1).argmax(1)
        peaks = columns // dims, rows, columns % dims
        by_row.append((row_error, row_oracle, np.abs(error[peaks]), np.abs(oracle[peaks]), columns))
    errors, energies, peak, at_peak, column = (np.concatenate(x, dtype=np.float64) for x in zip(*by_row, strict=True))
    column = column.astype(np.int64)
    return Profile(
        spans, errors, energies, peak, at_peak, column, by_channel[0], by_channel[1], largest, product, dtypes
    )
