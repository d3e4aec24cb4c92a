"""The reference with some mistakes in it, held against the engine's tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cacheoracle.check import thresholds
from cacheoracle.check.effects import Effects
from cacheoracle.check.noise import Noise, noise_edits
from cacheoracle.check.observations import Observation
from cacheoracle.check.routing import Routing
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.adapter import Change
from cacheoracle.reference.editing.editor import CannotRun, Editor
from cacheoracle.reference.editing.forward import Edit, Recording, Run
from cacheoracle.reference.editing.operations import Selection, Site
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType

Errors = dict[Observation, Array]  # the engine minus a run of the reference, in units of the noise
_LARGEST_ERROR = 1e12  # its square, summed over a row, still fits float32


@dataclass(frozen=True)
class Estimate:
    """How much of a mistake's effect the engine shows: 1 if it makes the mistake, and 0 if not."""

    value: float = 0.0
    error: float = math.inf  # the standard error; infinite for a mistake that changes none of the tensors
    size: float = 0.0  # the mean square of the effect in the tensor where it is largest, in units of the noise

    @property
    def from_absent(self) -> float:
        return self.value / self.error

    @property
    def from_present(self) -> float:
        return (1 - self.value) / self.error

    @property
    def log_odds(self) -> float:
        return (self.from_absent**2 - self.from_present**2) / 2


@dataclass(frozen=True, eq=False)
class FitSetup:
    editor: Editor
    observations: list[Observation]
    dtype: DType  # in which the engine computes
    run: Run  # what every run has in common
    noise_runs: int
    effects: Effects | None = None  # the trials of an earlier check


