import numpy as np
import pytest
from causes_cases import BF16, copied, diff, named, noisy

from cacheoracle.causes.events import find_events

AXES = "batch", "position", "dim"


def probes(shape=(8, 64)):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name in ("1.fwd.norm", "2.agrad.pool", "3.agrad.norm")}


def with_tie(oracle):
    native = noisy(oracle, 1e-7)
    native["2.agrad.pool"][5, 40:42] += [1.25, -1.25]
    native["3.agrad.norm"][5, 40:42] += [0.5, -0.7]
    return native


def test_a_pair_is_one_event_and_leaves_the_statistics():
    result = diff(with_tie(oracle := probes()), oracle)
    events = find_events(result.outcomes[1].comparison)
    assert named(result) == [("routing-event", "pattern")]
    assert (events.count, events.elements, events.listed[0].index, events.listed[0].paired) == (1, 2, (5, 40), True)
    assert events.max_error < 1e-6
    assert result.outcomes[1].comparison.max_error == pytest.approx(1.25)


def test_a_rerouted_token_is_one_event_with_its_position():
    native = noisy(oracle := probes((1, 12, 64)), 1e-7)
    native["2.agrad.pool"][0, 7] *= -1
    result = diff(native, oracle, axes=AXES)
    events = find_events(result.outcomes[1].comparison)
    assert (events.count, events.listed[0].position, result.causes[0].params) == (1, 7, {"position": 7})


def test_a_wrong_formula_is_no_event():
    native = noisy(oracle := probes(), 1e-7)
    native["3.agrad.norm"] *= np.linspace(0.5, 1.5, 64, dtype=np.float32)
    result = diff(native, oracle)
    assert find_events(result.outcomes[2].comparison).count == 0
    assert (named(result), result.causes[0].details["last_clean"]) == ([("unknown", "pattern")], "2.agrad.pool")


def test_a_tie_does_not_hide_a_wrong_formula_after_it():
    native = with_tie(oracle := probes())
    native["3.agrad.norm"] *= 2
    assert [cause.id for cause in diff(native, oracle).causes] == ["routing-event", "unknown"]


def routed(margin, *, choice=True):
    scores = np.tile(np.linspace(0.1, 0.8, 8, dtype=np.float32), (1, 10, 1))
    scores[0, 6, 5] = scores[0, 6, 6] - np.float32(margin)
    output = np.random.default_rng(0).standard_normal((1, 10, 32), np.float32)
    oracle = {"layers.0.router.scores": scores, "layers.0.router.experts": np.tile(np.int32([6, 7]), (1, 10, 1))}
    native = copied(oracle := oracle | {"layers.0.output": output})
    native["layers.0.router.scores"][0, 6, 5] += np.float32(2e-7)
    native["layers.0.router.experts"][0, 6, 0] = 5
    native["layers.0.output"][0, 6] *= -1
    for side in () if choice else (native, oracle):
        del side["layers.0.router.experts"]
    return diff(native, oracle, axes=AXES, in_execution_order=True, config={"num_experts_per_tok": 2})


@pytest.mark.parametrize("choice", [True, False])
def test_router_scores_prove_a_tie_by_its_margin(choice):
    (cause,) = routed(1e-7, choice=choice).causes
    assert (cause.id, cause.proof, cause.params) == ("routing-event", "fit", {"position": 6})
    assert cause.details["margin"] == pytest.approx(1e-7, rel=0.3)


def test_another_expert_at_a_wide_margin_is_no_tie():
    (cause,) = routed(0.05).causes
    assert (cause.id, "no tie" in cause.summary) == ("unknown", True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16])
@pytest.mark.parametrize("ties", [1, 3])
def test_ties_in_a_real_max_pool(dtype, ties):
    rng = np.random.default_rng(ties)
    x, upstream = rng.standard_normal((6, 32, 4)).astype(dtype), rng.standard_normal((6, 32, 1)).astype(dtype)
    x[2, :ties, 1:3] = 5

    def step(winners):
        gradient = ((np.arange(4) == winners[..., None]) * upstream.astype(np.float64)).astype(dtype)
        return {"1.fwd.pool": x.max(-1), "2.agrad.pool": gradient.reshape(6, -1)}

    first, last = x.argmax(-1), 3 - x[..., ::-1].argmax(-1)
    result = diff(step(first), step(last))
    assert [cause.id for cause in result.causes] == ["routing-event"]
    assert find_events(result.outcomes[1].comparison).count == np.count_nonzero(first != last) >= ties
