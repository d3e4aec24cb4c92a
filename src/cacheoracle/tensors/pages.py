"""One sequence of a paged cache, in logical order."""

from collections.abc import Sequence

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Box, Source, extent


class Paged(Source):
    """This shows a pool of [block, head, slot, dim] as [1, head, position, dim]. Only the wanted pages are read.

    `table` gives the pool's block for each page of the sequence. An entry is checked when its page is read, since an
    engine may have freed the pages before a sliding window.
    """

    def __init__(self, pool: Source, table: Sequence[int], length: int, origin: str = "") -> None:
        self.blocks, heads, self.slots, dim = pool.shape
        super().__init__(pool.dtype, (1, heads, length, dim))
        self.pool, self.table, self._origin = pool, tuple(table), origin

    def with_table(self, table: Sequence[int]) -> "Paged":
        return Paged(self.pool, table, self.shape[2], self._origin)

    def read(self, box: Box) -> Array:
        gathered, (_, heads, rows, dims) = np.empty(extent(box), self.dtype.storage), box
        for page in range(rows.start // self.slots, -(-rows.stop // self.slots)) if gathered.size else ():
            block, first = self.table[page], page * self.slots
            if not 0 <= block < self.blocks:
                raise CacheOracleError(
                    f"Entry {page} of the block table is {block}, which is outside the {self.blocks:,} blocks of "
                    f"{self._origin}. Dump the table and the whole pool at the same moment, or correct --sequence."
                )
            start, stop = max(rows.start, first), min(rows.stop, first + self.slots)
            piece = self.pool.read((slice(block, block + 1), heads, slice(start - first, stop - first), dims))
            gathered[:, :, start - rows.start : stop - rows.start] = piece
        return gathered
