"""Rebuilds a tensor from the record that `torch.save` keeps of it: a storage, an offset, sizes and strides."""

import math
from typing import Any

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.archive import Archive
from cacheoracle.formats.limits import MOST_CELLS, checked_shape
from cacheoracle.formats.rare_dtypes import decoded_bytes, rare_quantization
from cacheoracle.formats.torch.unpickling import Global, PickledObject
from cacheoracle.tensors.dtypes import UINT8, Array, find_dtype
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import Box, InFile, Shape, Source, extent, with_range

# These are the only calls that are given a meaning, with the count of arguments before the optional flags.
_REBUILDERS = {"torch._utils._rebuild_tensor_v2": 6, "torch._utils._rebuild_tensor_v3": 7}
_PARAMETERS = "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_STORAGES = {"Double": "f64", "Float": "f32", "Half": "f16", "BFloat16": "bf16", "Bool": "bool", "Byte": "u8"}
_STORAGES |= {"Char": "i8", "Short": "i16", "Int": "i32", "Long": "i64"}
_RARE = {"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"}
_SMALL_READ = 1 << 14  # elements; reading this many costs about as much as starting another read


def is_array(node: object) -> bool:
    """Sparse, quantized and NumPy arrays count too, so that they are refused and not passed over."""
    return isinstance(node, PickledObject) and (
        node.maker.startswith(("torch._utils._rebuild", _SUBCLASS)) or node.maker.endswith("._reconstruct")
    )


class Storages:
    def __init__(self, archive: Archive, folder: str) -> None:
        self._archive, self._folder = archive, folder
        self._members = {member.filename: member for member in archive.members}
        self._big_endian = False
        if order := self._members.get(f"{folder}byteorder"):
            with archive.open(order) as stream:
                self._big_endian = stream.read(8) == b"big"

    def tensor(self, name: str, node: PickledObject) -> Tensor:
        where = f"{self._archive.file.path}:{name}".removesuffix(":")
        maker, arguments = _unwrapped(node)
        flags = arguments[_REBUILDERS.get(maker, 0) :]
        if maker not in _REBUILDERS or any(isinstance(each, PickledObject) and each.entries for each in flags):
            raise CacheOracleError(
                f"{where} is no plain, dense PyTorch tensor (it is made by {maker:.80}). Save it as one, or leave it "
                "out with --ignore."
            )
        match arguments:
            case [
                PickledObject("persistent", ["storage", Global(kind), str(key), *_]),
                int(offset),
                PickledObject(),
                PickledObject(),
                *rest,
            ]:
                pass
            case _:
                raise CacheOracleError(f"{where} has no valid storage, offset, sizes and strides. Save it again.")
        if len(rest) > 2 and isinstance(rest[2], Global):
            kind = rest[2].name
        kind = kind.removeprefix("torch.").removeprefix("cuda.").removesuffix("Storage")
        dtype = UINT8 if kind in _RARE else find_dtype(_STORAGES.get(kind, kind))
        if dtype is None:
            raise CacheOracleError(f"{where} has the dtype {kind:.40}, which is not read. Leave it out with --ignore.")
        shape, strides = checked_shape(arguments[2].items, where), tuple(arguments[3].items)
        member = self._members.get(f"{self._folder}data/{key}")
        valid = len(strides) == len(shape) and all(type(step) is int and 0 <= step < 1 << 56 for step in strides)
        count = member.file_size // dtype.size if member else 0
        if not (member and valid and offset >= 0) or (all(shape) and offset + _span(shape, strides) > count):
            raise CacheOracleError(f"{where} lies outside the data that the file holds for it. Save it again.")
        if math.prod(shape) > max(256 * count, MOST_CELLS):
            raise CacheOracleError(f"{where} expands {count:,} elements to {list(shape)}. Save it unexpanded.")
        file, start = self._archive.locate(member)
        flat = InFile(file, start + offset * dtype.size, dtype, (count - offset,), self._big_endian)
        dense = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
        source = InFile(file, flat.offset, dtype, shape, self._big_endian) if dense else _Strided(flat, shape, strides)
        shown = decoded_bytes(_RARE[kind], source) if kind in _RARE else source
        return Tensor(
            name, shown.dtype, shape, shown, origin=where, quantization=rare_quantization(_RARE.get(kind, ""))
        )


def _unwrapped(node: PickledObject) -> tuple[str, list[Any]]:
    """A parameter, or a tensor of a subclass, wraps the record of a plain tensor."""
    match node.arguments:
        case [PickledObject() as inner, *_] if node.maker in _PARAMETERS:
            return inner.maker, inner.arguments
        case [Global(maker), _, PickledObject() as inner, *_] if node.maker == _SUBCLASS:
            return maker, inner.items
    return node.maker, node.arguments


def _span(sizes: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


class _Strided(Source):
    def __init__(self, flat: InFile, shape: Shape, strides: Shape) -> None:
        super().__init__(flat.dtype, shape)
        self._flat, self._strides = flat, strides

    def read(self, box: Box) -> Array:
        sizes, strides = extent(box), self._strides
        if not all(sizes):
            return np.empty(sizes, self.dtype.storage)
        if (span := _span(sizes, strides)) <= max(8 * math.prod(sizes), _SMALL_READ):
            start = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
            steps = [stride * self.dtype.size for stride in strides]
            return np.lib.stride_tricks.as_strided(self._flat.run(start, span), sizes, steps).copy()
        # Most of that span belongs to other boxes, so read each half of the widest axis on its own.
        axis = max(range(len(box)), key=lambda axis: (sizes[axis] - 1) * strides[axis])
        first, middle, last = box[axis].start, box[axis].start + sizes[axis] // 2, box[axis].stop
        halves = with_range(box, axis, first, middle), with_range(box, axis, middle, last)
        return np.concatenate([self.read(half) for half in halves], axis)
