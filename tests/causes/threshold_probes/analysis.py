"""Probes of the damage under a tensor's limit: in rows, heads, dims, signs and elements."""

from dataclasses import replace

import numpy as np
from causes.threshold_probes.cases import (
    FIRST,
    KEYS,
    SHAPE,
    SMALL,
    analysed,
    analysis_of,
    at,
    noisy_pair,
    paired,
    sides,
)
from causes_cases import BF16, diff

from cacheoracle.causes.analysis import ErrorAnalysis, _has_step, onset_of
from cacheoracle.causes.detectors.rounding_noise import NoisyTensor, noise_cause
from cacheoracle.causes.noise import NoiseLimit
from cacheoracle.causes.profile import measure_errors


def bad_row(error, rest=1e-4, **noise):
    return analysed(at(np.s_[:, :, 50], error, rest), **noise).bad_rows.any()


def leaning(epsilons):
    errors = {f"layers.{n}.values": 0.4 * 2**-7 for n in range(4)}
    native, oracle = sides(errors, gain=-epsilons * 2**-7)
    spread = np.random.default_rng(1).uniform(1, 2, SHAPE).astype(np.float32)
    native, oracle = (
        {n: (x * spread).astype(BF16) for n, x in native.items()},
        {n: x * spread for n, x in oracle.items()},
    )
    return diff(native, oracle).passed


def allows_for_sinks(depth):
    fine, coarse = (NoiseLimit(epsilon, int(depth), 0.001, 0.4) for epsilon in (2**-10, 2**-7))
    return fine.row_limit > coarse.row_limit


def row_limit(pair):
    return analysis_of(pair, floor=1e-4, limit=0.1).row_limits.max()


def peak(error, rest=1e-6, name=FIRST, step=0.0, limit=0.0, epsilon=0.0):
    pair = replace(noisy_pair(at((0, 1, 3, 3), error, rest, SMALL), name, SMALL), step=step)
    return bool(analysis_of(pair, limit=limit, epsilon=epsilon).peaks)


def worst_column(epsilons):
    """A 1 that is off by three epsilons, and a 0 that is off by this many."""
    oracle = np.float32([[1, 0]])
    return analysis_of(paired(oracle + np.float32([3, epsilons]) * 2**-23, oracle, "probe")).profile.peak_column[0]


def flipped(bit):
    oracle = np.random.default_rng(0).uniform(1, 2, SMALL).astype(np.float32)
    native = oracle.copy()
    native.view(np.uint32)[0, 1, 3, 3] ^= 1 << int(bit)
    return bool(analysis_of(paired(native, oracle)).peaks)


def sparse(share=0.0, width=128):
    """One element is off by 1, and the others of its row have this share of the row's squared error."""
    shape = 1, 1, 20, int(width)
    errors = at(np.s_[:, :, 3], np.sqrt(share / (1 - share) / (width - 1)), 1e-6, shape)
    errors[0, 0, 3, 3] = 1
    return analysed(errors, shape=shape, floor=0.1, limit=0.001).is_sparse


def unseen(where, error, rest, epsilon=0.0):
    """The damage that is found if only the first half of the rows is read."""
    pair = noisy_pair(at(where, error, rest))
    return ErrorAnalysis(pair, measure_errors(pair, [(0, 50)]), NoiseLimit(epsilon, 0, 0.01, 0.4)).damage


def bad_dim(rows):
    shape = 1, 2, int(rows), 16
    return analysed(at(np.s_[:, 1, :, 3], 0.07, 0.001, shape), shape=shape, depth=20).damage


def with_gain(gain, share):
    """An analysis in which a factor makes up this share of the error."""
    return analysed(gain * np.sqrt(1 / share**2 - 1), gain=gain, floor=0.003, epsilon=0.01)


def counts_for_leaning(depth=0, size=2048):
    return NoisyTensor.of(analysed(0.001, shape=(1, 1, int(size / 16), 16), depth=int(depth))).gain is not None


def leans(epsilons):
    pair = noisy_pair(0.001, shape=SMALL)
    return noise_cause([NoisyTensor(pair, 0.001, 0.01, gain=-each) for each in epsilons], []).id != "rounding-noise"


