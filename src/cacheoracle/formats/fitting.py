"""Giving a foreign tensor the shape and axes of its counterpart."""

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.headerless import shaped
from cacheoracle.formats.options import ReadOptions
from cacheoracle.tensors.dump import Tensor


def fit(native: Tensor, oracle: Tensor, options: ReadOptions) -> tuple[Tensor, Tensor, list[str]]:
    """The two tensors with the same axes, their lengths perhaps unequal, and notes on what was inferred."""
    if not native.details.get("shapeless"):
        return native, oracle, []
    shape, axis = oracle.shape, oracle.position_axis
    if native.size != oracle.size:
        row = oracle.size // shape[axis] if axis is not None and oracle.size else 0
        if axis is None or not row or native.size % row:
            raise CacheOracleError(
                f"{native.origin} holds {native.size:,} {native.dtype} values, but {oracle.name} has {oracle.size:,} "
                f"({list(shape)}).\nThat is no whole number of positions, so the file is probably cut short. "
                "If its shape differs, pass --shape."
            )
        shape = (*shape[:axis], native.size // row, *shape[axis + 1 :])
    return shaped(native, shape), oracle, []
