"""Gives a tensor the shape and axes of its counterpart: as declared, or in the only order that fits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cacheoracle.align.options import FREE, ReadOptions
from cacheoracle.align.spelling import OUTPUTS
from cacheoracle.align.untyped import untyped_error
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.sources import Shape
from cacheoracle.tensors.views import Transposed

Order = dict[str, int]  # the size of each axis, the slowest in memory first


def fit_axes(native: Tensor, oracle: Tensor, options: ReadOptions, notes: list[str]) -> tuple[Tensor, Tensor]:
    """Return the two with the same axes, though perhaps not the same length. Shapes that nothing reconciles stay."""
    if _native_knows_more(oracle, native, options):
        if native.hints.headerless and oracle.hints.headerless and options.axes:
            oracle = _like_same_writer(oracle, native, options)
        native = canonical(native, options)
        oracle = _like(oracle, native, None, "oracle", notes)
    else:
        native = _like(native, oracle, _declared_axes(native, options), "native", notes)
    return native, oracle


def _native_knows_more(oracle: Tensor, native: Tensor, options: ReadOptions) -> bool:
    """Return whether the native knows more of the shape than the oracle does."""
    if native.hints.shapeless:
        return False
    if oracle.hints.shapeless:
        return True
    unlabelled = oracle.axes is None and native.axes == KV_AXES and options.axes is None
    return oracle.role is not None and (unlabelled or len(oracle.shape) < min(3, len(native.shape)))


def _like_same_writer(oracle: Tensor, native: Tensor, options: ReadOptions) -> Tensor:
    """Two headerless files are taken to come from the same writer."""
    declared = _declared_axes(native, options)
    if declared is None:
        return oracle
    usual = canonical(native, options)
    return _arranged(oracle, _as_declared(oracle, declared, usual), usual.axis_names)


def _like(tensor: Tensor, other: Tensor, declared: tuple[str, ...] | None, side: str, notes: list[str]) -> Tensor:
    if declared is None and tensor.shape == other.shape:
        return tensor
    if other.hints.shapeless:
        _ = _whole_rows(tensor, other)  # raises: the two have other sizes, and neither has positions
    if other.role is None or other.axis_names not in (KV_AXES, KV_AXES[1:]):
        return _in_shape_of(tensor, other)
    if declared is not None:
        order, reason = _as_declared(tensor, declared, other), "as --axes declares"
    elif tensor.axes is not None and len(tensor.shape) == len(other.shape):
        return tensor
    elif found := _inferred(tensor, other):
        order, reason = found, "the only order that fits"
    else:
        return tensor
    if _is_reordered(order):
        named = ", ".join(axis for axis, size in order.items() if axis != "batch" or size > 1)
        notes.append(f"The {side}'s {other.role} were read as [{named}], {reason}.")
    return _arranged(tensor, order, other.axis_names)


def _in_shape_of(tensor: Tensor, other: Tensor) -> Tensor:
    """Tensors other than keys and values are never reordered. They may be flat, or lack axes of size 1."""
    shape, axis = other.shape, other.position_axis
    flat = tensor.hints.shapeless or (len(tensor.shape) == 1 and tensor.size == other.size)
    is_last_row = other.name in OUTPUTS and axis is not None and tensor.shape == shape[axis + 1 :]
    if (flat or is_last_row) and tensor.size != other.size:
        shape = (*shape[: axis or 0], _whole_rows(tensor, other), *shape[(axis or 0) + 1 :])
    elif not flat and (len(tensor.shape) == len(shape) or _squeezed(tensor.shape) != _squeezed(shape)):
        missing = len(shape) - len(tensor.shape)
        if missing <= 0 or axis is None or set(shape[:missing]) != {1}:
            return tensor
        shape = shape[:missing] + tensor.shape
    return tensor.reshaped(shape, other.axes)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def with_declared_shapes(dump: Dump, options: ReadOptions) -> Dump:
    """A declared shape is that of the keys and values where there are any, so that logits may lie beside them."""
    if options.shape is None:
        return dump
    flat = [tensor for tensor in dump.tensors if tensor.hints.shapeless]
    chosen = {tensor for tensor in flat if tensor.role or tensor.hints.stack} or set(flat)
    return replace(dump, tensors=[_in_shape(each, options.shape) if each in chosen else each for each in dump.tensors])


def _in_shape(flat: Tensor, shape: Shape) -> Tensor:
    if flat.hints.untyped:
        raise untyped_error(flat)
    known = math.prod(size for size in shape if size != FREE)
    if flat.size % known if FREE in shape else flat.size != known:
        needs = f"needs a multiple of {known:,}" if FREE in shape else f"has {known:,}"
        raise CacheOracleError(
            f"{flat.origin} holds {flat.size:,} {flat.dtype} values, but the shape "
            f"{str(list(shape)).replace(str(FREE), '?')} {needs}. Correct --shape, or write the file again."
        )
    return flat.reshaped(tuple(flat.size // known if size == FREE else size for size in shape))


def shape_from_config(oracle: Dump, native: Dump, options: ReadOptions) -> Dump:
    """Where both sides are headerless, a config.json may still give the heads of keys and values."""
    flat = {tensor.name for tensor in native.tensors if tensor.hints.shapeless and tensor.role}
    bare = [tensor for tensor in oracle.tensors if tensor.hints.shapeless and tensor.name in flat]
    bare = [tensor for tensor in bare if not tensor.hints.untyped]
    if not bare:
        return oracle
    heads, dim = ModelConfig(oracle.config or native.config).kv_geometry or (0, 0)
    row = heads * dim
    if row <= 0 or any(tensor.size % row or not tensor.key.is_kv for tensor in bare):
        note = "Both sides are headerless, so indices are flat. --shape gives coordinates and causes."
        return replace(oracle, notes=[*oracle.notes, note])
    shaped = {}
    for tensor in bare:
        usual = tensor.reshaped((1, heads, tensor.size // row, dim))
        declared = _declared_axes(tensor, options)
        shaped[tensor] = _arranged(tensor, _as_declared(tensor, declared, usual), KV_AXES) if declared else usual
    note = f"Headerless keys and values were given {heads} heads of {dim} dims, from config.json."
    return replace(oracle, tensors=[shaped.get(each, each) for each in oracle.tensors], notes=[*oracle.notes, note])


def _declared_axes(tensor: Tensor, options: ReadOptions) -> tuple[str, ...] | None:
    """Return what --axes says of this tensor. A format that fixes the order is not overruled."""
    if options.axes is None or tensor.role is None or tensor.hints.engine:
        return None
    return tuple(axis for axis in options.axes if axis in KV_AXES)


def canonical(tensor: Tensor, options: ReadOptions) -> Tensor:
    """Put the declared axes of keys or values in the usual order, where there is no counterpart to go by."""
    axes = _declared_axes(tensor, options)
    if axes is None or tensor.hints.shapeless:
        return tensor
    order = _by_name(tensor, axes)
    if order is None:
        raise _misfit(tensor, axes, "")
    return _arranged(tensor, order, KV_AXES)


def _arranged(tensor: Tensor, order: Order, axes: tuple[str, ...]) -> Tensor:
    """Give these axes to a tensor whose memory is in `order`."""
    shape = tuple(order.get(axis, 1) for axis in axes)
    if not _is_reordered(order):
        return tensor.reshaped(shape, axes)
    stored = dict.fromkeys(axes, 1) | order
    names = [axis for axis in axes if axis not in order] + [axis for axis in order if axis in axes]
    inner = tensor.checked().reshaped(tuple(stored[axis] for axis in names))
    return inner.viewed(Transposed(inner.data, [names.index(axis) for axis in axes]), axes=axes)


def _is_reordered(order: Order) -> bool:
    moving = [axis for axis, size in order.items() if size != 1]
    return moving != sorted(moving, key=KV_AXES.index)


def _as_declared(tensor: Tensor, axes: tuple[str, ...], other: Tensor) -> Order:
    wanted = _sizes(other)
    spread = _with_heads(axes if "batch" in axes else ("batch", *axes))
    if len(tensor.shape) == 1:
        return {axis: (wanted | {"position": _whole_rows(tensor, other)})[axis] for axis in spread}
    named = _by_name(tensor, axes)
    if named and "head" not in named and named["dim"] == wanted["head"] * wanted["dim"]:
        named = {axis: (named | {"head": wanted["head"], "dim": wanted["dim"]}).get(axis, 1) for axis in spread}
    if named and _fits(named, wanted):
        return named
    # The header may give the usual shape although the memory is in another order.
    if len(tensor.shape) in (3, 4) and _fits(claimed := _sizes(replace(tensor, axes=None)), wanted):
        return {axis: claimed[axis] for axis in spread}
    raise _misfit(tensor, axes, f" and its counterpart's {list(other.shape)} ({', '.join(other.axis_names)})")


def _inferred(tensor: Tensor, other: Tensor) -> Order | None:
    """Return the usual order if it fits, else the only one that does, else None."""
    wanted = _sizes(other)
    if len(tensor.shape) == 1:
        return wanted | {"position": _whole_rows(tensor, other)}
    orders = [order for order in _orders(tensor, wanted) if _fits(order, wanted)]
    usual = [order for order in orders if not _is_reordered(order)]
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


def _whole_rows(flat: Tensor, other: Tensor) -> int:
    """Return the number of positions in a tensor that has no shape of its own."""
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
    """Yield each way to name the stored axes. Without a head axis, `dim` may hold all heads side by side."""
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