class Fit:
    def __init__(self, setup: FitSetup, mistakes: Sequence[Mistake] = ()) -> None:
        self.setup, self.mistakes, self.observations = setup, tuple(mistakes), setup.observations
        self.end: Moment = self.observations[-1].moment
        self.routing = Routing(list(setup.editor.structure.find(Selection)))
        self.baseline = self._run([self.routing.deciding()])
        self.noise = self._measure_noise()
        self.errors = self._errors(self.baseline, self.observations)
        if self.routing.sites:
            self._resolve_ties()

    def trial(self, mistake: Mistake, stop: Moment | None = None) -> Errors | None:
        """Return the errors with one more mistake, as far as `stop`. Return None if the model cannot run so."""
        stop, start = min(stop or self.end, self.end), mistake.first_step(self.setup.editor.structure)
        changes = [mistake.config] if mistake.config else []
        try:
            run = partial(self._run, [*mistake.edits(), self.routing.following()], changes, start, stop)
            recording = self.setup.effects.recording(self, mistake, stop, run) if self.setup.effects else run()
            later = [each for each in self.observations if each.moment[0] >= start and each.moment <= stop]
            earlier = {each: error for each, error in self.errors.items() if each.moment[0] < start}
            return earlier | self._errors(recording, later)
        except (CannotRun, LookupError, ValueError):  # a changed config may also give other tensors or shapes
            return None

    def estimate(self, errors: Errors, instead_of: Errors | None = None, more_runs: int = 0) -> Estimate:
        """Project the engine's error on the effect of a trial, which is how it differs from `instead_of`.

        Rounding errors are not independent, so the standard error is the largest of four: from the spread over
        elements, over positions and over channels, and from what the runs of a correct reference project on it.
        `more_runs` makes that many such runs afresh.
        """
        before = instead_of or self.errors
        parts = [
            (each, before[each], before[each] - errors[each]) for each in errors if before[each] is not errors[each]
        ]
        parts = [
            (each, error.astype(np.float64), effect.astype(np.float64)) for each, error, effect in parts if effect.any()
        ]
        squares = [float(np.vdot(effect, effect)) for _, _, effect in parts]
        if not (total := sum(squares)):
            return Estimate()
        value = sum(float(np.vdot(error, effect)) for _, error, effect in parts) / total
        by_position, by_channel, by_element = np.zeros(self.observations[0].tokens + 1), 0.0, 0.0
        by_run, left, count = np.zeros(self.setup.noise_runs), 0.0, 0
        for each, error, effect in parts:
            rest = error - value * effect
            products = rest * effect
            by_position += np.bincount(each.positions + 1, products.sum(1), len(by_position))
            by_channel += float(np.square(products.sum(0)).sum())
            by_element += float(np.vdot(products, products))
            by_run += self.noise[each].samples.reshape(len(by_run), -1) @ effect.ravel().astype(np.float32)
            left, count = left + float(np.vdot(rest, rest)), count + rest.size
        # The noise of a few rows may lie almost wholly along the effect. Then little is left of any run's error.
        along = float(np.mean(by_run**2)) / total / (sum(self.noise[each].squares for each, _, _ in parts) or 1)
        level = left / count / max(1 - along, 1e-4)
        for seed in range(len(by_run), len(by_run) + more_runs):
            noisy = self._noisy_rows(seed, {})
            gaps = ((noisy[each] - each.rows(self.baseline.arrays)) * self.noise[each].weights for each, _, _ in parts)
            by_run = np.append(by_run, sum(np.vdot(gap, part[2]) for gap, part in zip(gaps, parts, strict=True)))
        # An engine that is noisier than the reference projects more by chance. Another fault is no such noise.
        chance = float(np.mean(by_run**2)) * (min(level, 1) if self.first_bad else level)
        variance = max(float(np.square(by_position[1:]).sum()), by_channel, by_element, chance, 1e-6 * total)
        size = max(square / effect.size for square, (_, _, effect) in zip(squares, parts, strict=True))
        return Estimate(value, math.sqrt(variance) / total, size)

    def has_effect(self, estimate: Estimate) -> bool:
        """NumPy rounds an edited operation otherwise than the framework does, and so may the engine. That is none."""
        return estimate.size > (
            thresholds.LEAST_FLOAT32_EFFECT if self.setup.dtype == FLOAT32 else thresholds.LEAST_EFFECT
        )

    @cached_property
    def first_bad(self) -> Observation | None:
        return next((each for each, error in self.errors.items() if is_bad(error)), None)

    @cached_property
    def first_bad_position(self) -> int | None:
        """Return the earliest position that is clearly wrong in the first bad layer, if the positions show one."""
        if self.first_bad is None:
            return None
        alike = [each for each in self.observations if each.moment[0] == self.first_bad.moment[0]]
        bad = [each.positions[_row_squares(self.errors[each]) > thresholds.BAD_TENSOR**2] for each in alike]
        return int(min((rows.min() for rows in bad if rows.size and rows.min() >= 0), default=0))

    def relative_errors(self) -> dict[str, float]:
        """Return the relative L2 error of each tensor."""
        sizes = {each: np.linalg.norm(each.rows(self.baseline.arrays).astype(np.float64)) for each in self.errors}
        gaps = {
            each: np.linalg.norm((error / self.noise[each].weights).astype(np.float64))
            for each, error in self.errors.items()
        }
        return {
            each.name: float(gaps[each] / sizes[each]) if sizes[each] else math.inf if gaps[each] else 0.0
            for each in gaps
        }

    def _run(
        self,
        edits: Sequence[Edit],
        changes: Sequence[Change] = (),
        start: int = 0,
        stop: Moment | None = None,
        noisy: bool = False,
    ) -> Recording:
        run = replace(
            self.setup.run,
            edits=[*(edit for mistake in self.mistakes for edit in mistake.edits(noisy)), *edits],
            changes=[*(mistake.config for mistake in self.mistakes if mistake.config), *changes],
            resume=self.baseline if start else None,
            start=start,
            stop=stop or self.end,
            dtype=self.setup.dtype if noisy else self.setup.run.dtype,
        )
        return self.setup.editor.run(run)

    def _errors(self, recording: Recording, observations: Sequence[Observation]) -> Errors:
        gaps = {each: (each.native - each.rows(recording.arrays)) * self.noise[each].weights for each in observations}
        return {each: np.clip(gap, -_LARGEST_ERROR, _LARGEST_ERROR, out=gap) for each, gap in gaps.items()}

    def _measure_noise(self) -> dict[Observation, Noise]:
        deviations: dict[Site, list[Array]] = {}
        runs = [self._noisy_rows(seed, deviations) for seed in range(self.setup.noise_runs)]
        self.routing.with_margins(deviations)
        return {
            each: Noise.measure(each, each.rows(self.baseline.arrays), [run[each] for run in runs])
            for each in self.observations
        }

    def _noisy_rows(self, seed: int, deviations: dict[Site, list[Array]]) -> dict[Observation, Array]:
        """Run the reference at the engine's precision, and return its tensors as the engine would store them."""
        edits = noise_edits(self.setup.editor.structure, self.observations, self.setup.dtype, seed)
        arrays, noisy = self._run([*edits, self.routing.holding(deviations)], noisy=True).arrays, {}
        for each in self.observations:
            rows, plain = each.rows({each.name: each.stored(arrays[each.name])}), each.rows(self.baseline.arrays)
            # Where the reference itself overflows at this precision, that is no noise that could excuse an engine.
            noisy[each] = np.where((rows < 1e9) & (plain < 1e9), rows, plain)
        return noisy

    def _resolve_ties(self) -> None:
        """Flip the near ties of each router in turn, and keep the flips that bring their own token closer."""
        structure = self.setup.editor.structure
        for site in self.routing.sites:
            step = structure.site_moments[site]
            later = [each for each in self.observations if each.moment > step and each.axis is not None]
            window = [each for each in later if each.moment[0] <= later[0].moment[0] + (later[0].moment[0] == step[0])]
            window = window or [each for each in self.observations if each.moment > step][:4]
            if not window or site not in self.routing.baseline:
                continue
            before, tokens = _by_position(self.errors, window), window[0].tokens
            position_of = np.arange(len(self.routing.baseline[site].x)) * tokens // len(self.routing.baseline[site].x)
            rows = [row for row in self.routing.near_ties(site) if before[position_of[row]] > 2]
            if not rows:
                continue
            flipped = self.routing.with_flips((site, row) for row in rows)
            after = _by_position(self._errors(self._run([flipped.deciding()], stop=window[-1].moment), window), window)
            if kept := [row for row in rows if after[position_of[row]] < 0.7 * before[position_of[row]]]:
                self.routing = self.routing.with_flips((site, row) for row in kept)
                self.baseline = self._run([self.routing.deciding()])
                self.errors = self._errors(self.baseline, self.observations)


