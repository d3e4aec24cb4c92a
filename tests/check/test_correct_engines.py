"""Correct engines on unusual models. The engine is mlx-lm in bfloat16, with another order of sums."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama
from port.mlx_engine import dump, load
from tiny_models import FAMILIES, tiny_model

import cacheoracle
from cacheoracle.check.noise import Noise
from cacheoracle.check.observations import Observation
from cacheoracle.tensors.dtypes import FLOAT32


@pytest.fixture(autouse=True)
def compiling_again():
    yield
    mx.enable_compile()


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
    assert any("--dtype float32" in note for note in result.notes)


def test_any_element_of_a_tensor_that_the_model_rounds_coarsely_may_be_one_step_off():
    random = np.random.default_rng(0)
    exact = random.normal(0, 3, (40, 64))
    plain, *noisy = (np.rint(exact + random.normal(0, size, exact.shape)) for size in (0, 0.005, 0.005, 0.005))
    observation = Observation("layers.0.keys", (0, 1), plain, 0, np.arange(40), 40, FLOAT32)
    assert 1 < Noise.measure(observation, plain, noisy).weights.max() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_an_engine_that_is_noisier_than_the_reference_is_not_accused(tmp_path, seed):
    """Latents of four dims let one rounding move the whole last row of logits in one direction."""
    model = tiny_model(tmp_path / "model", "minicpm3", seed, q_lora_rank=4, kv_lora_rank=4, num_hidden_layers=4)
    assert [cause.id for cause in checked(model, tmp_path / "native", seed).causes] == ["rounding-noise"]
