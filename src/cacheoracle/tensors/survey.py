"""Reads one array once, for its hashes and its health."""

import math
from collections.abc import Callable

from cacheoracle.parallel import Job
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.hashes import RawHash, ValueHash
from cacheoracle.tensors.health import Health, health_of
from cacheoracle.tensors.sources import Box, Source, boxes


class Survey(Job[Box, tuple[Array, Health]]):
    """The results are ready once `parallel.complete` has run it. `advance` is told of the elements done."""

    def __init__(self, source: Source, with_value: bool = False, advance: Callable[[int], None] | None = None) -> None:
        super().__init__(boxes(source.shape), math.prod(source.shape) * source.dtype.size)
        self._source = source
        self._advance = advance
        self._raw = RawHash()
        self._value = ValueHash(source.dtype) if with_value else None
        self.health = Health()

    @property
    def raw(self) -> str:
        return self._raw.hexdigest()

    @property
    def value(self) -> str | None:
        return self._value.hexdigest() if self._value else None

    def scan(self, piece: Box) -> tuple[Array, Health]:
        bits = self._source.read(piece).ravel()
        return bits, health_of(bits, self._source.dtype)

    def merge(self, partial: tuple[Array, Health]) -> None:
        bits, health = partial
        self._raw.update(bits)
        if self._value:
            self._value.update(bits, has_nans=health.nans > 0)
        self.health += health
        if self._advance:
            self._advance(bits.size)