def loss(errors: Mapping[Observation, Array], stop: Moment | None = None) -> float:
    """Return how badly the errors fit the noise. Rows count by their logarithm, so a few wrong ones do not rule."""
    chosen = (error for each, error in errors.items() if stop is None or each.moment <= stop)
    return sum(min(error.shape[1], 512) * float(np.log(0.25 + _row_squares(error)).sum()) for error in chosen)


def ratio(error: Array) -> float:
    return math.sqrt(float(_row_squares(error).mean()))


def is_bad(error: Array, limit: float = thresholds.BAD_TENSOR) -> bool:
    """A tensor of few rows, such as the last logits, may be as far off as any one row."""
    rows = _row_squares(error)
    spare = (thresholds.BAD_ROW**2 / 2 - limit**2) / len(rows)
    worst = float(np.abs(error).max())
    return bool(rows.mean() > limit**2 + spare or rows.max() > thresholds.BAD_ROW**2 or worst > thresholds.BAD_ELEMENT)


def _row_squares(error: Array) -> Array:
    return np.asarray(np.einsum("rc,rc->r", error, error) / error.shape[1])


def _by_position(errors: Errors, window: Sequence[Observation]) -> Array:
    """Return the largest mean square at each position. A tensor without positions speaks for all of them."""
    worst = np.zeros(window[0].tokens)
    for each in window:
        rows = _row_squares(errors[each])
        if each.axis is None:
            worst = np.maximum(worst, rows.mean())
        else:
            worst[each.positions] = np.maximum(worst[each.positions], rows)
    return worst
