"""Whether an error stands above the noise: as a whole, or in a row, a head, a dim, a sign or a single element."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cacheoracle.causes.exhibit import Exhibit, middle
from cacheoracle.causes.floor import Allowance
from cacheoracle.causes.profile import Profile
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import Array

Kind = Literal["whole", "rows", "step", "head", "dim", "gain", "elements", "unseen"]

GROSS = 0.1  # an error that misplaced data would exceed
_FEW = 16  # a slice with fewer elements than this says little about its own noise
_MOST_PEAKS = 32
_LARGEST = 1e130
_SUM_ERROR = 1e-5  # of a row's squares, which are added in float32


@dataclass(frozen=True, eq=False)
class Reading:
    """An exhibit's error, held against what noise may do."""

    exhibit: Exhibit
    profile: Profile
    allowance: Allowance

    @cached_property
    def error(self) -> float:
        found = self.exhibit.found
        whole = found.relative_error if found and self.profile.rows.size < self.exhibit.rows else None
        return self.profile.error if whole is None else whole

    @cached_property
    def damage(self) -> Kind | None:
        """The widest kind of damage that it shows, if any."""
        if not self.error <= self.allowance.limit or self._unmeasurable:
            return "whole"
        if self.allowance.inherited:
            return None
        if self.bad_rows.any():
            return "rows"
        if self.exhibit.role and (kind := self._structure()):
            return kind
        return "elements" if self.peaks else "unseen" if self.misses_errors else None

    @cached_property
    def row_limits(self) -> Array:
        """Single tokens amplify noise, more so in deep layers, and one that has done so stays noisy."""
        allowance, profile = self.allowance, self.profile
        typical = min(middle(profile.by_row), 1.5 * allowance.floor)
        limit = max(allowance.amplified, (5 + min(allowance.depth, 14) / 2) * typical)
        if self.exhibit.role is None:
            limit = max(limit, 2 * allowance.limit)
        limits = np.full(profile.rows.size, limit * (1 + 8 / self.exhibit.width))
        if allowance.history is not None:
            positions, errors = allowance.history
            limits = np.maximum(limits, 4 * np.interp(self.exhibit.first + profile.rows, positions, errors))
        return np.asarray(np.minimum(limits, 0.8))

    @property
    def new_errors(self) -> Array:
        """By row, but for those that were already noisy a layer earlier and have only stayed so."""
        errors, allowance = self.profile.by_row, self.allowance
        if allowance.history is None:
            return errors
        earlier = np.interp(self.exhibit.first + self.profile.rows, *allowance.history)
        stayed = (earlier > self.threshold) & (errors < 2 * earlier)
        return np.where(stayed, np.minimum(errors, allowance.floor), errors)

    @property
    def bad_rows(self) -> Array:
        return np.asarray(self.profile.by_row > self.row_limits)

    @cached_property
    def peaks(self) -> list[int]:
        """Which of the profile's rows hold an element that stands out from its row and from its channel."""
        profile, allowance = self.profile, self.allowance
        squares = profile.peak_error**2
        in_row = (profile.row_error - squares).clip(0) / max(self.exhibit.width - 1, 1)
        in_channel = (profile.channel_error.ravel()[profile.peak_column] - squares).clip(0)
        spread = np.sqrt(np.maximum(in_row, in_channel / max(profile.rows.size - 1, 1)))
        spread = np.minimum(spread, 4 * allowance.limit * profile.scale)
        # Activations and gradients have heavier tails than keys and values, which come from a normed input.
        sigmas, epsilons = (12, 0.25) if self.exhibit.role else (48, 4)
        allowed = (
            sigmas * spread + 2 * allowance.limit * profile.peak_oracle + epsilons * allowance.epsilon * profile.scale
        )
        excess = profile.peak_error - allowed
        suspects = np.flatnonzero(excess > 0)[:_MOST_PEAKS].tolist()
        standing = {at for at in suspects if excess[at] > 2 * allowance.epsilon * self._partner(at)}
        return sorted(standing | {int(profile.rows.searchsorted(row)) for row in self._flipped_rows()})

    @cached_property
    def punctual(self) -> bool:
        """Whether single elements account for the damage."""
        profile, peaks = self.profile, self.peaks
        if not peaks or np.count_nonzero(self.bad_rows) > len(peaks):
            return False
        left = 1 - np.square(profile.peak_error[peaks]) / np.maximum(profile.row_error[peaks], 1e-300)
        sound = profile.by_row[peaks] * np.sqrt((left - _SUM_ERROR).clip(0)) <= self.row_limits[peaks]
        return self.damage == "elements" or bool(sound.all() and left.mean() < 0.3 and self.exhibit.width >= 8)

    @property
    def misses_errors(self) -> bool:
        """Whether the comparison saw an error, in an element or a run of rows, far larger than any in the sample."""
        found, profile = self.exhibit.found, self.profile
        if found is None or profile.rows.size == self.exhibit.rows:
            return False
        rounding = 2 * self.allowance.epsilon * profile.scale
        if found.max_error > 4 * max(profile.largest_error, rounding):
            return True
        bins = found.binned_error_squares if self.exhibit.positional else None
        mean_error = float(profile.row_error.mean()) + self.allowance.floor**2 * float(profile.row_oracle.mean())
        return bins is not None and bool(bins.max() > 2 * mean_error * self.exhibit.rows / bins.size)

    @cached_property
    def threshold(self) -> float:
        """Above this a row is more likely damaged than not, once the tensor is known to be."""
        return 2.2 * self.allowance.floor

    @property
    def _unmeasurable(self) -> bool:
        """Errors whose squares float64 cannot hold, and scales that overflow, are never taken for noise."""
        found, parts = self.exhibit.found, self.exhibit.parts
        if found is None:
            return False
        if parts and _has_non_finite(found) and not any(map(_has_non_finite, parts)):
            return True
        return found.max_error > _LARGEST or (found.max_error > 0 and self.profile.scale < 1 / _LARGEST)

    def _structure(self) -> Kind | None:
        profile, floor = self.profile, self.allowance.floor
        if self.exhibit.width >= _FEW and step_in(profile.by_row, 1.5 * floor) is not None:
            return "step"
        heads = profile.by_head
        if profile.rows.size * self.exhibit.shape[3] >= 8 * _FEW and heads.max() > max(2.5 * floor, 5 * middle(heads)):
            return "head"
        channels = profile.by_channel
        if profile.rows.size >= _FEW and channels.max() > max(5 * floor, 10 * middle(channels)):
            return "dim"
        # Noise is as often above a value as below it, but a rounded constant can move all values by half an epsilon.
        epsilons = 0.4 if abs(profile.gain) > 0.93 * profile.error else 0.6
        least = max(epsilons * self.allowance.epsilon, 0.75 * floor, 0.8 * profile.error)
        enough = self.exhibit.size >= 8 * _FEW and profile.rows.size >= 8
        return "gain" if enough and abs(profile.gain) > least else None

    def _flipped_rows(self) -> list[int]:
        """Where only a few elements differ, one high bit alone is no rounding, however small the value."""
        found = self.exhibit.found
        if found is None or found.differing != len(found.elements) or self.exhibit.quantized_bits:
            return []
        dtype = found.pair.dtype
        least = 8 << dtype.mantissa - min(each.mantissa for each in self.profile.precisions)
        normal = range(1 << dtype.mantissa, dtype.first_non_finite)
        return [
            self.exhibit.row_of(each.index)
            for each in found.elements
            if self.exhibit.row_of(each.index) in self.profile.rows
            and (each.a ^ each.b).bit_count() == 1
            and each.a ^ each.b >= least
            and each.b % dtype.sign_bit in normal
            and each.a % dtype.sign_bit in normal
        ]

    def _partner(self, at: int) -> float:
        """The largest value whose rounding an element may share: that of its rotary pair, or of its quantized group."""
        if self.exhibit.role is None:
            return 0.0
        row, dims = int(self.profile.rows[at]), self.exhibit.shape[3]
        head, dim = divmod(int(self.profile.peak_column[at]), dims)
        a, b = (side[head, 0] for side in self.exhibit.numbers((row, row + 1)))
        if self.exhibit.quantized_bits:
            return float(np.nan_to_num(np.abs(b), posinf=0).max()) / 2
        rotary = self.exhibit.role == "keys"
        partners = (
            {dim ^ 1, *(dim + sign * dims // part for sign in (1, -1) for part in (2, 4, 5, 8))} if rotary else ()
        )
        return max((abs(float(b[d])) for d in partners if 0 <= d < dims and math.isfinite(a[d] + b[d])), default=0.0)


def _has_non_finite(found: Comparison) -> bool:
    return any(health and health.nans + health.infinities for health in (found.health_a, found.health_b))


def step_in(errors: Array, least: float) -> int | None:
    """Where the errors of rows rise to at least `least` and three times what they were, and stay there."""
    count = errors.size
    if count < 8 or errors.max() <= least:
        return None
    sums = np.cumsum(np.log(np.maximum(errors, least / 30)))
    at = np.arange(3, count - 2)
    before, after = sums[at - 1] / at, (sums[-1] - sums[at - 1]) / (count - at)
    best = int(np.argmax((after - before) * np.sqrt(at * (count - at))))
    return int(at[best]) if after[best] > math.log(least) and after[best] - before[best] > math.log(3) else None


def onset_of(errors: Array, threshold: float) -> int:
    """The first damaged row. Rows under the threshold count where they lead up to it well above those before them."""
    above = np.flatnonzero(errors > threshold)
    first = int(above[0]) if above.size else int(errors.argmax())
    if first == 0:
        return 0
    quiet = max(middle(errors[: max(first // 2, 1)]), threshold / 20)
    votes = np.log(np.maximum(errors[: first + 1], 1e-300) / (2 * quiet)).clip(-1, 1)
    return first - int(np.cumsum(votes[::-1]).argmax())
