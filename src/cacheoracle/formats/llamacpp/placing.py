"""A llama.cpp dump beside another: its layers, heads, windows, and the representation that it was stored in."""

import math
from dataclasses import replace

import numpy as np

from cacheoracle.align.axes import checked
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.representation import Representation, applied, offered, represented
from cacheoracle.formats.fitting import with_declarations
from cacheoracle.formats.headerless import reshaped
from cacheoracle.formats.llamacpp.numbering import numbered, window_of
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import KV_AXES, STAGES
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import Box, Source, whole, with_range
from cacheoracle.tensors.views import Rows, Transposed

_SAMPLE_ROWS = 16


def placed(dump: Dump, other: Dump, theirs: list[Tensor], options: ReadOptions) -> tuple[Dump, Dump]:
    """`theirs` are the tensors of `other` in the stage that `dump` pairs with."""
    if options.layer_map is None:
        dump = numbered(dump, other, theirs)
    placing = _Placing(other, theirs, options)
    tensors = [piece for tensor in dump.ordered() for piece in placing.place(tensor)]
    tokens = dump.tokens
    if tokens and other.tokens and any(tensor.stage not in (None, STAGES[0]) for tensor in theirs):
        tokens = tokens[: len(other.tokens)]  # the file also lists what was decoded after the prompt
    return (
        replace(dump, tensors=tensors, tokens=tokens, notes=dump.notes + list(dict.fromkeys(placing.notes))),
        replace(other, tensors=[placing.trimmed.get(tensor, tensor) for tensor in other.tensors]),
    )


