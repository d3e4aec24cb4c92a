"""Says which of the original's weights each converted weight must hold, and in what form."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cacheoracle.tensors.dtypes import BFLOAT16, Array, holds
from cacheoracle.tensors.sources import Shape
from cacheoracle.weights.checkpoint import Checkpoint, StoredWeight, short_name
from cacheoracle.weights.precision import CALIBRATED, WeightFormat, plain_format

Join = Callable[[Sequence[Array]], Array]

EMBEDDING = re.compile(r"(embed_tokens|wte|tok_embeddings|word_embeddings|embeddings?)\.weight")
HEAD = "lm_head.weight"
# A language model does not need these, so a converter may drop them.
DISPENSABLE = re.compile(
    r"(^|\.)(mtp|visual|vision_\w+|audio_\w+|embed_vision|multi_modal_projector)\.|\.inv_freq$|\.attn\.(masked_)?bias$"
)
_ARITHMETIC_ERROR = 2.0**-22  # two libraries' exp may differ in the last bits of a float32


class ConverterStep(NamedTuple):
    """A change that an honest converter makes."""

    text: str  # a noun, such as "the addition of 1"
    cause: str  # the cause, if it is left out or made twice
    apply: Callable[[Array], Array]
    undo: Callable[[Array], Array] | None = None  # for arithmetic; a step without it only moves values
    rescales: bool = False  # the next module cancels it, so it stays in the converted model's own numbers


def only(arrays: Sequence[Array]) -> Array:
    return arrays[0]


@dataclass(frozen=True)
class WeightPair:
    name: str  # in the converted checkpoint
    sources: tuple[StoredWeight, ...]  # of the original
    join: Join = only  # makes one array of the sources: stacks, fuses or cuts them
    steps: tuple[ConverterStep, ...] = ()
    converted: StoredWeight | None = None  # None where it is missing
    computed: bool = False  # `join` may do arithmetic
    calibrated: bool = False  # its quantizer may have moved weights on purpose, though the format does not say so

    def joined(self) -> Array:
        return self.join([source.read() for source in self.sources])

    def expected(self) -> Array:
        return stepped(self.joined(), self.steps)

    @property
    def allowed(self) -> WeightFormat:
        """Return the error that an honest conversion may leave. A copy in a dtype that holds it may leave none."""
        assert self.converted
        stored, source = self.converted.format, self.sources[0].format.dtype
        if stored.dtype is None:
            return replace(stored, leeway=CALIBRATED) if self.calibrated and stored.block > 1 else stored
        if self.computed or source is None or any(step.undo or step.rescales for step in self.steps):
            # The converter may have computed in the original's dtype.
            return replace(stored, error=max(stored.error, plain_format(source or BFLOAT16).error, _ARITHMETIC_ERROR))
        return replace(stored, error=0.0, floor=0.0) if holds(stored.dtype, source) else stored


@dataclass(frozen=True)
class WeightPairing:
    pairs: list[WeightPair]
    extra: list[StoredWeight]  # converted weights that come from nothing in the original
    dropped: list[str] = field(default_factory=list)  # the original's weights that the target has no use for
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what the target's loader takes for a missing key


class Sanitized(NamedTuple):
    """What mlx-lm makes of a checkpoint's weights as it loads them."""

    pairs: list[WeightPair]
    shapes: Mapping[str, Shape]
    defaults: Mapping[str, Any]


Sanitizer = Callable[[Checkpoint, Mapping[str, Any]], Sanitized]  # takes the weights, and the config to load them with


def stepped(values: Array, steps: Sequence[ConverterStep]) -> Array:
    with np.errstate(all="ignore"):
        for step in steps:
            values = step.apply(values)
    return values


