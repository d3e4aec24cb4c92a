"""Tensors with errors of an exact size, for the probes of thresholds."""

from dataclasses import replace

import numpy as np
from causes_cases import diff, dump

from cacheoracle.align.pair import Pair
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.findings import DiffInputs
from cacheoracle.causes.noise import NoiseLimit, NoiseModel
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.causes.stage import Budget, StageState
from cacheoracle.compare.stream import compare

SHAPE, SMALL = (1, 8, 100, 16), (1, 2, 20, 16)
F = 0.4 * 2.0**-17  # the floor of float32 in the first layer
ROWS, FIRST, KEYS = np.arange(100)[:, None], "layers.0.values", "layers.0.keys"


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


def noisy_pair(error, name=FIRST, shape=SHAPE, gain=0.0):
    return TensorPair.of(compared(error, name, shape, gain))


def paired(native, oracle, name=FIRST):
    return TensorPair.of(compare(Pair(*(dump({name: side}).tensors[0] for side in (native, oracle)))))


def analysis_of(pair, floor=0.01, limit=0.4, depth=0, epsilon=2**-7, earlier=None):
    noise = NoiseLimit(epsilon, depth, floor, limit, earlier_rows=earlier and (np.zeros(1), np.full(1, earlier)))
    return ErrorAnalysis(pair, measure_errors(pair, [(0, pair.rows)]), noise)


def analysed(error, name=FIRST, shape=SHAPE, gain=0.0, **noise):
    return analysis_of(noisy_pair(error, name, shape, gain), **noise)


def at(where, error, rest, shape=SHAPE):
    errors = np.full(shape, float(rest))
    errors[where] = error
    return errors


def stage(native, oracle, **known):
    """The state in which the search through these tensors begins, but for what is known already."""
    native, oracle = dump(native), dump(oracle, in_execution_order=True)
    found = [compare(Pair(*both)) for both in zip(native.tensors, oracle.tensors, strict=True)]
    pairs = {pair.name: pair for pair in map(TensorPair.of, found)}
    caches = {
        pair.cache: [x.name for x in pairs.values() if x.role and x.cache == pair.cache]
        for pair in pairs.values()
        if pair.role
    }
    inputs, noise = DiffInputs(native, oracle, found, None, []), NoiseModel.of(pairs.values(), 1)
    return replace(StageState(inputs, Budget(0), None, noise, pairs, caches, {}, False), **known)


def proposed(detector, native, oracle, limit=0.03, **known):
    """The causes that a detector proposes for the first tensor."""
    state = stage(native, oracle, **known)
    first = next(iter(state.pairs.values()))
    return [hypothesis.cause for hypothesis in detector(state, analysis_of(first, limit=limit))]
