"""What an engine approximates on purpose: its weights, its products and its functions. What was declared is noise."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.diagnose.inexact import InexactFunction
from cacheoracle.mistakes.formats import BlockFormat, format_named
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.mistakes.tf32 import in_tf32
from cacheoracle.mistakes.weights import with_rows_changed
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.operations import Attention, Embedding, Linear, Site
from cacheoracle.reference.editing.run import Edit
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.reference.editing.weight import Matrix, Weight
from cacheoracle.tensors.dtypes import DType
from cacheoracle.weights.result import WeightAudit

_DITHER = 0.1  # a weight is stretched by up to this before it is rounded, so that each noise run rounds it afresh


@dataclass(frozen=True, eq=False)
class Approximation:
    weights: BlockFormat | None = None
    activations: BlockFormat | None = None
    replayed: frozenset[Site] | None = None  # every run rounds these weights; with None, the rounding of all is noise
    table: BlockFormat | None = None  # the embedding's format, where it is not that of the other weights
    functions: tuple[InexactFunction, ...] = ()
    tf32: bool = False
    cast: DType | None = None  # the engine may hold every parameter in this dtype, and yet compute in float32
    _rounded: dict[Weight, Weight] = field(default_factory=dict, init=False)

    @property
    def is_noisy(self) -> bool:
        return bool(self.activations or self.functions or self.tf32 or (self.weights and self.replayed is None))

    def excuses(self, mistake: Mistake, structure: Structure) -> bool:
        """Return whether the mistake is no more than what was declared."""
        if mistake.id == kinds.TF32:
            return self.tf32
        return any(each.covers(mistake, structure) for each in self.functions)

    def with_kernels_for(self, audit: WeightAudit) -> "Approximation":
        """On the CPU, llama.cpp rounds a quantized product's input to int8, in blocks as long as its weight's."""
        blocks = [each.format.block for each in audit.converted.weights.values() if each.format.quantized]
        if audit.converted.kind != "gguf" or not blocks or self.activations:
            return self
        return replace(self, activations=format_named(f"int8:{max(blocks)}", "--activation-format"))

    def variants(self, structure: Structure) -> Iterator["Approximation"]:
        """Yield the sets of weights that the engine may round exactly as the format says."""
        if self.weights and self.weights.is_exact:
            inner = frozenset(site for site in structure.find(Linear) if site != structure.head)
            heads = frozenset(structure.find(Linear)) - inner
            tables = frozenset(structure.find(Embedding))
            for more in (frozenset(), heads, tables, heads | tables):
                yield replace(self, replayed=inner | more)
            if re.fullmatch("int.:tensor", self.weights.name):  # ONNX Runtime gives the embedding a zero point
                yield replace(self, replayed=inner | heads | tables, table=format_named(f"u{self.weights.name}", ""))

    def edits(self, editor: Editor, noise_seed: int | None = None) -> list[Edit]:
        """Return the edits of one run. They follow a mistake's, since the engine rounds the weights that it loaded."""
        edits, linears = [], editor.structure.find(Linear)
        if self.replayed is not None:
            edits.append(Edit(self.replayed, partial(self._replay, editor)))
        if noise_seed is not None and self.weights and self.replayed is None:
            stretch = 1 + np.random.default_rng(noise_seed).uniform(_DITHER / 10, _DITHER)
            edits.append(Edit([*linears, *editor.structure.find(Embedding)], partial(self._dithered, float(stretch))))
        if noise_seed is not None and (inputs := self.activations):
            edits.append(Edit(linears, lambda linear: replace(linear, x=inputs.apply(linear.x))))
        if noise_seed is not None and self.tf32:
            edits.append(Edit([*linears, *editor.structure.find(Attention)], partial(in_tf32, noise_seed % 2 == 1)))
        if noise_seed is not None:
            random = np.random.default_rng(noise_seed)
            edits += [edit for each in self.functions for edit in each.edits(editor.structure, random)]
        return edits

    def _rounding(self, each: Linear | Embedding) -> Callable[[Matrix], Matrix]:
        chosen = self.table if self.table and isinstance(each, Embedding) else self.weights
        assert chosen
        return chosen.for_weight(each.weight.unrounded or each.weight)

    def _replay(self, editor: Editor, each: Linear | Embedding) -> Linear | Embedding:
        stored = each.weight.unrounded or each.weight
        if isinstance(each, Embedding) or not editor.is_stored(stored):
            return with_rows_changed(each, self._rounding(each))
        if stored not in self._rounded:
            self._rounded[stored] = editor.kept(stored.by_rows(self._rounding(each)))
        return replace(each, weight=self._rounded[stored])

    def _dithered(self, stretch: float, each: Linear | Embedding) -> Linear | Embedding:
        """A format's scale follows a stretch of the whole block, so only every other weight is stretched."""
        library, rounding = each.weight.library, self._rounding(each)
        factors = library.put(np.where(np.arange(each.weight.shape[-1]) % 2, stretch, 1 / stretch).astype(np.float32))
        return with_rows_changed(each, lambda rows: rounding(rows * factors) / factors)


def declared(weights: str | None, activations: str | None, functions: Sequence[str]) -> Approximation:
    stored = format_named(weights, "--weight-format") if weights else None
    return Approximation(
        stored,
        format_named(activations, "--activation-format") if activations else None,
        functions=tuple({each.name: each for each in map(InexactFunction.parse, functions)}.values()),
        cast=stored.dtype if stored else None,
    )
