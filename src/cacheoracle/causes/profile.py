"""The shape of an exhibit's error: by row, by head and dim, and at its peaks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cacheoracle.causes.exhibit import Exhibit, Span, finite, relative, rows_in
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType

_LEAST_EVIDENCE = 16  # of distinct values, before their last bits are taken to show a precision


@dataclass(frozen=True, eq=False)
class Profile:
    """Sums of squares over the surveyed rows. Elements that are not finite on both sides count as zeros."""

    rows: Array
    row_error: Array
    row_oracle: Array
    channel_error: Array  # [head, dim]
    channel_oracle: Array
    # Each row's element whose error most exceeds what rounding its own value could do.
    peak_column: Array
    peak_error: Array
    peak_oracle: Array
    largest_error: float
    product: float  # of the error with the oracle
    precisions: tuple[DType, DType]  # the narrowest dtypes that hold each side's values

    @cached_property
    def error(self) -> float:
        return relative(float(self.row_error.sum()), self.energy)

    @cached_property
    def energy(self) -> float:
        return float(self.row_oracle.sum())

    @property
    def scale(self) -> float:
        """The oracle's root mean square."""
        return math.sqrt(self.energy / (self.rows.size * self.channel_error.size))

    @property
    def gain(self) -> float:
        """By how much the native's values are larger than the oracle's."""
        return self.product / self.energy if self.energy else 0.0

    @cached_property
    def by_row(self) -> Array:
        return _relative(self.row_error, self.row_oracle)

    @property
    def by_head(self) -> Array:
        return _relative(self.channel_error.sum(1), self.channel_oracle.sum(1))

    @property
    def by_channel(self) -> Array:
        return _relative(self.channel_error, self.channel_oracle)


def _relative(error: Array, oracle: Array) -> Array:
    """A slice of small values, such as an attention sink's, is held against the average slice."""
    return np.asarray(np.sqrt(error / np.maximum(oracle, max(float(oracle.sum()) / oracle.size, 1e-300))))


def survey(exhibit: Exhibit, spans: list[Span]) -> Profile:
    by_row: list[tuple[Array, ...]] = []
    channel_error, channel_oracle = np.zeros((2, exhibit.width // exhibit.shape[3], exhibit.shape[3]))
    largest, product, precisions = 0.0, 0.0, (exhibit.a.dtype, exhibit.b.dtype)
    slack = 2 * max(side.epsilon for side in precisions)
    for span in exhibit.blocks(spans):
        a, b = exhibit.numbers(span)
        if not by_row:
            precisions = precision_of(a, exhibit.a.dtype), precision_of(b, exhibit.b.dtype)
        error, oracle = a - b, b * b
        squares = error * error
        row_error, row_oracle = squares.sum((0, 2)), oracle.sum((0, 2))
        if not (row_oracle.max() > 1e-15 and np.isfinite(row_error.sum() + row_oracle.sum())):
            a, b = finite(a, b)  # in float64, where squares neither overflow nor vanish
            error, oracle = a - b, b * b
            squares = error * error
            row_error, row_oracle = squares.sum((0, 2)), oracle.sum((0, 2))
        channel_error += squares.sum(1)
        channel_oracle += oracle.sum(1)
        largest = max(largest, math.sqrt(squares.max()))
        product += float((error * b).sum())
        rows = np.arange(b.shape[1])
        columns = (squares - slack**2 * oracle).transpose(1, 0, 2).reshape(rows.size, -1).argmax(1)
        peaks = columns // b.shape[2], rows, columns % b.shape[2]
        by_row.append((row_error, row_oracle, columns, np.abs(error[peaks]), np.abs(b[peaks])))
    row_error, row_oracle, columns, peak_error, peak_oracle = (
        np.concatenate(each, dtype=np.float64) for each in zip(*by_row, strict=True)
    )
    return Profile(
        rows_in(spans),
        row_error,
        row_oracle,
        channel_error,
        channel_oracle,
        columns.astype(np.int64),
        peak_error,
        peak_oracle,
        largest,
        product,
        precisions,
    )


def precision_of(numbers: Array, stored: DType) -> DType:
    """The dtype in which values were held before they were widened for the dump.

    They must use its last bit, and be many: masks and counts have short mantissas without having been rounded.
    """
    sample = numbers.ravel()[:4096]
    sample = sample[np.isfinite(sample)]
    used = int(np.bitwise_or.reduce(sample.view(f"<u{sample.itemsize}")))
    spare = (used & -used).bit_length() - 1
    mantissa = (52 if sample.itemsize == 8 else 23) - spare
    for dtype in (BFLOAT16, FLOAT16, FLOAT32):
        if mantissa == dtype.mantissa < stored.mantissa and len(set(sample[:256].tolist())) >= _LEAST_EVIDENCE:
            return dtype
    return stored
