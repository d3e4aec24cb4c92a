"""A checkpoint: named weights that are decoded one at a time, and the settings beside them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import CHUNK_ELEMENTS, Shape, Source, whole
from cacheoracle.weights.precision import WeightFormat, plain_format


@dataclass(frozen=True)
class StoredWeight:
    name: str
    shape: Shape
    format: WeightFormat
    read: Callable[[], Array]  # decodes it anew: as float32, or as float64 from float64 and integers

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: Literal["gguf", "mlx", "safetensors"]
    weights: dict[str, StoredWeight]
    settings: dict[str, Any] = field(default_factory=dict)  # config.json, or a GGUF file's metadata


def by_rows(shape: Shape, decode: Callable[[int, int], Array]) -> Array:
    """Decode a few rows at a time, so that a decoder's temporary arrays stay small. All leading axes count as rows."""
    decoded = np.empty((math.prod(shape[:-1]), shape[-1]), np.float32)
    step = max(CHUNK_ELEMENTS // max(shape[-1], 1), 1)
    for start in range(0, len(decoded) if decoded.size else 0, step):
        stop = min(start + step, len(decoded))
        with np.errstate(all="ignore"):
            decoded[start:stop] = decode(start, stop).reshape(stop - start, -1)
    return decoded.reshape(shape)


def plain_weight(name: str, source: Source) -> StoredWeight:
    """Return a weight that is stored as plain numbers."""
    dtype, shape = source.dtype, source.shape

    def read() -> Array:
        bits = source.read(whole(shape))
        if not (shape and bits.size and dtype.is_float and dtype.exponent < 8):
            return values(bits, dtype)
        rows = bits.reshape(-1, shape[-1])  # narrow floats are looked up in a table, by an index of 8 bytes each
        return by_rows(shape, lambda start, stop: values(rows[start:stop], dtype))

    return StoredWeight(name, shape, plain_format(dtype), read)


def short_name(name: str) -> str:
    """Drop the wrappers' prefixes, which differ between libraries and between their versions."""
    return re.sub(r"^((model|language_model|transformer)\.)+", "", name)


def layer_of(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(\d{1,9})\.", name)
    return int(found[1]) if found else None
