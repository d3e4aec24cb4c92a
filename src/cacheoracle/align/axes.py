"""The order of the axes of stored keys and values: as declared, or the only one that fits the counterpart."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.headerless import reshaped
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.views import Transposed

Order = dict[str, int]  # the size of each axis, the slowest in memory first


def declared_axes(tensor: Tensor, options: ReadOptions) -> tuple[str, ...] | None:
    """What --axes says of this tensor. A format that fixes the order is not overruled."""
    if options.axes is None or tensor.role is None or tensor.hints.engine:
        return None
    return tuple(axis for axis in options.axes if axis in KV_AXES)


def canonical(tensor: Tensor, options: ReadOptions) -> Tensor:
    """Keys or values with the declared axes put in the usual order, where there is no counterpart to go by."""
    axes = declared_axes(tensor, options)
    if axes is None or tensor.hints.shapeless:
        return tensor
    order = _by_name(tensor, axes)
    if order is None:
        raise _misfit(tensor, axes, "")
    return arranged(tensor, order, KV_AXES)


def arranged(tensor: Tensor, order: Order, axes: tuple[str, ...]) -> Tensor:
    """The tensor, whose memory is in `order`, with these axes."""
    shape = tuple(order.get(axis, 1) for axis in axes)
    if not is_reordered(order):
        return replace(reshaped(tensor, shape), axes=axes)
    stored = dict.fromkeys(axes, 1) | order
    names = [axis for axis in axes if axis not in order] + [axis for axis in order if axis in axes]
    inner = reshaped(checked(tensor), tuple(stored[axis] for axis in names))
    return inner.viewed(Transposed(inner.data, [names.index(axis) for axis in axes]), axes=axes)


def checked(tensor: Tensor) -> Tensor:
    """A tensor about to be shown otherwise. A view has no hash and no witness, so both are used now."""
    return tensor if tensor.raw is None else tensor.before_snapshot().measured()


def is_reordered(order: Order) -> bool:
    moving = [axis for axis, size in order.items() if size != 1]
    return moving != sorted(moving, key=KV_AXES.index)


def as_declared(tensor: Tensor, axes: tuple[str, ...], other: Tensor) -> Order:
    wanted = _sizes(other)
    spread = _with_heads(("batch",) * ("batch" not in axes) + axes)
    if len(tensor.shape) == 1:
        return {axis: (wanted | {"position": whole_rows(tensor, other)})[axis] for axis in spread}
    named = _by_name(tensor, axes)
    if named and "head" not in named and named["dim"] == wanted["head"] * wanted["dim"]:
        named = {axis: (named | {"head": wanted["head"], "dim": wanted["dim"]}).get(axis, 1) for axis in spread}
    if named and _fits(named, wanted):
        return named
    # The header may give the usual shape although the memory is in another order.
    if len(tensor.shape) in (3, 4) and _fits(claimed := _sizes(replace(tensor, axes=None)), wanted):
        return {axis: claimed[axis] for axis in spread}
    raise _misfit(tensor, axes, f" and its counterpart's {list(other.shape)} ({', '.join(other.axis_names)})")


def inferred(tensor: Tensor, other: Tensor) -> Order | None:
    """The usual order if it fits, else the only one that does. None if none does."""
    wanted = _sizes(other)
    if len(tensor.shape) == 1:
        return wanted | {"position": whole_rows(tensor, other)}
    orders = [order for order in _orders(tensor, wanted) if _fits(order, wanted)]
    usual = [order for order in orders if not is_reordered(order)]
    exact = [order for order in orders if order.get("position", 1) == wanted["position"]]
    if usual and (usual[0] in exact or len(tensor.shape) == len(other.shape) or not exact):
        return usual[0]
    distinct = {tuple(axis for axis, size in order.items() if size != 1): order for order in exact or orders}
    if len(distinct) > 1:
        flags = " or ".join(f"--axes {','.join(order)}" for order in list(distinct.values())[:3])
        raise CacheOracleError(
            f"{tensor.origin or tensor.label} has the shape {list(tensor.shape)}, which fits its counterpart's "
            f"{list(other.shape)} in more than one order. Pass {flags}."
        )
    return next(iter(distinct.values()), None)


def whole_rows(flat: Tensor, other: Tensor) -> int:
    """The number of positions in a tensor that has no shape of its own."""
    axis = other.position_axis
    row = 0 if axis is None else math.prod(size for index, size in enumerate(other.shape) if index != axis)
    if not row or flat.size % row:
        fault = "no whole number of positions, so the file is probably cut short" if row else "another size"
        raise CacheOracleError(
            f"{flat.origin or flat.label} holds {flat.size:,} {flat.dtype} values, but {other.name} has {other.size:,} "
            f"({list(other.shape)}).\nThat is {fault}. If its shape differs, pass --shape; "
            "if it starts with a header, --skip."
        )
    return flat.size // row


def _orders(tensor: Tensor, wanted: Order) -> Iterator[Order]:
    """Each way to name the stored axes. Without a head axis, `dim` may hold all heads side by side."""
    shape = tensor.shape
    while len(shape) > len(KV_AXES) and 1 in shape:
        shape = shape[: shape.index(1)] + shape[shape.index(1) + 1 :]
    for axes in itertools.permutations(KV_AXES, len(shape)):
        order = dict(zip(axes, shape, strict=True))
        if "position" in order:
            yield order
        if "head" not in order and wanted["head"] > 1 and order.get("dim") == wanted["head"] * wanted["dim"]:
            yield {axis: (order | {"head": wanted["head"], "dim": wanted["dim"]})[axis] for axis in _with_heads(axes)}


def _with_heads(axes: tuple[str, ...]) -> tuple[str, ...]:
    at = axes.index("dim")
    return axes if "head" in axes else (*axes[:at], "head", *axes[at:])


def _by_name(tensor: Tensor, axes: tuple[str, ...]) -> Order | None:
    if len(tensor.shape) == len(axes) + 1 and "batch" not in axes:
        axes = ("batch", *axes)
    elif len(tensor.shape) == len(axes) - 1:
        axes = tuple(axis for axis in axes if axis != "batch")
    return dict(zip(axes, tensor.shape, strict=True)) if len(axes) == len(tensor.shape) else None


def _sizes(tensor: Tensor) -> Order:
    return dict.fromkeys(KV_AXES, 1) | dict(zip(tensor.axis_names, tensor.shape, strict=True))


def _fits(order: Order, wanted: Order) -> bool:
    return all(order.get(axis, 1) == size for axis, size in wanted.items() if axis != "position")


def _misfit(tensor: Tensor, axes: tuple[str, ...], counterpart: str) -> CacheOracleError:
    return CacheOracleError(
        f"{tensor.origin or tensor.label} has the shape {list(tensor.shape)}, which does not fit the axes "
        f"{','.join(axes)}{counterpart}. Correct --axes."
    )
