"""Find the mistakes that account for the engine's error, one after another."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Generic, TypeVar

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.budget import SearchBudget
from cacheoracle.diagnose.candidates import Lead, Scopes
from cacheoracle.diagnose.finalists import Finding
from cacheoracle.diagnose.fit import Fit, Score
from cacheoracle.diagnose.queue import Round
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.progress import progress
from cacheoracle.reference.editing.editor import CannotRun

SomeFit = TypeVar("SomeFit", bound=Fit)
_FIRST_PART = 0.8  # of the budget; the rest is kept for two mistakes at once
_LEAST_FIRST_SHARE = 0.2  # of the squared error, for the first of two


@dataclass(eq=False)
class Search(Generic[SomeFit]):
    """Its fields hold what has been found so far, also if `run` is interrupted."""

    plain: SomeFit
    catalogue: Callable[[SomeFit], tuple[Sequence[Mistake], Scopes]]
    budget: SearchBudget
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
            while len(self.findings) < self.most and (confirmed := self._one() or self._two_if_they_run()):
                new, fit = confirmed
                for first, second in combinations([*self.findings, *new], 2):
                    if second in new and _patches(second, first.mistake, fit):
                        self._withdraw(first, second)
                        return self._derive_instead()
                self.findings, self.fit, self.round, self.doubtful = [*self.findings, *new], fit, None, None
        return None

    def _derive_instead(self) -> None:
        """Mistakes that patch each other point to a change of the source that does both."""
        if self.fit.failed and (confirmed := self._one(with_catalogue=False)):
            self.findings, self.fit = [*self.findings, *confirmed[0]], confirmed[1]
            self.round = self.doubtful = None

    def _one(self, with_catalogue: bool = True) -> tuple[list[Finding], SomeFit] | None:
        fit, editor = self.fit, self.fit.editor
        is_spent = self.budget.limit(editor, _FIRST_PART if fit.failed and self.most > 1 else 1)
        if self.findings and not fit.failed:  # the verdict is settled, and a fainter mistake can wait
            is_spent = self.budget.for_a_fainter_mistake(editor, fit.leaves_room_for_a_mistake())
        templates, scopes = self.catalogue(fit)
        self.round = Round(fit, templates if with_catalogue else (), scopes, is_spent)
        self.first_scores = self.first_scores or self.round.scores
        for finding in self.round.findings():
            if not fit.holds_up(finding.trial, finding.rivals):
                self.ambiguous = self.ambiguous or finding
                if not fit.failed and fit.score(finding.trial).estimate.from_absent > thresholds.BEYOND_CHANCE:
                    self.doubtful = self.doubtful or finding  # it is no proof, and too clear for a pass
                continue
            with suppress(CannotRun):  # a change may run in float32 alone
                if (after := self._with(finding)).explains(fit) and (with_catalogue or not after.failed):
                    return [finding], after
                self.doubtful = self.doubtful or finding
        return None

    def _two_if_they_run(self) -> tuple[list[Finding], SomeFit] | None:
        """A near miss was run only as far as the first bad tensor, and changed code may fail after that."""
        with suppress(CannotRun):
            return self._two()
        return None

    def _two(self) -> tuple[list[Finding], SomeFit] | None:
        """Two mistakes in one layer hide each other. The first is chosen again once the second is in place."""
        first = self.doubtful or (self.round and self.round.closest)
        if not first or len(self.findings) + 2 > self.most:
            return None
        beyond_size = self.fit.share_beyond_size(first.trial)
        if 0 < self.fit.score(first.trial).share < _LEAST_FIRST_SHARE or (beyond_size or 1) < _LEAST_FIRST_SHARE / 2:
            return None
        turn = self._beside(first)
        second = next(turn.findings(), None) or turn.closest
        if not second or 0 < turn.fit.score(second.trial).share < thresholds.HINT_SHARE:
            return None
        for again in self._beside(second, first).findings():
            if not again.fit.holds_up(again.trial, again.rivals):
                continue
            with_first = self._with(again)
            trial = with_first.trial(second.mistake)
            if trial and with_first.accounts_for(trial) and with_first.holds_up(trial, []):
                both = self._with(again, second)
                if both.explains(self.fit):
                    return [again, replace(second, trial=trial, fit=with_first)], both
        return None

    def _beside(self, other: Finding, again: Finding | None = None) -> Round:
        """Return a round with that mistake in place. It leaves out what is both confined and far from its guess.

        Changes are derived only in the same blocks, and that of `again` comes first.
        """
        fit = self._with(other)
        turn = Round(fit, *self.catalogue(fit), self.budget.limit(fit.editor, 0.5))
        turn.queue = [lead for lead in turn.queue if not lead.unlikely or lead.mistake.sites == lead.template.sites]
        turn.blocks = {block for _, block in other.mistake.blocks}
        if again and again.mistake.derived:
            turn.queue.insert(0, Lead(again.template, again.mistake, 0, math.inf))
        return turn

    def _withdraw(self, finding: Finding, patch: Finding) -> None:
        """A second mistake that only patches the first is evidence against both, unless it is a proof by itself."""
        if finding in self.findings:
            self.findings = self.findings[: self.findings.index(finding)]
            self.fit, self.round = self._with(), None
        fit, is_plain = self.fit, patch.mistake.id == finding.mistake.id and not patch.mistake.parameter
        alone = fit.trial(patch.mistake) if is_plain else None
        if alone and fit.accounts_for(alone) and fit.holds_up(alone, []) and (after := self._with(patch)).explains(fit):
            self.findings = [*self.findings, replace(patch, trial=alone, fit=fit)]
            self.fit, self.round, self.doubtful = after, None, None
            return
        trial = fit.trial(finding.mistake)
        self.doubtful = replace(finding, trial=trial, fit=self.fit) if trial else finding

    def _with(self, *new: Finding) -> SomeFit:
        mistakes = [each.mistake for each in (*self.findings, *new)]
        return self.plain.with_mistakes(mistakes) if mistakes else self.plain


def _patches(finding: Finding, other: Mistake, both: Fit) -> bool:
    """Return whether it changes the same thing again, or the same module without clearly cutting the error."""
    mistake = finding.mistake
    if mistake.derived and other.derived:
        if mistake.derived.code == other.derived.code and (mistake.derived.is_blunt or other.derived.is_blunt):
            return True
    elif mistake.id == other.id and (mistake.config or other.config or set(mistake.sites) & set(other.sites)):
        return True
    return bool(mistake.blocks & other.blocks) and not both.clearly_improves(finding.fit)
