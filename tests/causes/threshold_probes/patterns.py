"""Probes of the patterns that damaged rows make: a causal leak, isolated rows, a boundary or events."""

import numpy as np
from causes.threshold_probes.cases import ROWS, SHAPE, F, at, compared, ids, layer, paired, proposed, sides
from causes_cases import BF16

from cacheoracle.causes.detectors import routing, upstream
from cacheoracle.causes.events import events_in, find_events


def events(errors):
    return find_events(compared(errors, "probe")).count > 0


def scattered(share):
    return np.isin(ROWS, np.arange(round(100 * share)) * 3 + 5)


def by_position(*runs, values=None):
    """The causes in the second layer, whose rows have these errors. Each run is a number of rows and their error."""
    errors = np.concatenate([np.full((int(count), 1), error) for count, error in runs])
    both = {"layers.1.keys": errors, "layers.1.values": errors if values is None else errors * values}
    return proposed(upstream.by_position, *sides(both, (1, 1, len(errors), 16)), limit=0.4)


def shows(kind, *runs, **more):
    return [cause.id for cause in by_position(*runs, **more)] == [kind]


def wrong_rows(first, second):
    return by_position((10, 0), (1, first), (10, 0), (1, second), (10, 0))[0].details["events"]


def events_after(changes, value=0.0, dtype=np.float32, width=64):
    """The events where the first elements of one row hold `value` in the oracle, and change by these amounts."""
    oracle = np.random.default_rng(0).standard_normal((64, width)).astype(dtype).astype(np.float32)
    oracle[3, : len(changes)] = value
    native = oracle.copy()
    native[3, : len(changes)] += changes
    return events_in(paired(native, oracle, "probe"))


def explained_by_an_event(error):
    """One row of 100 brings the tensor's error from 0.01 to this."""
    errors = np.where(ROWS == 3, np.sqrt(100 * error**2 - 0.0099), 0.01)
    return bool(proposed(routing.isolated_events, *sides({"probe": errors}, (100, 16)), limit=0.001))


def second_cause(share, size=100):
    both = sides({"probe": np.arange(int(size)) < share * size}, (1, int(size)))
    return bool(proposed(routing.more_than_an_event, *both, known=frozenset({"isolated-rows"})))


PROBES = {
    "LEAK_DECAY": (lambda x: ids(layer(9, np.where(ROWS < 99, x, 8 * F) * np.where(ROWS == 0, 400, 1))), 20 * F),
    "ISOLATED_ROWS": (lambda x: ids(layer(1, scattered(x) * 0.1 + F)), 0.155),
    "BOUNDARY_RISE": (lambda x: ids(layer(1, np.where(ROWS < 50, 4 * F, x * np.where(ROWS < 60, 1, 100)))), 8 * F),
    "EVENT_SIZE": (lambda x: events(at((0, 3, 3, 3), x, 0.001)), 0.03),
    "EVENT_ROWS": (lambda x: events(scattered(x) * 0.5 + F), 0.205),
    "EVENT_ELEMENTS": (lambda x: events((np.random.default_rng(0).random(SHAPE) < x) * 0.5 + F), 0.05),
    "FAINT_DAMAGE": (lambda x: wrong_rows(0.02, x), 0.01),
    "SHARED_DAMAGE": (lambda x: shows("isolated-rows", (10, 0), (1, 1), (10, 0), values=x), 0.125 / 2**0.5),
    "LEAK_SHARE": (lambda x: shows("causal-leak", (1, 0.1), (100 - int(x), 0), (x - 1, 0.1), (10, 0)), 30),
    "LEAK_ROWS": (lambda x: shows("causal-leak", (x, 0.1), (90, 0)), 8),
    "SHORT_LEAK": (lambda x: shows("causal-leak", (x, 0.1), (20 - int(x), 0)), 5),
    "ISOLATED_PEAK": (lambda x: wrong_rows(1, x), 0.25),
    "ISOLATED_DECAY": (lambda x: shows("isolated-rows", (10, 0), (1, 0.8), (10, x)), 0.016),
    "LASTING_ROWS": (lambda x: shows("isolated-rows", (10, 0), (1, 1), (100 - int(x), 0), (x, 0.03)), 30),
    "QUIET_FLOORS": (lambda x: shows("isolated-rows", (10, 0), (1, 0.1), (10, x)), 0.01),
    "BOUNDARY_TAIL": (lambda x: shows("boundary", (10, 0), (1, 0.03), (10, x)), 0.011),
    "EARLY_BOUNDARY": (lambda x: shows("boundary", (x, 0.01), (20, 0.03)), 4),
    "WEAK_BOUNDARY": (lambda x: shows("boundary", (3, 0.01), (20, x)), 0.04),
    "EVENT_RANGE": (lambda x: events_after([x]) is None, 0.001),
    "EVENT_EPSILONS": (lambda x: events_after([x], dtype=BF16) is None, 8 * 2**-7),
    "EVENT_ROUNDING": (lambda x: events_after([x], 8, BF16) is None, (8 + 16 * 8) * 2**-7),
    "WHOLE_ROW": (lambda x: events_after([1] * int(x), width=256).rows, 32),
    "LONE_ELEMENTS": (lambda x: events_after([1] * int(x), width=16).rows, 5),
    "PAIRED_EPSILONS": (lambda x: events_after([1, x - 1], dtype=BF16).pairs, 4 * 2**-7),
    "PAIRED_ERROR": (lambda x: events_after([1, x - 1]).pairs, 0.001),
    "EVENT_GAIN": (explained_by_an_event, 0.1),
    "WIDE_DAMAGE": (second_cause, 0.75),
    "WIDE_DAMAGE_ELEMENTS": (lambda x: second_cause(1, x), 64),
}
