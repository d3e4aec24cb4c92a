"""Gives a converted checkpoint's own numbers under the original's names, in the original's layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.dtypes import Array
from cacheoracle.weights.checkpoint import StoredWeight, short_name
from cacheoracle.weights.pairs import EMBEDDING, HEAD, WeightPair, only, stepped
from cacheoracle.weights.result import WeightAudit

_DIGIT = 256  # an index travels through the converter's steps in digits that even bfloat16 holds


def restored_weights(audit: WeightAudit) -> dict[str, StoredWeight]:
    """Return each of the original's weights with the converted file's numbers and format. `read` decodes one.

    The converter's changes are undone, but not a rescaling such as AWQ's, which cancels between modules. Weights that
    the file lacks, such as a vision tower, are left out. Where it holds a tied head apart from the embedding, that is
    `lm_head.weight`. Read the weights in this order, so that a stack of experts is decoded once.
    """
    holders: dict[str, list[WeightPair]] = {}
    for each in audit.tensors:
        pair = each.pair
        if pair.converted is None or each.error is None:
            continue
        if short_name(pair.name) in (HEAD, "output.weight") and EMBEDDING.fullmatch(short_name(pair.sources[0].name)):
            pair = replace(pair, sources=(replace(pair.sources[0], name=HEAD),))
        for source in pair.sources:
            holders.setdefault(source.name, []).append(pair)
    restore = lru_cache(1)(lambda names: _restored([pairs[name] for name in names]))
    pairs = {pair.name: pair for members in holders.values() for pair in members}
    weights = {}
    for name, members in holders.items():
        source = next(each for each in members[0].sources if each.name == name)
        coarsest = max((pair.converted.format for pair in members if pair.converted), key=lambda each: each.error)
        read = partial(_picked, restore, tuple(pair.name for pair in members), name)
        weights[name] = StoredWeight(name, source.shape, coarsest, read)
    return weights


def _picked(restore: Callable[[tuple[str, ...]], dict[str, Array]], pairs: tuple[str, ...], name: str) -> Array:
    return restore(pairs)[name].copy()


def _restored(pairs: list[WeightPair]) -> dict[str, Array]:
    """Put the values of these converted weights back where they came from. The rest keep the original's values."""
    arrays: dict[str, Array] = {}
    for pair in pairs:
        assert pair.converted
        values, moves = pair.converted.read(), [step for step in pair.steps if not (step.undo or step.rescales)]
        with np.errstate(all="ignore"):
            for step in reversed(pair.steps):  # arithmetic treats each value alike, so it commutes with the moves
                values = step.undo(values) if step.undo else values
        if pair.join is only and not moves:
            arrays[pair.sources[0].name] = values.reshape(pair.sources[0].shape)
            continue
        sources = [arrays[each.name] if each.name in arrays else each.read() for each in pair.sources]
        scattered = _scattered(replace(pair, steps=tuple(moves)), sources, values)
        arrays |= {source.name: array for source, array in zip(pair.sources, scattered, strict=True)}
    return arrays


def _scattered(pair: WeightPair, sources: list[Array], values: Array) -> list[Array]:
    """Invert a pair that moves values and may add a constant, by sending each value's index through it."""
    flat, ends = np.concatenate([each.ravel() for each in sources]), np.cumsum([each.size for each in sources])

    def shaped(array: Array) -> list[Array]:
        return [part.reshape(each.shape) for part, each in zip(np.split(array, ends[:-1]), sources, strict=True)]

    def convert(arrays: list[Array]) -> Array:
        return stepped(pair.join(arrays), pair.steps).ravel()

    offset = convert(shaped(np.zeros_like(flat)))
    index, place = np.zeros(offset.size, np.int64), 1
    while place <= flat.size:  # indices start at 1, and 0 marks padding
        digits = (np.arange(1, flat.size + 1) // place % _DIGIT).astype(flat.dtype)
        index += np.rint(convert(shaped(digits)) - offset).astype(np.int64) * place
        place *= _DIGIT
    moved = index > 0
    index, offset = index[moved] - 1, offset[moved]
    if index.max(initial=0) >= flat.size or not np.allclose(
        convert(sources)[moved], flat[index] + offset, 1e-2, 0, True
    ):
        raise CacheOracleError(
            f"What the converter does to {pair.name} cannot be undone. Pass the converted folder as --model instead."
        )
    flat[index] = values.ravel()[moved] - offset
    return shaped(flat)
