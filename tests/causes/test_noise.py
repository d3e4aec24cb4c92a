import numpy as np
import pytest
from causes_cases import BF16, cache, copied, diff, named, noisy
from faults.engine import Engine
from faults.models import seeded

from cacheoracle.errors import CacheOracleError

NOISE = [("rounding-noise", "pattern")]


def changed(change, name="layers.2.values", shape=(1, 8, 48, 64)):
    oracle = cache(shape=shape)
    native = noisy(oracle)
    numbers = native[name].astype(np.float32)
    change(numbers, np.random.default_rng(3))
    return native | {name: numbers.astype(BF16)}, oracle


def added(where, size):
    def change(x, rng):
        x[where] += size * rng.standard_normal(x[where].shape)

    return change


def test_noise_passes_and_says_what_it_could_have_missed():
    result = diff(*changed(added(np.s_[:], 0)))
    (cause,) = result.causes
    assert (named(result), result.verdict) == (NOISE, "within-tolerance")
    assert cause.details["sensitivity"] == max(result.explanation.limits.values()) < 0.03
    assert len(result.explanation.floors) == 6


@pytest.mark.parametrize(
    "change",
    [
        added(np.s_[:, 3], 0.025),
        added(np.s_[:, 1, :, 5], 0.1),
        added(np.s_[:, :, 20], 0.06),
        added(np.s_[:, :, 36:], 0.015),
        lambda x, _: np.multiply(x, 1.01, out=x),
        lambda x, _: x.__setitem__((0, 2, 7, 9), x[0, 2, 7, 9] + 0.25),
    ],
    ids=["head", "dim", "row", "step", "sign", "element"],
)
def test_structure_under_the_limit_is_no_noise(change):
    result = diff(*changed(change))
    assert result.outcomes[-1].comparison.relative_error < result.explanation.limits[None, "layers.2.values"]
    assert (result.exit_status, result.causes[0].tensor) == (1, "layers.2.values")


def test_one_step_in_one_element_is_noise_but_many_steps_are_not():
    for steps, status in ((1, 0), (16, 1)):
        native = copied(oracle := cache())
        oracle["layers.1.values"][0, 1, 5, 5] = native["layers.1.values"][0, 1, 5, 5] = 1.5
        native["layers.1.values"].view(np.uint16)[0, 1, 5, 5] += steps
        assert diff(native, oracle).exit_status == status


def test_a_flipped_exponent_bit_is_no_noise_even_in_a_tiny_value():
    native = copied(oracle := cache())
    oracle["layers.1.keys"][0, 1, 5, 5], native["layers.1.keys"][0, 1, 5, 5] = 2**-13, 2**-12
    assert named(diff(native, oracle)) == [("unknown", "pattern")]


def test_short_mantissas_of_a_mask_do_not_loosen_float32():
    mask = np.tri(32, dtype=np.float32)
    assert diff({"mask": mask + np.float32(2**-7) * mask[::-1]}, {"mask": mask}).exit_status == 1


@pytest.fixture(scope="module")
def runs():
    rng = np.random.default_rng(4)
    model = seeded(rng)
    tokens = model.prompt(rng, 30)
    engines = {"exact": Engine("float32"), "oracle": Engine("bfloat16"), "native": Engine("bfloat16", "tiled")}
    other = {"other": Engine("float32").prefill(model, tokens[::-1])}
    return {name: engine.prefill(model, tokens) for name, engine in engines.items()} | other


def test_a_measured_floor_is_the_oracles_own_distance_from_float32(runs):
    result = diff(runs["native"], runs["oracle"], floor=runs["exact"])
    exact, oracle = (runs[side]["layers.2.values"].astype(np.float64) for side in ("exact", "oracle"))
    own = np.linalg.norm(exact - oracle) / np.linalg.norm(oracle)
    assert (named(result), result.causes[0].details["floor"]) == (NOISE, "measured")
    assert result.explanation.floors[None, "layers.2.values"] == pytest.approx(own * 2**0.5, rel=1e-3)


def test_a_floor_can_show_that_a_float32_dump_was_computed_in_bfloat16(runs):
    native = noisy({name: x.astype(np.float32) for name, x in runs["native"].items()}, 1e-5)
    unaided = diff(native, runs["exact"])
    assert (unaided.exit_status, "computed in bfloat16" in unaided.causes[0].summary) == (1, True)
    assert named(diff(native, runs["exact"], floor=runs["oracle"])) == NOISE


@pytest.mark.parametrize("floor", ["other", None])
def test_a_floor_from_another_run_is_refused(runs, floor):
    with pytest.raises(CacheOracleError, match="cannot measure the oracle's noise"):
        diff(runs["native"], runs["oracle"], floor=runs[floor] if floor else {"x": np.ones(3)})


def test_a_replay_that_leaves_more_than_noise_is_no_fit():
    oracle, other = cache(shape=(1, 4, 40, 64)), cache(shape=(1, 4, 40, 64), seed=5)
    native = {name: array[:, ::-1].copy() for name, array in noisy(oracle).items()}
    assert named(diff(native, oracle)) == [("head-order", "fit")]
    for name, array in native.items():
        array[:, :, 30:] = other[name][:, :, 30:]
    assert named(diff(native, oracle)) == [("head-order", "pattern"), ("token-mismatch", "pattern")]
