"""The engine's tensors as plain rows of numbers, each with the moment at which the forward pass completes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Array, DType, find_dtype
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.names import TensorKey

_NOT_FINITE = 1e9  # stands for a NaN or an infinity, so that one matches another and nothing else
_ENOUGH_VALUES = 16  # fewer different values may fit a narrow dtype by chance


@dataclass(frozen=True, eq=False)
class Observation:
    name: str
    moment: Moment
    as_dumped: Array  # [row, channel]
    axis: int | None  # of the positions, in the whole tensor
    positions: Array  # of each row; -1 where the tensor has none
    tokens: int
    precision: DType  # the narrowest dtype that holds its values
    quantization: Quantization | None = None
    width: int = 1  # of the last axis

    @cached_property
    def native(self) -> Array:
        """The rows as they are compared, with one finite number in place of each NaN and infinity."""
        return _finite(self.as_dumped)

    def rows(self, arrays: Mapping[str, Array]) -> Array:
        """Return the same rows of a run of the reference. Its tensor holds the last rows of the sequence."""
        array = arrays[self.name]
        if self.axis is not None and array.shape[self.axis] != len(self.positions):
            array = array.take(self.positions - (self.tokens - array.shape[self.axis]), self.axis)
        return _finite(_as_rows(array, self.axis).reshape(self.native.shape))

    def stored(self, array: Array) -> Array:
        """Return the numbers as the engine's way of storing this tensor would round them."""
        coded = find_dtype(self.quantization.decoded_from or "") if self.quantization else None
        if coded and coded.is_float:  # fp8 with a scale, which keeps the values out of its subnormals
            scale = np.float32(np.abs(array).max() / 200 or 1)
            return np.asarray(values(round_to(array / scale, coded), coded) * scale)
        if self.quantization and self.precision.size > 1:
            size = self.quantization.group_size if self.width % (self.quantization.group_size or 1) == 0 else 0
            groups = array.reshape(-1, size or self.width)
            low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
            if self.quantization.decoded_from:  # ggml's blocks are symmetric around zero
                low = -(high := np.maximum(high, -low))
            step = np.maximum((high - low) / (2**self.quantization.bits - 1), 1e-30)
            return np.asarray(np.rint((groups - low) / step) * step + low).reshape(array.shape)
        return values(round_to(array, self.precision), self.precision)


def observe(pairs: list[Pair], editor: Editor) -> list[Observation]:
    """Return the float tensors of the pairs in order of computation. A quantized cache is decoded."""
    by_name = {pair.name: pair for pair in pairs if pair.has_bytes and pair.a.size}
    found = []
    for name, pair in by_name.items():
        key, moment = TensorKey.of(name), editor.moment_of(name)
        if (
            moment is None
            or not (pair.a.dtype.is_float or key.component == "codes")
            or key.component in ("scales", "biases")
        ):
            continue
        numbers = pair.a.values().astype(np.float32)
        precision = narrowest_dtype(numbers)
        if key.component == "codes":
            name = name.removesuffix(".codes")
            if not all(f"{name}.{part}" in by_name for part in ("scales", "biases")):
                continue
            scales, biases = (by_name[f"{name}.{part}"].a.values() for part in ("scales", "biases"))
            groups = numbers.reshape(*scales.shape, -1)
            numbers, precision = (
                (groups * scales[..., None] + biases[..., None]).reshape(numbers.shape),
                narrowest_dtype(scales),
            )
        axis, rows = pair.position_axis, _as_rows(numbers, pair.position_axis)
        positions = np.full(len(rows), -1) if axis is None else pair.positions.of_rows(np.arange(len(rows)))
        observation = Observation(name, moment, rows, axis, positions, len(editor.tokens), precision)
        found.append(replace(observation, quantization=pair.quantization, width=numbers.shape[-1]))
    return sorted(found, key=lambda each: each.moment)


def narrowest_dtype(numbers: Array) -> DType:
    """Return the narrowest float dtype that holds every value. A widened dump still shows what it was computed in."""
    sample = numbers.ravel()[:: max(numbers.size >> 16, 1)]
    sample = sample[np.isfinite(sample)]
    if np.unique(sample).size >= _ENOUGH_VALUES:
        for dtype in (FLOAT8_E5M2, FLOAT8_E4M3, BFLOAT16, FLOAT16):
            # A float16 cache of bfloat16 values rounds the smallest of them again.
            if np.mean(values(round_to(sample, dtype), dtype) == sample) > 0.99:
                return dtype
    return FLOAT32


def _as_rows(array: Array, axis: int | None) -> Array:
    if axis is None:
        return array.reshape(-1, array.shape[-1] if array.ndim else 1)
    return (
        array.swapaxes(0, axis).reshape(array.shape[axis], -1)
        if axis < 2
        else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    )


def _finite(rows: Array) -> Array:
    return (
        rows
        if np.abs(rows).max() < _NOT_FINITE
        else np.where(np.abs(rows) < _NOT_FINITE, rows, np.float32(_NOT_FINITE))
    )
