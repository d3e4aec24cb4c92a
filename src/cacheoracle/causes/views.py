"""Views of the oracle as a faulty engine would have stored it. Each reads only what it is asked for."""

from collections.abc import Callable

import numpy as np

from cacheoracle.tensors.bits import convert, magnitudes, round_to, values
from cacheoracle.tensors.dtypes import FLOAT32, FLOAT64, Array
from cacheoracle.tensors.sources import Box, RowMajor, Source, extent
from cacheoracle.tensors.views import Reshaped


class Heads(Source):
    """Head `i`, counted through the batch, is the source's head `order[i]`."""

    def __init__(self, source: Source, order: Array) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._order = order.reshape(source.shape[:2])

    def read(self, box: Box) -> Array:
        places = (divmod(head, self.shape[1]) for head in self._order[box[:2]].ravel().tolist())
        parts = [self._source.read((slice(b, b + 1), slice(h, h + 1), *box[2:])) for b, h in places]
        return np.concatenate(parts).reshape(extent(box))


class Unpadded(RowMajor):
    """The start of a buffer in which each `slab` elements of the source are padded to `pitch`.

    Nothing says what the padding holds, so it is taken from the native.
    """

    def __init__(self, source: Source, native: Source, slab: int, pitch: int) -> None:
        super().__init__(source.dtype, source.shape)
        self._source, self._native = Reshaped(source, source.shape), Reshaped(native, native.shape)
        self._slab, self._pitch = slab, pitch

    def run(self, start: int, count: int) -> Array:
        slabs, within = np.divmod(np.arange(start, start + count), self._pitch)
        live = within < self._slab
        bits = convert(self._native.run(start, count), self._native.dtype, self.dtype)[0].copy()
        bits[magnitudes(bits, self.dtype) >= self.dtype.first_non_finite] = 0
        taken = (slabs * self._slab + within)[live]
        if taken.size:
            bits[live] = self._source.run(int(taken[0]), taken.size)
        return bits


class Recomputed(Source):
    """A function of whole rows. It is given their values as [..., row, dim], and their row numbers."""

    def __init__(self, source: Source, function: Callable[[Array, Array], Array]) -> None:
        super().__init__(FLOAT64 if source.dtype == FLOAT64 else FLOAT32, source.shape)
        self._source = source
        self._function = function

    def read(self, box: Box) -> Array:
        bits = np.ascontiguousarray(self._source.read((*box[:3], slice(0, self.shape[3]))))
        with np.errstate(all="ignore"):  # the comparison calls this from threads of its own
            numbers = self._function(values(bits, self._source.dtype), np.arange(box[2].start, box[2].stop))
        return round_to(numbers, self.dtype)[..., box[3]]
