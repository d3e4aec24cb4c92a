"""Take one cache along a path that the caller chooses, for comparison with another path."""

from collections.abc import Sequence
from typing import Any

from cacheoracle.pin.policies import RAW
from cacheoracle.reference.capture import Capture, require_cached
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.logical import Part
from cacheoracle.reference.session import Output, Reference
from cacheoracle.tensors.dump import Dump
from cacheoracle.tensors.positions import Positions


class CacheRun:
    """`tokens` are those in the cache. `outputs` are the rows computed since the last capture."""

    def __init__(self, reference: Reference, cache: list[Any] | None = None, tokens: Sequence[int] = ()) -> None:
        self.reference = reference
        self.cache = reference.make_cache() if cache is None else cache
        self.tokens = list(tokens)
        self.outputs: list[Output] = []
        self._captures: list[Capture] = []

    def prefill(self, tokens: Sequence[int], step: int | Sequence[int] | None = None) -> "CacheRun":
        """Prefill these tokens, and keep only the last row of the output."""
        steps = step if isinstance(step, Sequence) else self.reference.steps(tokens, step)
        self.outputs = Executor(self.reference, self.cache).prefill(tokens, steps)
        self.tokens += tokens
        return self

    def forward(self, tokens: Sequence[int]) -> "CacheRun":
        self.outputs.append(self.reference.forward(tokens, self.cache, len(tokens)))
        self.tokens += tokens
        return self

    def decode(self, tokens: Sequence[int]) -> "CacheRun":
        for token in tokens:
            self.forward([token])
        return self

    def verify(self, drafts: Sequence[int], accepted: int) -> str:
        """Verify the drafts, and return how the cache went back. The outputs include rejected rows, so they go."""
        _, rollback = Executor(self.reference, self.cache).verify(drafts, accepted)
        self.tokens += drafts[:accepted]
        self.outputs = []
        return rollback

    def capture(self, stage: str | None = None, outputs: bool = True) -> "CacheRun":
        """Capture the raw bits, whatever policy the settings name, so that no snapshot affects the experiment."""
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
        """Return all that was captured since the last dump."""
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
