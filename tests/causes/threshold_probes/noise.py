"""Probes of the floor and of the limit for a whole tensor."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from causes.threshold_probes.cases import FIRST, ROWS, SHAPE, F, noisy_pair, passes, sides
from causes_cases import diff, dump

from cacheoracle.causes.noise import NoiseLimit, NoiseModel, estimate
from cacheoracle.errors import CacheOracleError
from cacheoracle.tensors.hints import Quantization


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


def after_a_boundary(second):
    """The number of causes where the first layer's values are wrong from position 50 on, and the next has an error."""
    native, oracle = sides({FIRST: (ROWS[:64] >= 50) * 0.1 + F / 2, "layers.1.values": second}, (1, 8, 64, 16))
    return len(diff(native, oracle).causes)


def floor_of_probe_40():
    return diff(*sides({f"probe{n}": F for n in range(41)}, (8,))).explanation.floors[None, "probe40"]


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


def noise_in(layer, **model):
    return NoiseModel(0, 30, 0, **model).limit_for(noisy_pair(0, f"layers.{layer}.values", (1, 1, 100, 4)))


def remembers_first_layer(layer):
    first, later = (noisy_pair(0, f"layers.{n}.values", (1, 1, 100, 4)) for n in (0, int(layer)))
    model = NoiseModel(2**-7, 30, 0)
    return model.with_clean(first, 1e-4).limit_for(later).limit < model.limit_for(later).limit


def floors_allowed_in_three_rows():
    noise = NoiseModel(2**-7, 30, 0).limit_for(noisy_pair(0, "layers.20.values", (1, 1, 3, 4)))
    return noise.limit / noise.floor


PROBES = {
    "COARSE_GRID": (on_a_grid, 0.03),
    "QUANTIZED_GROWTH": (lambda x: fp8_limit(20) > x, 0.169),
    "QUANTIZED_LIMIT": (lambda x: fp8_limit(20) > x, 0.169),
    "TF32_SPREAD": (lambda x: passes({FIRST: x}), 1.8 * 2**0.25 * 0.21 * 2**-10),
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
    "ROUNDINGS_PER_LAYER": (lambda x: estimate(1, 20) > x, 0.4 * 41**0.5),
    "QUANTIZED_PER_LAYER": (lambda x: noise_in(6, code_step=0.01).floor > x, 0.008),
    "CODE_FLIPS": (lambda x: noise_in(0, code_step=0.2, same_codes=True).floor > x, 0.05),
    "EARLIER_LAYERS": (remembers_first_layer, 4),
    "ROW_IN_TENSOR": (lambda x: floors_allowed_in_three_rows() > x, 1.25 * 15 / 2),
}
