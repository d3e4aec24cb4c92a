"""Probes of the numbers that tell one cause from another."""

import numpy as np
from causes.threshold_probes.cases import FIRST, ROWS, SHAPE, F, at, compared, ids, layer, sides
from causes_cases import BF16, diff

from cacheoracle.causes.events import find_events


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


def events(errors):
    return find_events(compared(errors, "probe")).count > 0


def scattered(share):
    return np.isin(ROWS, np.arange(round(100 * share)) * 3 + 5)


def advises_a_floor(error):
    native, oracle = sides({FIRST: error})
    notes = diff({FIRST: native[FIRST].astype(BF16)}, oracle).explanation.notes
    return any("--floor" in note for note in notes)


PROBES = {
    "NEAR_THE_NOISE": (advises_a_floor, 4 * 2**-7),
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
