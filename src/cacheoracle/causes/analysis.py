"""Whether an error stands above the noise: as a whole, or in a row, a head, a dim, a sign or a single element."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.noise import NoiseLimit
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import Profile, measure_errors
from cacheoracle.causes.reading import BLOCK_ELEMENTS, Span, median, merged
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import Array

Damage = Literal["whole", "rows", "step", "head", "dim", "gain", "elements", "unseen"]

_LARGEST = 1e130  # float64 cannot hold the squares of much larger numbers


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """A pair's error, compared with what noise may do."""

    pair: TensorPair
    profile: Profile
    noise: NoiseLimit

    def of(self, other: TensorPair) -> "ErrorAnalysis":
        """Analyse another tensor of the layer, or a replay of this one, over the same rows and with the same limit."""
        if other is self.pair:
            return self
        other = other.cut(self.pair.rows)
        return ErrorAnalysis(other, measure_errors(other, merged(self.profile.spans, other.rows)), self.noise)

    def with_rows(self, more: list[Span]) -> "ErrorAnalysis":
        spans = merged([*self.profile.spans, *more], self.pair.rows)
        return ErrorAnalysis(self.pair, measure_errors(self.pair, spans), self.noise)

    def with_onset(self, threshold: float) -> "ErrorAnalysis":
        """Add rows to the sample, by bisection, until it holds the first row whose error is above the threshold."""
        analysis = self
        while (above := np.flatnonzero(analysis.profile.by_row > threshold)).size and above[0]:
            start, stop = analysis.profile.rows[above[0] - 1 : above[0] + 1].tolist()
            if stop - start == 1:
                break
            half, run = (start + stop) // 2, max(BLOCK_ELEMENTS // self.pair.width, 1)
            analysis = analysis.with_rows([(max(half - run, start), min(half + run, stop))])
        return analysis

    @property
    def positions(self) -> Array:
        """The position of each sampled row."""
        return self.pair.positions.of_rows(self.profile.rows)

    @property
    def is_sampled(self) -> bool:
        return self.profile.rows.size < self.pair.rows

    @cached_property
    def error(self) -> float:
        whole = self.pair.comparison.relative_error if self.pair.comparison and self.is_sampled else None
        return self.profile.error if whole is None else whole

    @cached_property
    def damage(self) -> Damage | None:
        """The widest kind of damage that the pair shows, or None if it shows only noise."""
        if not self.error <= self.noise.limit or self._is_unmeasurable():
            return "whole"
        if self.noise.inherited:
            return None
        if self.bad_rows.any():
            return "rows"
        if self.pair.role and (kind := self._structure()):
            return kind
        return "elements" if self.peaks else "unseen" if self._sample_misses_errors() else None

    @cached_property
    def row_limits(self) -> Array:
        noise, pair = self.noise, self.pair
        typical = min(median(self.profile.by_row), th.MOST_TYPICAL_ROW * noise.floor)
        spread = th.TYPICAL_ROW + th.TYPICAL_ROW_PER_LAYER * min(noise.depth, th.TYPICAL_ROW_DEPTH)
        limit = max(noise.row_limit, spread * typical)
        if pair.role is None:
            limit = max(limit, th.PROBE_ROW_LIMIT * noise.limit)
        if pair.same_codes:  # a few elements that are one step apart may fall in the same row
            limit = math.hypot(limit, th.CODE_STEPS_IN_ROW * pair.step / math.sqrt(pair.width))
        limits = np.full(self.profile.rows.size, limit * (1 + th.NARROW_ROW / pair.width))
        if noise.earlier_rows is not None:
            limits = np.maximum(limits, th.EARLIER_ROW * np.interp(self.positions, *noise.earlier_rows))
        return np.asarray(np.minimum(limits, th.MOST_ROW_NOISE))

    @property
    def bad_rows(self) -> Array:
        return np.asarray(self.profile.by_row > self.row_limits)

    @property
    def damaged_row(self) -> float:
        """Once the tensor is known to be damaged, a row with a larger error probably is too."""
        return th.DAMAGED_ROW * self.noise.floor

    @property
    def new_errors(self) -> Array:
        """The error of each row, except in those that were as noisy one layer earlier."""
        errors = self.profile.by_row
        if self.noise.earlier_rows is None:
            return errors
        earlier = np.interp(self.positions, *self.noise.earlier_rows)
        stayed = (earlier > self.damaged_row) & (errors < th.STILL_NOISY * earlier)
        return np.where(stayed, np.minimum(errors, self.noise.floor), errors)

    @cached_property
    def peaks(self) -> list[int]:
        """The sampled rows that hold an element which stands out from its row and from its channel."""
        profile, noise = self.profile, self.noise
        squares = profile.peak_error**2
        in_row = (profile.row_error - squares).clip(0) / max(self.pair.width - 1, 1)
        in_channel = (profile.channel_error.ravel()[profile.peak_column] - squares).clip(0)
        spread = np.sqrt(np.maximum(in_row, in_channel / max(profile.rows.size - 1, 1)))
        spread = np.minimum(spread, th.MOST_ELEMENT_SPREAD * noise.limit * profile.scale)
        sigmas = th.ELEMENT_SPREAD if self.pair.role else th.PROBE_ELEMENT_SPREAD
        epsilons = th.ELEMENT_ROUNDING if self.pair.role else th.PROBE_ELEMENT_ROUNDING
        allowed = sigmas * spread + th.LARGE_ELEMENT * noise.limit * profile.peak_oracle
        excess = profile.peak_error - (allowed + epsilons * noise.epsilon * profile.scale)
        suspects = np.flatnonzero(excess > 0)[:32].tolist()
        shared = th.PARTNER_ROUNDING * noise.epsilon
        standing = {at for at in suspects if excess[at] > shared * self._largest_partner(at)}
        return sorted(standing | {int(profile.rows.searchsorted(row)) for row in self._rows_with_flipped_bits()})

    @cached_property
    def is_sparse(self) -> bool:
        """Whether single elements account for the damage."""
        profile, peaks = self.profile, self.peaks
        if not peaks or np.count_nonzero(self.bad_rows) > len(peaks):
            return False
        left = 1 - np.square(profile.peak_error[peaks]) / np.maximum(profile.row_error[peaks], 1e-300)
        clean = profile.by_row[peaks] * np.sqrt((left - 1e-5).clip(0)) <= self.row_limits[peaks]  # sums are float32
        alone = clean.all() and left.mean() < th.SPARSE_REST and self.pair.width >= th.SPARSE_WIDTH
        return self.damage == "elements" or bool(alone)

    def _sample_misses_errors(self) -> bool:
        """Whether the comparison saw an error, in an element or a run of rows, far larger than any in the sample."""
        found, profile = self.pair.comparison, self.profile
        if found is None or not self.is_sampled:
            return False
        rounding = th.UNSEEN_ROUNDING * self.noise.epsilon * profile.scale
        if found.max_error > th.UNSEEN_ELEMENT * max(profile.largest_error, rounding):
            return True
        bins = found.binned_error_squares if self.pair.positional else None
        mean_error = float(profile.row_error.mean()) + self.noise.floor**2 * float(profile.row_oracle.mean())
        return bins is not None and bool(bins.max() > th.UNSEEN_ROWS * mean_error * self.pair.rows / bins.size)

    def _is_unmeasurable(self) -> bool:
        """Errors whose squares float64 cannot hold, and scales that overflow, are never taken for noise."""
        found, parts = self.pair.comparison, self.pair.parts
        if found is None:
            return False
        if parts and _has_non_finite(found) and not any(map(_has_non_finite, parts)):
            return True
        return found.max_error > _LARGEST or (found.max_error > 0 and self.profile.scale < 1 / _LARGEST)

    def _structure(self) -> Damage | None:
        profile, floor, rows = self.profile, self.noise.floor, self.profile.rows.size
        # On one very coarse grid, the first element that is a step apart makes a lasting rise by itself.
        if self.pair.same_codes and self.pair.step > th.GROSS:
            return None
        if self.pair.width >= th.SLICE_ELEMENTS and _has_step(profile.by_row, th.STEP_FLOORS * floor):
            return "step"
        heads, channels = profile.by_head, profile.by_channel
        head_limit = max(th.HEAD_FLOORS * floor, th.HEAD_SPREAD * median(heads))
        if rows * self.pair.shape[3] >= th.HEAD_ELEMENTS and heads.max() > head_limit:
            return "head"
        if rows >= th.SLICE_ELEMENTS and channels.max() > max(th.DIM_FLOORS * floor, th.DIM_SPREAD * median(channels)):
            return "dim"
        epsilons = th.PURE_GAIN_EPSILONS if abs(profile.gain) > th.PURE_GAIN * profile.error else th.GAIN_EPSILONS
        least = max(epsilons * self.noise.epsilon, th.GAIN_FLOORS * floor, th.GAIN_SHARE * profile.error)
        enough = self.pair.size >= th.HEAD_ELEMENTS and rows >= th.STRUCTURE_ROWS
        return "gain" if enough and abs(profile.gain) > least else None

    def _rows_with_flipped_bits(self) -> list[int]:
        """Where only a few elements differ, one flipped high bit is no rounding, however small the value."""
        found = self.pair.comparison
        if found is None or found.differing != len(found.elements) or self.pair.step:
            return []
        dtype = found.pair.dtype
        least = 1 << th.FLIPPED_BIT + dtype.mantissa - min(each.mantissa for each in self.profile.precisions)
        normal = range(1 << dtype.mantissa, dtype.first_non_finite)
        flipped = (each for each in found.elements if (each.a ^ each.b).bit_count() == 1 and each.a ^ each.b >= least)
        indices = (x.index for x in flipped if x.a % dtype.sign_bit in normal and x.b % dtype.sign_bit in normal)
        return [row for row in map(self.pair.row_of, indices) if row in self.profile.rows]

    def _largest_partner(self, at: int) -> float:
        """An element shares the rounding of its rotary partner or its quantized group. Return the largest of those."""
        if self.pair.role is None:
            return 0.0
        row, dims = int(self.profile.rows[at]), self.pair.shape[3]
        head, dim = divmod(int(self.profile.peak_column[at]), dims)
        native, oracle = (side[head, 0] for side in self.pair.numbers((row, row + 1)))
        if self.pair.step:
            return th.GROUP_PARTNER * float(np.nan_to_num(np.abs(oracle), posinf=0).max())
        partners = {dim ^ 1, *(dim + sign * dims // part for sign in (1, -1) for part in (2, 4, 5, 8))}
        usable = (d for d in partners if 0 <= d < dims and math.isfinite(native[d] + oracle[d]))
        return max((abs(float(oracle[d])) for d in usable), default=0.0) if self.pair.role == "keys" else 0.0


def _has_non_finite(found: Comparison) -> bool:
    return any(health and health.nans + health.infinities for health in (found.health_a, found.health_b))


def _has_step(errors: Array, least: float) -> bool:
    """Whether the errors of the rows rise steeply to at least `least`, and stay there."""
    count = errors.size
    if count < th.STRUCTURE_ROWS or errors.max() <= least:
        return False
    sums = np.cumsum(np.log(np.maximum(errors, least / th.STEP_RANGE)))
    at = np.arange(3, count - 2)
    before, after = sums[at - 1] / at, (sums[-1] - sums[at - 1]) / (count - at)
    best = int(np.argmax((after - before) * np.sqrt(at * (count - at))))
    return bool(after[best] > math.log(least) and after[best] - before[best] > math.log(th.STEP_RISE))


def onset_of(errors: Array, threshold: float) -> int:
    """Return the first damaged row. Rows just before it count too, if they are well above the earlier ones."""
    above = np.flatnonzero(errors > threshold)
    first = int(above[0]) if above.size else int(errors.argmax())
    if first == 0:
        return 0
    quiet = max(median(errors[: max(first // 2, 1)]), threshold / th.ONSET_RANGE)
    votes = np.log(np.maximum(errors[: first + 1], 1e-300) / (th.ONSET_RISE * quiet)).clip(-1, 1)
    return first - int(np.cumsum(votes[::-1]).argmax())
