"""The NumPy port that measures `check`: it must be right before a mistake is planted in it."""

import json
from types import SimpleNamespace

import gguf
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_model
from port.cases import LOCATED, NAMED, PASSED, WRONG, Answer, grade
from port.engine import Engine, Style
from port.mistakes import MISTAKES, q4_0, q4_1, q8_0
from port.model import Model
from port.seeded import KINDS, seeded_config, write_model
from port.trials import SeededModels, draw_trial, relative_error

TOKENS = [(37 * n + 11) % 160 for n in range(30)]


def scaled_llama(rope_type):
    scalings = ((seed, seeded_config("llama", seed).get("rope_scaling", {})) for seed in range(50))
    return "llama", next(seed for seed, scaling in scalings if scaling.get("rope_type") == rope_type)


def assert_agrees_with_mlx_lm(folder):
    reference, _ = load_model(folder)
    reference.set_dtype(mx.float32)
    caches = [KVCache() for _ in reference.layers]
    logits = np.array(reference(mx.array([TOKENS]), cache=caches))[0]
    engine = Engine(Model(folder), Style("float32"))
    assert relative_error(engine.run(TOKENS, decoded=4), logits) < 1e-4
    for layer, cache in enumerate(caches):
        assert relative_error(engine.keys[layer], np.array(cache.keys)[0, :, : len(TOKENS)]) < 1e-4
        assert relative_error(engine.values[layer], np.array(cache.values)[0, :, : len(TOKENS)]) < 1e-4


@pytest.mark.parametrize(("kind", "seed"), [*((kind, 0) for kind in KINDS), *map(scaled_llama, ["llama3", "linear"])])
def test_in_float32_the_port_agrees_with_mlx_lm(tmp_path, kind, seed):
    assert_agrees_with_mlx_lm(write_model(tmp_path, kind, seed))


@pytest.mark.weights
def test_in_float32_the_port_agrees_with_mlx_lm_on_real_weights(smollm2):
    assert_agrees_with_mlx_lm(Model(smollm2).folder)


@pytest.mark.parametrize("scheme", [q8_0, q4_0, q4_1])
def test_planted_quantization_is_that_of_gguf(scheme):
    blocks = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    kind = gguf.GGMLQuantizationType[scheme.__name__.upper()]
    np.testing.assert_allclose(scheme(blocks), gguf.dequantize(gguf.quantize(blocks, kind), kind), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_can_be_planted_and_written_as_a_case(tmp_path, name):
    trial = draw_trial(SeededModels(tmp_path / "models"), (name,), seed=0)
    trial.write(tmp_path / "case")
    assert trial.size()[0] > 0
    assert json.loads((tmp_path / "case/case.json").read_text())["exit"] in (1, [1, 2])


@pytest.mark.parametrize(
    ("causes", "outcome", "wrongly_proven"),
    [
        ([("score-scale", "fit", {"factor": 0.505, "layer": 2})], NAMED, False),
        ([("score-scale", "pattern", {"factor": 0.5, "layer": 2})], LOCATED, False),
        ([("score-scale", "fit", {"factor": 0.52, "layer": 2})], LOCATED, False),
        ([("score-scale", "fit", {"factor": 0.5})], LOCATED, False),
        ([("unknown", "pattern", {})], LOCATED, False),
        ([("score-scale", "fit", {"factor": 0.7, "layer": 2})], WRONG, True),
        ([("score-scale", "fit", {"factor": 0.5, "layer": 1})], WRONG, True),
        ([("score-scale", "fit", {"factor": 0.5, "layer": 2}), ("softcap", "fit", {})], WRONG, True),
        ([("causal-leak", "pattern", {})], WRONG, False),
        ([], PASSED, False),
    ],
)
def test_only_a_proven_cause_with_the_right_parameters_is_named(causes, outcome, wrongly_proven):
    found = [SimpleNamespace(id=name, proof=proof, params=params) for name, proof, params in causes]
    answer = Answer(("score-scale",), {"factor": 0.5, "layer": 2}, layers=(2,))
    graded = grade(SimpleNamespace(passed=not causes, causes=found), [answer])
    assert (graded.outcome, graded.wrongly_proven) == (outcome, wrongly_proven)