PROBES = {
    "ROW_LIMIT": (bad_row, 0.025 * 1.0625),
    "ROW_LIMIT_PER_LAYER": (lambda x: bad_row(x, depth=6), 0.115 * 1.0625),
    "DEEP_ROW_LIMIT": (lambda x: bad_row(x, depth=20), 0.15 * 1.0625),
    "REROUTED_ROW": (lambda x: bad_row(x, depth=3, epsilon=2**-10), 0.08 * 1.0625),
    "TYPICAL_ROW": (lambda x: bad_row(x, 0.01), 0.05 * 1.0625),
    "EARLIER_ROW": (lambda x: bad_row(x, earlier=0.05), 0.2),
    "MOST_ROW_NOISE": (lambda x: bad_row(x, earlier=0.4), 0.8),
    "DAMAGED_ROW": (lambda x: analysed(x, earlier=x).new_errors.max() > 0.011, 0.022),
    "STEP_RISE": (lambda x: analysed(at(np.s_[:, :, 50:], x, 0.01), depth=20).damage, 0.03),
    "HEAD_SPREAD": (lambda x: analysed(at(np.s_[:, 3], x, 0.01)).damage, 0.05),
    "DIM_SPREAD": (lambda x: analysed(at(np.s_[:, 3, :, 3], x, 0.01)).damage, 0.1),
    "GAIN_SHARE": (lambda x: analysed(0.012, gain=x).damage, 0.016),
    "ELEMENT_SPREAD": (lambda x: analysed(at((0, 3, 3, 3), x, 0.01), limit=0.015).damage, 0.152),
    "PROBE_ELEMENT_SPREAD": (
        lambda x: bool(analysed(at((0, 3, 3, 3), x, 0.01), limit=0.015, name="probe").peaks),
        0.54,
    ),
    "TOWARDS_ZERO": (leaning, 0.25),
    "SINK_DEPTH": (allows_for_sinks, 3),
    "RARE_SINK": (lambda x: bad_row(x, floor=0.001, depth=3, epsilon=2**-10), 3 * 0.0061 * 1.0625),
    "TYPICAL_ROW_PER_LAYER": (lambda x: bad_row(x, 0.02, depth=20), 12 * 0.015 * 1.0625),
    "TYPICAL_ROW_DEPTH": (lambda x: bad_row(x, 0.02, depth=20), 12 * 0.015 * 1.0625),
    "MOST_TYPICAL_ROW": (lambda x: bad_row(x, 0.02), 5 * 0.015 * 1.0625),
    "PROBE_ROW_LIMIT": (lambda x: row_limit(noisy_pair(0, "probe", SMALL)) > x, 0.2 * 1.5),
    "CODE_STEPS_IN_ROW": (
        lambda x: row_limit(replace(noisy_pair(0), step=0.1, same_codes=True)) > x,
        0.25 / 128**0.5 * 1.0625,
    ),
    "NARROW_ROW": (lambda x: row_limit(noisy_pair(0, shape=(1, 1, 20, 4))) > x, 2.5e-4 * 3),
    "STILL_NOISY": (lambda x: analysed(x, earlier=0.05).new_errors.max() > 0.011, 0.1),
    "MOST_ELEMENT_SPREAD": (lambda x: peak(x, 0.01, limit=0.001), 12 * 0.004 + 0.002),
    "LARGE_ELEMENT": (lambda x: peak(x, limit=0.1), 0.2),
    "ELEMENT_ROUNDING": (lambda x: peak(x, epsilon=0.01), 0.0025),
    "PROBE_ELEMENT_ROUNDING": (lambda x: peak(x, name="probe", epsilon=0.01), 0.04),
    "PARTNER_ROUNDING": (lambda x: peak(x, name=KEYS, epsilon=0.01), 0.0025 + 0.02),
    "GROUP_PARTNER": (lambda x: peak(x, step=0.1, epsilon=0.01), 0.0025 + 0.01),
    "PEAK_ROUNDING": (worst_column, 5**0.5),
    "FLIPPED_BIT": (flipped, 3),
    "SPARSE_REST": (sparse, 0.3),
    "SPARSE_WIDTH": (lambda x: sparse(width=x), 8),
    "UNSEEN_ELEMENT": (lambda x: unseen((0, 3, 80, 3), x, 0.01), 0.04),
    "UNSEEN_ROUNDING": (lambda x: unseen((0, 3, 80, 3), x, 1e-4, epsilon=0.01), 0.08),
    "UNSEEN_ROWS": (lambda x: unseen(np.s_[:, :, 80], x, 0.01), 0.02),
    "STEP_FLOORS": (lambda x: analysed(at(np.s_[:, :, 50:], x, 0.001)).damage, 0.015),
    "STEP_RANGE": (lambda x: _has_step(np.array([1] * 50 + [x, 0] * 25), 1), 30 * 3**2),
    "HEAD_FLOORS": (lambda x: analysed(at(np.s_[:, 3], x, 0.001)).damage, 0.025),
    "DIM_FLOORS": (lambda x: analysed(at(np.s_[:, 3, :, 3], x, 0.001)).damage, 0.05),
    "GAIN_FLOORS": (lambda x: analysed(0, gain=x).damage, 0.0075),
    "GAIN_EPSILONS": (lambda x: with_gain(x, 0.9).damage, 0.006),
    "PURE_GAIN": (lambda x: with_gain(0.005, x).damage, 0.93),
    "PURE_GAIN_EPSILONS": (lambda x: with_gain(x, 1).damage, 0.004),
    "SLICE_ELEMENTS": (bad_dim, 16),
    "HEAD_ELEMENTS": (lambda x: analysed(0, shape=(1, 1, int(x / 8), 8), gain=0.01).damage, 128),
    "STRUCTURE_ROWS": (lambda x: analysed(0, shape=(1, 8, int(x), 16), gain=0.01).damage, 8),
    "ONSET_RISE": (lambda x: onset_of(np.array([0.1] * 8 + [x, 2]), 1), 0.2),
    "ONSET_RANGE": (lambda x: onset_of(np.array([0] * 8 + [x, 2]), 1), 0.1),
    "LEAST_LEANING": (lambda x: leans([0.35, 0.35, 0.35, x]), 0.125),
    "MOST_LEANING": (lambda x: leans([x] * 4), 1),
    "LEANING_DEPTH": (counts_for_leaning, 4),
    "LEANING_ELEMENTS": (lambda x: counts_for_leaning(size=x), 1024),
    "LEANING_TENSORS": (lambda x: leans([0.35] * int(x)), 4),
}
