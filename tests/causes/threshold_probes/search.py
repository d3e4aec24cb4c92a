"""Probes of the search through a stage, and of the replays that it accepts."""

from types import SimpleNamespace

import numpy as np
from causes.threshold_probes.cases import FIRST, ROWS, analysed, sides
from causes_cases import diff

from cacheoracle.causes.replay import Hypothesis, confirm, outcome_of


def swapped_heads(distance):
    """Two heads that are only this far apart."""
    first, second = (side[FIRST] for side in sides({FIRST: distance}, (1, 1, 16, 16)))
    result = diff({FIRST: np.concatenate([first, second], 1)}, {FIRST: np.concatenate([second, first], 1)})
    return result.causes[0].id == "head-order"


def leap(first):
    native, oracle = sides({FIRST: first, "layers.1.values": 0})
    return len(diff(native | {"layers.1.values": oracle["layers.1.values"][:, ::-1]}, oracle).causes)


def rotated_row(ratio):
    """Whether a replay is accepted that brings one row of 16 elements this many times closer."""
    before, after = (analysed(error, 0.001, name=FIRST, shape=(1, 1, 1, 16)) for error in (0.001 * ratio, 0.001))
    state = SimpleNamespace(pairs={FIRST: before.pair}, settled=())
    cause = before.pair.cause("rope-offset", "fit", "", "")
    return confirm(state, [Hypothesis(cause, before, lambda _: after.pair, fitted_numbers=2)]) is not None


PROBES = {
    "EVIDENCE": (rotated_row, np.exp(20 / 16)),
    "GROSS": (swapped_heads, 0.1),
    "REPLAY_GAIN": (lambda x: outcome_of(analysed(0.01), analysed(x)), 0.007),
    "MENDED_ROWS": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(np.where(100 * x > ROWS, 0.01, 1))), 0.6),
    "PARTIAL_GAIN": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(x, limit=0.03)), 0.125),
    "DOWNSTREAM_LEAP": (leap, 2**0.5 / 3),
}