def pair_folders(converted: Checkpoint, original: Checkpoint, sanitizer: Sanitizer) -> WeightPairing:
    """Pair two folders by name. If MLX wrote either, both are taken as mlx-lm loads them."""
    if "mlx" not in (converted.kind, original.kind):
        pairs = [WeightPair(name, (weight,)) for name, weight in original.weights.items()]
        spelling = {short_name(name): name for name in converted.weights}
        taken = converted.weights.keys() & original.weights.keys()
        for at, pair in enumerate(pairs):
            if pair.name not in taken and (name := spelling.get(short_name(pair.name), pair.name)) not in taken:
                pairs[at] = replace(pair, name=name)
        return matched(pairs, _with_fused_experts(converted.weights, pairs), original, HEAD)
    wanted, loaded = sanitizer(original, original.settings), sanitizer(converted, original.settings)
    weights = {
        pair.name: StoredWeight(pair.name, loaded.shapes[pair.name], pair.sources[0].format, pair.joined)
        for pair in loaded.pairs
    }
    if converted.kind == "mlx":  # `sanitize` sees these packed, and so cannot change their values
        weights |= {
            name: each for name, each in converted.weights.items() if name in weights and each.format.dtype is None
        }
    return replace(matched(wanted.pairs, weights, original, HEAD), defaults=wanted.defaults)


def _with_fused_experts(weights: dict[str, StoredWeight], pairs: list[WeightPair]) -> dict[str, StoredWeight]:
    """Stack the experts that a quantizer took apart, where the original has gate_up_proj and down_proj for them all."""
    weights, shapes = dict(weights), {pair.name: pair.sources[0].shape for pair in pairs}
    for name in [each for each in shapes if each.endswith(".experts.gate_up_proj") and each not in weights]:
        parent, fused, members = name.removesuffix("gate_up_proj"), {}, []
        for stack, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            shape = shapes.get(parent + stack, ())
            names = [
                f"{parent}{at}.{part}.weight" for at in range(shape[0] if len(shape) == 3 else 0) for part in parts
            ]
            found = [weights[each] for each in names if each in weights]
            if len(found) == len(names) > 0 and {each.shape for each in found} == {(shape[1] // len(parts), shape[2])}:
                fused[parent + stack] = StoredWeight(
                    parent + stack, shape, found[0].format, partial(_stacked, found, shape)
                )
                members += names
        if len(fused) == 2:  # some models store both transposed, and one of the two may be square
            weights |= fused
            for member in members:
                del weights[member]
    return weights


def _stacked(members: list[StoredWeight], shape: Shape) -> Array:
    return np.concatenate([each.read() for each in members]).reshape(shape)


def matched(
    pairs: list[WeightPair], weights: Mapping[str, StoredWeight], original: Checkpoint, head: str
) -> WeightPairing:
    """Give each pair its converted weight. A head that is the embedding may be stored once or twice."""
    embedding = next((each for each in pairs if EMBEDDING.fullmatch(short_name(each.sources[0].name))), None)
    head = next((name for name in (*weights, *(each.name for each in pairs)) if short_name(name) == head), head)
    if embedding and head in weights and all(pair.name != head for pair in pairs):
        pairs = [*pairs, replace(embedding, name=head)]

    def needed(pair: WeightPair) -> bool:
        if pair.name == head and embedding:
            return not np.array_equal(pair.joined(), embedding.joined())
        return not DISPENSABLE.search(pair.sources[0].name)

    kept = [replace(pair, converted=weights.get(pair.name)) for pair in pairs if pair.name in weights or needed(pair)]
    used, paired = {source.name for pair in kept for source in pair.sources}, {pair.name for pair in kept}
    extra = [weight for name, weight in weights.items() if name not in paired and not name.endswith(".inv_freq")]
    return WeightPairing(kept, extra, [name for name in original.weights if name not in used])


def with_vocabulary(pair: WeightPair, tokens: int | None) -> WeightPair:
    """Let the embedding and the head gain rows of zeros, or lose rows that no token has."""
    source, name = pair.sources[0], short_name(pair.sources[0].name)
    if not (pair.converted and (EMBEDDING.fullmatch(name) or name == HEAD) and len(source.shape) == 2):
        return pair
    rows = pair.converted.shape[0] if pair.converted.shape[1:] == source.shape[1:] else source.shape[0]
    if rows == source.shape[0] or rows < min(tokens or source.shape[0], source.shape[0]):
        return pair
    return replace(pair, join=partial(_resized, pair.join, rows))


def _resized(join: Join, rows: int, arrays: Sequence[Array]) -> Array:
    table = join(arrays)[:rows]
    return table if len(table) == rows else np.pad(table, ((0, rows - len(table)), (0, 0)))
