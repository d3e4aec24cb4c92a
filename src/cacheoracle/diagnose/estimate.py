"""How much of a mistake's effect the engine's error holds, and how large an error is against the noise."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.noise import Noise
from cacheoracle.diagnose.observations import Observation
from cacheoracle.tensors.dtypes import Array

Errors = dict[Observation, Array]  # the engine minus a run of the reference, in units of the noise
_MANY_ROWS = 16  # with fewer, a channel is judged only by its elements
_FREE_CHANNELS = 512  # a wider row holds no more independent values


@dataclass(frozen=True)
class Estimate:
    """The value is 1 if the engine makes the mistake, and 0 if not."""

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

    @property
    def is_whole(self) -> bool:
        return abs(self.from_present) < thresholds.RULED_OUT or abs(self.value - 1) < thresholds.NEAR_ONE


def project(
    before: Errors,
    after: Errors,
    noise: Mapping[Observation, Noise],
    most_level: float = math.inf,
    more_samples: Iterable[Errors] = (),
    part: Callable[[Observation], Array] | None = None,
) -> Estimate:
    """Project the engine's error on an effect, which is how `after` differs from `before`. `part` masks the data.

    Rounding errors are not independent, so the standard error is the largest of five: from the spread over elements,
    positions, channels and tensors, and from what the runs of a correct reference project on the effect. The last
    grows with the engine's own level of noise, up to `most_level`.
    """
    effects = {each: before[each].astype(np.float64) - after[each] for each in after if before[each] is not after[each]}
    effects = {each: effect * part(each) if part else effect for each, effect in effects.items() if effect.any()}
    squares = {each: float(np.vdot(effect, effect)) for each, effect in effects.items()}
    if not (total := sum(squares.values())):
        return Estimate()
    value = sum(float(np.vdot(before[each], effect)) for each, effect in effects.items()) / total
    by_position = np.zeros(max(int(each.positions.max()) for each in effects) + 2)
    by_tensor = by_channel = by_element = left = count = 0.0
    by_run = np.zeros(len(noise[next(iter(effects))].samples))
    for each, effect in effects.items():
        rest = before[each] - value * effect
        products = rest * effect
        by_position += np.bincount(each.positions + 1, products.sum(1), len(by_position))
        by_tensor += float(products.sum()) ** 2
        by_channel += float(np.square(products.sum(0)).sum())
        by_element += float(np.vdot(products, products))
        by_run += noise[each].samples.reshape(len(by_run), -1) @ effect.ravel().astype(np.float32)
        left, count = left + float(np.vdot(rest, rest)), count + rest.size
    # The noise of a few rows may lie almost wholly along the effect. Then little is left of any run's error.
    along = float(np.mean(by_run**2)) / total / (sum(noise[each].squares for each in effects) or 1)
    level = min(left / count / max(1 - along, 1e-4), most_level)
    more = [sum(float(np.vdot(sample[each], effect)) for each, effect in effects.items()) for sample in more_samples]
    chance = float(np.mean(np.append(by_run, more) ** 2)) * level
    variance = max(float(np.square(by_position[1:]).sum()), by_tensor, by_channel, by_element, chance, 1e-6 * total)
    size = max(square / effects[each].size for each, square in squares.items())
    return Estimate(value, math.sqrt(variance) / total, size)


def loss(errors: Errors) -> float:
    """Return how badly the errors fit the noise. Rows count by their logarithm, so a few wrong ones do not rule."""
    return sum(row_weight(error) * float(np.log(0.25 + row_squares(error)).sum()) for error in errors.values())


def row_weight(error: Array) -> int:
    return int(min(error.shape[1], _FREE_CHANNELS))


def ratio(error: Array) -> float:
    return math.sqrt(float(row_squares(error).mean()))


def typical_ratio(error: Array) -> float:
    """Return the ratio of the median row. Near ties, which a trial does not resolve, spoil only a few."""
    return math.sqrt(float(np.median(row_squares(error)))) / (1 if len(error) > 4 else 2)


def is_bad(error: Array, limit: float = thresholds.BAD_TENSOR) -> bool:
    """A tensor of few rows, such as the last logits, may be as far off as any one row."""
    rows = row_squares(error)
    spare = limit**2 * ((thresholds.BAD_ROW / thresholds.BAD_TENSOR) ** 2 / 2 - 1) / len(rows)
    worst = float(np.abs(error).max())
    if len(rows) >= _MANY_ROWS and row_squares(error.T).max() > thresholds.BAD_CHANNEL**2:
        return True
    return bool(rows.mean() > limit**2 + spare or rows.max() > thresholds.BAD_ROW**2 or worst > thresholds.BAD_ELEMENT)


def row_squares(error: Array) -> Array:
    return np.asarray(np.einsum("rc,rc->r", error, error) / error.shape[1])
