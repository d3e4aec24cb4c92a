"""Each threshold has a probe whose answer changes at a stated size, and no longer does if the threshold is moved."""

import pytest
from causes.threshold_probes import analysis, detectors, noise, patterns, precision, rope, search

from cacheoracle.causes import thresholds

AREAS = noise, precision, analysis, search, detectors, patterns, rope
PROBES = {name: probe for area in AREAS for name, probe in area.PROBES.items()}
# A quarter of these is less than one, so they are moved by one.
SMALL_COUNTS = {"EARLIER_LAYERS", "SINK_DEPTH", "FLIPPED_BIT", "STRAY_ELEMENTS", "MENDED_BY_CHANCE", "EARLY_BOUNDARY"}


def test_every_threshold_has_a_probe():
    assert set(PROBES) == {name for name in vars(thresholds) if name.isupper()}


@pytest.mark.parametrize("name", PROBES)
def test_a_threshold_decides_where_it_should(name, monkeypatch):
    (probe, size), value = PROBES[name], getattr(thresholds, name)
    assert probe(0.95 * size) != probe(1.05 * size)
    step = 1 if name in SMALL_COUNTS else value / 4
    for moved in (value - step, value + step):
        monkeypatch.setattr(thresholds, name, moved)
        assert probe(0.95 * size) == probe(1.05 * size)