class _Placing:
    def __init__(self, other: Dump, theirs: list[Tensor], options: ReadOptions) -> None:
        self.other, self.options = other, options
        # In a list of caches the first keys and values are attention's own, as in layers.3.1.keys.
        plain = [
            tensor for tensor in Dump("", theirs).ordered()[::-1] if tensor.role and tensor.name.endswith(tensor.role)
        ]
        self.theirs = {f"layers.{each.layer}.{each.role}": each for each in plain if each.name.startswith("layers.")}
        self.states: dict[int | None, list[Tensor]] = {}
        for tensor in Dump("", theirs).ordered():
            if tensor.role is None and tensor.name.startswith("layers."):
                self.states.setdefault(tensor.layer, []).append(tensor)
        self.representations: dict[tuple[object, ...], Representation] = {}
        self.swaps: dict[str, bool] = {}
        self.trimmed: dict[Tensor, Tensor] = {}
        self.notes: list[str] = []

    def place(self, tensor: Tensor) -> list[Tensor]:
        if tensor.hints.layer_group is None:
            return [tensor]
        if tensor.role is None:
            return [self._recurrent(tensor)]
        return [self._attention(piece) for piece in self._latent_parts(tensor)]

    def _latent_parts(self, tensor: Tensor) -> list[Tensor]:
        """With latent attention llama.cpp keeps one row, where mlx-lm has the latent as keys and the rest as values."""
        keys, rest = self.theirs.get(tensor.name), self.theirs.get(tensor.name.replace(".keys", ".values"))
        if keys is None or rest is None or keys is rest or not keys.shape or not rest.shape:
            return [tensor]
        latent, width = keys.shape[-1], tensor.shape[-1]
        if math.prod(keys.shape[:-2]) != 1 or latent + rest.shape[-1] != width:
            return [tensor]
        self.notes.append(f"llama.cpp's latent rows were split into keys of {latent} and values of {width - latent}.")
        spans = (keys, (0, latent)), (rest, (latent, width))
        return [
            tensor.viewed(Rows(tensor.data, 1, [span]), name=f"layers.{part.layer}.{part.role}") for part, span in spans
        ]

    def _attention(self, tensor: Tensor) -> Tensor:
        theirs = self.theirs.get(tensor.name)
        if theirs is None or theirs.axis_names not in (KV_AXES, KV_AXES[1:]):
            return tensor
        *batch, heads, _, dim = theirs.shape
        if heads * dim != tensor.shape[-1]:
            return tensor
        split = _Heads(tensor.data, heads, batched=bool(batch))
        tensor, theirs = self._common_window(tensor.viewed(split, name=theirs.name, axes=theirs.axis_names), theirs)
        role = str(tensor.role)
        storage = tensor.quantization.decoded_from if tensor.quantization else None
        kind = role, dim, storage, tensor.hints.rope_layouts, tensor.hints.hadamard_blocks
        if kind not in self.representations:
            usual = offered(tensor) or [Representation()]
            choices = list(dict.fromkeys(with_declarations(each, role, self.options) for each in usual))
            best = min(choices, key=lambda choice: _distance(represented(tensor, choice), theirs))
            self.representations[kind] = best
            stored = " ".join(filter(None, (storage, role)))
            reason = f", which fits layer {tensor.layer} best of {len(choices)} ways" if choices[1:] else ""
            if reason or best != Representation():
                self.notes.append(f"llama.cpp's {stored} were read {applied(represented(tensor, best))}{reason}.")
        return represented(tensor, self.representations[kind])

    def _common_window(self, tensor: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Each engine keeps its own number of rows from before a sliding window. They are no part of the state."""
        window = window_of(self.other, tensor.layer or 0, from_config=bool(tensor.hints.layer_group))
        count = min(tensor.shape[-2], theirs.shape[-2])
        ends = {len(self.other.tokens)} if self.other.tokens else set()
        state = self.other.state.get(theirs.stage, {})
        if type(offset := state.get(f"layers.{tensor.layer}.offset", state.get("offset"))) is int:
            ends = {offset}
        if (
            window is None
            or count < window
            or tensor.shape == theirs.shape
            or ends - {tensor.positions.of(tensor.shape[-2])}
        ):
            return tensor, theirs
        self.notes.append(f"In sliding-window layers, the last {count} rows, which both sides hold, were compared.")
        if theirs.shape[-2] > count:
            self.trimmed[theirs] = _last_rows(checked(theirs), count)
        return _last_rows(tensor, count), self.trimmed.get(theirs, theirs)

    def _recurrent(self, tensor: Tensor) -> Tensor:
        """A layer's states are told apart by size, or else by their order."""
        part = tensor.name.rpartition(".")[2]
        alike = [each for each in self.states.get(tensor.layer, []) if each.size == tensor.size and each.shape[1:]]
        if not alike:
            return tensor
        theirs = alike[0 if part == "conv" else -1]
        tensor = replace(tensor, name=theirs.name)
        *leading, rows, columns = theirs.shape
        turned = reshaped(tensor, (*leading, columns, rows))
        order = (*range(len(leading)), len(leading) + 1, len(leading))
        views = {False: reshaped(tensor, theirs.shape), True: turned.viewed(Transposed(turned.data, order))}
        if part not in self.swaps:
            usual = part == "conv"  # llama.cpp's is [channel, tap], and mlx-lm's [tap, channel]
            self.swaps[part] = min((usual, not usual), key=lambda swap: _distance(views[swap], theirs))
            how = "with the last two axes swapped" if self.swaps[part] else "as stored"
            self.notes.append(f"llama.cpp's recurrent {part} was read {how}, which fits layer {tensor.layer} best.")
        return views[self.swaps[part]]


class _Heads(Source):
    """[position, width] as [batch, head, position, dim]. Only the columns of the wanted heads are read."""

    def __init__(self, source: Source, heads: int, batched: bool) -> None:
        rows, width = source.shape
        super().__init__(source.dtype, (1,) * batched + (heads, rows, width // heads))
        self._source = source

    def read(self, box: Box) -> Array:
        (heads, rows, dims), dim = box[-3:], self.shape[-1]
        wide = self._source.read((rows, slice(heads.start * dim, heads.stop * dim)))
        split = wide.reshape(len(wide), heads.stop - heads.start, dim).swapaxes(0, 1)[..., dims]
        return split[None][box[0]] if len(box) == len(KV_AXES) else split


def _last_rows(tensor: Tensor, count: int) -> Tensor:
    rows = tensor.shape[-2]
    positions = Positions.starting_at(tensor.positions.of(rows - count)) if tensor.positions.dropped else Positions()
    return tensor.viewed(Rows(tensor.data, len(tensor.shape) - 2, [(rows - count, rows)]), positions=positions)


def _distance(a: Tensor, b: Tensor) -> float:
    """The squared error of a sample of leading rows. The earliest positions are the least touched by rotary faults."""
    if b.source is None or not a.size or not b.size:
        return 0.0
    box: Box = whole(tuple(map(min, a.shape, b.shape)))
    for axis in range(len(box) - 1):
        box = with_range(box, axis, 0, min(box[axis].stop, _SAMPLE_ROWS))
    x, y = (values(side.data.read(box), side.dtype).astype(np.float64) for side in (a, b))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.square(x - y), posinf=0.0).sum())
