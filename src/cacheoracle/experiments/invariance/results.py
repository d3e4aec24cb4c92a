"""What the experiments found. Finishing and passing are recorded apart."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cacheoracle.judge.result import Criteria, Result
from cacheoracle.text import counted

Status = Literal["passed", "failed", "incomplete", "not-applicable"]
_VERBS = {  # for one experiment, and for several
    "failed": ("failed", "failed"),
    "rounding": ("differs by rounding alone", "differ by rounding alone"),
    "incomplete": ("could not run", "could not run"),
    "not-applicable": ("does not apply", "do not apply"),
}


class NotApplicableError(Exception):
    """The runtime lacks what the experiment asks about. The message says what."""


@dataclass(frozen=True)
class Check:
    """A check is one comparison, or one fact such as that the outputs are finite."""

    name: str
    passed: bool | None  # None: not judged, and `detail` says why
    detail: str = ""
    sides: tuple[str, str] | None = None  # the runs that stand as the native and as the oracle
    compared: int = 0  # tensors
    result: Result | None = None  # kept only where bits differ, because it holds both runs' arrays
    rounding: bool = False  # it failed by rounding noise alone


@dataclass(frozen=True)
class Factor:
    """A factor says whether one property of a batch, changed alone, changes a request's result."""

    name: str
    change: str
    moves: bool | None  # None: it could not be tried, or not apart from another factor
    result: Result | None = None


@dataclass
class Experiment:
    """An experiment adds to this as it goes, so that a crash loses nothing that was already found."""

    name: str
    question: str
    checks: list[Check] = field(default_factory=list)
    factors: list[Factor] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # JSON: what was run
    notes: list[str] = field(default_factory=list)
    applicable: bool = True
    completed: bool = False
    reason: str = ""  # why it was not completed

    @property
    def failures(self) -> list[Check]:
        """Return the checks that failed. Those that failed by rounding alone come last."""
        return sorted((check for check in self.checks if check.passed is False), key=lambda check: check.rounding)

    @property
    def rounding_only(self) -> bool:
        return bool(self.failures) and self.completed and all(check.rounding for check in self.failures)

    @property
    def passed(self) -> bool:
        return self.completed and not self.failures and any(check.passed and check.compared for check in self.checks)

    @property
    def bitwise(self) -> bool | None:
        """Return whether every comparison found equal bits, whatever a tolerance accepts. None if there was none."""
        comparisons = [check for check in self.checks if check.compared]
        return all(check.result is None for check in comparisons) if comparisons else None

    @property
    def status(self) -> Status:
        if self.failures:
            return "failed"
        if not self.applicable:
            return "not-applicable"
        return "passed" if self.passed else "incomplete"

    @property
    def blamed(self) -> list[str]:
        return [factor.name for factor in self.factors if factor.moves]

    @property
    def decisive(self) -> Check | None:
        """Return the first check that failed, or else the first that only a tolerance passed."""
        return next(iter(self.failures or [check for check in self.checks if check.result is not None]), None)


@dataclass(frozen=True)
class Invariance:
    experiments: list[Experiment]
    named: bool  # they were asked for by name, so one that does not apply is not excused
    criteria: Criteria = field(default_factory=Criteria)
    provenance: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def completed(self) -> bool:
        return bool(self._due) and all(each.completed for each in self._due)

    @property
    def passed(self) -> bool:
        return bool(self._due) and all(each.passed for each in self._due)

    @property
    def verdict(self) -> str:
        if self.passed:
            return "identical" if all(each.bitwise for each in self._due) else "within-tolerance"
        return "different" if any(each.failures for each in self.experiments) else "error"

    @property
    def exit_status(self) -> int:
        return 0 if self.passed else 1 if self.verdict == "different" else 2

    @property
    def summary(self) -> str:
        names: dict[str, list[str]] = {kind: [] for kind in (*_VERBS, "passed")}
        for each in self.experiments:
            names["rounding" if each.rounding_only else each.status].append(each.name)
        parts = [f"{', '.join(names[k])} {verbs[len(names[k]) > 1]}" for k, verbs in _VERBS.items() if names[k]]
        return "; ".join([*parts, f"{len(names['passed'])} of {counted(len(self.experiments), 'experiment')} passed"])

    @property
    def rounding_only(self) -> bool:
        """Return whether rounding alone keeps the run from a pass."""
        return not self.passed and bool(self._due) and all(each.passed or each.rounding_only for each in self._due)

    @property
    def _due(self) -> list[Experiment]:
        return [each for each in self.experiments if each.applicable or self.named]

    def __bool__(self) -> bool:
        return self.passed
