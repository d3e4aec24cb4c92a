import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_cases import judged

from cacheoracle.experiments.sweep.errors import tier_of
from cacheoracle.experiments.sweep.spread import Spread


def spread_of(native, oracle, sample="only"):
    return Spread.of(judged({"x": native}, {"x": oracle}).outcomes[0].comparison, sample)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=4), st.integers(0, 99), st.floats(0.05, 1))
def test_samples_of_any_size_add_up_to_the_statistics_of_all_their_elements(sizes, seed, share):
    random, total, errors, oracles = np.random.default_rng(seed), Spread(), [], []
    for sample, size in enumerate(sizes):
        oracle = random.standard_normal(size)
        native = oracle + (random.random(size) < share) * 10 ** random.uniform(-9, 2, size)
        total.add(spread_of(native, oracle, str(sample)))
        errors.append(np.abs(native - oracle))
        oracles.append(oracle)
    error = np.concatenate(errors)
    assert (total.elements, total.differing, total.largest) == (error.size, np.count_nonzero(error), error.max())
    assert total.mean == pytest.approx(error.mean())
    assert total.relative == pytest.approx(np.linalg.norm(error) / np.linalg.norm(np.concatenate(oracles)))
    assert total.largest_in == (str(np.argmax([each.max() for each in errors])) if error.any() else None)
    for quantile in (0.5, 0.99):
        exact = np.quantile(error, quantile, method="inverted_cdf")
        assert exact <= total.quantile(quantile) <= exact * 1.032


def test_what_is_not_finite_is_counted_apart():
    spread = spread_of(np.array([np.nan, 3, 1, np.inf]), np.array([1.0, 1, 1, np.inf]))
    assert (spread.elements, spread.unmeasured, spread.mean, spread.largest) == (2, 2, 1, 2)


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        ("03.agrad.pool", "agrad"),
        ("grad.layers.0.weight", "grad"),
        ("7_forward_conv", "fwd"),
        ("layers.3.keys", "keys"),
        ("gradual", "other"),
        ("12", "other"),
    ],
)
def test_tiers(name, tier):
    assert tier_of(name) == tier
