"""Mistakes of precision: weights that are quantized, and float16 that overflows."""

import math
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
from cacheoracle.reference.editing.weight import NUMPY, ArrayLibrary, Matrix
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

Quantize = Callable[[Matrix, ArrayLibrary], Matrix]  # takes blocks of weights to their codes and back


def mistakes(model: Model) -> Iterator[Mistake]:
    structure = model.structure
    tables: dict[object, Linear | Embedding] = {**structure.find(Linear), **structure.find(Embedding)}  # type: ignore[dict-item]
    for name, (block, quantize) in FORMATS.items():
        sites = [each.site for each in tables.values() if not each.weight.bits and each.weight.shape[-1] % block == 0]
        groups = {"": sites, ", but for the embedding and the head": [site for site in sites if site.layer is not None]}
        groups[", but for the embedding"] = [site for site in sites if site.kind is Linear]
        for place, members in distinct_groups(groups):
            change = partial(_quantized, quantize, block)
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
        yield Mistake(kinds.OVERFLOW, "overflows float16 in a projection", structure.find(Linear), _in_float16)
        streams = {each.end: each.norm for each in structure.branches if each.norm}

        def in_the_sum(branch: ModuleOutput) -> Operation:
            if not branch.site.path:
                return _in_float16(branch)
            total = overflowed(branch.output + branch.earlier(streams[branch.site])[0], largest)
            return replace(branch, output=np.where(np.isfinite(total), branch.output, total))

        sums = [*streams, *(site for site in structure.find(ModuleOutput) if not site.path)]
        yield Mistake(
            kinds.OVERFLOW, "overflows float16 when it adds a branch to the residual stream", sums, in_the_sum
        )


def _quantized(quantize: Quantize, block: int, each: Linear | Embedding) -> Linear | Embedding:
    """A converter quantizes the stored weights, and not those that were cast to the engine's dtype."""
    stored = replace(each, weight=each.weight.unrounded or each.weight)
    return with_rows_changed(stored, partial(in_blocks, quantize, block, library=each.weight.library))


def _in_float16(operation: Operation) -> Operation:
    return operation.then(partial(overflowed, largest=FLOAT16_MAX))


def _q8_inputs(each: Linear | Embedding) -> Linear | Embedding:
    """llama.cpp also quantizes the input of a product with quantized weights. That acts as noise."""
    return replace(each, x=in_blocks(_q8_0, 32, each.x)) if isinstance(each, Linear) else each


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
    ranks = xp.where(sizes == library.largest(sizes), library.put(np.arange(32, 0, -1, dtype=np.float32)), 0)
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
