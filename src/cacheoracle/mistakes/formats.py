"""Formats to which an engine may round its weights, or the inputs of its products.

`gguf.quantize` takes only NumPy arrays. These run where the weights are, so that none has to leave a GPU.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.editing.weight import NUMPY, ArrayLibrary, Matrix, Weight
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, Array, DType, find_dtype
from cacheoracle.weights.precision import ggml_format, microscaling_format

_BLOCK_ELEMENTS = 1 << 23
_EXTREMES: WeakKeyDictionary[Weight, Array] = WeakKeyDictionary()

Quantize = Callable[[Matrix, ArrayLibrary], Matrix]  # takes blocks of numbers to their codes and back


@dataclass(frozen=True)
class BlockFormat:
    name: str
    block: int  # 1 stands for whole rows, and 0 for the whole tensor
    quantize: Quantize
    is_exact: bool = True  # if not, `quantize` only leaves an error of the format's size
    dtype: DType | None = None  # only for plain numbers, which have no scale

    def apply(self, rows: Matrix, library: ArrayLibrary = NUMPY) -> Matrix:
        """Return the rows as the format holds them. Blocks that do not divide a row shrink, or else span it."""
        if not self.block:
            return self.quantize(rows.reshape(1, -1), library).reshape(rows.shape)
        block = math.gcd(self.block, rows.shape[-1])
        return in_blocks(self.quantize, block if block >= min(self.block, 32) else 1, rows, library)

    def for_weight(self, weight: Weight) -> Callable[[Matrix], Matrix]:
        """Return what rounds any of the weight's rows. With one scale, they are rounded beside its two extremes."""
        library = weight.library
        if self.block:
            return partial(self.apply, library=library)
        extremes = library.put(_extremes(weight))

        def rounded(rows: Matrix) -> Matrix:
            joined = library.functions.concatenate([extremes, rows.reshape(-1)])
            return self.apply(joined, library)[len(extremes) :].reshape(rows.shape)

        return rounded


def format_named(text: str, flag: str) -> BlockFormat:
    if match := re.fullmatch(r"(u?)int([2-8]):(row|tensor|[1-9][0-9]{0,5})", name := text.lower()):
        block = int({"row": 1, "tensor": 0}.get(match[3], match[3]))
        return BlockFormat(name, block, partial(_with_zero_point if match[1] else _integers, int(match[2])))
    if (dtype := find_dtype(name)) and dtype in (BFLOAT16, FLOAT16):
        return BlockFormat(dtype.name, 1, lambda rows, library: library.rounded(rows, dtype), dtype=dtype)
    if name.upper() in FORMATS:
        return BlockFormat(name, *FORMATS[name.upper()])
    known = microscaling_format(name) if name in ("mxfp4", "mxfp8", "nvfp4") else ggml_format(name.upper(), 32)
    if known or name == "fp8":
        return of_size(known.error if known else 0.21 * FLOAT8_E4M3.epsilon, name)
    raise CacheOracleError(
        f"{flag} {text} is no known format. Give one such as int8:64, int4:32, int8:row, uint8:tensor, q4_k, fp8 or "
        "float16."
    )


def of_size(error: float, name: str = "") -> BlockFormat:
    """Return a format that leaves this relative error."""

    def quantize(blocks: Matrix, library: ArrayLibrary) -> Matrix:
        spacing = (12 * (blocks * blocks).mean(-1)[:, None]) ** 0.5 * error
        return library.functions.round(blocks * _inverse(spacing, library)) * spacing

    return BlockFormat(name, 32, quantize, is_exact=False)


