"""A Comparison holds what was found in one pair."""

import math
from dataclasses import dataclass, field

from cacheoracle.align.pair import Pair
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.health import Health

LISTED_ELEMENTS = 8
POSITION_BINS = 128


@dataclass(frozen=True)
class Tolerance:
    """Accepts finite floats with |a - b| <= atol + rtol * |b|. Integers, NaNs and infinities must be equal."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]  # in the oracle's whole tensor
    a: int  # bits at the pair's dtype
    b: int


@dataclass(eq=False)
class Comparison:
    pair: Pair
    raw_a: str = ""
    raw_b: str = ""
    health_a: Health | None = None
    health_b: Health | None = None
    differing: int | None = 0  # None where hashes differ and a side has no bytes
    outside: int = 0  # differing elements that no tolerance accepts
    elements: list[Element] = field(default_factory=list)  # the first few, by position
    # The figures below leave out elements that are not finite on both sides.
    non_finite: int = 0  # how many of those differ
    max_error: float = 0.0
    error_squares: float = 0.0
    # The oracle's size is summed only over the chunks that differ, which is all of them unless differences are rare.
    oracle_squares: float = 0.0
    oracle_count: int = 0
    # By position, in at most POSITION_BINS equal bins. None for equal tensors and those without positions.
    binned_differing: Array | None = None
    binned_error_squares: Array | None = None

    @property
    def equal(self) -> bool:
        return self.differing == 0 and self.pair.lengths is None

    @property
    def within_tolerance(self) -> bool:
        return self.differing is not None and self.outside == 0 and self.pair.lengths is None

    @property
    def scale(self) -> float:
        """Return the oracle's root mean square around the differences."""
        return math.sqrt(self.oracle_squares / self.oracle_count) if self.oracle_count else 0.0

    @property
    def relative_error(self) -> float | None:
        """Return the L2 norm of the error over that of the oracle, where the whole oracle was summed."""
        if self.differing == 0:
            return 0.0
        if self.oracle_count != self.pair.b.size or not self.oracle_squares:
            return None
        return relative_l2(self.error_squares, self.oracle_squares)
