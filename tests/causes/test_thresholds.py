"""Each threshold has a probe whose answer changes at a stated size, and no longer does if the threshold is moved."""

from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from causes_cases import BF16, diff, dump

from cacheoracle.align.pair import Pair
from cacheoracle.causes import thresholds
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.events import find_events
from cacheoracle.causes.noise import NoiseLimit
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.profile import measure_errors
from cacheoracle.causes.replay import Hypothesis, confirm, outcome_of
from cacheoracle.compare.stream import compare
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.hints import Quantization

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


def bad_row(error, rest=1e-4, **noise):
    return analysed(at(np.s_[:, :, 50], error, rest), **noise).bad_rows.any()


def quantized_passes(steps):
    """A cache of 8-bit codes whose values have a root mean square of 1."""
    native, oracle = (dump(side) for side in sides({FIRST: steps / 256}))
    native.tensors[0] = replace(native.tensors[0], quantization=Quantization(8, 32, "q8_0"))
    return diff(native, oracle).passed


def with_floor(error, distance):
    """Whether the engine passes, or None if the floor is refused."""
    try:
        return diff(*sides({FIRST: error}), floor=sides({FIRST: distance})[0]).passed
    except CacheOracleError:
        return None


def leaning(epsilons):
    errors = {f"layers.{n}.values": 0.4 * 2**-7 for n in range(4)}
    native, oracle = sides(errors, gain=-epsilons * 2**-7)
    spread = np.random.default_rng(1).uniform(1, 2, SHAPE).astype(np.float32)
    native, oracle = (
        {n: (x * spread).astype(BF16) for n, x in native.items()},
        {n: x * spread for n, x in oracle.items()},
    )
    return diff(native, oracle).passed


def swapped_heads(distance):
    """Two heads that are only this far apart."""
    first, second = (side[FIRST] for side in sides({FIRST: distance}, (1, 1, 16, 16)))
    result = diff({FIRST: np.concatenate([first, second], 1)}, {FIRST: np.concatenate([second, first], 1)})
    return result.causes[0].id == "head-order"


def after_a_boundary(second):
    """The number of causes where the first layer's values are wrong from position 50 on, and the next has an error."""
    native, oracle = sides({FIRST: (ROWS[:64] >= 50) * 0.1 + F / 2, "layers.1.values": second}, (1, 8, 64, 16))
    return len(diff(native, oracle).causes)


def leap(first):
    native, oracle = sides({FIRST: first, "layers.1.values": 0})
    return len(diff(native | {"layers.1.values": oracle["layers.1.values"][:, ::-1]}, oracle).causes)


def zero_among(count):
    native, oracle = sides({FIRST: (np.arange(12800).reshape(SHAPE) <= count) * F})
    native[FIRST][0, 0, 0, 0], oracle[FIRST][0, 0, 0, 0] = -0.0, 0.0
    return diff(native, oracle).causes[0].id == "signed-zero"