def _extremes(weight: Weight) -> Array:
    if weight not in _EXTREMES:
        step = max(_BLOCK_ELEMENTS // math.prod(weight.shape[1:]), 1)
        parts = (weight.read(slice(at, at + step)) for at in range(0, weight.shape[0], step))
        ends = [(float(part.min()), float(part.max())) for part in parts]
        _EXTREMES[weight] = np.array([np.min(ends), np.max(ends)], np.float32)
    return _EXTREMES[weight]


def _integers(bits: int, blocks: Matrix, library: ArrayLibrary) -> Matrix:
    scale = library.largest(abs(blocks)) / ((1 << bits - 1) - 1)
    return library.functions.round(blocks / library.functions.where(scale == 0, 1, scale)) * scale


def _with_zero_point(bits: int, blocks: Matrix, library: ArrayLibrary) -> Matrix:
    """This is ONNX's DynamicQuantizeLinear: the codes span the block's range and zero, which gets a code of its own."""
    xp, top = library.functions, (1 << bits) - 1
    low, high = -xp.clip(library.largest(-blocks), 0, None), xp.clip(library.largest(blocks), 0, None)
    scale = xp.where(high == low, 1, (high - low) / top)
    zero = xp.round(-low / scale)
    return (xp.clip(xp.round(blocks / scale) + zero, 0, top) - zero) * scale


def in_blocks(quantize: Quantize, block: int, rows: Matrix, library: ArrayLibrary = NUMPY) -> Matrix:
    """Return the rows after quantizing them in blocks of this size, and back. A size of 1 stands for whole rows."""
    return quantize(rows.reshape(-1, block if block > 1 else rows.shape[-1]), library).reshape(rows.shape)


def _inverse(scale: Matrix, library: ArrayLibrary) -> Matrix:
    return 1 / library.functions.where(scale == 0, math.inf, scale)


def _q8_0(blocks: Matrix, library: ArrayLibrary, stored: DType = FLOAT16) -> Matrix:
    xp, scale = library.functions, library.largest(abs(blocks)) / 127
    codes = xp.floor(abs(blocks) * _inverse(scale, library) + 0.5)
    return xp.where(blocks < 0, -codes, codes) * library.rounded(scale, stored)


def _symmetric(bits: int, blocks: Matrix, library: ArrayLibrary) -> Matrix:
    """In ggml's Q4_0 and Q5_0, the first element of the largest size gets the lowest code."""
    xp, middle, sizes = library.functions, 1 << (bits - 1), abs(blocks)
    ranks = xp.where(
        sizes == library.largest(sizes), library.put(np.arange(blocks.shape[-1], 0, -1, dtype=np.float32)), 0
    )
    scale = library.largest(xp.where(ranks == library.largest(ranks), blocks, -math.inf)) / -middle
    codes = xp.clip(xp.floor(blocks * _inverse(scale, library) + (middle + 0.5)), 0, 2 * middle - 1)
    return (codes - middle) * library.rounded(scale, FLOAT16)


def _from_minimum(bits: int, blocks: Matrix, library: ArrayLibrary) -> Matrix:
    """In ggml's Q4_1 and Q5_1, the codes count up from the smallest element."""
    low = -library.largest(-blocks)
    scale = (library.largest(blocks) - low) / ((1 << bits) - 1)
    codes = library.functions.floor((blocks - low) * _inverse(scale, library) + 0.5)
    return codes * library.rounded(scale, FLOAT16) + library.rounded(low, FLOAT16)


def _affine(bits: int, blocks: Matrix, library: ArrayLibrary) -> Matrix:
    """MLX's affine mode gives an exact code to the end of the range that is farther from zero, and to zero."""
    xp, low, high, top = library.functions, -library.largest(-blocks), library.largest(blocks), (1 << bits) - 1
    from_low, size = abs(low) > abs(high), xp.clip((high - low) / top, 1e-7, None)
    edge, scale = xp.where(from_low, low, high), xp.where(from_low, size, -size)
    code = xp.round(edge / scale)
    scale, bias = xp.where(code != 0, edge * _inverse(code, library), scale), xp.where(code != 0, edge, 0)
    return xp.clip(xp.round((blocks - bias) / scale), 0, top) * scale + bias


FORMATS: dict[str, tuple[int, Quantize]] = {
    "Q8_0": (32, _q8_0),
    "Q5_0": (32, partial(_symmetric, 5)),
    "Q4_0": (32, partial(_symmetric, 4)),
    "Q5_1": (32, partial(_from_minimum, 5)),
    "Q4_1": (32, partial(_from_minimum, 4)),
    "8 bits in affine groups of 64": (64, partial(_affine, 8)),
    "4 bits in affine groups of 64": (64, partial(_affine, 4)),
    "4 bits in affine groups of 32": (32, partial(_affine, 4)),
    "int8 with a scale for each row": (1, partial(_q8_0, stored=FLOAT32)),
}
