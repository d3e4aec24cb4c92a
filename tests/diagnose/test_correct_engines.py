"""Correct engines on unusual models. The engine is mlx-lm in bfloat16, with another order of sums."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama
from port.mlx_engine import dump, load
from port.seeded import write_model
from tiny_models import FAMILIES, tiny_model

import cacheoracle
from cacheoracle.diagnose.fit import Trial
from cacheoracle.diagnose.noise import Noise
from cacheoracle.diagnose.observations import Observation
from cacheoracle.diagnose.search import Search
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.tensors.dtypes import FLOAT32


def checked(model, native, seed=0):
    dump(load(model, mx.bfloat16), np.random.default_rng(seed).integers(0, 128, 37).tolist(), native)
    return cacheoracle.check(native, model=model, tolerance="noise")


@pytest.mark.slow
def test_a_model_that_calls_the_parts_of_its_layers_itself_and_has_a_window_passes(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "iquestloopcoder", {"loop_num": 2, "loop_window_size": 8})
    assert checked(tiny_model(tmp_path / "model", "iquestloopcoder"), tmp_path / "native")


@pytest.mark.slow
def test_a_model_that_widens_its_own_activations_is_checked_at_its_weights_dtype(tmp_path, monkeypatch):
    plain = llama.TransformerBlock.__call__

    def widening(block, x, *arguments, **options):
        return plain(block, (x * 1.1).astype(mx.float32), *arguments, **options)

    monkeypatch.setattr(llama.TransformerBlock, "__call__", widening)
    result = checked(tiny_model(tmp_path / "model"), tmp_path / "native")
    assert result
    assert any("--dtype float32" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_float32_engine_that_is_declared_narrower_is_judged_as_float32(tmp_path):
    model = tiny_model(tmp_path / "model")
    dump(load(model, mx.float32), list(range(32)), tmp_path / "native")
    result = cacheoracle.check(tmp_path / "native", model=model, tolerance="noise", dtype="bfloat16")
    assert any("judged as float32" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("declared", [{"dtype": "bfloat16"}, {"weight_format": "bfloat16"}])
def test_a_float32_engine_may_hold_every_parameter_in_a_dtype_that_was_declared(tmp_path, declared):
    folder = write_model(tmp_path / "model", "llama", 1, "float32")
    model = load(folder, mx.bfloat16)
    model.set_dtype(mx.float32)
    dump(model, list(range(32)), tmp_path / "native")
    result = cacheoracle.check(tmp_path / "native", model=folder, tolerance="noise", **declared)
    assert (result.verdict, result.coverage.bound < 1e-4) == ("within-tolerance", True)
    assert result.logits.engine.relative_error < 1e-4 < result.logits.format.relative_error
    assert cacheoracle.check(tmp_path / "native", model=folder, tolerance="noise").causes[0].id == "weight-precision"


def test_any_element_of_a_tensor_that_the_model_rounds_coarsely_may_be_one_step_off():
    random = np.random.default_rng(0)
    exact = random.normal(0, 3, (40, 64))
    plain, *noisy = (np.rint(exact + random.normal(0, size, exact.shape)) for size in (0, 0.005, 0.005, 0.005))
    observation = Observation("layers.0.keys", Moment(0, 0), plain, 0, np.arange(40), FLOAT32)
    assert 1 < Noise.measure(observation, plain, noisy).weights.max() <= 4


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Needs the CPU: elsewhere a route may give the engine's bits, and then no search starts."""
    fits = []
    monkeypatch.setattr(Search, "run", lambda search: fits.append(search.fit))
    checked(tiny_model(tmp_path / "model"), tmp_path / "native")
    return fits[0]


def along_a_noise_run(fit, size):
    """Return a trial whose effect is the first noise run's own error, for which chance rules the standard error."""
    return Trial(
        Mistake("unknown", ""),
        0,
        {each: error - size * fit.noise[each].samples[0] for each, error in fit.errors.items()},
    )


@pytest.mark.cpu
def test_an_engine_with_twice_the_noise_shows_a_mistake_no_more_clearly(fit):
    usual = fit.estimate(along_a_noise_run(fit, 1))
    fit.errors = {each: 2 * error for each, error in fit.errors.items()}
    assert fit.estimate(along_a_noise_run(fit, 1)).from_absent == pytest.approx(usual.from_absent, rel=0.01)


@pytest.mark.cpu
def test_more_noise_runs_correct_a_standard_error_that_one_run_rules(fit):
    trial = along_a_noise_run(fit, 1)
    few, many = fit.estimate(trial), fit.estimate(trial, more_samples=fit._more_samples())
    assert many.value == few.value
    assert few.error / 3 < many.error < 0.95 * few.error


@pytest.mark.slow
def test_one_row_that_went_to_another_expert_proves_no_mistake(tmp_path, monkeypatch):
    model, tokens = tiny_model(tmp_path / "model", "qwen3_moe"), list(range(3, 40))
    plain, calls = mx.argpartition, []

    def tipped(scores, kth, axis=-1):
        order = np.array(mx.argsort(scores, axis=axis))
        if not calls:
            order[..., -1, [kth - 1, kth]] = order[..., -1, [kth, kth - 1]]
        calls.append(kth)
        return mx.array(order)

    monkeypatch.setattr(mx, "argpartition", tipped)
    dump(load(model, mx.bfloat16), tokens, tmp_path / "native")
    monkeypatch.setattr(mx, "argpartition", plain)
    result = cacheoracle.check(tmp_path / "native", model=model, tolerance="noise", budget=10)
    assert calls
    assert [cause.id for cause in result.causes if cause.proof != "pattern"] == []


@pytest.mark.slow
def test_a_mistake_is_named_in_a_model_that_runs_its_layers_twice(tmp_path, monkeypatch):
    pytest.importorskip("mlx_lm.models.nanbeige")
    monkeypatch.setitem(FAMILIES, "nanbeige", {"num_loops": 2, "num_hidden_layers": 2})
    model = tiny_model(tmp_path / "model", "nanbeige")
    with monkeypatch.context() as patch:
        patch.setattr("mlx_lm.models.nanbeige.swiglu", lambda gate, up: mx.maximum(gate, 0) * up)
        dump(load(model, mx.bfloat16), list(range(3, 40)), tmp_path / "native")
    result = cacheoracle.check(tmp_path / "native", model=model, tolerance="noise")
    assert [(cause.id, cause.proof) for cause in result.causes] == [("activation", "fit")]