def truncated(size):
    oracle = np.random.default_rng(0).uniform(1, 2, round(size)).astype(np.float32)
    native = (oracle.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    return diff({"x": native}, {"x": oracle}).causes[0].proof


def blamed(keys_error):
    errors = {"layers.1.keys": keys_error * (ROWS >= 50), "layers.1.values": 0.01 * (ROWS >= 50)}
    return diff(*sides(errors)).causes[0].tensor


def floor_of_probe_40():
    return diff(*sides({f"probe{n}": F for n in range(41)}, (8,))).explanation.floors[None, "probe40"]


def events(errors):
    return find_events(compared(errors, "probe")).count > 0


def scattered(share):
    return np.isin(ROWS, np.arange(round(100 * share)) * 3 + 5)


def on_a_grid(step):
    """Whether values that are rounded to this step count as quantized."""
    numbers = np.random.default_rng(0).standard_normal((1, 2, 128, 16))
    native, oracle = (np.rint(numbers / step) * step).astype(np.float32), numbers.astype(np.float32)
    return diff({FIRST: native}, {FIRST: oracle}).causes[0].id == "rounding-noise"


def fp8_limit(layer):
    native, oracle = sides({f"layers.{layer}.values": 0})
    spread = np.random.default_rng(1).uniform(1, 2, SHAPE).astype(np.float32)
    native = {name: (x * spread * 1.001).astype(ml_dtypes.float8_e4m3fn) for name, x in native.items()}
    return max(diff(native, {name: x * spread for name, x in oracle.items()}).explanation.limits.values())


def rotated_row(ratio):
    """Whether a replay is accepted that brings one row of 16 elements this many times closer."""
    before, after = (analysed(error, 0.001, name=FIRST, shape=(1, 1, 1, 16)) for error in (0.001 * ratio, 0.001))
    state = SimpleNamespace(pairs={FIRST: before.pair}, settled=())
    cause = before.pair.cause("rope-offset", "fit", "", "")
    return confirm(state, [Hypothesis(cause, before, lambda _: after.pair, fitted_numbers=2)]) is not None


def advises_a_floor(error):
    native, oracle = sides({FIRST: error})
    notes = diff({FIRST: native[FIRST].astype(BF16)}, oracle).explanation.notes
    return any("--floor" in note for note in notes)


PROBES = {
    "COARSE_GRID": (on_a_grid, 0.03),
    "QUANTIZED_GROWTH": (lambda x: fp8_limit(20) > x, 0.169),
    "QUANTIZED_LIMIT": (lambda x: fp8_limit(20) > x, 0.169),
    "TF32_SPREAD": (lambda x: passes({FIRST: x}), 1.8 * 2**0.25 * 0.21 * 2**-10),
    "EVIDENCE": (rotated_row, np.exp(20 / 16)),
    "NEAR_THE_NOISE": (advises_a_floor, 4 * 2**-7),
    "FIRST_LAYER_NOISE": (lambda x: passes({FIRST: x}), 2.5 * F),
    "LONG_SUMS": (lambda x: passes({FIRST: x}), 2.5 * F),
    "FIRST_LAYER_LIMIT": (lambda x: passes({FIRST: x}), 2.5 * F),
    "ANGLE_ERROR": (lambda x: passes({"layers.0.keys": x}, (1, 1, 1024, 16)), 2.0**-13),
    "CODE_RANGE": (quantized_passes, 5),
    "PROBES_PER_LAYER": (lambda x: floor_of_probe_40() > x, F * 23**0.5),
    "LAYER_GROWTH": (lambda x: passes({FIRST: 2 * F, "layers.1.values": x}, (1, 8, 64, 16)), 6 * F),
    "LOWEST_LIMIT": (lambda x: passes({FIRST: F / 4, "layers.1.values": x}, (1, 8, 64, 16)), 2 * 3**0.5 * F),
    "HIGHEST_LIMIT": (lambda x: passes({"layers.1.values": x}, (1, 8, 64, 16)), 5 * 3**0.5 * F),
    "MOST_NOISE": (lambda x: NoiseLimit(1, 0, 1, 1).scaled(1).limit > x, 0.5),
    "SECOND_CAUSE": (after_a_boundary, 1.5 * 5 * 3**0.5 * F),
    "MEASURED_LIMIT": (lambda x: with_floor(x, 2 * F), 2.5 * 2**0.5 * 2 * F),
    "UNRELATED_FLOOR": (lambda x: with_floor(F, x), 20 * 3**0.5 * F),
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
    "GROSS": (swapped_heads, 0.1),
    "REPLAY_GAIN": (lambda x: outcome_of(analysed(0.01), analysed(x)), 0.007),
    "MENDED_ROWS": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(np.where(100 * x > ROWS, 0.01, 1))), 0.6),
    "PARTIAL_GAIN": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(x, limit=0.03)), 0.125),
    "DOWNSTREAM_LEAP": (leap, 2**0.5 / 3),
    "ORDINARY_DIFFERENCES": (zero_among, 64),
    "TRUNCATED_ELEMENTS": (truncated, 40),
    "OWN_FAULT": (blamed, 0.03),
    "LEAK_DECAY": (lambda x: ids(layer(9, np.where(ROWS < 99, x, 8 * F) * np.where(ROWS == 0, 400, 1))), 20 * F),
    "ISOLATED_ROWS": (lambda x: ids(layer(1, scattered(x) * 0.1 + F)), 0.155),
    "BOUNDARY_RISE": (lambda x: ids(layer(1, np.where(ROWS < 50, 4 * F, x * np.where(ROWS < 60, 1, 100)))), 8 * F),
    "EVENT_SIZE": (lambda x: events(at((0, 3, 3, 3), x, 0.001)), 0.03),
    "EVENT_ROWS": (lambda x: events(scattered(x) * 0.5 + F), 0.205),
    "EVENT_ELEMENTS": (lambda x: events((np.random.default_rng(0).random(SHAPE) < x) * 0.5 + F), 0.05),
}


def test_every_threshold_has_a_probe():
    assert set(PROBES) == {name for name in vars(thresholds) if name.isupper()}


@pytest.mark.parametrize("name", PROBES)
def test_a_threshold_decides_where_it_should(name, monkeypatch):
    (probe, size), value = PROBES[name], getattr(thresholds, name)
    assert probe(0.95 * size) != probe(1.05 * size)
    for moved in (0.75 * value, 1.25 * value):
        monkeypatch.setattr(thresholds, name, moved)
        assert probe(0.95 * size) == probe(1.05 * size)
