"""A pair is two tensors that should be equal, with the rows of them that can be compared."""

from dataclasses import dataclass, replace
from functools import cached_property

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.bits import values, widen
from cacheoracle.tensors.dtypes import UINT32, Array, DType, wider
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import Box, Shape
from cacheoracle.tensors.views import Rows, unpacked


@dataclass(frozen=True, eq=False)
class Pair:
    """`native` and `oracle` are whole, with the same axes. `a` and `b` are their common rows, equal in shape."""

    native: Tensor
    oracle: Tensor
    declared_rows: tuple[int, int] | None = None  # the range of the oracle's rows that --positions selects

    @property
    def name(self) -> str:
        return self.oracle.name

    @property
    def stage(self) -> str | None:
        return self.oracle.stage or self.native.stage

    @property
    def label(self) -> str:
        return f"{self.stage} {self.name}" if self.stage else self.name

    @property
    def position_axis(self) -> int | None:
        return self.oracle.position_axis

    @property
    def start(self) -> int:
        """Return the oracle's row that row 0 of `a` and `b` stands for."""
        return self.declared_rows[0] if self.declared_rows else 0

    @property
    def positions(self) -> Positions:
        """Return the place in the sequence of each row of `a` and `b`."""
        return self.oracle.positions.from_row(self.start)

    @property
    def quantization(self) -> Quantization | None:
        return self.oracle.quantization or self.native.quantization

    @property
    def has_bytes(self) -> bool:
        return self.native.source is not None and self.oracle.source is not None

    @cached_property
    def lengths(self) -> tuple[int, int] | None:
        """Return the rows of the native and of the oracle, where they should be equally many and are not."""
        (first, last), (start, stop) = self._ranges
        return (last - first, stop - start) if last - first != stop - start else None

    @cached_property
    def a(self) -> Tensor:
        return self._common(self.native, self._ranges[0][0])

    @cached_property
    def b(self) -> Tensor:
        return self._common(self.oracle, self._ranges[1][0])

    @property
    def shape(self) -> Shape:
        return self.b.shape

    @cached_property
    def dtype(self) -> DType:
        """Return the dtype at which both sides are compared."""
        dtype = wider(self.a.dtype, self.b.dtype)
        if dtype is None:
            raise CacheOracleError(
                f"{self.native.origin or self.label} is {self.native.dtype}, but the oracle's {self.label} is "
                f"{self.oracle.dtype}, and no dtype holds both. Dump it as {self.oracle.dtype}, or correct --dtype."
            )
        return dtype

    def bits(self, box: Box) -> tuple[Array, Array]:
        a, b = (widen(side.data.read(box), side.dtype, self.dtype) for side in (self.a, self.b))
        return a, b

    def values(self, box: Box) -> tuple[Array, Array]:
        a, b = (values(side.data.read(box), side.dtype) for side in (self.a, self.b))
        return a, b

    def before_snapshot(self) -> "Pair":
        """Return the pair as its witnesses say that it was; itself if no snapshot changed a bit."""
        native, oracle = self.native.before_snapshot(), self.oracle.before_snapshot()
        return self if native is self.native and oracle is self.oracle else replace(self, native=native, oracle=oracle)

    @cached_property
    def _ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        if self.position_axis is None:
            return (0, 0), (0, 0)
        held = self.native.shape[self.position_axis]
        if self.declared_rows is None:
            return (0, held), (0, self.oracle.shape[self.position_axis])
        # The native holds either the range alone, or its rows from 0 with the range among them.
        return self.declared_rows if held >= self.declared_rows[1] else (0, held), self.declared_rows

    def _common(self, tensor: Tensor, start: int) -> Tensor:
        if not self.has_bytes:
            return tensor
        axis, count = self.position_axis, min(stop - start for start, stop in self._ranges)
        if axis is not None and count != tensor.shape[axis]:
            tensor = tensor.viewed(Rows(tensor.data, axis, [(start, start + count)]))
        code_bits = self.quantization.bits if self.quantization else 0
        if (
            code_bits in range(1, 9)
            and self.name.endswith(".codes")
            and self.native.dtype == self.oracle.dtype == UINT32
        ):
            tensor = tensor.viewed(unpacked(tensor.data, code_bits))
        return tensor
