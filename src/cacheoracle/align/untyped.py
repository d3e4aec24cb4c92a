"""Finds the dtype of headerless files whose names give none, from their size and from their counterparts' values."""

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import BFLOAT16, DTYPES, FLOAT32, DType
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import InFile, boxes

_SAMPLE = 1 << 14
# Read in the right dtype, a tensor's small, middle and large values are about as large as its counterpart's, even
# where the engine has a bug. In another dtype of that width they are many powers of two away.
_MOST_OCTAVES = 1.0


def with_dtypes(pairs: list[tuple[Tensor, Tensor]], notes: list[str]) -> list[Tensor]:
    """Return the first tensor of each pair, with a dtype if it had none. Files of one width get the same dtype."""
    chosen: dict[tuple[float, DType], DType | None] = {}
    kinds = {
        tensor: (tensor.size / other.size if other.size and not other.hints.untyped else 0, other.dtype)
        for tensor, other in pairs
        if tensor.hints.untyped
    }
    for tensor, other in pairs:
        if tensor in kinds and not chosen.get(kind := kinds[tensor]):
            chosen[kind] = dtype = _evident_dtype(tensor, other, kind[0])
            if dtype:
                notes.append(f"{tensor.origin} and its like were read as {dtype}, which fits their size and values.")
    return [_typed(tensor, chosen[kinds[tensor]]) if tensor in kinds else tensor for tensor, _ in pairs]


def untyped_error(tensor: Tensor) -> CacheOracleError:
    return CacheOracleError(
        f"{tensor.origin} has no header, and its name gives no dtype. Pass --dtype, or leave it out with --ignore."
    )


def _evident_dtype(tensor: Tensor, other: Tensor, width: float) -> DType | None:
    if other.source is None or not other.dtype.is_float:
        return other.dtype if width == other.dtype.size else FLOAT32 if width == 4 and other.dtype.is_float else None
    fitting = [dtype for dtype in DTYPES.values() if dtype.is_float and dtype.size == width]
    rivals = [BFLOAT16] if width == FLOAT32.size else []  # twice as many rows of bfloat16 look much like float32
    gaps = {dtype: np.abs(_octaves(_typed(tensor, dtype)) - _octaves(other)).mean() for dtype in fitting + rivals}
    close = [dtype for dtype, gap in gaps.items() if gap <= _MOST_OCTAVES]
    if close == fitting and other.dtype in close:  # the values cannot tell them apart, as where all are zero
        return other.dtype
    return close[0] if len(close) == 1 and close[0] in fitting else None


def _octaves(tensor: Tensor) -> np.ndarray:
    sample = values(tensor.data.read(next(boxes(tensor.shape, _SAMPLE))), tensor.dtype)
    with np.errstate(invalid="ignore"):
        sizes = np.nan_to_num(np.abs(sample.astype(np.float64)), nan=1e30).clip(1e-30, 1e30)
    return np.quantile(np.log2(sizes), (0.1, 0.5, 0.9))


def _typed(tensor: Tensor, dtype: DType | None) -> Tensor:
    if dtype is None or not isinstance(stored := tensor.source, InFile):
        raise untyped_error(tensor)
    source = InFile(stored.file, stored.offset, dtype, (tensor.size // dtype.size,))
    return tensor.viewed(source).with_hints(untyped=False)
