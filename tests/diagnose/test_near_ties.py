"""Correct engines whose routers rounding tips, in tokens that the dump shows late or not at all."""

import mlx.core as mx
import numpy as np
import pytest
from port import mlx_engine
from tiny_models import FAMILIES, tiny_model

import cacheoracle
from cacheoracle.diagnose import thresholds

pytestmark = pytest.mark.slow
SLIDING, FULL = "sliding_attention", "full_attention"
GPT_OSS = {"num_local_experts": 16, "num_experts_per_tok": 2, "num_hidden_layers": 4, "intermediate_size": 64}
ROPE = {"type": "longrope", "original_max_position_embeddings": 4096, "long_mscale": 1.0, "short_mscale": 1.0}
PHIMOE = {"num_hidden_layers": 3, "rope_scaling": ROPE | {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8}}


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """The engine's last step is one token, after which a sliding layer holds only its window."""

    def in_two_steps(call):
        def run(model, ids, cache):
            call(model, ids[:, :-1], cache=cache)
            return call(model, ids[:, -1:], cache=cache)

        return run

    def check(family, config, seed, change=lambda model: None):
        monkeypatch.setitem(FAMILIES, family, config)
        folder = tiny_model(tmp_path / "model", family)
        model = mlx_engine.load(folder, mx.bfloat16)
        change(model)
        with monkeypatch.context() as patch:
            patch.setattr(type(model), "__call__", in_two_steps(type(model).__call__))
            mlx_engine.dump(model, np.random.default_rng(seed).integers(0, 128, 60).tolist(), tmp_path / "native")
        return cacheoracle.check(tmp_path / "native", model=folder, tolerance="noise")

    return check


@pytest.mark.parametrize("seed", [3, 8])
def test_a_tie_before_a_sliding_layer_is_judged_by_the_next_full_one(checked, seed):
    assert checked("gpt_oss", GPT_OSS | {"sliding_window": 16, "layer_types": [SLIDING, FULL] * 2}, seed)


def test_a_tie_of_a_token_before_every_window_is_judged_by_the_tokens_after_it(checked):
    assert checked("gpt_oss", GPT_OSS | {"sliding_window": 4, "layer_types": [FULL, *[SLIDING] * 3]}, 63)


def test_a_failure_that_correct_runs_share_is_no_verdict(checked):
    """This router also compares its scores with a threshold."""
    with pytest.raises(cacheoracle.CacheOracleError, match="a correct bfloat16 run fails about as badly"):
        checked("phimoe", PHIMOE, 1)


def test_an_unnamed_fault_after_a_router_still_fails(checked):
    def perturb(model):
        projection = model.layers[1].self_attn.o_proj
        noise = mx.random.normal(projection.weight.shape, key=mx.random.key(0))
        projection.weight = (projection.weight * (1 + 0.1 * noise)).astype(mx.bfloat16)

    result = checked("gpt_oss", GPT_OSS | {"sliding_window": 16, "layer_types": [SLIDING, FULL] * 2}, 0, perturb)
    assert (result.verdict, result.causes[0].id) == ("different", "unknown")
    assert max(each.plain / each.noise for each in result.errors) < thresholds.GROSS  # so correct runs were tested
