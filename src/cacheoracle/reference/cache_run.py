"""One cache taken along a path of the caller's choosing, for comparison with another path."""

from collections.abc import Sequence
from typing import Any

from cacheoracle.pin.policies import RAW
from cacheoracle.reference.capture import Capture, require_cached
from cacheoracle.reference.logical import Part
from cacheoracle.reference.session import Output, Reference
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.positions import Positions


class CacheRun:
    """`tokens` are those that the cache stands for. `outputs` are the rows computed since the last capture."""

    def __init__(self, reference: Reference, cache: list[Any] | None = None, tokens: Sequence[int] = ()) -> None:
        self.reference = reference
        self.cache = reference.make_cache() if cache is None else cache
        self.tokens = list(tokens)
        self.outputs: list[Output] = []
        self._captures: list[Capture] = []

    def prefill(self, tokens: Sequence[int], step: int | Sequence[int] | None = None) -> "CacheRun":
        """Only the last row of its output is kept."""
        self.outputs = [self.reference.prefill(tokens, self.cache, step)]
        self.tokens += tokens
        return self

    def forward(self, tokens: Sequence[int]) -> "CacheRun":
        self.outputs.append(self.reference.forward(tokens, self.cache, every_row=True))
        self.tokens += tokens
        return self

    def decode(self, tokens: Sequence[int]) -> "CacheRun":
        for token in tokens:
            self.forward([token])
        return self

    def verify(self, drafts: Sequence[int], accepted: int) -> str:
        """Returns how the cache went back. The outputs are not kept: those of rejected drafts are no trace."""
        output = self.reference.verify(drafts, accepted, self.cache)
        self.tokens += drafts[:accepted]
        self.outputs = []
        return str(output.rollback)

    def capture(self, stage: str | None = None, outputs: bool = True) -> "CacheRun":
        """Capture the raw bits, whatever policy the settings name: an experiment is not about its own measurement."""
        taken = self.reference.capture(self.cache, stage, None, RAW)
        for name in ("logits", "hidden") if outputs and self.outputs else ():
            pieces = [getattr(output, name) for output in self.outputs]
            if all(piece is not None for piece in pieces):
                rows = self.reference.backend.join_rows(pieces)
                taken.add(name, Part(rows, positions=Positions.starting_at(len(self.tokens) - rows.shape[1])))
        require_cached(taken.tensors)
        self._captures.append(taken)
        self.outputs = []
        return self

    def dump(self) -> Dump:
        """What the captures since the last dump hold."""
        captures, self._captures = self._captures, []
        tensors = [tensor for taken in captures for tensor in taken.tensors]
        return Dump(
            "the reference",
            tensors,
            "invariance",
            {taken.stage: taken.state for taken in captures},
            list(self.tokens),
            self.reference.config,
            dict(self.reference.provenance),
            notes=list(dict.fromkeys(note for taken in captures for note in taken.notes)),
        )
