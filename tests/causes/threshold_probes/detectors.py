"""Probes of the numbers that tell one cause from another."""

import numpy as np
from causes.threshold_probes.cases import (
    FIRST,
    KEYS,
    ROWS,
    SHAPE,
    SMALL,
    F,
    analysed,
    analysis_of,
    proposed,
    sides,
    stage,
)
from causes_cases import BF16, diff

from cacheoracle.causes.detectors import layers, layout, rounding, rows, unknown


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


def advises_a_floor(error):
    native, oracle = sides({FIRST: error})
    notes = diff({FIRST: native[FIRST].astype(BF16)}, oracle).explanation.notes
    return any("--floor" in note for note in notes)


def other_token(where, error, rest=1.0):
    """Whether a row is taken for another token's if it has this error in some places, and `rest` in the others."""
    errors = np.zeros((1, 2, 8, 100))
    errors[:, :, 5] = rest
    errors[:, :, 5][where] = error
    return bool(proposed(rows.other_rows, *sides({FIRST: errors}, errors.shape)))


def tries_position_zero(error, dims=16):
    return bool(proposed(layout.rope_layout_at_position_zero, *sides({KEYS: error}, (1, 1, 4, int(dims))), limit=0.1))


def tries_other_axes(error):
    native, oracle = sides({FIRST: error}, SMALL)
    transposed = {FIRST: native[FIRST].transpose(0, 2, 1, 3).reshape(SMALL)}
    return "axis-order" in [cause.id for cause in proposed(layout.misplaced, transposed, oracle)]


def holds_next_layer(from_next, from_own=1.4):
    """The native's first layer is this far from the oracle's second, and that far from the oracle's first."""
    native = sides({FIRST: 0}, SMALL)[0][FIRST]
    oracle = {FIRST: native / (1 + from_own), "layers.1.values": native / (1 + from_next)}
    causes = proposed(layers.other_layers, {FIRST: native, "layers.1.values": -native}, oracle)
    return "layer-order" in [cause.id for cause in causes]


def looks_truncated(lower=0.5, higher=0.0, others=1.0):
    """Shares of the elements are one step lower or higher. The equal ones are `others` times as large."""
    place = np.arange(8000).reshape(80, 100) / 8000
    steps = np.where(place < lower, -1, place < lower + higher)
    oracle = (np.random.default_rng(0).uniform(1.1, 1.9, place.shape) * np.where(steps, 1, others)).astype(BF16)
    native = (oracle.view(np.int16) + steps.astype(np.int16)).view(BF16)
    return bool(proposed(rounding.truncation, {"x": native}, {"x": oracle}))


def keys_have_own_fault(count):
    state = stage(*sides({FIRST: 0.1, KEYS: np.where(int(count) > ROWS, 1, 0.1)}, (1, 1, 100, 16)))
    return state.shared_damage(analysis_of(state.pairs[FIRST], limit=0.03))[1]


def described(error, gain=0.0):
    return proposed(unknown.unknown, *sides({FIRST: error}, SMALL, gain))[0].details


def like_noise_of(error):
    return unknown._coarser_dtype(analysed(error, shape=SMALL, epsilon=2**-10))


def jumps(ratio):
    return "jump" in diff(*sides({"1.norm": 0.05, "2.pool": 0.05 * ratio}, SMALL)).causes[0].details


PROBES = {
    "PROBE_JUMP": (jumps, 10),
    "NEAR_THE_NOISE": (advises_a_floor, 4 * 2**-7),
    "ORDINARY_DIFFERENCES": (zero_among, 64),
    "TRUNCATED_ELEMENTS": (truncated, 40),
    "OWN_FAULT": (blamed, 0.03),
    "OTHER_TOKEN": (lambda x: other_token(..., x), 0.3),
    "OTHER_TOKEN_ELEMENTS": (lambda x: other_token(np.s_[..., round(100 * x) :], 0), 0.5),
    "UNEVEN_HEADS": (lambda x: other_token(np.s_[:, 0], x), 0.25),
    "WRONG_FIRST_ROW": (tries_position_zero, 0.4),
    "MATCHED_ELEMENTS": (lambda x: tries_position_zero(1, dims=x), 16),
    "WRONG_AXES": (tries_other_axes, 0.7),
    "SAME_LAYER": (holds_next_layer, 0.6),
    "NEARER_LAYER": (lambda x: holds_next_layer(x, from_own=0.4), 0.2),
    "TRUNCATION_GAIN": (lambda x: looks_truncated(others=np.sqrt(1 / x**2 - 1)), 0.5),
    "TRUNCATED_SHARE": (lambda x: looks_truncated(lower=1 - x), 0.25),
    "TRUNCATION_EXCEPTIONS": (lambda x: looks_truncated(higher=x / 2), 0.01),
    "OWN_FAULT_ROWS": (keys_have_own_fault, 10),
    "ONE_FACTOR": (lambda x: described(0.1 * np.sqrt(1 / x**2 - 1), gain=0.1)["factor"] is None, 0.9),
    "LEAST_LIKE_NOISE": (like_noise_of, 0.3 * 0.4 * 2**-7),
    "MOST_LIKE_NOISE": (like_noise_of, 2 * 0.4 * 2**-7),
}
