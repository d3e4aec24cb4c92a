"""The result of an audit."""

from dataclasses import dataclass, field
from typing import Any

from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.judge.result import EXIT_STATUS, Verdict
from cacheoracle.tensors.sources import Shape
from cacheoracle.weights.checkpoint import Checkpoint
from cacheoracle.weights.pairs import WeightPair


@dataclass(frozen=True)
class ConversionFault:
    cause: str
    proof: Proof
    subject: str  # a tensor's name in the converted checkpoint, or a key of the original's settings
    text: str  # the rest of a sentence that begins with the subject
    params: dict[str, Any] = field(default_factory=dict)
    error: float | None = None  # the relative error as it is stored
    residual: float | None = None  # the same, with the fault replayed


@dataclass(frozen=True)
class DifferingWeight:
    index: tuple[int, ...]
    a: str  # the bits of the converted weight, as decoded
    b: str  # the bits that it should have


@dataclass(frozen=True)
class AuditedWeight:
    pair: WeightPair
    fits: bool  # it is as close as its format allows
    shape: Shape  # the one that it should have
    differing: int
    error: float | None = None  # None where it is missing, or has another shape
    limit: float | None = None
    first: DifferingWeight | None = None
    hashes: tuple[str, str] | None = None  # of the decoded weights, and of the expected ones

    @property
    def format(self) -> str | None:
        return self.pair.converted.format.name if self.pair.converted else None


@dataclass(frozen=True)
class WeightAudit:
    verdict: Verdict
    converted: Checkpoint
    original: Checkpoint
    tensors: list[AuditedWeight]
    faults: list[ConversionFault]  # empty for an honest conversion, whatever the tolerance
    causes: list[Cause]  # the faults, each id once; or else the rounding
    settings: list[str]  # the keys that were compared
    accepts_noise: bool
    warnings: list[str]
    notes: list[str]

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed

    @property
    def compared(self) -> int:
        return sum(each.pair.converted is not None for each in self.tensors)

    @property
    def differing(self) -> int:
        return sum(each.differing for each in self.tensors)
