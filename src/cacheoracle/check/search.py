"""Find the mistakes that account for the engine's error, one after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.check import thresholds
from cacheoracle.check.fit import Estimate, Fit, FitSetup, is_bad, loss, ratio
from cacheoracle.check.parameters import Trial, fitted, run_trial, with_best_start
from cacheoracle.check.scan import Lead, Scan
from cacheoracle.mistakes.mistake import Mistake, kinds_of_layers
from cacheoracle.progress import progress

_MOST_MISTAKES = 4
_CLOSER_LOOKS = 6
_MORE_NOISE_RUNS = 24
_BUDGET = 5000  # runs of one layer, in the search for mistakes in single layers
_FAR_BEHIND = 36  # log odds against a mistake, by which it is not worth a run to the last layer
_MOST_STEPS = 20_000  # runs of one layer in all, after which the search widens no further
_PRIOR = 3.0  # the log odds for a mistake with no parameter, and again for one that is not confined to a layer


@dataclass(frozen=True, eq=False)
class Finding:
    template: Mistake
    mistake: Mistake
    estimate: Estimate
    alternatives: list[Mistake]  # they fit as well
    first_seen: str  # the first tensor in which it shows


@dataclass(eq=False)
class Search:
    """Its fields hold what has been found so far, also if `run` is interrupted."""

    setup: FitSetup
    catalogue: Callable[[Fit], list[Mistake]]
    plain: Fit
    fit: Fit = field(init=False)  # with the confirmed mistakes
    findings: list[Finding] = field(default_factory=list)
    scan: Scan | None = None  # the last look at the catalogue, with the confirmed mistakes
    closest: Finding | None = None  # it explains a part of an error that nothing explains in full

    def __post_init__(self) -> None:
        self.fit = self.plain

    @property
    def exhausted(self) -> bool:
        return self.setup.editor.steps_run > _MOST_STEPS

    def run(self) -> None:
        """A mistake that only lowers the error is kept on trial, since a second one may explain the rest."""
        fit, pending, sizes = self.fit, list[Finding](), dict[tuple[str, tuple[int, ...]], float]()
        while len(fit.mistakes) < _MOST_MISTAKES and len(pending) < 2 and not (pending and self.exhausted):
            scan = Scan(fit, self.catalogue(fit), sizes)
            if not pending:
                self.scan = scan
            if (finding := self._best_of(scan)) is None:
                break
            pending.append(replace(finding, mistake=_with_fitted_value(scan, finding.mistake)))
            if len(pending) == 2:
                pending = self._revised(pending)
            fit = Fit(self.setup, [each.mistake for each in (*self.findings, *pending)])
            if self._confirms(fit):
                self.findings, self.fit, pending, self.scan = [*self.findings, *pending], fit, [], None
        self.closest = pending[0] if pending else None

    def _best_of(self, scan: Scan) -> Finding | None:
        """Widen the search until a mistake explains every tensor, or there is nothing left to try."""
        found: list[tuple[float, int, Finding]] = []
        for each, wide, local in self._rounds(scan):
            if finding := self._choose(each, wide, local):
                errors = scan.fit.trial(finding.mistake) or scan.fit.errors
                if all(_typical(error) < thresholds.CONFIRMED_TENSOR for error in errors.values()) and (
                    scan.fit.routing.sites or not any(map(is_bad, errors.values()))
                ):
                    return finding
                found.append((loss(errors, scan.horizon), -len(found), finding))
            if self.exhausted:
                break
        return min(found)[2] if found else None

    def _rounds(self, scan: Scan) -> Iterator[tuple[Scan, list[Lead], list[Lead]]]:
        """Yield ever more leads: those in all layers, and those in one."""
        fit, steps = scan.fit, self.setup.editor.structure.steps
        wide = scan.in_all_layers()
        if fit.first_bad is None:
            # Once the engine has failed, a faint mistake in one layer can wait for the next check.
            yield scan, wide, [] if fit.mistakes else scan.in_single_layers(steps, _BUDGET)
            return
        bad_step = fit.first_bad.moment[0]
        clean_step = max((each.moment[0] for each in fit.observations if each.moment[0] < bad_step), default=0)
        suspects = set(steps[clean_step : bad_step + 1])
        if clean_step == 0:
            yield scan, wide, []
        local = scan.in_single_layers(suspects, _BUDGET)
        yield scan, wide, local
        wide += scan.in_all_layers(far=True)
        local += scan.in_single_layers(suspects, _BUDGET, far=True)
        yield scan, wide, local
        if (start := fit.first_bad_position or 0) > 1 and len(fit.first_bad.native) > 1:
            usable = (
                each
                for each in scan.templates
                if each.change and not (each.parameter and each.parameter.name == "position")
            )
            late = Scan(fit, [each.from_position(start, len(self.setup.editor.tokens)) for each in usable])
            leads = late.in_all_layers() + late.in_all_layers(far=True)
            yield late, leads, []
            yield late, leads, [lead for far in (False, True) for lead in late.in_single_layers(suspects, _BUDGET, far)]
        if others := scan.in_single_layers(set(steps) - suspects, _BUDGET):
            yield scan, wide, local + others

    def _choose(self, scan: Scan, wide: list[Lead], local: list[Lead]) -> Finding | None:
        """Fit the most promising leads in each set of layers, and return the likeliest if the engine shows it."""
        fit, trials = scan.fit, dict[Trial, Mistake]()
        leads, most = [*_strongest(wide), *_strongest(local)], 0.0
        with progress("Fitting the likeliest mistakes", len(leads)) as advance:
            for lead in leads:
                if lead not in scan.fitted:
                    scan.fitted[lead] = [
                        each for each in self._in_each_scope(scan, lead, most) if self._shows(fit, each)
                    ]
                trials |= dict.fromkeys(scan.fitted[lead], lead.template)
                if fit.first_bad is not None:
                    most = max([most, *(_gain(fit, each) for each in scan.fitted[lead])])
                advance(1)
        if trials and scan.horizon < fit.end:
            best = min(trials, key=lambda trial: trial.loss)
            close = [
                each
                for each in trials
                if _gain(fit, each) > 0.9 * _gain(fit, best)
                or fit.estimate(each.errors, best.errors).log_odds > -_FAR_BEHIND
            ]
            distinct = {
                (trials[each], tuple(each.mistake.layers)): each for each in sorted(close, key=lambda each: -each.loss)
            }
            trials = {whole: trials[each] for each in distinct.values() if (whole := self._to_the_end(fit, each))}
        finding = _likeliest(fit, trials, list(scan.templates)) if trials else None
        return finding if finding and self._holds_up(fit, finding) else None

    def _holds_up(self, fit: Fit, finding: Finding) -> bool:
        """A few noise runs may understate the standard error, and among hundreds of mistakes one will profit."""
        if fit.first_bad is not None or finding.estimate.from_absent > thresholds.BEYOND_CHANCE:
            return True
        with progress("Measuring the noise again"):
            errors = fit.trial(finding.mistake) or fit.errors
            return fit.estimate(errors, more_runs=_MORE_NOISE_RUNS).from_absent >= _needed(finding.mistake)

    def _in_each_scope(self, scan: Scan, lead: Lead, most: float) -> Iterator[Trial]:
        """Yield the lead's mistake in its own layers, in all layers, and in each kind of layer.

        `most` is the largest gain so far. A lead that stays far behind it is not followed further.
        """
        if lead.gain < most / (8 if lead.mistake.parameter else 2):
            return
        template, own = lead.template, fitted(scan.fit, lead.mistake, scan.horizon)
        if own is None:
            return
        if own.mistake.positions:
            own = with_best_start(scan.fit, own, scan.horizon)
        yield own
        if not template.by_layer or len(template.layers) < 2 or _gain(scan.fit, own) < 0.8 * most:
            return
        kinds = [
            layers for layers in kinds_of_layers(self.setup.editor.structure) if set(layers) & set(own.mistake.layers)
        ]
        alone = [[layer] for layer in template.layers[:2]] if own.mistake.layers == template.layers else []
        whole = replace(own.mistake, sites=template.sites)
        scopes = {tuple(each.layers): each for each in (*map(whole.in_layers, kinds + alone), whole)}
        refit = run_trial if template.parameter and template.parameter.bounds else fitted
        for layers, mistake in scopes.items():
            if list(layers) != own.mistake.layers and (trial := refit(scan.fit, mistake, scan.horizon)):
                yield trial

    def _to_the_end(self, fit: Fit, trial: Trial) -> Trial | None:
        """Where it explains the later tensors too, they sharpen its parameter. A later fault would only bias it."""
        whole, last = run_trial(fit, trial.mistake), fit.observations[-1]
        if whole is None or not trial.mistake.parameter:
            return whole
        if _typical(whole.errors[last]) > max(_typical(fit.errors[last]) / 4, 2 * thresholds.BAD_TENSOR):
            return whole
        sharper = fitted(fit, trial.mistake)
        return sharper if sharper and max(map(_typical, sharper.errors.values())) < thresholds.BAD_TENSOR else whole

    def _shows(self, fit: Fit, trial: Trial) -> bool:
        mistake = trial.mistake
        parameter, least = mistake.parameter, thresholds.SMALLEST_FACTOR * max(self.setup.dtype.epsilon, 1e-4)
        is_factor = parameter and not parameter.bounds and parameter.name != "base"
        if parameter and is_factor and abs(float(mistake.value or 0) / parameter.correct - 1) < least:
            return False
        if not fit.has_effect(estimate := fit.estimate(trial.errors)):
            return False
        if fit.first_bad is not None:
            return _gain(fit, trial) > 0 and estimate.value > 0.5 and estimate.from_absent > thresholds.PROMISING
        whole = abs(estimate.from_present) < thresholds.RULED_OUT or abs(estimate.value - 1) < 0.2
        return estimate.value > 0.5 and estimate.from_absent >= _needed(mistake) and whole

    def _revised(self, pending: list[Finding]) -> list[Finding]:
        """The first of two mistakes was chosen while the second still hid it, so it is chosen again."""
        scan = Scan(
            fit := Fit(self.setup, [each.mistake for each in (*self.findings, pending[1])]), self.catalogue(fit)
        )
        again = self._best_of(scan)
        return [again, pending[1]] if again else pending[1:]

    def _confirms(self, fit: Fit) -> bool:
        """Return whether the new mistakes leave only noise, in all tensors or at least in the first bad layer."""
        first = min(mistake.first_step(self.setup.editor.structure) for mistake in fit.mistakes)
        untouched = [ratio(error) for each, error in fit.errors.items() if each.moment[0] < first]
        # Tensors that no mistake reaches show how much noisier than the reference this engine is.
        limit = float(np.clip(1.25 * max(untouched, default=0), thresholds.CONFIRMED_TENSOR, thresholds.BAD_TENSOR))
        clean = {each: not is_bad(error, limit) for each, error in fit.errors.items()}
        if all(clean.values()):
            return True
        bad = self.fit.first_bad
        if bad is None:
            return False
        own = [each for each in clean if each.moment[0] <= bad.moment[0]]
        drop = ratio(self.fit.errors[bad]) / max(ratio(fit.errors[bad]), 1e-9)
        return all(clean[each] for each in own) and drop >= thresholds.CLEAR_DROP


def _with_fitted_value(scan: Scan, mistake: Mistake) -> Mistake:
    """Add the value that the engine has for a key that it ignores, where the catalogue can fit that number."""
    fit, stated = scan.fit, mistake.config_value
    twins = [each for each in scan.templates if each.id == mistake.id and type(stated) in (int, float)]
    again = Scan(fit, [each for each in twins if each.parameter and each.parameter.correct == stated])
    if not again.templates or not (leads := again.in_all_layers() + again.in_all_layers(far=True)):
        return mistake
    best = max(leads, key=lambda lead: lead.gain).mistake
    twin, own = fitted(fit, best, scan.horizon), run_trial(fit, mistake, scan.horizon)
    if not (twin and own and best.parameter and _fits_equally(fit, twin, own)):
        return mistake
    value = twin.mistake.value
    return replace(
        mistake, text=f"{mistake.text} ({best.parameter.name} {value:,.7g})", params={best.parameter.name: value}
    )


def _fits_equally(fit: Fit, other: Trial, chosen: Trial) -> bool:
    against = fit.estimate(other.errors, chosen.errors)
    return not fit.has_effect(against) or against.log_odds > -(thresholds.TOLD_APART**2) / 2


def _needed(mistake: Mistake) -> float:
    """Return how many standard errors from 0 its estimate must be, where the engine's error is within the noise."""
    return thresholds.SHOWS_WHEN_FITTED if mistake.parameter or len(mistake.layers) == 1 else thresholds.SHOWS


