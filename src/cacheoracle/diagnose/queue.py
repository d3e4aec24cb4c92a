"""One round of the search: take the candidates from a queue, the best first, until one accounts for the error."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.budget import IsSpent, after_work
from cacheoracle.diagnose.candidates import Lead, LeadBatch, Near, Scopes, leads
from cacheoracle.diagnose.finalists import Finding, in_other_scopes, likeliest
from cacheoracle.diagnose.fit import Fit, Score, Trial
from cacheoracle.diagnose.parameters import fitted
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.editor import CannotRun

_COST_OF_A_FIT = math.log(8)  # it takes about so many replays
_SHARP = 0.005  # a standard error under which even a small part of a guess would show
_BEHIND_THE_BEST = 4  # a parameter is not fitted if its mistake has this many times less evidence than another
_SOME_LAYERS = 0.3  # a mistake that accounts for this share of the error may account for all in other layers
_LEADING = 0.9  # of the most evidence; a derived change with more is also tried in all layers, and in each alone
_TOUCHES, _RARE = 0.05, 0.05  # if scaling a value accounts for less, its changes with less of those odds are dropped
_WORTH_A_FIT = 0.5  # the share of the error from which a derived change has its constant fitted


class Round:
    def __init__(self, fit: Fit, templates: Sequence[Mistake], scopes: Scopes, is_spent: IsSpent) -> None:
        self.fit, self.templates, self.scopes, self.is_spent = fit, list(templates), scopes, is_spent
        self.screened = {} if is_spent() or not templates else fit.screen(templates)
        self.scores = {template: score for (template, layer), score in self.screened.items() if layer is None}
        self.queue = sorted(leads(fit, templates, self.screened, scopes))
        self.tried: list[tuple[Mistake, Score]] = []  # each replay that accounts for a part of the error
        self.closest: Finding | None = None  # the best of those
        self.near: list[Near] = []
        self.blocks: Collection[str] | None = None  # if given, changes are derived only in these
        self.failure: str | None = None  # why some changes could not be derived
        self._batches: list[LeadBatch] | None = None
        self._finalists: dict[Trial, Mistake] = {}
        self._most_evidence, self._best_screened, self._worst_loss = 0.0, 0.0, math.inf

    def findings(self) -> Iterator[Finding]:
        """Yield the likeliest mistake once its rivals have had their turn. Asked again, it goes on."""
        while self._has_leads():
            while not self._finalists and self._has_leads():
                self._work_on(heapq.heappop(self.queue))
            unfinished = not self._try_rivals()
            if self._finalists and not unfinished and (finding := likeliest(self.fit, self._finalists, self.templates)):
                yield finding
                if self.fit.needs_every_rival:  # a later finalist would have the same rivals
                    return
            # None was confirmed, so the next must fit better than these did.
            self._finalists, self._worst_loss = {}, min([self._worst_loss, *(each.loss for each in self._finalists)])

    @property
    def has_underived(self) -> bool:
        """Whether some batches of derived changes have not had their turn."""
        return bool(self._batches)

    def _has_leads(self) -> bool:
        """Derive the batches whose turn has come, and return whether there is a lead and budget for it."""
        while not self.is_spent():
            best = self.queue[0].prior + self.queue[0].evidence if self.queue else -math.inf
            if self._batches is None and best < math.log(thresholds.PRIOR_DAMAGE):
                batches = (each for each in self.scopes.batches() if self.blocks is None or each.block in self.blocks)
                self._batches = sorted(batches, key=lambda each: -each.prior)
            if not self._batches or self._batches[0].prior < best:
                return bool(self.queue)
            try:
                self.queue = sorted([*self.queue, *self._batches.pop(0).leads(self.is_spent)])
            except CannotRun as error:  # the model may not run once its expressions are watched
                self.failure = str(error)
        return False

    def _try_rivals(self) -> bool:
        """Return whether all were tried that must be.

        A derived finalist always meets the catalogue, which may have a name for it, and its own twins.
        """
        allowance = math.inf if self.fit.needs_every_rival else thresholds.ALLOWANCE
        had_their_turn, waiting = after_work(self.fit.editor, allowance, self.is_spent), []
        while self.queue and self._finalists and not self.is_spent():
            lead, is_derived = heapq.heappop(self.queue), all(each.derived for each in self._finalists.values())
            is_near = not lead.mistake.derived or any(lead.mistake.overlaps(each) for each in self._finalists.values())
            has_time = not had_their_turn() or (is_derived and is_near)
            if has_time and (not lead.unlikely or self._is_sibling(lead.mistake, lead.template)):
                self._work_on(lead)
            else:
                waiting.append(lead)
        finished = not (self.fit.needs_every_rival and (self.queue or self.is_spent()))
        self.queue = sorted(self.queue + waiting)
        return finished

    def _is_sibling(self, mistake: Mistake, template: Mistake) -> bool:
        """Return whether it may say more simply what a finalist says."""
        is_plain = mistake is template and not mistake.changes_weights
        return any(
            (mistake.complexity <= each.complexity or mistake.overlaps(each))
            and (not mistake.sites or mistake.blocks & trial.mistake.blocks)
            if each.derived
            else is_plain and each.id == mistake.id
            for trial, each in self._finalists.items()
        )

    def _work_on(self, lead: Lead) -> None:
        """Replay a candidate. One with something to fit then waits in the queue for that."""
        if lead.unlikely and not (lead.trial or lead.is_screened or lead.is_rescoped) and self._can_wait(lead):
            return None
        if lead.mistake.derived and not lead.trial:
            return self._work_on_derived(lead)
        if lead.trial:
            is_large = self.fit.score(lead.trial, extrapolate=True).share > _SOME_LAYERS
            gives_a_value = any(each.config and each.id == lead.mistake.id for each in self._finalists.values())
            if is_large or gives_a_value or lead.evidence >= self._most_evidence / _BEHIND_THE_BEST:
                self._consider(lead.template, fitted(self.fit, lead.trial, self.fit.horizon))
            return None
        mistake, (trial, score) = lead.mistake, self._replay(lead.mistake)
        if mistake is lead.template:
            self.scores[mistake] = score
        if trial and (late := self._from_first_bad_position(lead, score)):
            heapq.heappush(self.queue, late)
        if trial and score.evidence and (mistake.parameter or mistake.position != lead.template.position):
            self._most_evidence = max(self._most_evidence, score.evidence)
            heapq.heappush(
                self.queue, Lead(lead.template, mistake, lead.prior - _COST_OF_A_FIT, score.evidence, trial=trial)
            )
        elif trial and score.evidence:
            self._consider(lead.template, trial)
        return None

    def _work_on_derived(self, lead: Lead) -> None:
        """There are thousands, and most that touch the fault help a little. So only the leading ones get more work."""
        mistake, trial = lead.mistake, self.fit.trial(lead.mistake, self.fit.horizon)
        score = self.fit.score(trial, extrapolate=True) if trial else Score()
        self.near.append(Near(mistake, score.share, self.fit.share_beyond_size(trial) if trial else None))
        followers = list(lead.followers) if score.share > _TOUCHES else _common_followers(lead)
        is_leading = score.evidence > _LEADING * self._most_evidence
        self._most_evidence = max(self._most_evidence, score.evidence)
        if trial and mistake.parameter and score.share > _WORTH_A_FIT and score.evidence > self._most_evidence / 2:
            heapq.heappush(self.queue, replace(lead, evidence=score.evidence, trial=trial, unlikely=False))
        elif trial and not mistake.parameter and score.evidence:
            self._consider(lead.template, trial)
        if is_leading and not lead.is_rescoped and not self._finalists:
            whole = replace(mistake, sites=lead.template.sites)
            others = (
                each
                for each in (whole, *(mistake.in_layers([layer]) for layer in mistake.layers))
                if each.layers != mistake.layers
            )
            followers += [replace(lead, mistake=each, followers=(), is_rescoped=True) for each in others]
        for each in followers:
            heapq.heappush(self.queue, replace(each, evidence=score.evidence / 2))

    def _can_wait(self, lead: Lead) -> bool:
        """Put a lead back, with lower odds, if the screening scores it far below another."""
        score = self.scopes.screen(lead.mistake)
        self._best_screened = max(self._best_screened, score or 0)
        if score is None or score > self._best_screened / 2:
            return False
        odds = math.log(thresholds.PRIOR_OTHER_VALUE * max(score / (self._best_screened or 1), 0.01))
        later = replace(lead, prior=lead.prior + odds, evidence=0, followers=(), is_screened=True)
        for each in (later, *_common_followers(lead)):
            heapq.heappush(self.queue, each)
        return True

    def _consider(self, template: Mistake, trial: Trial) -> None:
        """Make it a finalist, in each scope in which it accounts for the error."""
        fit, score = self.fit, self.fit.score(trial)
        self._most_evidence = max(self._most_evidence, score.evidence)
        if not template.derived:
            self.tried.append((trial.mistake, score))
        elif template.parameter:
            self.near.append(Near(trial.mistake, score.share, fit.share_beyond_size(trial)))
        is_a_start = fit.failed and score.evidence and not (template.derived and template.derived.is_blunt)
        if is_a_start and (self.closest is None or trial.loss < self.closest.trial.loss):
            self.closest = Finding(template, trial, [], fit)
        is_ahead = score.evidence >= self._most_evidence / 2 and not 0 < score.share < _SOME_LAYERS
        if (is_ahead and not template.derived) or fit.accounts_for(trial):
            better = (each for each in (trial, *in_other_scopes(fit, template, trial)) if each.loss < self._worst_loss)
            self._finalists |= dict.fromkeys(filter(fit.accounts_for, better), template)

    def _from_first_bad_position(self, lead: Lead, score: Score) -> Lead | None:
        """Where the first rows are clean, a mistake that shows in part may be one that only the later tokens have."""
        mistake, position = lead.mistake, self.scopes.position
        has_its_own = mistake.position or (mistake.parameter and mistake.parameter.name in ("position", "prefill"))
        if not position or has_its_own or not mistake.change or abs(score.estimate.from_absent) < 1:
            return None
        evidence = min(abs(score.estimate.from_absent), thresholds.SHOWS) ** 0.5
        late = replace(mistake, position=position)
        return Lead(lead.template, late, math.log(thresholds.PRIOR_OTHER_VALUE), evidence, unlikely=True)

    def _replay(self, mistake: Mistake) -> tuple[Trial | None, Score]:
        """Stop at the first tensors that the mistake reaches, if they already rule it out."""
        fit, start = self.fit, mistake.start(self.fit.editor.structure)
        first = next(iter(fit.stops(start._replace(depth=start.depth + mistake.by_layer))), fit.horizon)
        for stop in sorted({min(first, fit.horizon), fit.horizon}):
            if (trial := fit.trial(mistake, stop)) is None:
                return None, Score()
            score = fit.score(trial, extrapolate=True)
            if stop < fit.horizon and _is_absent(mistake, score):
                return None, score
        return trial, score


def _common_followers(lead: Lead) -> list[Lead]:
    return [each for each in lead.followers if each.prior > lead.prior + math.log(_RARE)]


def _is_absent(mistake: Mistake, score: Score) -> bool:
    """A parameter may also lie nearer to the model's than its guess does."""
    estimate, parameter = score.estimate, mistake.parameter
    if parameter and not parameter.bounds and mistake.value == parameter.guesses[0]:
        return estimate.error < _SHARP and abs(estimate.from_absent) < thresholds.PROMISING
    return estimate.value < thresholds.IN_SOME_LAYERS and estimate.from_present > 2 * thresholds.RULED_OUT
