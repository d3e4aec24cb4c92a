"""The result of `check`: that of `diff`, with the evidence for each cause, the suspects and the coverage."""

from dataclasses import dataclass, field
from typing import Literal

from cacheoracle.judge.result import Result

Status = Literal["confirmed", "ruled-out", "too-faint", "no-effect", "untested"]


@dataclass(frozen=True)
class Candidate:
    id: str
    mistake: str  # completes "The engine ..."
    status: Status
    estimate: float | None = None  # 1 if the engine makes the mistake, and 0 if not
    standard_error: float | None = None
    advice: str | None = None  # how to test it, if it was not ruled out


@dataclass(frozen=True)
class TensorError:
    """The relative L2 errors of one tensor against the float32 reference."""

    tensor: str
    plain: float
    explained: float | None  # with the confirmed mistakes in the reference
    noise: float
    stage: str


@dataclass(frozen=True)
class Suspect:
    """A place that can have caused the error. What is not known is None."""

    module: str | None
    layers: list[int]
    position: int | None = None
    part: dict[str, list[int]] | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None
    share: float | None = None  # of the squared error that a change there accounts for

    @property
    def block(self) -> str:
        """The child of its layers in which it lies, such as the attention, or "" for their own code."""
        return (self.module or "").partition(".")[0]


@dataclass(frozen=True)
class Coverage:
    layers: list[int]  # those whose attention and MLP the dump shows
    depth: int  # how many the model has
    positions: int
    stages: list[str]
    not_reached: list[str]  # by this input
    not_recognised: list[str]  # in the model, so that no mistake was tried there
    bound: float | None = None  # the relative error that a fault could still have; None if there is a gap


@dataclass(frozen=True)
class Distance:
    """How far some rows of logits are from the reference's. A figure is None where it is not finite."""

    kl_divergence: float | None  # KL(reference || these) in nats, as a mean over the rows
    top1_agreement: float
    relative_error: float | None


@dataclass(frozen=True)
class Divergence:
    rows: int
    against: str  # the dtype of the reference's run
    precision: str  # the dtype of the correct engine
    engine: Distance
    correct: Distance
    format: Distance | None = None  # what the weights' format costs, against the original weights
    includes_format: bool = False  # its rounding could not be replayed, so the two engines' figures hold that cost too


@dataclass(frozen=True)
class Rival:
    id: str
    mistake: str


@dataclass(frozen=True)
class MistakeEvidence:
    layers: list[int]
    module: str | None
    config_keys: list[str]
    alternatives: list[Rival]  # they fit equally
    tell_apart: str | None
    diff: list[str] = field(default_factory=list, kw_only=True)  # of a change of the source: its place, then its lines


@dataclass(frozen=True)
class TensorEvidence(MistakeEvidence):
    error_without: float
    noise: float
    estimate: float
    standard_error: float


@dataclass(frozen=True)
class TokenEvidence(MistakeEvidence):
    generated: int
    refused_without: int
    refused_with: int


@dataclass(frozen=True)
class Whereabouts:
    """What is known of a fault that nothing names."""

    first_bad: str
    last_clean: str | None
    between: list[str]  # the modules that can have caused it
    hints: list[str]
    lines: list[Suspect] = field(default_factory=list)  # at which a change comes closest
    replay: str = "No replay accounts for the error."


Evidence = MistakeEvidence | Whereabouts


@dataclass(frozen=True, repr=False)
class CheckResult(Result):
    used_model: bool = True
    candidates: list[Candidate] = field(default_factory=list)
    errors: list[TensorError] = field(default_factory=list)
    precision: str | None = None  # the dtype at which the noise was measured
    searched: bool = False  # the causes come from the model, and not from the two dumps alone
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by the id of its cause
    suspects: list[Suspect] = field(default_factory=list)
    coverage: Coverage | None = None
    warnings: list[str] = field(default_factory=list)
    logits: Divergence | None = None

    @property
    def ruled_out(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status == "ruled-out"]

    @property
    def not_ruled_out(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status not in ("ruled-out", "confirmed")]


class CheckInterrupted(KeyboardInterrupt):
    """Ctrl-C came after the comparison. `result` holds what had been found, and is never a pass."""

    def __init__(self, result: CheckResult) -> None:
        super().__init__()
        self.result = result
