"""Reads GGUF files. The gguf package decodes the blocks.

Its reader is not used: it keeps two arrays for each token of the vocabulary, and maps the whole file into memory.
"""

import math
import re
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.formats.limits import MOST_AXES, MOST_HEADER_BYTES, check_count, checked_shape
from cacheoracle.tensors.dtypes import Array, find_dtype
from cacheoracle.tensors.sources import InFile, Shape, TensorFile
from cacheoracle.weights.checkpoint import Checkpoint, StoredWeight, by_rows, plain_weight
from cacheoracle.weights.precision import IMPORTANCE_WEIGHTED, ggml_format, plain_format

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_READ_AHEAD = 1 << 20


def read_gguf(path: Path) -> Checkpoint:
    """Open a GGUF file. Any part of a split file opens all of its parts."""
    settings, weights = _read_part(path)
    if (count := settings.get("split.count", 0)) not in (0, 1):
        named = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
        if not named or int(named[2]) != count:
            raise CacheOracleError(
                f"{path} is one of {count!r:.20} parts, but its name does not say which. "
                "Restore the name that llama-gguf-split gave it, such as model-00001-of-00003.gguf."
            )
        paths = [path.with_name(f"{named[1]}-{at + 1:05}-of-{named[2]}.gguf") for at in range(int(count))]
        if absent := [each for each in paths if not each.is_file()]:
            raise CacheOracleError(f"{absent[0]} is missing. Put all {count} parts of the model in one folder.")
        parts = [_read_part(each) for each in paths]
        settings, weights = parts[0][0], [weight for _, part in parts for weight in part]
    if any(key.startswith("quantize.imatrix.") for key in settings):
        weighted = partial(replace, leeway=IMPORTANCE_WEIGHTED)
        weights = [each if each.format.dtype else replace(each, format=weighted(each.format)) for each in weights]
    by_name = {weight.name: weight for weight in weights}
    if len(by_name) < len(weights):
        raise CacheOracleError(f"{path} holds two tensors of one name. Convert the model again.")
    if any("hadamard" in key for key in settings):
        raise CacheOracleError(f"{path} has Hadamard-rotated weights, which are not read. Audit an unrotated file.")
    return Checkpoint(path, "gguf", by_name, settings)


class _Header:
    def __init__(self, file: TensorFile) -> None:
        self.file, self.data, self.at = file, bytearray(), 0

    def take(self, count: int) -> bytearray:
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            self.reserve(0)
            more = min(self.at + _READ_AHEAD, self.file.size) - len(self.data)
            self.data += self.file.read(len(self.data), more).tobytes()
        return self.data[start : self.at]

    def reserve(self, count: int) -> None:
        if self.at + count > min(self.file.size, MOST_HEADER_BYTES):
            raise CacheOracleError(
                f"The header of {self.file.path} needs {self.at + count:,} bytes; the file has {self.file.size:,}, and "
                f"the limit is {MOST_HEADER_BYTES:,}. It is cut short or damaged: download or convert it again."
            )

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.items(kind, 1)[0]
        return self.items(self.integer(4), self.integer(8))

    def items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            self.reserve(8 * count)
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            raise CacheOracleError(
                f"{self.file.path} has a value of the unknown type {kind} before byte {self.at:,}. "
                "It is damaged: download or convert it again."
            )
        data = self.take(count * struct.calcsize("<" + _SCALARS[kind]))
        return list(struct.unpack(f"<{count}{_SCALARS[kind]}", data))


def _read_part(path: Path) -> tuple[dict[str, Any], list[StoredWeight]]:
    header = _Header(TensorFile(path))
    if header.file.size < 8 or header.take(4) != b"GGUF":
        raise CacheOracleError(f"{path} is no GGUF file. Give a GGUF file, or a folder with safetensors weights.")
    if (version := header.integer(4)) not in (2, 3):
        raise CacheOracleError(f"{path} has GGUF version {version}. Convert it again, as little-endian version 3.")
    tensors, keys = header.integer(8), header.integer(8)
    check_count(max(tensors, keys), path)
    settings = {header.text(): header.value(header.integer(4)) for _ in range(keys)}
    entries = []
    for _ in range(tensors):
        name, axes = header.text(), min(header.integer(4), MOST_AXES + 1)
        shape = checked_shape([header.integer(8) for _ in range(axes)][::-1], f"{path}:{name}")
        entries.append((name, shape, header.integer(4), header.integer(8)))
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise CacheOracleError(f"{path} has the alignment {alignment!r:.20}, which is no size. Convert it again.")
    start = -(-header.at // alignment) * alignment
    weights = [_weight(header.file, name, shape, kind, start + offset) for name, shape, kind, offset in entries]
    return settings, _with_global_scales(weights)


def _weight(file: TensorFile, name: str, shape: Shape, number: int, offset: int) -> StoredWeight:
    kind = next((each for each in gguf.GGMLQuantizationType if each == number), None)
    block, block_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 0))
    dtype = None if kind is None else find_dtype(kind.name)
    stored = None if kind is None else plain_format(dtype) if dtype else ggml_format(kind.name, block)
    if stored is None:
        raise CacheOracleError(
            f"{file.path}:{name} has the ggml type {number if kind is None else kind.name}, which is not read. "
            "Audit the file that it was quantized from, or one of another type."
        )
    if not shape or shape[-1] % block:
        raise CacheOracleError(f"{file.path}:{name} has rows that are no whole blocks of {block}. Convert it again.")
    if (end := offset + math.prod(shape) // block * block_bytes) > file.size:
        raise CacheOracleError(
            f"{file.path} has {file.size:,} bytes, but {name} ends at byte {end:,}. "
            "It is probably cut short: download or convert it again."
        )
    if dtype:
        return plain_weight(name, InFile(file, offset, dtype, shape))
    row_bytes = shape[-1] // block * block_bytes

    def decode(start: int, stop: int) -> Array:
        return np.asarray(gguf.dequantize(file.read(offset + start * row_bytes, (stop - start) * row_bytes), kind))

    return StoredWeight(name, shape, stored, partial(by_rows, shape, decode))


def _with_global_scales(weights: list[StoredWeight]) -> list[StoredWeight]:
    """Apply `x.scale` to `x.weight`, as llama.cpp does. It has one number for the tensor, or one for each expert."""
    by_name = {weight.name: weight for weight in weights}
    folded = {}
    for weight in weights:
        scale = by_name.get(weight.name.removesuffix("weight") + "scale")
        if scale and scale.size in (1, weight.shape[0]):
            folded[weight.name] = replace(weight, read=partial(_scaled, weight, scale))
    used = {name.removesuffix("weight") + suffix for name in folded for suffix in ("scale", "input_scale")}
    return [folded.get(weight.name, weight) for weight in weights if weight.name not in used]


def _scaled(weight: StoredWeight, scale: StoredWeight) -> Array:
    return np.asarray(weight.read() * scale.read().reshape(-1, *[1] * (len(weight.shape) - 1)))
