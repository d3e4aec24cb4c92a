"""Probes of the grids and roundings that are recognised from the values alone."""

import ml_dtypes
import numpy as np
from causes.threshold_probes.cases import FIRST, ROWS, SMALL, noisy_pair, paired, sides

from cacheoracle.causes.precision import precision_of, tf32_epsilon, with_steps
from cacheoracle.tensors.dtypes import FLOAT32


def levels(step, shape=SMALL):
    """Three values that are one step apart."""
    return (1 + step * np.random.default_rng(0).integers(-1, 2, shape)).astype(np.float32)


def stepped(native, oracle=None):
    oracle = np.random.default_rng(0).standard_normal(native.shape, np.float32) if oracle is None else oracle
    return with_steps([paired(native, oracle)], probes=False)[0]


def step_among_zeros():
    """Six ordered pairs of values repeat."""
    native = np.zeros(SMALL, np.float32)
    native[0, 0, 0, :4] = 1, 1, 1, 2
    return stepped(native).step


def tf32(rows=64, gain=0.0):
    return tf32_epsilon([noisy_pair(2**-12, shape=(1, 1, int(rows), 8), gain=gain)])


def tf32_beside_a_large_row(error):
    """One exact row is so large that the whole tensor has only this error."""
    sizes = np.where(ROWS == 0, np.sqrt(99 * ((2**-12 / error) ** 2 - 1)), 1).astype(np.float32)
    return tf32_epsilon([paired(*(side[FIRST] * sizes for side in sides({FIRST: (ROWS > 0) * 2**-12})))])


PROBES = {
    "GRID_PER_ERROR": (lambda x: stepped(levels(0.25).astype(ml_dtypes.float8_e4m3fn)).step > x, 0.21 * 2.6 / 8),
    "DISTINCT_VALUES": (lambda x: precision_of(np.float32(1 + np.arange(int(x)) / 128), FLOAT32), 16),
    "GRID_DIMS": (lambda x: stepped(levels(0.1, (1, 1, 64, int(x)))).step > 0, 8),
    "GRID_ELEMENTS": (lambda x: stepped(levels(0.1, (1, 1, int(x / 8), 8))).step > 0, 128),
    "GRID_PAIRS": (lambda x: step_among_zeros() > x, 6 / 256 * np.pi**0.5),
    "SAME_GRID": (lambda x: stepped(levels(x), levels(0.06)).same_codes, 0.09),
    "TF32_ELEMENTS": (lambda x: tf32(rows=x / 8), 256),
    "TF32_RANGE": (tf32_beside_a_large_row, 2**-10 / 10),
    "TF32_TRUNCATION": (lambda x: tf32(gain=-(2**-11)) > x, 2**-9),
}
