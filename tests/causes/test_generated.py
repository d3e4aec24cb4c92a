"""Faults planted in real forward passes by tools/faults. `tools/fault-table` runs many more seeds."""

import pytest
from faults.catalogue import FAULTS
from faults.trials import run_trial


def described(trial):
    return f"{trial.about}: wanted {trial.answers}, got {trial.result.causes}"


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(name):
    for noisy in (False, True)[: 1 + FAULTS[name].under_noise]:
        trial = run_trial((name,), 2, noisy=noisy)
        assert trial.right, described(trial)
        assert trial.result.exit_status == 1


@pytest.mark.parametrize(
    "names",
    [
        ("rope-base", "head-order"),
        ("rope-pairing", "axis-order"),
        ("rope-base", "rope-layout"),
        ("rope-offset", "kv-swap"),
        ("chunk-reset", "ring-order"),
        ("chunk-reset", "rope-base"),
        ("signed-zero", "flipped-bit"),
        ("head-order", "flipped-bit"),
        ("rope-base", "unwritten-rows"),
    ],
    ids="+".join,
)
def test_two_independent_faults_are_both_named(names):
    trial = run_trial(names, 1, noisy=names[0] != "signed-zero")
    assert trial.right, described(trial)


@pytest.mark.parametrize("seed", range(12))
def test_a_correct_engine_passes_as_noise(seed):
    trial = run_trial((), seed, noisy=True)
    assert trial.result.passed, described(trial)


def test_no_defect_above_the_stated_sensitivity_passes():
    trials = [run_trial(("faint",), seed, noisy=True) for seed in range(20)]
    assert {trial.result.passed for trial in trials} == {True, False}
    assert max(trial.defect for trial in trials) <= 1
    assert not any(trial.wrongly_proven for trial in trials)


@pytest.mark.weights
@pytest.mark.parametrize("name", ["", "rope-base", "rope-offset", "causal-leak", "routing-event", "score-scale"])
def test_smollm2_with_its_outlier_channels_and_attention_sinks(name):
    trial = run_trial((name,) if name else (), 0, noisy=True, real=True)
    assert trial.right, described(trial)
