"""The result of `check`: that of `diff`, and what became of each mistake in the catalogue."""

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


@dataclass(frozen=True, repr=False)
class CheckResult(Result):
    used_model: bool = True
    candidates: list[Candidate] = field(default_factory=list)
    errors: list[TensorError] = field(default_factory=list)
    precision: str | None = None  # the dtype at which the noise was measured
    searched: bool = False  # the causes come from the catalogue's search, and not from the two dumps alone

    @property
    def ruled_out(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status == "ruled-out"]

    @property
    def not_ruled_out(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status not in ("ruled-out", "confirmed")]


class CheckInterrupted(KeyboardInterrupt):
    """Ctrl-C came during the search. `result` holds what had been found, and is never a pass."""

    def __init__(self, result: CheckResult) -> None:
        super().__init__()
        self.result = result
