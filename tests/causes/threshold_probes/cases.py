"""Tensors with errors of an exact size, for the probes of thresholds."""

import numpy as np
from causes_cases import diff, dump

from cacheoracle.align.pair import Pair
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.noise import NoiseLimit
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.compare.stream import compare

SHAPE = 1, 8, 100, 16
F = 0.4 * 2.0**-17  # the floor of float32 in the first layer
ROWS, FIRST = np.arange(100)[:, None], "layers.0.values"


def sides(errors, shape=SHAPE, gain=0.0):
    """Values of about 1, and a native that is off by exactly these errors with random signs."""
    native, oracle, rng = {}, {}, np.random.default_rng(0)
    for name, error in errors.items():
        oracle[name] = (rng.choice([-1, 1], shape) * rng.uniform(0.99, 1.01, shape)).astype(np.float32)
        native[name] = (oracle[name] * (1 + gain + error * rng.choice([-1, 1], shape))).astype(np.float32)
    return native, oracle


def ids(errors, shape=SHAPE):
    return [cause.id for cause in diff(*sides(errors, shape)).causes]


def passes(errors, shape=SHAPE):
    return diff(*sides(errors, shape)).passed


def layer(number, error):
    return {f"layers.{number}.keys": error, f"layers.{number}.values": error}


def compared(error, name=FIRST, shape=SHAPE, gain=0.0):
    return compare(Pair(*(dump(side).tensors[0] for side in sides({name: error}, shape, gain))))


def analysed(error, floor=0.01, limit=0.4, depth=0, epsilon=2**-7, earlier=None, **more):
    pair = TensorPair.of(compared(error, **more))
    noise = NoiseLimit(epsilon, depth, floor, limit, earlier_rows=earlier and (np.zeros(1), np.full(1, earlier)))
    return ErrorAnalysis(pair, measure_errors(pair, [(0, pair.rows)]), noise)


def at(where, error, rest):
    errors = np.full(SHAPE, float(rest))
    errors[where] = error
    return errors
