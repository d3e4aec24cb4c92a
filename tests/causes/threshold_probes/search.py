"""Probes of the search through a stage, and of the replays that it accepts."""

from types import SimpleNamespace

import numpy as np
from causes.threshold_probes.cases import (
    FIRST,
    KEYS,
    ROWS,
    SMALL,
    analysed,
    analysis_of,
    at,
    noisy_pair,
    paired,
    sides,
    stage,
)
from causes_cases import diff

from cacheoracle.causes.noise import NoiseModel
from cacheoracle.causes.replay import Hypothesis, _evidence, _replayed_pairs, confirm, outcome_of
from cacheoracle.causes.search import _at_first_probe, _keys_are_suspect, _plain_noise, search_stage
from cacheoracle.causes.stage import Budget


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
    before, after = (analysed(error, shape=(1, 1, 1, 16), floor=0.001) for error in (0.001 * ratio, 0.001))
    state = SimpleNamespace(pairs={FIRST: before.pair}, settled=())
    cause = before.pair.cause("rope-offset", "fit", "", "")
    return confirm(state, [Hypothesis(cause, before, lambda _: after.pair, fitted_numbers=2)]) is not None


def searched(errors, **known):
    return search_stage(stage(*sides(errors, SMALL), **known)).state


def passes_unread(error, largest=None):
    """The noise of layer 5 in bfloat16 has a limit of 0.052."""
    pair = noisy_pair(at((0, 3, 3, 3), largest or error, error), "layers.5.values")
    return _plain_noise(SimpleNamespace(noise=NoiseModel(2**-7, 30, 0)), pair) is not None


def suspect(error, rows=8, keys_error=None, angle_error=0.0):
    state = SimpleNamespace(keys_error=keys_error, noise=NoiseModel(0, 1, angle_error), budget=Budget(0))
    return _keys_are_suspect(state, analysed(error, KEYS, (1, 2, int(rows), 16)))


def found_downstream(error):
    """Whether swapped heads with this further error are found after a cause that left an error of 0.02."""
    native, oracle = sides({FIRST: error}, SMALL)
    state = stage({FIRST: native[FIRST][:, ::-1]}, oracle, tainted_from={FIRST: 0}, largest_damage=0.02)
    return bool(search_stage(state).state.causes)


def blames_the_probe(error, limit):
    """The values are off by 0.1, which is damage to the whole or only to rows, as the limit has it."""
    state = stage(*sides({"layers.0.input": error, FIRST: 0.1}, SMALL))
    return _at_first_probe(state, analysis_of(state.pairs[FIRST], limit=limit))[1].pair.name != FIRST


def lost_elements(count):
    """The cause where this many rows hold one element each, and the native has zeros there."""
    native, oracle = sides({FIRST: 0}, SMALL)
    native[FIRST][:, :, 5 : 5 + int(count)] = oracle[FIRST][:, :, 5 : 5 + int(count)] = 0
    oracle[FIRST][0, 0, 5 : 5 + int(count), 0] = 0.1
    return search_stage(stage(native, oracle)).state.causes[0].id


def accepts(before, after):
    """Whether a replay is accepted that changes the errors in this way."""
    tested, replayed = analysed(before, limit=0.03), noisy_pair(after)
    state = SimpleNamespace(pairs={FIRST: tested.pair}, settled=())
    cause = tested.pair.cause("rope-offset", "fit", "", "")
    return confirm(state, [Hypothesis(cause, tested, lambda _: replayed)]) is not None


def outcome_with_energy(share):
    after = paired(*(side[FIRST] * share**0.5 for side in sides({FIRST: 0.001}, SMALL)))
    return outcome_of(analysed(0.5, shape=SMALL), analysis_of(after))


def mended(rows, error=0.2):
    """The outcome of mending this many rows, while the last row stays wrong."""
    after = np.where(ROWS == 99, 0.2, 0.01)
    return outcome_of(analysed(np.where(int(rows) > ROWS, error, after), limit=0.03), analysed(after, limit=0.03))


def keys_are_replayed(before, after):
    """The replay mends the values, and changes the error of their keys in this way."""
    state = stage(*sides({FIRST: 1, KEYS: before}, SMALL))
    replayed = stage(*sides({FIRST: 0, KEYS: after}, SMALL)).pairs
    hypothesis = Hypothesis(None, replay=lambda pair: replayed[pair.name], scope="misplaced")
    return replayed[KEYS] in _replayed_pairs(state, hypothesis, FIRST)


PROBES = {
    "EVIDENCE": (rotated_row, np.exp(20 / 16)),
    "GROSS": (swapped_heads, 0.1),
    "REPLAY_GAIN": (lambda x: outcome_of(analysed(0.01), analysed(x)), 0.007),
    "MENDED_ROWS": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(np.where(100 * x > ROWS, 0.01, 1))), 0.6),
    "PARTIAL_GAIN": (lambda x: outcome_of(analysed(1, limit=0.03), analysed(x, limit=0.03)), 0.125),
    "DOWNSTREAM_LEAP": (leap, 2**0.5 / 3),
    "PLAIN_NOISE": (passes_unread, 0.026),
    "PLAIN_ELEMENT": (lambda x: passes_unread(0.01, x), 0.08),
    "PLAIN_ROUNDING": (lambda x: passes_unread(1e-4, x), 8 * 2**-8),
    "SUSPECT_RISE": (suspect, 0.012),
    "SUSPECT_FLOORS": (lambda x: suspect(x, keys_error=0.001), 0.005),
    "SUSPECT_ANGLES": (lambda x: suspect(x, angle_error=0.02), 0.04),
    "SUSPECT_ROWS": (lambda x: suspect(0.1, rows=x), 4),
    "INHERITED_LIMIT": (found_downstream, 0.03),
    "CLEAN_ROWS": (lambda x: bool(searched({FIRST: 0.01}, tainted_from={FIRST: int(x)}, largest_damage=1).causes), 4),
    "PROBE_SHARE": (lambda x: blames_the_probe(x, limit=0.03), 0.08),
    "COPIED_ERROR": (lambda x: blames_the_probe(0.1 * (1 + x), limit=0.4), 0.05),
    "STRAY_ELEMENTS": (lost_elements, 3),
    "CLOSER": (lambda x: accepts(np.where(ROWS == 0, 100, 0.2), np.where(ROWS == 0, 100 * x, 0.001)), 0.98),
    "LOST_ENERGY": (outcome_with_energy, 0.01),
    "WRONG_ROW": (lambda x: mended(50, x), 0.06),
    "MENDED_BY_CHANCE": (mended, 4),
    "EVIDENCE_FLOORS": (lambda x: _evidence(analysed(x, shape=SMALL), analysed(0, shape=SMALL)) > 0, 0.0025),
    "REPLAY_HELPS": (lambda x: keys_are_replayed(0.1, 0.1 * x), 0.95),
    "OTHER_DATA": (lambda x: keys_are_replayed(x, x), 0.5),
    "KEYS_FOLLOW": (lambda x: keys_are_replayed(1, x), 1.1),
}
