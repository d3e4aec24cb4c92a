"""Fit the parameter of a mistake to the engine's data, and round it as far as the data allow."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from cacheoracle.check.fit import Errors, Fit, is_bad, loss, ratio
from cacheoracle.mistakes.mistake import Mistake, Parameter
from cacheoracle.reference.editing.structure import Moment

_MOST_STEPS = 6
_GRID = 9
_NEARLY_ROUND = 0.003


@dataclass(frozen=True, eq=False)
class Trial:
    mistake: Mistake
    errors: Errors
    loss: float


def run_trial(fit: Fit, mistake: Mistake, stop: Moment | None = None) -> Trial | None:
    errors = fit.trial(mistake, stop)
    return None if errors is None else Trial(mistake, errors, loss(errors))


def fitted(fit: Fit, mistake: Mistake, stop: Moment | None = None) -> Trial | None:
    """Return the trial of the best value, starting from the mistake's own."""
    start, parameter = run_trial(fit, mistake, stop), mistake.parameter
    if start is None or parameter is None:
        return start
    trials = {mistake.value: start}

    def at(value: float) -> Trial:
        if value not in trials:
            trials[value] = run_trial(fit, mistake.with_value(value), stop) or Trial(mistake, start.errors, math.inf)
        return trials[value]

    if parameter.bounds:
        low, high = parameter.bounds
        grid = [round(_value(start))]
        if low > 0 and any(map(is_bad, start.errors.values())):  # a count of tokens, which may lie anywhere
            grid += np.linspace(low, high, _GRID).round().astype(int).tolist()
        return at(
            best_whole_number(lambda value: at(value).loss, min(grid, key=lambda value: at(value).loss), (low, high))
        )
    plain = {each: fit.errors[each] for each in start.errors}
    best, other = start, Trial(mistake.with_value(parameter.correct), plain, loss(plain))
    spread = math.inf
    for _ in range(_MOST_STEPS):
        best, other = sorted((best, other), key=lambda trial: trial.loss)
        here, there = (parameter.to_axis(_value(trial)) for trial in (best, other))
        share = _share(best.errors, other.errors)
        spread = abs(there - here) * fit.estimate(other.errors, best.errors).error
        if abs(share * (there - here)) < spread / 4 and _value(best) != parameter.correct:
            break
        other = at(parameter.from_axis(here + float(np.clip(share, -8, 8)) * (there - here)))
    best = min((trial for trial in trials.values() if _value(trial) != parameter.correct), key=lambda trial: trial.loss)
    value = _value(best)
    nearest = round_value(parameter, value, 3 * spread if math.isfinite(spread) else 0, fit.setup.dtype.epsilon)
    # The engine's own rounding can shift a fit by more than its standard error, so a very round value gets a try too.
    for rounded in (float(f"{value:.1g}"), nearest):
        if rounded != parameter.correct and (rounded == nearest or abs(rounded / value - 1) < _NEARLY_ROUND):
            errors = at(rounded).errors
            if math.isfinite(at(rounded).loss) and all(
                ratio(errors[each]) < 1.05 * ratio(error) + 0.1 for each, error in best.errors.items()
            ):
                return at(rounded)
    return best


def with_best_start(fit: Fit, trial: Trial, stop: Moment) -> Trial:
    """Move the first position of a mistake that only the last tokens have. Its first rows may be too faint to see."""
    positions = trial.mistake.positions
    assert positions is not None

    @cache
    def at(start: int) -> Trial:
        return run_trial(fit, trial.mistake.from_position(start, positions.stop), stop) or trial

    return at(best_whole_number(lambda start: at(start).loss, positions.start, (1, positions.stop - 1)))


def best_whole_number(score: Callable[[int], float], start: int, bounds: tuple[int, int]) -> int:
    """Walk downhill from `start`, with steps that double while they help and halve when they do not."""
    best, step = start, 1
    for _ in range(24):
        around = [value for value in (best - step, best + step) if bounds[0] <= value <= bounds[1]]
        better = min([best, *around], key=score)
        if better == best and step == 1:
            break
        best, step = better, step // 2 if better == best else 2 * step
    return best


def round_value(parameter: Parameter, value: float, spread: float, epsilon: float) -> float:
    """Return the value with the fewest digits within `spread` on the parameter's axis. An engine rounds it too."""
    place = parameter.to_axis(value)
    reach = max(spread, abs(parameter.to_axis(value * (1 + max(epsilon / 4, 2e-6))) - place))
    options = [float(f"{value:.{digits}g}") for digits in range(1, 7)]
    options[2:2] = parameter.guesses[1:]
    return next(
        (each for each in options if each != parameter.correct and abs(parameter.to_axis(each) - place) <= reach), value
    )


def _share(best: Errors, other: Errors) -> float:
    """Return how far towards the other trial the engine lies. Rows that neither explains get less weight."""
    along = total = 0.0
    for each, error in best.items():
        effect = (error - other[each]).astype(np.float64)
        squares = np.square(error, dtype=np.float64).mean(1)
        weights = 1 / np.maximum(squares, 4 * max(float(np.median(squares)), 0.25))
        along += float(weights @ (error * effect).sum(1))
        total += float(weights @ (effect * effect).sum(1))
    return along / total if total else 0.0


def _value(trial: Trial) -> float:
    return float(trial.mistake.value or 0)
