"""Mistakes that the NumPy port makes, which shares no code with the catalogue. tools/mistake-table runs them all."""

import pytest
from port.cases import LOCATED, NAMED, run_check
from port.trials import SeededModels, draw_pair, draw_trial

NAMEABLE = (
    "gain-off-by-one mean-subtracted qk-norms-skipped biases-dropped silu-or-gelu embedding-root "
    "scores-wrong-root score-cap-dropped window-missing heads-modulo experts-renormalised "
    "qkv-cut-by-group nibbles-swapped previous-mlp squares-overflow rope-base-in-decode rope-offset-in-queries"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed", "outcome"),
    [
        *((name, 0, NAMED) for name in NAMEABLE.split()),
        # With the seed 0, these are drawn too faint to show.
        *((name, 1000, NAMED) for name in ("eps-large", "attention-onto-normed")),
        ("embedding-scaled", 7, NAMED),  # in the first layer, another epsilon gives the same tensors
        ("q4_1", 7, NAMED),  # the weights are stored wider than the engine computes
        ("rope-offset-in-decode", 7, NAMED),  # in one layer, and only in the decode steps
        ("rope-side-by-side", 7, NAMED),  # two mistakes of the catalogue together give the same layout
        ("rope-base-in-decode", 11, NAMED),  # the scaling slows even the second pair
        ("scores-overflow", 11, NAMED),  # the later layers run on inputs that are NaN
        ("sum-overflows", 12, NAMED),  # the noise of its one row of logits lies along one direction
        ("rope-base", 12, NAMED),  # the wrong base is also the default of the config's key
        ("window-pattern-shifted", 1230, NAMED),  # the last layers are no whole period of the pattern
        ("tail-dropped", 0, LOCATED),
        ("projections-clipped", 0, NAMED),  # by a change of the source
    ],
)
def test_a_planted_mistake_is_named_and_damage_is_only_located(tmp_path, name, seed, outcome):
    trial = draw_trial(SeededModels(tmp_path / "models"), (name,), seed)
    grade = run_check(trial.write(tmp_path / "case"), trial.location, trial.answers)
    assert grade.outcome == outcome, f"{trial.describe()}: {grade.said}"


@pytest.mark.slow
def test_a_scaled_embedding_is_not_taken_for_an_epsilon_and_scaled_branches(tmp_path):
    """The keys are normed, so they hold only rounding, which must not steer the fit of the factor."""
    trial = draw_pair(SeededModels(tmp_path / "models"), 21, 4)
    grade = run_check(trial.write(tmp_path / "case"), trial.location, trial.answers)
    assert grade.outcome == NAMED, f"{trial.describe()}: {grade.said}"
