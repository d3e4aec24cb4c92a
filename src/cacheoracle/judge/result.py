"""A Result holds all that is known of two dumps. Every report is a view of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.compare.comparison import Comparison, Tolerance
from cacheoracle.compare.context import StateComparison, TokenDifference
from cacheoracle.judge.health import Concern
from cacheoracle.tensors.dump import Dump, Tensor

Verdict = Literal["identical", "within-tolerance", "different", "measurement"]
MAX_HIDDEN = 0.2
EXIT_STATUS = {"identical": 0, "within-tolerance": 0, "different": 1, "error": 2, "measurement": 3}


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict of a whole, given those of its parts. A pass never hides a part that is no pass."""
    worst_first: tuple[Verdict, ...] = ("different", "measurement", "within-tolerance", "identical")
    return min(verdicts, key=worst_first.index, default="identical")


@dataclass(frozen=True)
class Criteria:
    complete: bool = False  # every tensor of the oracle must be there
    tolerance: Tolerance | None = None
    accept_noise: bool = False
    native_deep: frozenset[str] = frozenset()  # groups that the engine copies with `x + zeros`
    floor: Dump | None = None  # the reference in float32, for a measured noise floor
    explain: bool = True
    shared_only: bool = False  # a native that is a run of the reference may hold more than the oracle
    max_hidden: float = MAX_HIDDEN  # the largest defect that a pass as noise may hide, as a share of a tensor


@dataclass(frozen=True)
class Outcome:
    """An outcome is one pair's verdict, with the comparison that decided it."""

    comparison: Comparison  # of the bits before any snapshot, unless only the stored ones differ
    verdict: Verdict
    stored: Comparison  # of the bits as they are in the files


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    native: Dump
    oracle: Dump
    criteria: Criteria
    outcomes: list[Outcome]  # in order of computation
    missing: list[Tensor]  # only in the oracle
    tokens: TokenDifference | None
    state: StateComparison
    provenance: dict[str, tuple[Any, Any]]
    explanation: Explanation
    concerns: list[Concern]
    notes: list[str] = field(default_factory=list)
    used_model: bool = False  # mistakes were tried in the reference, as `check` does

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def compared(self) -> int:
        return len(self.outcomes)

    @property
    def unequal(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict != "identical"]

    @property
    def differing(self) -> int:
        """Count the differing elements. A tensor that is known to differ only by its hash counts as one."""
        counts = (outcome.comparison.differing for outcome in self.outcomes)
        return sum(1 if count is None else count for count in counts)

    @property
    def first(self) -> Comparison | None:
        """Return the first tensor that differs. A real difference goes before one that a snapshot made."""
        unequal = self.unequal
        real = (outcome for outcome in unequal if outcome.verdict != "measurement")
        return next(real, unequal[0]).comparison if unequal else None

    @property
    def causes(self) -> list[Cause]:
        return self.explanation.causes

    def __bool__(self) -> bool:
        """Only a pass is true, so that `assert diff(a, b)` cannot pass by accident."""
        return self.passed

    def __repr__(self) -> str:
        return f"<Result {self.verdict}: {self.differing} elements differ in {self.compared} tensors compared>"
