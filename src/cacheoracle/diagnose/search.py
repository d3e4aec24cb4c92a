"""Find the mistakes that account for the engine's error, one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.budget import Budget, IsSpent, after_work
from cacheoracle.diagnose.candidates import Scopes
from cacheoracle.diagnose.fit import Fit, Score
from cacheoracle.diagnose.queue import Finding, Round
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.progress import progress

SomeFit = TypeVar("SomeFit", bound=Fit)
_FIRST_PART = 0.7  # of the budget; the rest is kept for two mistakes at once
_LEAST_FIRST_SHARE = 0.2  # of the squared error, for the first of two


@dataclass(eq=False)
class Search(Generic[SomeFit]):
    """Its fields hold what has been found so far, also if `run` is interrupted."""

    plain: SomeFit
    catalogue: Callable[[SomeFit], tuple[Sequence[Mistake], Scopes]]
    budget: Budget
    most: int = thresholds.MOST_MISTAKES
    fit: SomeFit = field(init=False)  # with the confirmed mistakes
    findings: list[Finding] = field(default_factory=list)
    round: Round | None = None  # the last one, which was run with the confirmed mistakes
    first_scores: dict[Mistake, Score] = field(default_factory=dict)  # against the plain reference
    doubtful: Finding | None = None  # the engine follows it, and yet it is not confirmed
    ambiguous: Finding | None = None  # it fits, and yet the data do not show it

    def __post_init__(self) -> None:
        self.fit = self.plain

    def run(self) -> None:
        """Confirm a mistake, or two at once, put it in the reference, and look for the next."""
        with progress("Looking for the mistake"):
            while len(self.findings) < self.most and (self._confirm_one() or self._confirm_two()):
                pass

    def _confirm_one(self) -> bool:
        fit, editor = self.fit, self.fit.editor
        is_spent = self.budget.limit(editor, _FIRST_PART if fit.failed and self.most > 1 else 1)
        if self.findings and not fit.failed:  # the verdict is settled, and a fainter mistake can wait
            is_spent = after_work(editor, thresholds.ALLOWANCE, is_spent)
        self.round = self._round(fit, is_spent)
        self.first_scores = self.first_scores or self.round.scores
        for finding in self.round.findings():
            if not fit.holds_up(finding.trial, finding.rivals):
                self.ambiguous = self.ambiguous or finding
            elif self._accepts([finding]):
                return finding in self.findings
            else:
                self.doubtful = self.doubtful or finding
        return False

    def _confirm_two(self) -> bool:
        """Two mistakes in one layer hide each other. The first is chosen again once the second is in place."""
        first = self.doubtful or (self.round and self.round.closest)
        if not first or first.fit is not self.fit or len(self.findings) + 2 > self.most:
            return False
        if self.fit.failed and self.fit.score(first.trial).share < _LEAST_FIRST_SHARE:
            return False
        second = self._beside(first)
        first = second and self._beside(second)
        if not (first and second and first.fit.holds_up(first.trial, first.rivals)):
            return False
        again = self._with([first])
        trial = again.trial(second.mistake)
        return (
            bool(trial and again.holds_up(trial, []))
            and self._accepts([first, Finding(second.template, trial, second.rivals, again)])
            and first in self.findings
        )  # type: ignore[arg-type]

    def _beside(self, other: Finding) -> Finding | None:
        fit = self._with([other])
        turn = self._round(fit, self.budget.limit(fit.editor, 0.5))
        turn.queue = [
            lead
            for lead in turn.queue
            if not lead.unlikely or (lead.mistake.layers == lead.template.layers and not lead.mistake.position)
        ]
        return next(turn.findings(), None) or (
            turn.closest
            if other.fit is self.fit and turn.closest and fit.score(turn.closest.trial).share > thresholds.HINT_SHARE
            else None
        )

    def _accepts(self, new: list[Finding]) -> bool:
        """Take the new mistakes if they leave only noise. One that only patches another is evidence against both."""
        fit = self._with(new)
        if not fit.explains(self.fit):
            return False
        for at, earlier in enumerate([*self.findings, *new[:-1]]):
            if _patches(new[-1], earlier.mistake, fit) or (
                new[1:] and earlier is not new[0] and _patches(new[0], earlier.mistake, fit)
            ):
                if at < len(self.findings):
                    self.findings, self.fit, self.round = self.findings[:at], earlier.fit, None  # type: ignore[assignment]
                self.doubtful, self.most = earlier, 0
                return True
        self.findings, self.fit, self.round, self.doubtful = [*self.findings, *new], fit, None, None
        return True

    def _with(self, new: Sequence[Finding]) -> SomeFit:
        return self.plain.with_mistakes([each.mistake for each in (*self.findings, *new)])

    def _round(self, fit: SomeFit, is_spent: IsSpent) -> Round:
        return Round(fit, *self.catalogue(fit), is_spent)


def _patches(finding: Finding, other: Mistake, both: Fit) -> bool:
    """Return whether it changes the same thing again, or the same module without clearly cutting the error."""
    mistake = finding.mistake
    if mistake.id == other.id and (mistake.config or other.config or set(mistake.sites) & set(other.sites)):
        return True
    blocks = [{(site.layer, site.path.partition(".")[0]) for site in each.sites} for each in (mistake, other)]
    return bool(blocks[0] & blocks[1]) and not both.clearly_improves(finding.fit)
