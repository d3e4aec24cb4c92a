"""Mistakes of precision: weights that are quantized, and float16 that overflows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.mistakes.mistake import Mistake, Model, distinct_groups
from cacheoracle.mistakes.weights import with_rows_changed
from cacheoracle.reference.editing.operations import (
    FLOAT16_MAX,
    Attention,
    Embedding,
    Linear,
    ModuleOutput,
    Norm,
    Operation,
    overflowed,
)
from cacheoracle.tensors.dtypes import BFLOAT16, Array


def mistakes(model: Model) -> Iterator[Mistake]:
    structure = model.structure
    tables: dict[object, Linear | Embedding] = {**structure.find(Linear), **structure.find(Embedding)}  # type: ignore[dict-item]
    for name, (block, quantize) in FORMATS.items():
        sites = [each.site for each in tables.values() if not each.weight.bits and each.weight.shape[-1] % block == 0]
        groups = {"": sites, ", but for the embedding and the head": [site for site in sites if site.layer is not None]}
        groups[", but for the embedding"] = [site for site in sites if site.kind is Linear]
        for place, members in distinct_groups(groups):
            change = partial(_quantized, partial(in_blocks, quantize, block))
            text, rounding = f"runs weights that are quantized to {name}{place}", _q8_inputs if name[0] == "Q" else None
            yield Mistake(
                kinds.WEIGHT_PRECISION, text, members, change, {"format": name}, rounding=rounding, by_layer=False
            )

    if model.dtype != BFLOAT16:
        norms, largest = structure.find(Norm), FLOAT16_MAX
        yield Mistake(
            kinds.OVERFLOW,
            "overflows float16 when a norm squares its input",
            norms,
            partial(replace, largest_square=largest),
        )
        yield Mistake(
            kinds.OVERFLOW,
            "overflows float16 when a norm sums its squares",
            norms,
            partial(replace, largest_sum=largest),
        )
        text = "overflows float16 in the attention scores, before they are scaled"
        yield Mistake(kinds.OVERFLOW, text, structure.find(Attention), partial(replace, largest_product=largest))
        sums = [*structure.find(Linear), *(site for site in structure.find(ModuleOutput) if not site.path)]
        yield Mistake(kinds.OVERFLOW, "overflows float16 in a projection or in the residual stream", sums, _in_float16)


def _quantized(quantize: Callable[[Array], Array], each: Linear | Embedding) -> Linear | Embedding:
    """A converter quantizes the stored weights, and not those that were cast to the engine's dtype."""
    return with_rows_changed(replace(each, weight=each.weight.unrounded or each.weight), quantize)


def _in_float16(operation: Operation) -> Operation:
    return operation.then(partial(overflowed, largest=FLOAT16_MAX))


def _q8_inputs(each: Linear | Embedding) -> Linear | Embedding:
    """llama.cpp also quantizes the input of a product with quantized weights. That acts as noise."""
    return replace(each, x=in_blocks(_q8_0, 32, each.x)) if isinstance(each, Linear) else each


def in_blocks(quantize: Callable[[Array], Array], block: int, rows: Array) -> Array:
    """Return the rows after quantizing them in blocks of this size, and back. A size of 1 stands for whole rows."""
    return quantize(rows.reshape(-1, block if block > 1 else rows.shape[-1])).reshape(rows.shape)


def _half(numbers: Array) -> Array:
    return numbers.astype(np.float16).astype(np.float32)


def _inverse(scale: Array) -> Array:
    return np.asarray(np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0))


def _q8_0(blocks: Array, stored: Callable[[Array], Array] = _half) -> Array:
    scale = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    codes = blocks * _inverse(scale)
    return np.asarray(np.trunc(codes + np.copysign(np.float32(0.5), codes)) * stored(scale))


def _symmetric(bits: int, blocks: Array) -> Array:
    """In ggml's Q4_0 and Q5_0, the element of the largest size gets the lowest code."""
    middle = 1 << (bits - 1)
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-middle)
    codes = np.minimum(np.trunc(blocks * _inverse(scale) + np.float32(middle + 0.5)), 2 * middle - 1)
    return np.asarray((codes - middle) * _half(scale))


def _from_minimum(bits: int, blocks: Array) -> Array:
    """In ggml's Q4_1 and Q5_1, the codes count up from the smallest element."""
    low = blocks.min(-1, keepdims=True)
    scale = (blocks.max(-1, keepdims=True) - low) / np.float32((1 << bits) - 1)
    return np.asarray(np.trunc((blocks - low) * _inverse(scale) + np.float32(0.5)) * _half(scale) + _half(low))


def _affine(bits: int, blocks: Array) -> Array:
    """MLX's affine mode gives an exact code to the end of the range that is farther from zero, and to zero."""
    low, high, top = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True), (1 << bits) - 1
    from_low = np.abs(low) > np.abs(high)
    edge, scale = np.where(from_low, low, high), np.maximum((high - low) / top, 1e-7) * np.where(from_low, 1, -1)
    steps = np.rint(edge / scale)
    scale, bias = np.where(steps != 0, edge * _inverse(steps), scale), np.where(steps != 0, edge, 0)
    return np.asarray(np.clip(np.rint((blocks - bias) / scale), 0, top) * scale + bias, np.float32)


FORMATS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "Q8_0": (32, _q8_0),
    "Q5_0": (32, partial(_symmetric, 5)),
    "Q4_0": (32, partial(_symmetric, 4)),
    "Q5_1": (32, partial(_from_minimum, 5)),
    "Q4_1": (32, partial(_from_minimum, 4)),
    "8 bits in affine groups of 64": (64, partial(_affine, 8)),
    "4 bits in affine groups of 64": (64, partial(_affine, 4)),
    "4 bits in affine groups of 32": (32, partial(_affine, 4)),
    "int8 with a scale for each row": (1, partial(_q8_0, stored=np.asarray)),
}
