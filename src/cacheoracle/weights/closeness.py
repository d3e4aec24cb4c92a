"""Measures a weight against what it should hold, and decides whether its format accounts for the difference."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import Array
from cacheoracle.weights.precision import WeightFormat, crest

# Each limit is a multiple of the error that the format is expected to leave.
TENSOR_LIMIT = 1.5
RUN_LIMIT = 4.0  # for a run of RUN weights, whose error varies more than a tensor's
GAIN_LIMIT = 0.3  # for the part of the error that only scales the tensor
CALIBRATED = 2.5  # how much further GPTQ's updates and AWQ's clipping may move the weights
# These are shares of the tensor's root mean square.
NEGLIGIBLE = 1e-3  # a quantized run may always be this far off, since small values underflow a shared scale
LOST = 0.9  # no format excuses more: zeros are off by 1

RUN = 32
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Closeness:
    fits: bool
    differing: int  # weights whose bits differ
    error: float  # relative L2
    limit: float  # the largest such error that fits
    gain: float  # the factor that best takes the expected weights to the actual ones
    bad_runs: Array  # for each run of equal length, in row-major order, whether it is past its limit
    concern: str | None = None  # what is amiss in the expected weights themselves


def measure(actual: Array, expected: Array, stored: WeightFormat) -> Closeness:
    """Compare two arrays of one shape. The allowance comes from the expected weights and the format alone."""
    block = stored.block if expected.size % stored.block == 0 else expected.size
    run = math.gcd(RUN, block if block > 1 else expected.shape[-1] if expected.ndim else 1)
    common = np.result_type(actual, expected)
    a, e = (np.ascontiguousarray(each, common).reshape(-1, run) for each in (actual, expected))
    with np.errstate(all="ignore"):
        errors, energy, differing, product = _sums(a, e)
        concern = "only zeros" if expected.ndim > 1 and not energy.any() else None
        if not np.isfinite(energy).all() and not np.isfinite(e).all():
            concern = "NaNs or infinities"
            alike = ~np.isfinite(e) & ((a == e) | (np.isnan(a) & np.isnan(e)))
            a, e = np.where(alike, 0, a), np.where(np.isfinite(e) | ~alike, e, 0)
            errors, energy, _, product = _sums(a, e)
        runs = max(block // run, 1)
        sizes = energy.reshape(-1, runs).mean(1)
        found = _judged(errors, energy, np.repeat(sizes, runs), product, run, stored)
        if not found.fits and block > 1:  # an outlier coarsens its whole block; finding them all is slow
            blocks = e.reshape(-1, block)
            sizes = np.maximum(sizes, run * (np.maximum(blocks.max(1), -blocks.min(1)) / crest(block)) ** 2)
            found = _judged(errors, energy, np.repeat(sizes, runs), product, run, stored)
        fits = found.fits
        if differing and not stored.error:
            fits = np.array_equal(a, e)
        elif not fits and stored.dtype and stored.dtype.is_float:  # equal values all round the same way
            fits = math.isfinite(found.error) and np.array_equal(a, values(round_to(e, stored.dtype), stored.dtype))
    return replace(found, fits=fits or not differing, differing=differing, concern=concern)


def _sums(a: Array, e: Array) -> tuple[Array, Array, int, float]:
    """Return each run's squared error and squared size, the count of differing weights, and <a - e, e>."""
    errors, energy = np.zeros(len(e), e.dtype), np.empty(len(e), e.dtype)
    differing, product, bits, step = 0, 0.0, f"u{e.itemsize}", _CHUNK // e.shape[1]
    for start in range(0, len(e), step):
        part = slice(start, start + step)
        np.einsum("ij,ij->i", e[part], e[part], out=energy[part])
        if count := np.count_nonzero(a[part].view(bits) != e[part].view(bits)):
            difference = a[part] - e[part]
            np.einsum("ij,ij->i", difference, difference, out=errors[part])
            differing, product = differing + int(count), product + float(np.vdot(difference, e[part]))
    return errors, energy, differing, product


def _judged(errors: Array, energy: Array, sizes: Array, product: float, run: int, stored: WeightFormat) -> Closeness:
    total, count = float(energy.sum(dtype=np.float64)), max(len(errors), 1)
    floor = run * stored.floor**2
    noise = sizes * (stored.error * (CALIBRATED if stored.calibrated else 1)) ** 2 + floor
    negligible = NEGLIGIBLE**2 * total / count if stored.quantized else 0.0
    bad_runs = ~(errors <= RUN_LIMIT**2 * noise + negligible)
    squared, allowed = float(errors.sum(dtype=np.float64)), float(noise.sum(dtype=np.float64))
    if not total:
        return Closeness(not bad_runs.any(), 0, math.inf if squared else 0.0, 0.0, 1.0, bad_runs)
    error, usual, gain = math.sqrt(squared / total), math.sqrt(allowed / total), product / total
    chance = RUN_LIMIT / math.sqrt(count * run)  # a small tensor strays further from the usual
    limit = min(usual * (TENSOR_LIMIT + chance), max(LOST, RUN_LIMIT * math.sqrt(floor * count / total)))
    # A quantizer that minimises its error shrinks the weights, by the square of that error.
    unscaled = abs(gain) <= usual * (GAIN_LIMIT + chance) + min(error, usual) ** 2
    return Closeness(error <= limit and unscaled and not bad_runs.any(), 0, error, limit, 1 + gain, bad_runs)