def _gain(fit: Fit, trial: Trial) -> float:
    return loss({each: fit.errors[each] for each in trial.errors}) - trial.loss


def _strongest(leads: Sequence[Lead]) -> list[Lead]:
    """Return the leads with the largest gains, and the best of each other cause that comes near.

    Those that are as good as the best all get their turn, since only later tensors may tell them apart.
    """
    ranked, chosen = sorted(leads, key=lambda lead: -lead.gain), list[Lead]()
    for lead in ranked:
        if any(each.template is lead.template and each.mistake.layers == lead.mistake.layers for each in chosen):
            continue
        alike = sum(each.mistake.id == lead.mistake.id for each in chosen)
        share = 0.1 if alike < 3 and len(chosen) < _CLOSER_LOOKS else 0.2 if not alike else 0.9
        if lead.gain > share * ranked[0].gain and alike < 2 * _CLOSER_LOOKS and len(chosen) < 4 * _CLOSER_LOOKS:
            chosen.append(lead)
    return chosen


def _likeliest(fit: Fit, templates: dict[Trial, Mistake], order: list[Mistake]) -> Finding:
    best = min(templates, key=lambda trial: trial.loss)

    def odds(trial: Trial) -> float:
        mistake, against = trial.mistake, fit.estimate(trial.errors, best.errors)
        evidence = against.log_odds if fit.has_effect(against) else 0.0
        confined = mistake.layers != templates[trial].layers
        return evidence + _PRIOR * (
            2 - bool(mistake.parameter) - confined - (len(mistake.layers) == 1 and confined) / 2
        )

    scores = {trial: round(odds(trial), 1) for trial in templates}
    ranked = sorted(templates, key=lambda trial: (-scores[trial], order.index(templates[trial])))
    chosen, rivals = ranked[0], list[Mistake]()
    mistake = chosen.mistake
    for other in ranked[1:]:
        same = not fit.has_effect(fit.estimate(other.errors, chosen.errors))
        if same and other.mistake.id == mistake.id and other.mistake.config_key:
            mistake = replace(mistake, config_key=other.mistake.config_key)
        restates = (
            same or (other.mistake.sites == mistake.sites and other.mistake.value is not None)
        ) and _says_the_same(other.mistake, mistake)
        if not restates and _fits_equally(fit, other, chosen):
            rivals.append(other.mistake)
    shown = (each.name for each, error in chosen.errors.items() if np.mean(np.square(fit.errors[each] - error)) > 1e-4)
    return Finding(
        templates[chosen], mistake, fit.estimate(chosen.errors), rivals, next(shown, fit.observations[-1].name)
    )


def _says_the_same(one: Mistake, other: Mistake) -> bool:
    factors = [each.params.get("factor", each.value) for each in (one, other)]
    return one.id == other.id and (None in factors or math.isclose(*factors, rel_tol=0.05))


def _typical(error: np.ndarray) -> float:
    """Return the ratio of the median row. A router's ties, which a trial does not resolve, spoil only a few."""
    return math.sqrt(float(np.median(np.square(error).mean(1)))) / (1 if len(error) > 4 else 2)
