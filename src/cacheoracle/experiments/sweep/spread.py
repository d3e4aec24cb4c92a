"""Statistics of the error over elements. They add up exactly, so a mean over a series is a true mean."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import boxes

# An error's bin is its float64 pattern less the low bits: 32 bins to the octave, so quantiles are within 3.2%.
_DROPPED_BITS = 47


@dataclass
class Spread:
    """These are statistics of |native - oracle|, over every element that is finite on both sides."""

    elements: int = 0
    differing: int = 0  # in their bits
    unmeasured: int = 0  # further elements: not finite, or in a tensor that is known only by its hash
    total: float = 0.0
    squares: float = 0.0
    oracle_squares: float = 0.0
    largest: float = 0.0
    largest_in: str | None = None  # the sample
    bins: Counter[int] = field(default_factory=Counter)  # of the errors above zero

    @classmethod
    def of(cls, found: Comparison, sample: str) -> "Spread":
        pair = found.pair
        if not pair.has_bytes:
            return cls(unmeasured=pair.oracle.size)
        spread = cls(differing=found.differing or 0)
        with np.errstate(all="ignore"):
            for box in boxes(pair.shape):
                a, b = (side.astype(np.float64).ravel() for side in pair.values(box))
                spread._take(np.abs(a - b), b)
        spread.largest_in = sample if spread.largest else None
        return spread

    def _take(self, errors: Array, oracle: Array) -> None:
        if not (finite := np.isfinite(errors)).all():
            self.unmeasured += errors.size - int(np.count_nonzero(finite))
            errors, oracle = errors[finite], oracle[finite]
        self.elements += errors.size
        self.oracle_squares += float(np.square(oracle).sum())
        if not (errors := errors[errors > 0]).size:
            return
        self.total += float(errors.sum())
        self.squares += float(np.square(errors).sum())
        self.largest = max(self.largest, float(errors.max()))
        bins = errors.view(np.int64) >> _DROPPED_BITS
        counts = np.bincount(bins - (lowest := bins.min()))
        used = np.flatnonzero(counts)
        self.bins.update(dict(zip((used + lowest).tolist(), counts[used].tolist(), strict=True)))

    def add(self, other: "Spread") -> None:
        self.elements += other.elements
        self.differing += other.differing
        self.unmeasured += other.unmeasured
        self.total += other.total
        self.squares += other.squares
        self.oracle_squares += other.oracle_squares
        if other.largest > self.largest:
            self.largest, self.largest_in = other.largest, other.largest_in
        self.bins.update(other.bins)

    @property
    def mean(self) -> float:
        return self.total / max(self.elements, 1)

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.elements, 1))

    @property
    def scale(self) -> float:
        """Return the oracle's root mean square."""
        return math.sqrt(self.oracle_squares / max(self.elements, 1))

    @property
    def relative(self) -> float:
        return finite_l2(self.squares, self.oracle_squares)

    def quantile(self, share: float) -> float:
        """Return the upper edge of the bin that holds it, so it is never too small."""
        wanted = math.ceil(share * self.elements) - (self.elements - self.bins.total())
        if wanted <= 0:
            return 0.0
        for number in sorted(self.bins):
            if (wanted := wanted - self.bins[number]) <= 0:
                return min(_lower_edge(number + 1), self.largest)
        return self.largest

    def share_above(self, error: float) -> float:
        above = sum(count for number, count in self.bins.items() if _lower_edge(number) > error)
        return above / max(self.elements, 1)


def finite_l2(error_squares: float, oracle_squares: float) -> float:
    """Return the relative L2 error, with 1 for infinity: envelopes store it as JSON, and plots draw it."""
    return error if math.isfinite(error := relative_l2(error_squares, oracle_squares)) else 1.0


def _lower_edge(number: int) -> float:
    return float(np.int64(number << _DROPPED_BITS).view(np.float64))
