"""Giving a foreign tensor the shape, axes and representation of its counterpart."""

from dataclasses import replace

from cacheoracle.align import axes
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.representation import Representation, applied, represented
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.headerless import reshaped
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES
from cacheoracle.tensors.sources import Shape


def fit(native: Tensor, oracle: Tensor, options: ReadOptions) -> tuple[Tensor, Tensor, list[str]]:
    """The two tensors with the same axes, their lengths perhaps unequal, and notes on what was inferred.

    Shapes that nothing reconciles are returned as they are.
    """
    notes: list[str] = []
    if _has_no_say(oracle, native, options):
        if native.hints.headerless and oracle.hints.headerless and options.axes:
            oracle = _like_twin(oracle, native, options)
        native = axes.canonical(native, options)
        oracle = _like(oracle, native, None, "oracle", notes)
    else:
        native = _like(native, oracle, axes.declared_axes(native, options), "native", notes)
    return _undo_declared(native, options, notes), oracle, notes


def _has_no_say(oracle: Tensor, native: Tensor, options: ReadOptions) -> bool:
    """Whether the native knows more of the shape than the oracle does."""
    if native.hints.shapeless:
        return False
    if oracle.hints.shapeless:
        return True
    unlabelled = oracle.axes is None and native.axes == KV_AXES and options.axes is None
    return oracle.role is not None and (unlabelled or len(oracle.shape) < min(3, len(native.shape)))


def _like_twin(oracle: Tensor, native: Tensor, options: ReadOptions) -> Tensor:
    """Two headerless files are taken to come from the same writer."""
    declared = axes.declared_axes(native, options)
    if declared is None:
        return oracle
    usual = axes.canonical(native, options)
    return axes.arranged(oracle, axes.as_declared(oracle, declared, usual), usual.axis_names)


def _like(tensor: Tensor, other: Tensor, declared: tuple[str, ...] | None, side: str, notes: list[str]) -> Tensor:
    if declared is None and tensor.shape == other.shape:
        return tensor
    if other.hints.shapeless:
        _ = axes.whole_rows(tensor, other)  # raises: the two have other sizes, and neither has positions
    if other.role is None or other.axis_names not in (KV_AXES, KV_AXES[1:]):
        return _in_shape_of(tensor, other)
    if declared is not None:
        order, reason = axes.as_declared(tensor, declared, other), "as --axes declares"
    elif tensor.axes is not None and len(tensor.shape) == len(other.shape):
        return tensor
    elif found := axes.inferred(tensor, other):
        order, reason = found, "the only order that fits"
    else:
        return tensor
    if axes.is_reordered(order):
        named = ", ".join(axis for axis, size in order.items() if axis != "batch" or size > 1)
        notes.append(f"The {side}'s {other.role} were read as [{named}], {reason}.")
    return axes.arranged(tensor, order, other.axis_names)


def _in_shape_of(tensor: Tensor, other: Tensor) -> Tensor:
    """Tensors other than keys and values are never reordered. They may be flat, or lack axes of size 1."""
    shape, axis = other.shape, other.position_axis
    flat = tensor.hints.shapeless or (len(tensor.shape) == 1 and tensor.size == other.size)
    if flat and tensor.size != other.size:
        shape = (*shape[: axis or 0], axes.whole_rows(tensor, other), *shape[(axis or 0) + 1 :])
    elif not flat and (len(tensor.shape) == len(shape) or _squeezed(tensor.shape) != _squeezed(shape)):
        missing = len(shape) - len(tensor.shape)
        if missing <= 0 or axis is None or set(shape[:missing]) != {1}:
            return tensor
        shape = shape[:missing] + tensor.shape
    return replace(reshaped(tensor, shape), axes=other.axes)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _undo_declared(tensor: Tensor, options: ReadOptions, notes: list[str]) -> Tensor:
    role = tensor.role
    if role is None or not tensor.name.endswith(role) or applied(tensor) is not None:
        return tensor
    declared = with_declarations(Representation(), role, options)
    if declared == Representation():
        return tensor
    if tensor.axis_names[-1:] != ("dim",):
        raise CacheOracleError(
            f"{tensor.origin or tensor.label} has no known head size, which --rope-layout and --rotation need. "
            "Pass --shape."
        )
    tensor = represented(axes.checked(tensor), declared)
    notes.append(f"The native's {role} were read {applied(tensor)}, as declared.")
    return tensor


def with_declarations(representation: Representation, role: str, options: ReadOptions) -> Representation:
    layout = options.rope_layout if role == "keys" else None
    return Representation(layout or representation.layout, (options.rotation or {}).get(role, representation.hadamard))
