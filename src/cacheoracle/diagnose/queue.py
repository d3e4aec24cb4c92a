"""One round of the search: take the candidates from a queue, the best first, until one accounts for the error."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.budget import IsSpent, after_work
from cacheoracle.diagnose.candidates import Lead, Scopes, leads
from cacheoracle.diagnose.fit import Fit, Score, Trial
from cacheoracle.diagnose.parameters import fitted
from cacheoracle.mistakes.mistake import Mistake, kinds_of_layers

_COST_OF_A_FIT = math.log(8)  # it takes about so many replays
_BEHIND_THE_BEST = 4  # a parameter is not fitted if its mistake has this many times less evidence than another
_SOME_LAYERS = 0.3  # a mistake that accounts for this share of the error may account for all in other layers


@dataclass(frozen=True, eq=False)
class Finding:
    template: Mistake
    trial: Trial  # to the last tensor
    rivals: list[Trial]  # they fit as well
    fit: Fit  # against which it was found

    @property
    def mistake(self) -> Mistake:
        return self.trial.mistake


class Round:
    def __init__(self, fit: Fit, templates: Sequence[Mistake], scopes: Scopes, is_spent: IsSpent) -> None:
        self.fit, self.templates, self.scopes, self.is_spent = fit, list(templates), scopes, is_spent
        self.screened = {} if is_spent() else fit.screen(templates)
        self.scores = {template: score for (template, layer), score in self.screened.items() if layer is None}
        self.queue = sorted(leads(fit, templates, self.screened, scopes))
        self.tried: list[tuple[Mistake, Score]] = []  # each replay that accounts for a part of the error
        self.closest: Finding | None = None  # the best of those
        self._finalists: dict[Trial, Mistake] = {}
        self._most_evidence, self._worst_loss = 0.0, math.inf

    def findings(self) -> Iterator[Finding]:
        """Yield the likeliest mistake once its rivals have had their turn. Asked again, it goes on."""
        while self.queue and not self.is_spent():
            while self.queue and not self._finalists and not self.is_spent():
                self._work_on(heapq.heappop(self.queue))
            allowance = math.inf if self.fit.needs_every_rival else thresholds.ALLOWANCE
            had_their_turn, waiting = after_work(self.fit.editor, allowance, self.is_spent), []
            while self.queue and not had_their_turn():
                lead = heapq.heappop(self.queue)
                if lead.unlikely and not self._is_sibling(lead):
                    waiting.append(lead)
                else:
                    self._work_on(lead)
            unfinished = self.fit.needs_every_rival and self.queue
            self.queue = sorted(self.queue + waiting)
            if self._finalists and not unfinished and (finding := self._likeliest()):
                yield finding
                if self.fit.needs_every_rival:  # a later finalist would have the same rivals
                    return
            # None was confirmed, so the next must fit better than these did.
            self._finalists, self._worst_loss = {}, min([self._worst_loss, *(each.loss for each in self._finalists)])

    def _is_sibling(self, lead: Lead) -> bool:
        """Return whether it is a plain mistake with a finalist's cause, which may say the same more simply."""
        is_plain = lead.mistake is lead.template and not lead.mistake.changes_weights
        return is_plain and any(each.id == lead.mistake.id for each in self._finalists.values())

    def _work_on(self, lead: Lead) -> None:
        """Replay a candidate, or fit one that has been replayed."""
        fit, mistake, trial = self.fit, lead.mistake, lead.trial
        if trial is None:
            trial, score = self._replay(mistake)
            if mistake is lead.template:
                self.scores[mistake] = score
            if trial and (late := self._from_first_bad_position(lead, score)):
                heapq.heappush(self.queue, late)
            if trial is None or not score.evidence:
                return
            if mistake.parameter or mistake.position != lead.template.position:
                self._most_evidence = max(self._most_evidence, score.evidence)
                heapq.heappush(
                    self.queue,
                    Lead(lead.prior + _COST_OF_A_FIT - score.evidence, lead.template, mistake, lead.prior, trial=trial),
                )
                return
        elif lead.prior + _COST_OF_A_FIT - lead.rank < self._most_evidence / _BEHIND_THE_BEST:
            return
        else:
            trial = fitted(fit, trial, fit.horizon)
        score = fit.score(trial)
        self._most_evidence = max(self._most_evidence, score.evidence)
        self.tried.append((trial.mistake, score))
        if fit.failed and score.evidence and (self.closest is None or trial.loss < self.closest.trial.loss):
            self.closest = Finding(lead.template, trial, [], fit)
        is_ahead = score.evidence >= self._most_evidence / 2 and not 0 < score.share < _SOME_LAYERS
        if is_ahead or fit.accounts_for(trial):
            variants = (trial, *self._in_other_layers(lead.template, trial))
            self._finalists |= {
                each: lead.template for each in variants if each.loss < self._worst_loss and fit.accounts_for(each)
            }

    def _from_first_bad_position(self, lead: Lead, score: Score) -> Lead | None:
        """Where the first rows are clean, a mistake that shows in part may be one that only the later tokens have."""
        mistake, position = lead.mistake, self.scopes.position
        has_its_own = mistake.position or (mistake.parameter and mistake.parameter.name in ("position", "prefill"))
        if not position or has_its_own or not mistake.change or abs(score.estimate.from_absent) < 1:
            return None
        rank = -math.log(thresholds.PRIOR_OTHER_VALUE) - min(abs(score.estimate.from_absent), thresholds.SHOWS) ** 0.5
        return Lead(rank, lead.template, replace(mistake, position=position), rank, unlikely=True)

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

    def _in_other_layers(self, template: Mistake, trial: Trial) -> Iterator[Trial]:
        """Yield the same mistake in all steps, in all layers, in each kind of layer, and in a first layer alone."""
        fit, own = self.fit, trial.mistake
        if (
            (own.steps or own.position)
            and not template.position
            and (everywhere := fit.trial(replace(own, steps=None, position=None), fit.horizon))
        ):
            yield everywhere
        if not template.by_layer or len(template.layers) < 2:
            return
        sets = [layers for layers in kinds_of_layers(fit.editor.structure) if set(layers) & set(own.layers)]
        if own.layers == template.layers and fit.accounts_for(trial):
            sets += [[layer] for layer in template.layers[:2]]
        whole = replace(own, sites=template.sites)
        for layers, mistake in {tuple(each.layers): each for each in (*map(whole.in_layers, sets), whole)}.items():
            if list(layers) != own.layers and (other := fit.trial(mistake, fit.horizon)):
                refit = template.parameter and not template.parameter.bounds and other.loss != trial.loss
                yield fitted(fit, other, fit.horizon) if refit and fit.score(other, True).evidence else other

    def _likeliest(self) -> Finding | None:
        """Run the finalists further, and drop those that fall behind. The simplest of the best wins."""
        fit, later = self.fit, self.fit.stops(self.fit.horizon)
        worst_first = sorted(self._finalists.items(), key=lambda each: -each[0].loss)
        distinct = {
            (template, *trial.mistake.layers, trial.mistake.steps, bool(trial.mistake.position)): (trial, template)
            for trial, template in worst_first
        }
        templates = dict(distinct.values())
        for stop in dict.fromkeys([*later[1:2], *later[-1:]]):
            best = min(templates, key=lambda trial: trial.loss)
            close = (
                each
                for each in templates
                if fit.log_odds(each, best) > -thresholds.FAR_BEHIND or _is_as_good(fit, each, best)
            )
            templates = {further: templates[each] for each in close if (further := fit.trial(each.mistake, stop))}
            if not templates:
                return None
        best = min(templates, key=lambda trial: trial.loss)

        def rank(trial: Trial) -> tuple[float, int]:
            mistake = trial.mistake
            confined = (mistake.layers != templates[trial].layers) * (1 + (len(mistake.layers) == 1) / 2)
            freedoms = bool(mistake.parameter) + confined + bool(mistake.steps) + bool(mistake.position)
            return -round(fit.log_odds(trial, best) - thresholds.SIMPLER * freedoms, 1), self.templates.index(
                templates[trial]
            )

        chosen, *others = sorted(templates, key=rank)
        rivals = [each for each in others if fit.log_odds(each, chosen) > -(thresholds.TOLD_APART**2) / 2]
        template = templates[chosen]
        if later and chosen.mistake.parameter and fit.score(chosen).share > thresholds.HINT_SHARE:
            sharper = fitted(
                fit, chosen, fit.end
            )  # later tensors sharpen the parameter, unless a later fault biases it
            before, after = (fit.trial(each.mistake, fit.horizon) for each in (chosen, sharper))
            chosen = sharper if before and after and fit.log_odds(after, before) > -thresholds.FAR_BEHIND else chosen
        return Finding(template, chosen, rivals, fit)


def _is_as_good(fit: Fit, trial: Trial, best: Trial) -> bool:
    """A parameter that was fitted to the first tensors alone may be off by many of the later ones' standard errors."""
    return trial.mistake.parameter is not None and fit.score(trial).evidence > 0.9 * fit.score(best).evidence > 0


def _is_absent(mistake: Mistake, score: Score) -> bool:
    """A parameter may also lie nearer to the model's than its guess does."""
    estimate, parameter = score.estimate, mistake.parameter
    if parameter and not parameter.bounds and mistake.value == parameter.guesses[0]:
        return estimate.error < 0.005 and abs(estimate.from_absent) < thresholds.PROMISING
    return estimate.value < thresholds.IN_SOME_LAYERS and estimate.from_present > 2 * thresholds.RULED_OUT
