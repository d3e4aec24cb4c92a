"""Each threshold has a probe whose answer changes at a stated size, and no longer does if the threshold is moved."""

import pytest
from causes.threshold_probes import analysis, detectors, noise, search

from cacheoracle.causes import thresholds

PROBES = noise.PROBES | analysis.PROBES | search.PROBES | detectors.PROBES


def test_every_threshold_has_a_probe():
    assert set(PROBES) == {name for name in vars(thresholds) if name.isupper()}


@pytest.mark.parametrize("name", PROBES)
def test_a_threshold_decides_where_it_should(name, monkeypatch):
    (probe, size), value = PROBES[name], getattr(thresholds, name)
    assert probe(0.95 * size) != probe(1.05 * size)
    for moved in (0.75 * value, 1.25 * value):
        monkeypatch.setattr(thresholds, name, moved)
        assert probe(0.95 * size) == probe(1.05 * size)
