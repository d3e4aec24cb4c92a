"""Maps the rows of a tensor to their positions in the sequence of tokens."""

from dataclasses import dataclass

import numpy as np

from cacheoracle.tensors.dtypes import Array

RowRange = tuple[int, int]  # the first row, and one past the last


@dataclass(frozen=True)
class Positions:
    """Rows are stored oldest first. The first `keep` of them are positions 0 to `keep` - 1, as in a ring cache.

    After those, `dropped` positions are missing, and the other rows follow without a gap. A paged cache is gathered
    into this order before it is compared.
    """

    dropped: int = 0
    keep: int = 0
    start: int = 0  # the rows that were cut off in front, as by --positions

    @classmethod
    def starting_at(cls, first: int, keep: int = 0) -> "Positions":
        """Return the positions of a tensor whose first row after the kept ones is position `first`."""
        return cls(first - keep, keep) if first > keep else cls()

    def of(self, row: int) -> int:
        """Return the position of one row."""
        row += self.start
        return row if row < self.keep else row + self.dropped

    def of_rows(self, rows: Array) -> Array:
        """Return the position of each row in an array of row numbers."""
        rows = rows + self.start
        return np.asarray(np.where(rows < self.keep, rows, rows + self.dropped))

    def rows_before(self, position: int) -> int:
        """Return how many rows lie before a position, if the tensor is long enough to reach it."""
        return max(max(min(position, self.keep), position - self.dropped) - self.start, 0)

    def from_row(self, row: int) -> "Positions":
        """Return the positions that remain when all rows before `row` are cut off."""
        return Positions(self.dropped, self.keep, self.start + row)


def ring_order(size: int, cursor: int, wrapped: bool, keep: int, written: int) -> tuple[list[RowRange], Positions]:
    """Return the live rows of one of mlx-lm's rotating caches, oldest first, and their positions.

    The buffer has `size` rows and has been given `written` tokens. The next one goes to the row `cursor`.
    """
    rows = size if wrapped else cursor
    ranges = [(0, keep), (cursor, size), (keep, cursor)] if wrapped and cursor != size else [(0, rows)]
    return ranges, Positions(written - rows, keep) if written > rows else Positions()
