"""Probes of the numbers that fit a rotation and name its fault."""

import itertools
from types import SimpleNamespace

import numpy as np
from causes.threshold_probes.cases import KEYS, ROWS, SMALL, analysed

from cacheoracle.causes.rope import detect, hypotheses, no_config, positions
from cacheoracle.causes.rope.config import Pairing, RopeSchedule
from cacheoracle.causes.rope.fit import FREE, KeySample, Phases, RopeFault
from cacheoracle.tensors.config import ModelConfig

PAIRING, TABLE = Pairing(True, 0, 8), np.array([1, 0.1, 0.01, 0.001])  # the frequencies of the base 10,000


def phases(angles=0.0, slopes=0.0, rows=8, gain=1.0, noise=0.001, lengths=1.0):
    """Two heads of four pairs. The noise lengthens one head and shortens the other, so no rotation removes it."""
    at = np.arange(int(rows))
    turns = np.random.default_rng(0).uniform(0, 7, (2, at.size, 4))
    oracle = PAIRING.rotate(np.tile([1.0, 0.0], (2, at.size, 4)), turns, lengths)
    native = PAIRING.rotate(oracle, angles + at[:, None] * slopes, gain) * np.array([[[1 + noise]], [[1 - noise]]])
    return Phases(KeySample(native, oracle, at), PAIRING)


def groups_tried(error):
    state = SimpleNamespace(config=ModelConfig({}))
    return len(list(detect._candidates(state, analysed(error, KEYS, SMALL), phases().sample, 0)))


def narrow_pairing_fits(misfit):
    """The last two pairs are rotated, so that a pairing without them leaves `misfit` times the squared error."""
    angle = 0.001 * np.sqrt(2 * (misfit - 1))
    fitting = detect._fitting_phases(phases(np.array([0, 0, angle, angle])).sample, [(0, 8), (0, 4)], 1)
    return Pairing(True, 0, 4) in [each.pairing for each in fitting]


def lacks_yarns_factor(miss):
    rope = RopeSchedule(1e4, {"rope_type": "yarn", "factor": 4})
    faults = itertools.islice(hypotheses.faults_of(phases(gain=(1 + miss) / rope.gain), rope), 3)
    return any("attention_factor" in fault.params for fault in faults)


def reports_a_round_scale(miss):
    """Whether positions that are multiplied by 2 + `miss` are reported as doubled."""
    return hypotheses._multiple(phases(slopes=TABLE * (1 + miss), rows=2), TABLE, TABLE)[0] == 2


def prefers_the_simpler(best, further, floor):
    sample = phases(1.0).sample
    faults = (
        RopeFault("", {}, "", lambda *_, error=error: sample.native / (1 + error), complexity)
        for error, complexity in ((best, 2), (best + further, 1))
    )
    return detect._simplest(faults, sample, floor).complexity == 1


def free_fit(slopes, **more):
    return [fault.kind for fault in hypotheses.free_frequencies(phases(slopes=np.array(slopes), **more), [])]


def pairing_groups(rows):
    return len(list(detect._other_pairings(phases(rows=rows).sample, [(0, 8)], [(0, 8)], [], 1)))


def complexities(angles):
    """Of the tables of frequencies that are guessed from one row."""
    return [complexity for _, complexity in no_config.frequency_tables(phases(np.array(angles), rows=1), 0)]


def names_the_offset(offset):
    shifted = phases(int(offset) * RopeSchedule(10100).frequencies(8), rows=2, noise=1e-6)
    return "offset" in next(positions.offsets(shifted, [], 0)).params


def is_an_offset(angles, rows=8):
    return bool(list(no_config.steady_rotation(phases(np.array(angles), rows=rows), 0)))


PROBES = {
    "ROTATED": (lambda x: phases(x).is_rotated, 0.001 * 2**0.5),
    "ROTATION_RANGE": (lambda x: detect._first_rotated_row(analysed((ROWS == 20) * x + (ROWS >= 50))), 0.05),
    "POSITION_FLOORS": (groups_tried, 0.02),
    "PAIRING_MISFIT": (narrow_pairing_fits, 1.5),
    "LEAST_ROPE_GAIN": (lambda x: phases(gain=np.exp(x)).gain == 1, 0.015),
    "MOST_ROPE_GAIN": (lambda x: phases(gain=np.exp(x)).gain == 1, 0.45),
    "SAME_ROPE_GAIN": (lacks_yarns_factor, 0.02),
    "FIT_SLACK": (reports_a_round_scale, 0.001 * (0.02 * 8 / 1.01) ** 0.5),
    "ONE_ROW_SLACK": (lambda x: complexities(RopeSchedule(1e4 * np.exp(x)).frequencies(8))[0] == 1, 0.035),
    "SAME_FIT": (lambda x: prefers_the_simpler(0.1, x, floor=0), 0.005),
    "SAME_FIT_RANGE": (lambda x: prefers_the_simpler(0, x, floor=0.01), 0.0005),
    "FREE_TABLE_ROWS": (lambda x: free_fit(TABLE, rows=x), 6),
    "FREE_PAIRING_ROWS": (pairing_groups, 8),
    "MISSING_SLOPE": (lambda x: next(no_config.frequencies(phases(slopes=-x * TABLE))).kind, 0.9),
    "FIRST_PAIR_SLOPE": (lambda x: free_fit([-1 - x, -0.1, -0.01, 0]), 0.01),
    "SLOPE_NOISE": (lambda x: free_fit([-1, -0.1, -0.01, x]), 0.001),
    "FAINT_PAIR": (lambda x: free_fit([-1, -0.1, -0.01, 0.5], lengths=np.sqrt([1, 1, 1, x])), 1e-4),
    "OFFSET_ANGLE": (lambda x: FREE in complexities([1 + x, 0.1, 0.01, 0]), 0.06),
    "FREQUENCY_RISE": (lambda x: FREE in complexities([1, 0.1, 0.1 + x, 0]), 0.05),
    "LARGE_OFFSET": (names_the_offset, 32),
    "OFFSET_ROWS": (lambda x: is_an_offset(TABLE, rows=x), 4),
    "SLOWEST_PAIR_ANGLE": (lambda x: is_an_offset([3, 1, 0.5, x]), 0.3),
    "SLOWEST_PAIR_SHARE": (lambda x: is_an_offset([1, 0.5, 0.2, x]), 0.125),
}
