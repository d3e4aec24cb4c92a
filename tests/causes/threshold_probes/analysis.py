"""Probes of the damage under a tensor's limit: in rows, heads, dims, signs and elements."""

import numpy as np
from causes.threshold_probes.cases import SHAPE, analysed, at, sides
from causes_cases import BF16, diff


def bad_row(error, rest=1e-4, **noise):
    return analysed(at(np.s_[:, :, 50], error, rest), **noise).bad_rows.any()


def leaning(epsilons):
    errors = {f"layers.{n}.values": 0.4 * 2**-7 for n in range(4)}
    native, oracle = sides(errors, gain=-epsilons * 2**-7)
    spread = np.random.default_rng(1).uniform(1, 2, SHAPE).astype(np.float32)
    native, oracle = (
        {n: (x * spread).astype(BF16) for n, x in native.items()},
        {n: x * spread for n, x in oracle.items()},
    )
    return diff(native, oracle).passed


PROBES = {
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
}
