"""One sequence of a paged cache, in logical order."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Box, Source, extent, whole

_MOST_KEPT_BYTES = 64 << 20


class Paged(Source):
    """This shows a pool of [block, head, slot, dim] as [1, head, position, dim]. Only the wanted pages are read.

    `table` gives the pool's block for each page of the sequence. An entry is checked when its page is read, since an
    engine may have freed the pages before a sliding window.
    """

    def __init__(self, pool: Source, table: Sequence[int], length: int, origin: str = "") -> None:
        self.blocks, heads, self.slots, dim = pool.shape
        super().__init__(pool.dtype, (1, heads, length, dim))
        self.pool, self.table, self._origin = pool, tuple(table), origin
        self._fits = math.prod(self.shape) * pool.dtype.size <= _MOST_KEPT_BYTES // 2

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
            part = heads, slice(start - first, stop - first), dims
            piece = (
                _RECENT.page(self.pool, block)[part] if self._fits else self.pool.read((slice(block, block + 1), *part))
            )
            gathered[:, :, start - rows.start : stop - rows.start] = piece
        return gathered


class _RecentPages:
    """A tensor is compared head by head, and a page holds all heads. Keeping it saves reading it once for each."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[Source, int], Array] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def page(self, pool: Source, block: int) -> Array:
        if (page := self._pages.get((pool, block))) is None:
            page = pool.read((slice(block, block + 1), *whole(pool.shape[1:])))[0]
            with self._lock:
                if self._pages.setdefault((pool, block), page) is page:
                    self._bytes += page.nbytes
                while self._bytes > _MOST_KEPT_BYTES:
                    self._bytes -= self._pages.popitem(last=False)[1].nbytes
        return page


_RECENT = _RecentPages()
