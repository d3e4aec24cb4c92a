"""The reference with some mistakes in it, held against the engine's tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.estimate import (
    Errors,
    Estimate,
    is_bad,
    loss,
    project,
    ratio,
    row_squares,
    row_weight,
    typical_ratio,
)
from cacheoracle.diagnose.fit import Fit, Score, Trial
from cacheoracle.diagnose.gradients import projections
from cacheoracle.diagnose.noise import Noise, noise_edits
from cacheoracle.diagnose.observations import NOT_FINITE, Observation, layer_ends
from cacheoracle.diagnose.parameters import by_secants
from cacheoracle.diagnose.precision import kind_of
from cacheoracle.diagnose.routing import Routing
from cacheoracle.diagnose.ties import flip_ties, flip_unseen_tie
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.editor import CannotRun, Editor
from cacheoracle.reference.editing.operations import Selection, Site
from cacheoracle.reference.editing.overrides import SourceEdit
from cacheoracle.reference.editing.run import Edit, Recording, Run
from cacheoracle.reference.editing.structure import START, Moment
from cacheoracle.reference.editing.worker import Worker
from cacheoracle.reference.executor import PlanStep
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType

_LARGEST_ERROR = 1e12  # its square, summed over a row, still fits float32
_LEAST_SHARE = 0.1  # of a large error; a mistake that accounts for less is not followed up
_EVIDENCE = 3.0  # the log odds for a mistake each time that it cuts a large squared error by a factor of e
_FLOAT32_EFFECT = 5e-6  # the relative change that computing an operation in another order can make
_SAFE_SHARE = 0.5  # of the error; changed code that accounts for so much is sound enough to run in this process
_UNRELATED = 0.1, 0.85  # the share of the squared error that the best size of the bad tensors leaves
_NEARLY_ALL = 0.995  # of the squared error; what is left may be the larger noise of a change that makes values larger
_SATURATED, _FEW_LAYERS = 0.7, 4  # a relative error, and the layers through which a gradient still follows it


@dataclass(frozen=True, eq=False)
class FitSetup:
    editor: Editor
    observations: list[Observation]
    dtype: DType
    run: Run  # what every run has in common
    approximation: Approximation
    worker: Worker
    transposed: Sequence[Observation]  # the engine stores these states transposed, and they were turned back
    floor: Array | None = None  # by position: a relative error that an unexplained fault adds to the noise


class TensorFit(Fit):
    def __init__(self, setup: FitSetup, mistakes: Sequence[Mistake] = ()) -> None:
        self.setup, self.mistakes, self.observations = setup, tuple(mistakes), setup.observations
        self.editor, self.dtype, self.end = setup.editor, setup.dtype, max(each.moment for each in self.observations)
        self.routing = Routing(list(self.editor.structure.find(Selection)))
        self.baseline = self.editor.run(self._run(self.routing.deciding()))
        self.noise = self._measure_noise()
        self.errors = self._errors(self.baseline, self.observations)
        self._follow_near_ties()
        self.first_bad = next(filter(self._is_bad, self.observations), None)
        self.failed = self.first_bad is not None
        last = (self.first_bad or self.observations[0]).moment
        before = [each.moment for each in self.observations if each.moment[:2] < last[:2]]
        self.since = max(before, default=START)
        self.clean_stage = max((moment.stage for moment in before if moment.stage < last.stage), default=None)
        # Within the noise, the few new rows of later stages add little.
        alike = 2 if self.failed else 1
        self.horizon = max(each.moment for each in self.observations if each.moment[:alike] == last[:alike])

    def trial(self, mistake: Mistake, stop: Moment | None = None, routes: Edit | None = None) -> Trial | None:
        stop, start = min(stop or self.end, self.end), mistake.start(self.editor.structure)
        errors = {each: error for each, error in self.errors.items() if each.moment <= stop}
        try:
            if later := [each for each in errors if each.moment >= start]:
                if isinstance(mistake.override, SourceEdit) and mistake.override not in self.setup.worker.safe:
                    errors |= self._errors_in_worker(mistake, later, start, stop)
                    if self.score(trial := Trial(mistake, loss(errors), errors)).share < _SAFE_SHARE:
                        return trial
                    self.setup.worker.safe.add(mistake.override)
                routes = routes or self.routing.following()
                run = self._run(routes, mistake, resume=self.baseline, start=start, stop=stop)
                errors |= self._errors(self.editor.run(run), later)
        except (CannotRun, LookupError, ValueError):  # a changed config may also give other tensors or shapes
            return None
        return Trial(mistake, loss(errors), errors)

    def estimate(self, trial: Trial, against: Trial | None = None, **options: Any) -> Estimate:
        # An engine that is noisier than the reference projects more by chance. Another fault is no such noise.
        before, most_level = against.errors if against else self.errors, 1 if self.failed else math.inf
        if self.setup.approximation.functions and self._is_float32_rounding(before, trial.errors):
            return Estimate()
        found = project(before, trial.errors, self.noise, most_level, **options)
        is_declared = self.setup.approximation.excuses(trial.mistake, self.editor.structure)
        return found if found.size > self._least_effect and not is_declared else Estimate()

    def score(self, trial: Trial, extrapolate: bool = False) -> Score:
        estimate, parameter = self.estimate(trial), trial.mistake.parameter
        scales = extrapolate and bool(trial.mistake.derived or (parameter and not parameter.bounds))
        if not self.failed or self.first_bad not in trial.errors or not math.isfinite(estimate.error):
            return self._within_noise(estimate, scales)
        before = {each: self.errors[each] for each in trial.errors}
        line = {
            each: error + np.float32(estimate.value) * (trial.errors[each] - error) for each, error in before.items()
        }
        gain = loss(before) - min(trial.loss, loss(line) if scales else math.inf)
        bad = sum(
            row_weight(error) * max(int((row_squares(error) > 4).sum()), 1)
            for error in before.values()
            if is_bad(error)
        )
        return self._beyond_noise(estimate, 1 - math.exp(-max(gain, 0) / bad))

    def screen(self, templates: Sequence[Mistake]) -> dict[tuple[Mistake, int | None], Score]:
        """A gradient does not pass through an edited operation, so only the plain reference is screened.

        Nor does it say anything of an error that many layers have grown to the size of the tensor.
        """
        if self.mistakes or (self.failed and self.horizon.stage):
            return {}
        is_far = self.horizon.depth - self.since.depth > _FEW_LAYERS
        if self.first_bad and is_far and self.relative_errors[self.first_bad] > _SATURATED:
            return {}
        errors = {each: error for each, error in self.errors.items() if each.moment <= self.horizon}
        run = self._run(self.routing.following(), resume=self.baseline, stop=self.horizon)
        try:
            found = projections(self.editor, run, errors, self.noise, templates, with_chance=not self.failed)
        except CannotRun:  # a kernel of the model has no gradient
            return {}
        scores = {}
        for (template, layer), (estimate, share) in found.items():
            estimate = estimate if estimate.size > self._least_effect else Estimate()
            scales = template.parameter is not None and not template.parameter.bounds
            share = min(share, 0.9) if scales or estimate.value > 0 else 0
            score = self._beyond_noise(estimate, share) if self.failed else self._within_noise(estimate, scales)
            scores[template, layer] = score
        return scores

    def stops(self, after: Moment) -> list[Moment]:
        return layer_ends(self.observations, after)

    def refined(self, trial: Trial, stop: Moment) -> Trial:
        plain = {each: self.errors[each] for each in trial.errors}
        return by_secants(trial, plain, partial(self.trial, stop=stop), self.estimate, self.dtype.epsilon)

    def accounts_for(self, trial: Trial) -> bool:
        mistake, estimate = trial.mistake, self.estimate(trial)
        if _is_rounded_constant(mistake, self.dtype) or estimate.value <= 0.5:
            return False
        if self.first_bad is None:
            return estimate.is_whole and estimate.from_absent >= _needed(mistake)
        if mistake.derived:  # among thousands, many remove most of a large error
            worst = max(typical_ratio(error) for each, error in trial.errors.items() if each.moment <= self.horizon)
            return self.score(trial).share > (thresholds.HINT_SHARE if worst < thresholds.CLEAR_DROP else _NEARLY_ALL)
        # The noise and the near ties change with a large mistake, so what is left is judged when it is confirmed.
        is_clean = ratio(trial.errors[self.first_bad]) < thresholds.CONFIRMED_TENSOR
        return is_clean or self.score(trial).share > thresholds.HINT_SHARE

    def log_odds(self, trial: Trial, against: Trial) -> float:
        return self.estimate(trial, against).log_odds

    def holds_up(self, trial: Trial, rivals: Sequence[Trial]) -> bool:
        """The halves are the even and the odd rows. Where only one of them can show it, they are the channels."""
        own = replace(
            trial, errors={each: error for each, error in trial.errors.items() if each.moment <= self.horizon}
        )
        more: list[Errors] = []
        if not self.failed and self.estimate(own).from_absent < thresholds.BEYOND_CHANCE:
            more = list(self._more_samples())  # among hundreds of candidates, one profits from too few noise runs
            if self.estimate(own, more_samples=more).from_absent < _needed(trial.mistake):
                return False
        for axis in (0, 1):
            halves = [self.estimate(own, more_samples=more, part=partial(_half, axis, parity)) for parity in (0, 1)]
            if max(each.error for each in halves) < thresholds.CLEAR_DROP * min(each.error for each in halves):
                break
        if axis and self.routing.sites and self._only_tips_a_router(own):
            return False
        return all(each.from_absent >= thresholds.PROMISING and each.is_whole for each in halves)

    def with_mistakes(self, mistakes: Sequence[Mistake]) -> Self:
        try:
            return type(self)(self.setup, mistakes)
        except (LookupError, ValueError) as error:
            raise CannotRun(f"The changed model gives other tensors or shapes: {error}") from error

    def of_correct_run(self, seed: int) -> Self:
        """Return the fit of a fresh noise run in the engine's place. Its routers choose freely, as an engine's do."""
        rows = self._noisy_rows(thresholds.NOISE_RUNS_OF_FEW_ROWS + seed, Edit((), replace), self.end)
        observations = [replace(each, as_dumped=rows[each]) for each in self.observations]
        return type(self)(replace(self.setup, observations=observations), self.mistakes)

    def leaves_room_for_a_mistake(self) -> bool:
        return max(map(ratio, self.errors.values())) > (1 - thresholds.NEAR_ONE) * math.sqrt(self._least_effect)

    def explains(self, earlier: Self) -> bool:
        """A later fault may remain, if the first bad layer is now clean and its error has clearly dropped."""
        first = min(mistake.start(self.editor.structure) for mistake in self.mistakes)
        untouched = max((ratio(error) for each, error in self.errors.items() if each.moment < first), default=0)
        drop = max(ratio(earlier.errors[each]) / max(ratio(error), 0.5) for each, error in self.errors.items())
        derived = [each for each in self.mistakes if each.derived and each not in earlier.mistakes]
        if derived and drop < thresholds.CLEAR_DROP:
            return False  # near the noise, one of thousands of derived changes fits that is not the fault
        # Tensors that no mistake reaches show how much noisier than the reference this engine is.
        limit = float(np.clip(1.25 * untouched, thresholds.CONFIRMED_TENSOR, thresholds.BAD_TENSOR))
        limit = thresholds.BAD_TENSOR if drop > thresholds.NO_NEAR_MISS else limit
        left = [each for each in self.observations if self._is_bad(each, limit)]
        if left and any(self._may_have_left(each, left, earlier) for each in derived if each.id != kinds.UNKNOWN):
            return False
        return not left or (min(each.moment for each in left) > earlier.horizon and self.clearly_improves(earlier))

    def clearly_improves(self, earlier: Self) -> bool:
        bad = earlier.first_bad
        return bad is not None and ratio(earlier.errors[bad]) >= thresholds.CLEAR_DROP * ratio(self.errors[bad])

    def share_beyond_size(self, trial: Trial) -> float | None:
        """Zeros are nearer to an unrelated tensor than the right one is, wherever the fault lies before it."""
        if not self.is_unrelated:
            return None
        along = size = total = 0.0
        for each in self.bad_tensors:
            effect = self.errors[each] - trial.errors[each]
            error, rest = self.beyond_size(each, self.errors[each]), self.beyond_size(each, effect)
            along, total = along + float(np.vdot(error, rest)), total + float(np.vdot(error, error))
            size += float(np.vdot(rest, rest)) + 1e-4 * float(np.square(effect, dtype=np.float64).sum())
        return along**2 / size / total if size else 0.0

    def beyond_size(self, observation: Observation, error: Array) -> Array:
        """Return an error without each row's part along the reference's own row."""
        plain = (observation.rows(self.baseline.arrays) * self.noise[observation].weights).astype(np.float64)
        return np.asarray(error - plain * ((error * plain).mean(1) / (row_squares(plain) + 1e-30))[:, None])

    @cached_property
    def bad_tensors(self) -> list[Observation]:
        """Those of the first bad layer."""
        return [each for each in self.observations if each.moment <= self.horizon and self._is_bad(each)]

    @cached_property
    def is_unrelated(self) -> bool:
        """Whether much of the error goes if the bad tensors shrink, and yet they are not only scaled."""
        left = sum(ratio(self.beyond_size(each, self.errors[each])) ** 2 for each in self.bad_tensors)
        return (
            _UNRELATED[0]
            < left / (sum(ratio(self.errors[each]) ** 2 for each in self.bad_tensors) or 1)
            < _UNRELATED[1]
        )

    @cached_property
    def is_only_dumped_wrongly(self) -> bool:
        """Whether the first bad tensor is a probe, and the engine itself went on with the right values."""
        probes, kind = self.setup.run.probes, kind_of(self.first_bad.name) if self.first_bad else None
        others = [each for each in self.observations if kind_of(each.name) != kind]
        if not self.first_bad or self.first_bad.name not in probes or not any(map(self._is_bad, others)):
            return False
        run = self._run(
            self.routing.following(), probes={name: probes[name] for name in probes if kind_of(name) != kind}
        )
        errors = self._errors(self.editor.run(run), others)
        return not is_bad(errors[next(filter(self._is_bad, others))])

    def above_floor(self) -> Self | None:
        """Return a fit in which the first fault counts as noise, if a later layer is off by far more."""
        relative, floor = self.relative_errors, np.zeros(max(int(each.positions.max()) for each in self.errors) + 2)
        level, done = 0.0, list[Observation]()
        for stop in self.stops(Moment(0, -1)):
            layer = [each for each in self.observations if each.moment[:2] == stop[:2]]
            if stop > self.horizon and max(relative[each] for each in layer) > thresholds.JUMP * level:
                for each in done:
                    gaps, plain = self.errors[each] / self.noise[each].weights, each.rows(self.baseline.arrays)
                    np.maximum.at(floor, each.positions, np.sqrt(row_squares(gaps) / (row_squares(plain) + 1e-30)))
                raised = type(self)(replace(self.setup, floor=np.maximum(floor, level)), self.mistakes)
                return raised if raised.failed and raised.horizon > self.horizon else None
            level, done = max(level, *(relative[each] for each in layer)), done + layer
        return None

    @cached_property
    def first_bad_position(self) -> int | None:
        """Return the earliest position that is clearly wrong in the first bad layer, if the positions show one."""
        return None if self.first_bad is None else min(self.bad_positions, default=0)

    @cached_property
    def bad_positions(self) -> set[int]:
        """Those that are clearly wrong in the first bad layer, in its tensors that have several rows."""
        alike = [each for each in self.observations if each.moment[:2] == self.horizon[:2] and len(each.native) > 1]
        bad = [each.positions[row_squares(self.errors[each]) > thresholds.BAD_TENSOR**2] for each in alike]
        return {int(position) for rows in bad if rows.size and rows.min() >= 0 for position in rows}

    @cached_property
    def relative_errors(self) -> dict[Observation, float]:
        """The relative L2 error of each tensor."""
        found = {}
        for each, error in self.errors.items():
            arrays = error / self.noise[each].weights, each.rows(self.baseline.arrays)
            gap, size = (float(np.linalg.norm(array.astype(np.float64))) for array in arrays)
            found[each] = gap / size if size else math.inf if gap else 0.0
        return found

    @property
    def hidden_error(self) -> float:
        """The largest relative error that a fault can have in any tensor."""
        noise = self.noise.items()
        return max(one.hidden(self.errors[each], self.relative_errors[each]) for each, one in noise)

    @property
    def noise_runs(self) -> int:
        few = sum(len(each.native) for each in self.observations) < thresholds.FEW_ROWS
        return thresholds.NOISE_RUNS_OF_FEW_ROWS if few else thresholds.NOISE_RUNS

    @property
    def looks_rounded(self) -> bool:
        """Return whether the error has the shape of rounding in this dtype, which leaves no tensor and no row exact."""
        noisy = (error for each, error in self.errors.items() if self.noise[each].size > self.dtype.epsilon / 16)
        return all(np.quantile(row_squares(error), 0.02) > thresholds.LEAST_ROUNDING**2 for error in noisy)

    def _may_have_left(self, change: Mistake, left: Sequence[Observation], earlier: Self) -> bool:
        """Return whether the tensors that are still bad may be so because this derived change is only a near miss.

        A fitted number can stand in for a formula in one layer, and then fails in the next. Any change can give its
        layer's cache and yet another output, so a clean tensor must show that output.
        """
        start, first = change.start(self.editor.structure), min(each.moment for each in left)
        clean = [each for each in self.observations if each.moment <= first and each not in left]
        probes = [each for each in earlier.bad_tensors if each.name in self.setup.run.probes]
        return bool(change.parameter) or not any(each.moment[:2] > start[:2] or each in probes for each in clean)

    def _only_tips_a_router(self, trial: Trial) -> bool:
        """One other decision of a router moves every channel of its row, and any small change may tip it."""
        changed: set[tuple[PlanStep, int]] = set()
        self.trial(trial.mistake, self.horizon, self.routing.following(changed))
        if len(changed) >= thresholds.MANY_CHOICES:
            return False
        held = self.trial(trial.mistake, self.horizon, self.routing.holding({}))
        if not held or self.score(held).share < self.score(trial).share / thresholds.CLEAR_DROP:
            return True
        return self.estimate(trial, more_samples=list(self._more_samples())).from_absent < _needed(trial.mistake)

    def _is_bad(self, observation: Observation, limit: float = thresholds.BAD_TENSOR) -> bool:
        """A large mistake makes the later layers chaotic. Single rows there say nothing of a further fault."""
        if self.mistakes and self.noise[observation].size > thresholds.CHAOTIC:
            return typical_ratio(self.errors[observation]) > thresholds.BAD_TENSOR
        return is_bad(self.errors[observation], limit)

    @property
    def _least_effect(self) -> float:
        """An edited operation is rounded otherwise than the framework does it, and so may the engine. That is none."""
        approximates = self.setup.approximation.is_noisy or self.setup.floor is not None
        is_float32 = self.dtype == FLOAT32 and not approximates
        return thresholds.LEAST_FLOAT32_EFFECT if is_float32 else thresholds.LEAST_EFFECT

    def _is_float32_rounding(self, before: Errors, after: Errors) -> bool:
        """The tensors before an approximate function have none of its noise, so even this small an effect shows."""
        sizes = (ratio(before[each] - error) * self.noise[each].size for each, error in after.items())
        return max(sizes, default=0) < _FLOAT32_EFFECT

    def _within_noise(self, estimate: Estimate, scales: bool) -> Score:
        distance = abs(estimate.from_absent) if scales else estimate.from_absent
        promising = distance >= thresholds.PROMISING and (scales or estimate.value > thresholds.IN_SOME_LAYERS)
        return Score(estimate, distance**2 / 2 if promising and not self.failed else 0)

    def _beyond_noise(self, estimate: Estimate, share: float) -> Score:
        return Score(estimate, -_EVIDENCE * math.log(max(1 - share, 1e-30)) if share > _LEAST_SHARE else 0, share)

    def _run(self, edit: Edit, *more: Mistake, seed: int | None = None, **changes: Any) -> Run:
        run = self.setup.run
        for mistake in (*self.mistakes, *more):
            run = mistake.made_in(run, seed is not None)
        edits = [*run.edits, *self.setup.approximation.edits(self.editor, seed), edit]
        return replace(replace(run, edits=edits, stop=self.end), **changes)

    def _errors(self, recording: Recording, observations: Sequence[Observation]) -> Errors:
        gaps = {each: (each.native - each.rows(recording.arrays)) * self.noise[each].weights for each in observations}
        return {each: np.clip(gap, -_LARGEST_ERROR, _LARGEST_ERROR, out=gap) for each, gap in gaps.items()}

    def _errors_in_worker(self, mistake: Mistake, later: Sequence[Observation], start: Moment, stop: Moment) -> Errors:
        """The worker cannot make this fit's edits, so the change's effect without them is taken from the errors."""
        changed = replace(mistake.made_in(self.without_edits), start=start, stop=stop)
        plain, arrays = self.setup.worker.run(self.without_edits, changed, [each.place for each in later])
        gaps = {
            each: self.errors[each] - (each.rows(arrays) - each.rows(plain)) * self.noise[each].weights
            for each in later
        }
        return {each: np.clip(gap, -_LARGEST_ERROR, _LARGEST_ERROR, out=gap) for each, gap in gaps.items()}

    @cached_property
    def without_edits(self) -> Run:
        """The run as a second process can make it."""
        return replace(self._run(self.routing.following()), edits=(), changes=(), with_inputs=True)

    def _measure_noise(self) -> dict[Observation, Noise]:
        deviations: dict[Site, list[Array]] = {}
        holding = self.routing.holding(deviations)
        runs = [first := self._noisy_rows(0, holding, self.end)]

        def is_gross(each: Observation) -> bool:
            plain = each.rows(self.baseline.arrays).astype(np.float64)
            return bool(
                np.linalg.norm(each.native - plain) > thresholds.GROSS * np.linalg.norm(first[each] - plain) > 0
            )

        gross = next((each.moment for each in self.observations if is_gross(each)), self.end)
        stop = min(gross._replace(depth=gross.depth + _FEW_LAYERS), self.end)
        runs += [first | self._noisy_rows(seed, holding, stop) for seed in range(1, self.noise_runs)]
        self.routing.with_margins(deviations)
        return {
            each: Noise.measure(each, each.rows(self.baseline.arrays), [run[each] for run in runs], self.setup.floor)
            for each in self.observations
        }

    def _more_samples(self) -> Iterator[Errors]:
        for seed in range(thresholds.MORE_NOISE_RUNS):
            noisy = self._noisy_rows(thresholds.NOISE_RUNS_OF_FEW_ROWS + seed, self.routing.holding({}), self.horizon)
            yield {each: (noisy[each] - each.rows(self.baseline.arrays)) * self.noise[each].weights for each in noisy}

    def _noisy_rows(self, seed: int, routes: Edit, stop: Moment) -> dict[Observation, Array]:
        """Run the reference at the engine's precision, and return its tensors as the engine would store them."""
        run = self._run(routes, seed=seed, dtype=self.dtype, stop=stop)
        edits = noise_edits(self.editor.structure, self.observations, self.dtype, seed)
        arrays, noisy = self.editor.run(replace(run, edits=[*run.edits, *edits])).arrays, {}
        for each in (each for each in self.observations if each.moment <= stop):
            rows, plain = each.rows(arrays, stored=True), each.rows(self.baseline.arrays)
            # Where the reference itself overflows at this precision, that is no noise that could excuse an engine.
            noisy[each] = np.where((rows < NOT_FINITE) & (plain < NOT_FINITE), rows, plain)
        return noisy

    def _follow_near_ties(self) -> None:
        def replay(routing: Routing, window: Sequence[Observation], stop: Moment) -> Errors:
            return self._errors(self.editor.run(self._run(routing.deciding(), stop=stop)), window)

        def start_again() -> None:
            self.baseline = self.editor.run(self._run(self.routing.deciding()))
            self.errors = self._errors(self.baseline, self.observations)

        site_moments = self.editor.structure.site_moments
        moments = {(step, site): site_moments[site]._replace(stage=step.stage) for step, site in self.routing.baseline}
        while moments:
            for choice, moment in moments.items():
                if flip_ties(self.routing, choice, moment, self.errors, replay):
                    start_again()
            bad = next(filter(self._is_bad, self.observations), None)
            if not bad or ratio(self.errors[bad]) > thresholds.GROSS:
                return
            # Only a later layer's attention takes one token's choice to another.
            earlier = [choice for choice, at in moments.items() if at < bad.moment and at.depth + 1 < bad.moment.depth]
            if not flip_unseen_tie(self.routing, earlier, bad, self.errors, replay):
                return
            start_again()


def _half(axis: int, parity: int, observation: Observation) -> Array:
    if axis == 0 and observation.axis is not None:
        return np.asarray(observation.positions[:, None] % 2 == parity)
    return np.asarray(np.arange(observation.native.shape[1]) // 2 % 2 == parity)  # RoPE may pair neighbours


def _needed(mistake: Mistake) -> float:
    """Return how many standard errors from 0 its estimate must be, where the engine's error is within the noise."""
    return thresholds.SHOWS_WHEN_FITTED if mistake.parameter or len(mistake.layers) == 1 else thresholds.SHOWS


def _is_rounded_constant(mistake: Mistake, dtype: DType) -> bool:
    parameter = mistake.parameter
    if not parameter or not parameter.correct or parameter.bounds or parameter.name == "base":
        return False
    return abs(float(mistake.value or 0) / parameter.correct - 1) < thresholds.SMALLEST_FACTOR * max(
        dtype.epsilon, 1e-4
    )
