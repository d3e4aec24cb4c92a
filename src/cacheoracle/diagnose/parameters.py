"""Fit the parameter of a mistake to the engine's data, and round it as far as the data allow."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from cacheoracle.diagnose.estimate import Errors, Estimate, loss, ratio
from cacheoracle.diagnose.fit import Fit, Trial
from cacheoracle.mistakes.mistake import Mistake, Parameter
from cacheoracle.reference.editing.structure import Moment

_MOST_SECANTS, _MOST_MOVES = 6, 24
_GRID = 9
_FAINT = 0.01  # of the largest effect
_NEARLY_ROUND = 0.003


def fitted(fit: Fit, trial: Trial, stop: Moment) -> Trial:
    """Return the trial of the best value, and of the best first position, starting from the mistake's own."""

    def best(change: Callable[[int], Mistake], starts: list[int], bounds: tuple[int, int]) -> Trial:
        at = cache(lambda value: fit.trial(change(value), stop) or replace(trial, loss=math.inf))
        return at(best_whole_number(lambda value: at(value).loss, min(starts, key=lambda each: at(each).loss), bounds))

    if (parameter := trial.mistake.parameter) and parameter.bounds:
        low, high = parameter.bounds
        grid = np.linspace(low, high, _GRID).round().astype(int).tolist()  # a count of tokens may lie anywhere
        starts = [round(_value(trial)), *(grid if low > 0 and not fit.accounts_for(trial) else ())]
        trial = best(trial.mistake.with_value, starts, (low, high))
    elif parameter:
        trial = fit.refined(trial, stop)
    if (position := (mistake := trial.mistake).position) is not None:  # its first rows may be too faint to see
        trial = best(lambda first: replace(mistake, position=first), [position], (1, len(fit.editor.plan.tokens) - 1))
    return trial


def by_secants(
    start: Trial,
    plain: Errors,
    replay: Callable[[Mistake], Trial | None],
    estimate: Callable[[Trial, Trial], Estimate],
    epsilon: float,
) -> Trial:
    """Move along the line through the two best trials, to where the engine lies. `plain` has no mistake."""
    mistake, trials = start.mistake, {start.mistake.value: start}
    parameter = mistake.parameter
    assert parameter

    def at(value: float) -> Trial:
        if value not in trials:
            trials[value] = replay(mistake.with_value(value)) or replace(start, loss=math.inf)
        return trials[value]

    best, spread, correct = start, math.inf, parameter.correct
    other = at(1.1 * _value(start)) if correct is None else Trial(mistake.with_value(correct), loss(plain), plain)
    for _ in range(_MOST_SECANTS):
        best, other = sorted((best, other), key=lambda trial: trial.loss)
        here, there = (parameter.to_axis(_value(trial)) for trial in (best, other))
        share = _share(best.errors, other.errors)
        spread = abs(there - here) * estimate(other, best).error
        if not abs(share * (there - here)) >= spread / 4 and _value(best) != correct:
            break
        other = at(parameter.from_axis(here + float(np.clip(share, -8, 8)) * (there - here)))
    best = min((trial for trial in trials.values() if _value(trial) != correct), key=lambda trial: trial.loss)
    value = _value(best)
    nearest = round_value(parameter, value, 3 * spread if math.isfinite(spread) else 0, epsilon)
    # The engine's own rounding can shift a fit by more than its standard error, so a very round value gets a try too.
    for rounded in (float(f"{value:.1g}"), nearest):
        if rounded != correct and (rounded == nearest or abs(rounded / value - 1) < _NEARLY_ROUND):
            errors = at(rounded).errors
            if math.isfinite(at(rounded).loss) and all(
                ratio(errors[each]) < 1.05 * ratio(error) + 0.1 for each, error in best.errors.items()
            ):
                return at(rounded)
    return best


def best_whole_number(score: Callable[[int], float], start: int, bounds: tuple[int, int]) -> int:
    """Walk downhill from `start`, with moves that double while they help and halve when they do not."""
    best, move = start, 1
    for _ in range(_MOST_MOVES):
        around = [value for value in (best - move, best + move) if bounds[0] <= value <= bounds[1]]
        better = min([best, *around], key=score)
        if better == best and move == 1:
            break
        best, move = better, move // 2 if better == best else 2 * move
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
    effects = {each: (error - other[each]).astype(np.float64) for each, error in best.items()}
    largest = max(map(ratio, effects.values()))
    for each, effect in effects.items():
        if ratio(effect) < _FAINT * largest:  # its own rounding would outweigh the tensors that are far off
            continue
        error = best[each]
        squares = np.square(error, dtype=np.float64).mean(1)
        weights = 1 / np.maximum(squares, 4 * max(float(np.median(squares)), 0.25))
        along += float(weights @ (error * effect).sum(1))
        total += float(weights @ (effect * effect).sum(1))
    return along / total if total else 0.0


def _value(trial: Trial) -> float:
    return float(trial.mistake.value or 0)
