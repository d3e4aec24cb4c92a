"""A source hands out any box of its array's bits, so that no reader holds a whole tensor."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.files import refuse_lfs_pointer
from cacheoracle.tensors.dtypes import Array, DType

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # one slice per axis, each with its start and stop, and no step

CHUNK_ELEMENTS = 1 << 18
_MOST_SPAN_BYTES = 4 << 20
_MOST_GAP_BYTES = 1 << 15  # skipping more than this is cheaper by a new read than by reading through


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def with_range(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def boxes(shape: Shape, most: int = CHUNK_ELEMENTS) -> Iterator[Box]:
    """Cut an array into boxes of at most `most` elements that follow each other in row-major order."""
    size = math.prod(shape)
    if size <= most:
        if size:
            yield whole(shape)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    trailing = whole(shape[axis + 1 :])
    for leading in itertools.product(*map(range, shape[:axis])):
        fixed = tuple(slice(index, index + 1) for index in leading)
        for start in range(0, shape[axis], step):
            yield (*fixed, slice(start, min(start + step, shape[axis])), *trailing)


class Source(ABC):
    """A source is an array of bits. Several threads may call `read`, and none may write to its result."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape

    @abstractmethod
    def read(self, box: Box) -> Array: ...

    def chunks(self) -> Iterator[Array]:
        """Yield all the bits, flat and in row-major order."""
        for box in boxes(self.shape):
            yield self.read(box).ravel()


class InMemory(Source):
    def __init__(self, bits: Array, dtype: DType) -> None:
        super().__init__(dtype, bits.shape)
        self._bits = bits

    def read(self, box: Box) -> Array:
        return np.asarray(self._bits[box])


class RowMajor(Source):
    """The elements of this source lie one after another. A subclass reads a run of them."""

    @abstractmethod
    def run(self, start: int, count: int) -> Array: ...

    def read(self, box: Box) -> Array:
        sizes = extent(box)
        count = math.prod(sizes)
        if count == 0:
            return np.empty(sizes, self.dtype.storage)
        if sizes == self.shape:
            return self.run(0, count).reshape(sizes)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(sizes))]
        start = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if span == count:
            return self.run(start, count).reshape(sizes)
        axis = next(axis for axis, size in enumerate(sizes) if size > 1)
        gap = sizes[axis] * strides[axis] - span
        if span * self.dtype.size <= _MOST_SPAN_BYTES and gap * self.dtype.size <= _MOST_GAP_BYTES:
            byte_strides = [stride * self.dtype.size for stride in strides]
            return np.lib.stride_tricks.as_strided(self.run(start, span), sizes, byte_strides).copy()
        first, last = box[axis].start, box[axis].stop
        step = 1 if gap * self.dtype.size > _MOST_GAP_BYTES else sizes[axis] // 2
        parts = [self.read(with_range(box, axis, at, min(at + step, last))) for at in range(first, last, step)]
        return np.concatenate(parts, axis)


class TensorFile:
    """This file is read in pieces, and must stay the same file between them.

    It is read, not mapped: a mapped file that shrinks kills the process, and its pages count as memory.
    It is opened for each piece, because a dump may have more files than a process may hold open.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.size = status.st_size
        refuse_lfs_pointer(path, self.size)
        self._identity = status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, offset: int, count: int) -> Array:
        buffer = np.empty(count, np.uint8)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            filled = 0
            while filled < count and (got := os.preadv(descriptor, [buffer.data[filled:]], offset + filled)):
                filled += got
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (status.st_ino, status.st_size, status.st_mtime_ns) != self._identity:
            raise CacheOracleError(f"{self.path} changed while it was being read. Let its writer finish, then retry.")
        if filled < count:
            raise CacheOracleError(
                f"{self.path} ends at byte {self.size:,}, but its contents need {offset + count:,}. "
                "It is probably cut short: write it again."
            )
        return buffer


class InFile(RowMajor):
    def __init__(self, file: TensorFile, offset: int, dtype: DType, shape: Shape, big_endian: bool = False) -> None:
        super().__init__(dtype, shape)
        self.file = file
        self.offset = offset
        self.big_endian = big_endian

    def run(self, start: int, count: int) -> Array:
        bits = self.file.read(self.offset + start * self.dtype.size, count * self.dtype.size).view(self.dtype.storage)
        return bits.byteswap() if self.big_endian else bits
