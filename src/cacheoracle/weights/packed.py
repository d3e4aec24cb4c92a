"""Decodes the quantized weights of safetensors files: MLX's modes, FP8, AWQ, GPTQ and compressed-tensors.

The libraries that write them need PyTorch or MLX, and most need a GPU, so the few lines of each are here.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT8_E4M3, UINT8, Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import Shape
from cacheoracle.weights.checkpoint import by_rows
from cacheoracle.weights.precision import (
    CALIBRATED,
    WeightFormat,
    integer_format,
    microscaling_format,
    scaled_float_format,
)

Parts = Mapping[str, Tensor]  # a module's tensors, by the last word of their names
Decoder = tuple[Shape, WeightFormat, Callable[[], Array]]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_MLX_DEFAULTS = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}  # bits and group size
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_NVFP4_LARGEST = 6 * 448


def unpack(words: Array, bits: int) -> Array:
    """Split each row into codes of this many bits. The first code is in the lowest bits of the first word."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        codes = np.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
        return codes.reshape(*data.shape[:-1], -1)
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    stream = stream[..., : stream.shape[-1] // bits * bits]
    return np.asarray(sum(stream[..., bit::bits] << bit for bit in range(bits)))


def mlx_weight(parts: Parts, stated: Mapping[str, Any]) -> Decoder:
    packed, scales = parts["weight"], parts["scales"]
    mode = stated.get("mode", "affine")
    _require(mode in _MLX_DEFAULTS, f"the mode {mode} is not read")
    bits, group = (
        int(stated.get(key) or usual) for key, usual in zip(("bits", "group_size"), _MLX_DEFAULTS[mode], strict=True)
    )
    shape = (*packed.shape[:-1], scales.shape[-1] * group)
    _require(
        packed.shape[-1] * 32 == shape[-1] * bits and packed.shape[:-1] == scales.shape[:-1] and 1 <= bits <= 8,
        f"{list(packed.shape)} words and {list(scales.shape)} scales are not {bits} bits in groups of {group}",
    )
    if mode != "affine":
        largest = parts.get("global_scale")
        return _microscaled(mode, packed, scales, (lambda: largest.values() / _NVFP4_LARGEST) if largest else None)
    biases = parts["biases"]
    _require(biases.shape == scales.shape, "its scales and biases differ in shape")

    def read() -> Array:
        words, scale, bias = _rows(packed.bits()), _rows(scales.values())[..., None], _rows(biases.values())[..., None]
        return by_rows(shape, lambda a, b: unpack(words[a:b], bits).reshape(b - a, -1, group) * scale[a:b] + bias[a:b])

    return shape, integer_format(f"affine {bits}-bit", bits, group), read


def gemm_weight(parts: Parts, stated: Mapping[str, Any]) -> Decoder:
    """Decode AWQ, which packs along the outputs, or GPTQ, which packs along the inputs. Both store [in, out]."""
    packed, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    awq, (groups, outputs) = stated["quant_method"] == "awq", scales.shape
    bits = zeros.shape[1] * 32 // outputs  # a module may have other bits than the config's
    inputs = packed.shape[0] if awq else packed.shape[0] * 32 // bits
    layout = str(stated.get("version" if awq else "checkpoint_format", "gemm" if awq else "gptq")).lower()
    _require(layout in ("gemm", "gptq", "gptq_v2"), f"the layout {layout} is not read")
    fitting = packed.shape[1] == (zeros.shape[1] if awq else outputs) and bits in ((4,) if awq else (2, 3, 4, 8))
    _require(fitting and zeros.shape[0] == groups, "the shapes of qweight, qzeros and scales do not agree")
    group = inputs // groups if inputs % groups == 0 else int(stated["group_size"])

    def read() -> Array:
        zero, scale = unpack(zeros.bits(), bits), scales.values()
        if awq:
            codes = unpack(packed.bits(), bits).reshape(inputs, -1, 8)[..., _AWQ_ORDER].reshape(inputs, -1).T
            zero = zero.reshape(groups, -1, 8)[..., _AWQ_ORDER].reshape(groups, -1)
        else:
            codes = unpack(packed.bits().T, bits)
        if layout == "gptq":  # it stores each zero point minus 1, and the borrow runs through the word
            ones = sum(1 << shift for shift in range(0, 32, bits))
            zero = (zero + 1) & 7 if bits == 3 else unpack(zeros.bits() + np.uint32(ones), bits)
        of = parts["g_idx"].values().astype(int) if "g_idx" in parts else np.arange(inputs) // group
        zero = zero.astype(np.float32)
        return by_rows((outputs, inputs), lambda a, b: (codes[a:b] - zero[of, a:b].T) * scale[of, a:b].T)

    block = inputs if stated.get("desc_act") or inputs % group else group
    return (outputs, inputs), integer_format(f"{'AWQ' if awq else 'GPTQ'} {bits}-bit", bits, block, CALIBRATED), read


def scaled_weight(parts: Parts, stated: Mapping[str, Any]) -> Decoder:
    """Decode codes that have a scale for the tensor, each row, each group or each tile."""
    codes = parts.get("weight_packed") or parts["weight"]
    scales = parts.get("weight_scale_inv") or parts["weight_scale"]
    if codes.dtype == UINT8:
        if divisor := parts.get("weight_global_scale"):
            return _microscaled("nvfp4", codes, scales, lambda: 1 / divisor.values())
        if factor := parts.get("weight_scale_2"):
            return _microscaled("nvfp4", codes, scales, factor.values)
        return _microscaled("mxfp4", codes, scales, None)
    is_packed = "weight_packed" in parts
    shape = tuple(int(size) for size in parts["weight_shape"].values()) if is_packed else codes.shape
    rows, width = math.prod(shape[:-1]), shape[-1]
    bits = codes.shape[-1] * 32 // width if is_packed else 8
    _require(shape[:-1] == codes.shape[:-1] and 1 <= bits <= 8, f"its codes do not have the shape {list(shape)}")
    columns = scales.shape[-1] if len(scales.shape) == len(shape) else 1
    grid = math.prod(scales.shape) // columns, columns
    tile = [_tile(size, count, stated) for size, count in zip((rows, width), grid, strict=True)]

    def read() -> Array:
        scale = (_powers_of_two(scales.bits()) if scales.dtype == UINT8 else scales.values()).reshape(grid)
        stored = _rows(codes.bits())
        if points := parts.get("weight_zero_point"):
            narrow = is_packed and points.dtype.size == 4
            zero = unpack(points.bits().T, bits).T[:rows] - 2.0 ** (bits - 1) if narrow else points.values()
            zero = zero.reshape(grid).astype(np.float32)
        order = parts.get("weight_g_idx")
        of = order.values().astype(int) if order else np.arange(width) // tile[1]

        def decode(a: int, b: int) -> Array:
            at = np.arange(a, b) // tile[0]
            if is_packed:
                numbers = unpack(stored[a:b], bits)[:, :width] - np.float32(2 ** (bits - 1))
            else:
                numbers = values(stored[a:b], codes.dtype)
            return np.asarray((numbers - zero[at][:, of] if points else numbers) * scale[at][:, of])

        return by_rows(shape, decode)

    if codes.dtype.is_float:
        return shape, scaled_float_format(f"{codes.dtype}, scaled", codes.dtype), read
    in_groups = width % tile[1] == 0 and "weight_g_idx" not in parts
    block = rows * width if tile[0] > 1 else tile[1] if in_groups else width
    # These files do not say whether GPTQ or plain rounding chose the codes.
    return shape, integer_format(f"int{bits}", bits, block, CALIBRATED), read


def _tile(size: int, count: int, stated: Mapping[str, Any]) -> int:
    """Return how many rows or columns share a scale. Only the config can tell where the last tile is partial."""
    schemes = [each.get("weights") or {} for each in (stated.get("config_groups") or {}).values()]
    sizes = [*(stated.get("weight_block_size") or ())]
    sizes += [side for each in schemes for side in each.get("block_structure") or [each.get("group_size")] if side]
    fitting = [int(side) for side in sizes if -(-size // side) == count]
    _require(bool(fitting) or size % count == 0, f"{count} scales do not cover {size} rows or columns")
    return fitting[0] if fitting else size // count


def _microscaled(mode: str, packed: Tensor, scales: Tensor, factor: Callable[[], Array] | None) -> Decoder:
    stored, bits = microscaling_format(mode, factor is not None), 8 if mode == "mxfp8" else 4
    shape = (*packed.shape[:-1], packed.shape[-1] * packed.dtype.size * 8 // bits)
    _require(scales.shape == (*shape[:-1], shape[-1] / stored.block), f"its scales are not those of {mode}")

    def read() -> Array:
        scale = values(scales.bits(), FLOAT8_E4M3) if mode == "nvfp4" else _powers_of_two(scales.bits())
        if factor:
            scale = scale * factor().reshape(-1, *[1] * (len(shape) - 1))
        return by_rows(shape, partial(decode, _rows(packed.bits()), _rows(scale)))

    def decode(words: Array, scale: Array, a: int, b: int) -> Array:
        codes = unpack(words[a:b], bits)
        numbers = _E2M1[codes] if bits == 4 else values(codes, FLOAT8_E4M3)
        return np.asarray(numbers.reshape(b - a, -1, stored.block) * scale[a:b, :, None])

    return shape, stored, read


def _powers_of_two(exponents: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32) - 127))


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
