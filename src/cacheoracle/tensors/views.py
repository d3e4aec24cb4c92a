"""Each view shows another source differently, and reads nothing until it is asked."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cacheoracle.tensors.dtypes import UINT8, Array, DType
from cacheoracle.tensors.sources import Box, RowMajor, Shape, Source, extent, whole, with_range


class Reshaped(RowMajor):
    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(source.dtype, shape)
        self._source = source

    def run(self, start: int, count: int) -> Array:
        if isinstance(self._source, RowMajor):
            return self._source.run(start, count)
        parts = [self._source.read(box).ravel() for box in _cover(self._source.shape, start, start + count)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _cover(shape: Shape, start: int, stop: int) -> list[Box]:
    """Return the few boxes that make up a range of flat indices."""
    if not shape:
        return [()]
    inner = math.prod(shape[1:])
    found: list[Box] = []
    while start < stop:
        row, within = divmod(start, inner)
        if within == 0 and stop - start >= inner:
            found.append((slice(row, stop // inner), *whole(shape[1:])))
            start = stop // inner * inner
        else:
            end = min(stop - row * inner, inner)
            found += [(slice(row, row + 1), *box) for box in _cover(shape[1:], within, end)]
            start = row * inner + end
    return found


class Transposed(Source):
    """Axis `i` of the view is axis `order[i]` of the source, as in `numpy.transpose`."""

    def __init__(self, source: Source, order: Sequence[int]) -> None:
        super().__init__(source.dtype, tuple(source.shape[axis] for axis in order))
        self._source = source
        self._order = tuple(order)

    def read(self, box: Box) -> Array:
        inner = tuple(box[self._order.index(axis)] for axis in range(len(box)))
        return self._source.read(inner).transpose(self._order)


class Rows(Source):
    """This joins ranges of one axis in the order given, as for a window or a ring."""

    def __init__(self, source: Source, axis: int, ranges: Sequence[tuple[int, int]]) -> None:
        length = sum(stop - start for start, stop in ranges)
        super().__init__(source.dtype, (*source.shape[:axis], length, *source.shape[axis + 1 :]))
        self._source = source
        self._axis = axis
        self._ranges = tuple(ranges)

    def read(self, box: Box) -> Array:
        wanted, passed, parts = box[self._axis], 0, []
        for start, stop in self._ranges:
            first, last = max(wanted.start - passed, 0), min(wanted.stop - passed, stop - start)
            if first < last:
                parts.append(self._source.read(with_range(box, self._axis, start + first, start + last)))
            passed += stop - start
        if not parts:
            return np.empty(extent(box), self.dtype.storage)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, self._axis)


class Mapped(Source):
    """Each element passes through a function of bits."""

    def __init__(self, source: Source, function: Callable[[Array], Array], dtype: DType) -> None:
        super().__init__(dtype, source.shape)
        self._source = source
        self._function = function

    def read(self, box: Box) -> Array:
        return self._function(self._source.read(box))


class RowMapped(Source):
    """Each whole row of the last axis passes through a function of bits, which returns `width` elements."""

    def __init__(self, source: Source, function: Callable[[Array], Array], dtype: DType, width: int) -> None:
        super().__init__(dtype, (*source.shape[:-1], width))
        self._source = source
        self._function = function

    def read(self, box: Box) -> Array:
        rows = self._source.read((*box[:-1], slice(0, self._source.shape[-1])))
        return self._function(rows)[..., box[-1]]


def unpacked(source: Source, bits: int) -> Source:
    """Return the codes of an MLX quantized array, which are packed lowest bit first along the last axis."""
    width = source.shape[-1] * source.dtype.size * 8 // bits

    def unpack(words: Array) -> Array:
        stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
        return np.packbits(stream.reshape(*words.shape[:-1], width, bits), axis=-1, bitorder="little")[..., 0]

    return RowMapped(source, unpack, UINT8, width)


class Patched(Source):
    """This shows the source with other bits at some row-major indices."""

    def __init__(self, source: Source, indices: Array, bits: Array) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._coordinates = np.unravel_index(indices, source.shape) if source.shape else ()
        self._bits = bits

    def read(self, box: Box) -> Array:
        patched = self._source.read(box).copy()
        if not box:
            return self._bits.reshape(())
        inside = np.ones(self._bits.shape, bool)
        for along, part in zip(self._coordinates, box, strict=True):
            inside &= (along >= part.start) & (along < part.stop)
        local = tuple(along[inside] - part.start for along, part in zip(self._coordinates, box, strict=True))
        patched[local] = self._bits[inside]
        return patched


class Indexed(Source):
    """The source is taken at one index of some axes, and those axes are dropped."""

    def __init__(self, source: Source, fixed: dict[int, int]) -> None:
        super().__init__(source.dtype, tuple(size for axis, size in enumerate(source.shape) if axis not in fixed))
        self._source = source
        self._fixed = fixed

    def read(self, box: Box) -> Array:
        inner = list(box)
        for axis, index in sorted(self._fixed.items()):
            inner.insert(axis, slice(index, index + 1))
        return self._source.read(tuple(inner)).squeeze(tuple(self._fixed))


class SplitHeads(Source):
    """Shows [position, width] as [batch, head, position, dim]. Only the columns of the wanted heads are read."""

    def __init__(self, source: Source, heads: int, batched: bool) -> None:
        rows, width = source.shape
        super().__init__(source.dtype, (1,) * batched + (heads, rows, width // heads))
        self._source = source

    def read(self, box: Box) -> Array:
        (heads, rows, dims), dim = box[-3:], self.shape[-1]
        wide = self._source.read((rows, slice(heads.start * dim, heads.stop * dim)))
        split = wide.reshape(len(wide), heads.stop - heads.start, dim).swapaxes(0, 1)[..., dims]
        return split[None][box[0]] if len(box) == 4 else split
