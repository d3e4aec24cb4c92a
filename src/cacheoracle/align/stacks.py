"""Arrays that stack several layers, or keys with values, taken apart."""

import itertools
from dataclasses import replace

from cacheoracle.align.names import BOTH_ROLES
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.representation import ROLES
from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.headerless import reshaped
from cacheoracle.formats.limits import MOST_LAYERS, check_count
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.names import KV_AXES, split_name
from cacheoracle.tensors.sources import Box, Source


def stacked_axes(tensor: Tensor) -> list[str]:
    """What the name of a tensor such as `keys` or `kv3` leaves to its axes."""
    name = str(tensor.hints.stack)
    return ["layer"] * (split_name(name) is None) + ["role"] * name.endswith(BOTH_ROLES)


def unstacked(tensors: list[Tensor], options: ReadOptions, notes: list[str]) -> list[Tensor]:
    """Takes apart the stacks whose axes are declared or follow from their rank. The others need the counterpart."""
    found: list[Tensor] = []
    for tensor in tensors:
        places = _places(tensor, options) if tensor.hints.stack else None
        found += [tensor] if places is None else _pieces(tensor, places, notes)
        check_count(len(found), tensor.origin)
    return found


def unstacked_like(tensor: Tensor, others: list[Tensor], options: ReadOptions, notes: list[str]) -> list[Tensor]:
    """Takes a stack apart where it holds just what `others`, the keys and values of the other dump, hold."""
    name, needed = str(tensor.hints.stack), stacked_axes(tensor)
    start, _, role = name.rpartition(".")
    roles = ROLES if role == BOTH_ROLES else (role,)
    alike = [other for other in others if other.name.startswith(f"{start}." if start else "layers.")]
    alike = [other for other in alike if other.name.rpartition(".")[2] in roles]
    counts = {"layer": len(alike) // len(roles), "role": len(roles)}
    if options.axes and set(needed) <= set(options.axes):
        needed = list(options.axes[: len(needed)])
    elif len(needed) == 2 and counts["layer"] == 2:
        return [tensor]
    if not alike or not set(needed) <= set(counts):
        return [tensor]
    sizes = tuple(counts[axis] for axis in needed)
    flat = bool(tensor.hints.shapeless)
    if flat and tensor.size == len(alike) * alike[0].size > 0:
        tensor = replace(reshaped(tensor, (*sizes, alike[0].size)), hints=tensor.hints)
    if tensor.shape[: len(sizes)] != sizes or len(tensor.shape) < len(sizes) + 2 - flat:
        return [tensor]
    return _pieces(tensor, {axis: place for place, axis in enumerate(needed)}, notes)


def _places(tensor: Tensor, options: ReadOptions) -> dict[str, int] | None:
    needed, shape = stacked_axes(tensor), tensor.shape
    if tensor.hints.shapeless:
        return None
    if options.axes and set(needed) <= set(options.axes):
        if len(options.axes) != len(shape) or ("role" in needed and shape[options.axes.index("role")] != 2):
            raise CacheOracleError(
                f"{tensor.origin} has the shape {list(shape)}, which does not fit the axes {','.join(options.axes)}. "
                "Correct --axes."
            )
        return {axis: options.axes.index(axis) for axis in needed}
    if len(shape) != len(needed) + len(KV_AXES):
        return None
    if needed == ["layer"]:
        return {"layer": 0}
    if shape[: len(needed)].count(2) != 1:
        raise CacheOracleError(
            f"{tensor.origin} has the shape {list(shape)}, in which the axis for keys and values is not evident. "
            f"Name the axes, as in --axes {','.join((*needed, *KV_AXES))}."
        )
    role = shape.index(2)
    return {"role": role} | ({"layer": 1 - role} if "layer" in needed else {})


def _pieces(tensor: Tensor, places: dict[str, int], notes: list[str]) -> list[Tensor]:
    name = str(tensor.hints.stack)
    if "layer" in places and not 0 < (count := tensor.shape[places["layer"]]) <= MOST_LAYERS:
        raise CacheOracleError(f"{tensor.origin} stacks {count:,} layers; from 1 to {MOST_LAYERS:,} are read.")
    hints = replace(tensor.hints, stack=None)
    pieces = []
    for indices in itertools.product(*(range(tensor.shape[place]) for place in places.values())):
        at, piece = dict(zip(places, indices, strict=True)), name
        if "layer" in at:
            piece = f"{'mtp.' * name.startswith('mtp.')}layers.{at['layer']}.{name.removeprefix('mtp.')}"
        if "role" in at:
            piece = piece.removesuffix(BOTH_ROLES) + ROLES[at["role"]]
        source = _Slice(tensor.data, dict(zip(places.values(), indices, strict=True)))
        pieces.append(tensor.viewed(source, name=piece, hints=hints))
    along = " and ".join(f"the {axis} on axis {place}" for axis, place in places.items())
    notes.append(f"{tensor.origin} was read as {len(pieces):,} tensors, with {along}.")
    return pieces


class _Slice(Source):
    def __init__(self, source: Source, fixed: dict[int, int]) -> None:
        super().__init__(source.dtype, tuple(size for axis, size in enumerate(source.shape) if axis not in fixed))
        self._source = source
        self._fixed = fixed

    def read(self, box: Box) -> Array:
        inner = list(box)
        for axis, index in sorted(self._fixed.items()):
            inner.insert(axis, slice(index, index + 1))
        return self._source.read(tuple(inner)).squeeze(tuple(self._fixed))
