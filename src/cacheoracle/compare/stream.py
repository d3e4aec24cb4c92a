"""The comparison reads a pair once, in chunks. It hashes both sides and measures what differs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.compare.comparison import Comparison, Tolerance
from cacheoracle.compare.statistics import ChunkStatistics, corner, measure_chunk
from cacheoracle.parallel import Job, complete
from cacheoracle.tensors.bits import convert, widen
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hashes import RawHash
from cacheoracle.tensors.health import Health, health_of
from cacheoracle.tensors.sources import Box, boxes
from cacheoracle.tensors.survey import Survey

Advance = Callable[[int], None]
_CHUNK_BYTES = 1 << 20


def compare(pair: Pair, tolerance: Tolerance | None = None) -> Comparison:
    return compare_all([pair], tolerance)[0]


def compare_all(
    pairs: Sequence[Pair], tolerance: Tolerance | None = None, advance: Advance = lambda _: None
) -> list[Comparison]:
    """`advance` is told of the elements done."""
    scans = {pair: _PairScan(pair, tolerance, advance) for pair in pairs if pair.has_bytes}
    # Where a scan does not see all of a tensor's bytes as they are stored, its hash needs a pass of its own.
    surveys = {
        tensor: Survey(tensor.source, advance=advance if not pair.has_bytes else None)
        for pair in pairs
        for tensor, scanned in ((pair.native, pair.a), (pair.oracle, pair.b))
        if tensor.source is not None and (scanned is not tensor or not pair.has_bytes)
    }
    complete([*scans.values(), *surveys.values()])
    comparisons = []
    for pair in pairs:
        found = scans[pair].finish() if pair.has_bytes else Comparison(pair)
        if pair.native in surveys or not pair.has_bytes:
            found.raw_a, found.health_a = _facts(pair.native, surveys.get(pair.native))
        if pair.oracle in surveys or not pair.has_bytes:
            found.raw_b, found.health_b = _facts(pair.oracle, surveys.get(pair.oracle))
        pair.native.check_hash(found.raw_a)
        pair.oracle.check_hash(found.raw_b)
        if not pair.has_bytes and not _same_by_hash(found):
            found.differing = None
        comparisons.append(found)
    return comparisons


def differences(pair: Pair) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the indices, native bits and oracle bits of the differing elements, by chunk and in row-major order."""
    for box in boxes(pair.shape):
        a, b = pair.bits(box)
        unequal = a != b
        if unequal.any():
            yield np.argwhere(unequal) + np.array(corner(pair, box), np.int64), a[unequal], b[unequal]


class _Chunk(NamedTuple):
    a: Array  # as stored
    b: Array
    health_a: Health
    health_b: Health
    statistics: ChunkStatistics | None  # None where the two are equal


class _PairScan(Job[Box, _Chunk]):
    def __init__(self, pair: Pair, tolerance: Tolerance | None, advance: Advance) -> None:
        super().__init__(boxes(pair.shape, _CHUNK_BYTES // max(pair.dtype.size, 2)), pair.b.size * pair.dtype.size)
        self._pair, self._tolerance, self._advance = pair, tolerance, advance
        self._found = Comparison(pair)
        self._health_a = self._health_b = Health()
        self._hash_b = RawHash()
        self._hash_a = self._hash_b if pair.a.dtype == pair.b.dtype else RawHash()  # shared until the bytes part

    def scan(self, piece: Box) -> _Chunk:
        pair = self._pair
        stored_a, stored_b = (np.asarray(side.data.read(piece), order="C") for side in (pair.a, pair.b))
        a, b = widen(stored_a, pair.a.dtype, pair.dtype), widen(stored_b, pair.b.dtype, pair.dtype)
        health_b = health_of(stored_b, pair.b.dtype)
        if _equal(a, b):
            return _Chunk(stored_a, stored_b, health_b, health_b, None)
        statistics = measure_chunk(self._found, piece, a, b, self._tolerance)
        return _Chunk(stored_a, stored_b, health_of(stored_a, pair.a.dtype), health_b, statistics)

    def merge(self, partial: _Chunk) -> Callable[[], None] | None:
        if partial.statistics and self._hash_a is self._hash_b:
            self._hash_a = self._hash_b.copy()
        self._hash_b.update(partial.b)
        self._health_a += partial.health_a
        self._health_b += partial.health_b
        if partial.statistics:
            partial.statistics.add_to(self._found)
        self._advance(partial.b.size)
        return None if self._hash_a is self._hash_b else lambda: self._hash_a.update(partial.a)

    def finish(self) -> Comparison:
        found = self._found
        found.raw_a, found.raw_b = self._hash_a.hexdigest(), self._hash_b.hexdigest()
        found.health_a, found.health_b = self._health_a, self._health_b
        return found


def _equal(a: Array, b: Array) -> bool:
    if a.nbytes % 8 == 0:
        a, b = a.ravel().view(np.uint64), b.ravel().view(np.uint64)
    return not (a != b).any()


def _facts(tensor: Tensor, survey: Survey | None) -> tuple[str, Health | None]:
    return (survey.raw, survey.health) if survey else (str(tensor.raw), tensor.health)


def _same_by_hash(found: Comparison) -> bool:
    native, oracle = found.pair.native, found.pair.oracle
    if native.shape != oracle.shape:
        return False
    if native.dtype == oracle.dtype:
        return found.raw_a == found.raw_b
    _ = found.pair.dtype  # refuses dtypes that cannot be compared
    held, hashed = (native, oracle) if native.source else (oracle, native)
    return _hash_as(held, hashed) == hashed.raw


def _hash_as(tensor: Tensor, other: Tensor) -> str | None:
    """Return the hash that `tensor` would have in the dtype of `other`; None if that dtype would lose a bit."""
    state = RawHash()
    for chunk in tensor.data.chunks():
        converted, lost = convert(chunk, tensor.dtype, other.dtype)
        if lost.any():
            return None
        state.update(converted)
    return state.hexdigest()
