"""Mistakes that the NumPy port makes, which shares no code with the catalogue. tools/mistake-table runs them all."""

import pytest
from port.cases import LOCATED, NAMED, run_check
from port.trials import SeededModels, draw_trial

NAMEABLE = (
    "eps-large gain-off-by-one mean-subtracted qk-norms-skipped biases-dropped silu-or-gelu embedding-root "
    "scores-wrong-root score-cap-dropped window-missing heads-modulo mlp-onto-normed experts-renormalised "
    "qkv-cut-by-group nibbles-swapped previous-mlp q8_0 squares-overflow rope-base-in-decode rope-offset-in-queries"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "outcome"),
    [*((name, NAMED) for name in NAMEABLE.split()), ("tail-dropped", LOCATED), ("projections-clipped", LOCATED)],
)
def test_a_planted_mistake_is_named_and_one_that_the_catalogue_lacks_is_not(tmp_path, name, outcome):
    trial = draw_trial(SeededModels(tmp_path / "models"), (name,), seed=0)
    grade = run_check(trial.write(tmp_path / "case"), trial.location, trial.answers)
    assert grade.outcome == outcome, f"{trial.describe()}: {grade.said}"
