"""Finding where some rows went."""

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.reading import BLOCK_ELEMENTS
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Source

_MOST_ELEMENTS = 1 << 25
_MOST_DIMS = 32  # of a row, which is enough to recognise it


def nearest_rows(source: Source, probe: Array, start: int, stop: int, most: int = 3) -> list[int]:
    """Return the rows at which the first head of `probe`, [head, row, dim], begins in the source, the closest first."""
    wanted = np.nan_to_num(probe[0, :, :_MOST_DIMS].astype(np.float64), posinf=0, neginf=0)
    length, dims = wanted.shape
    stop = min(stop, start + _MOST_ELEMENTS // source.shape[3])
    step = max(BLOCK_ELEMENTS // source.shape[3], 2 * length)
    found: list[tuple[float, int]] = []
    for at in range(start, stop, step):
        box = slice(0, 1), slice(0, 1), slice(at, min(at + step + length - 1, source.shape[2])), slice(0, dims)
        rows = values(np.ascontiguousarray(source.read(box)), source.dtype)[0, 0]
        count = min(len(rows) - length + 1, stop - at)
        if count <= 0:
            break
        apart = np.sum([np.square(rows[shift : shift + count] - wanted[shift]).sum(1) for shift in range(length)], 0)
        close = np.flatnonzero(apart < (th.OTHER_TOKEN * th.GROSS) ** 2 * np.square(wanted).sum())
        found += [(float(apart[row]), at + int(row)) for row in close[np.argsort(apart[close], kind="stable")[:most]]]
    return [row for _, row in sorted(found)[:most]]
