"""A correct engine passes in each form that its dump may take, and its faulty twin does not."""

import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.rope_utils import initialize_rope
from port import mlx_engine
from port.engine import Style
from port.model import Model
from port.stages import StagedEngine, draw_plan, write_stages
from port_dumps import TOKENS, check, computed, proven_ids, saved, small_model, times
from tiny_models import tiny_model

slow = pytest.mark.slow


def log_probabilities(model, *plants, rows):
    logits = computed(model, *plants, rows=rows)["logits"]
    return saved({"logits": logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)})


@pytest.mark.parametrize("rows", [pytest.param(1, marks=slow), len(TOKENS)])
def test_log_probabilities_pass(cli, rows):
    model = small_model()
    assert check(cli, log_probabilities(model, rows=rows), model).status == 0


@slow
def test_a_mistake_is_named_from_log_probabilities(cli):
    model = small_model()
    ran = check(cli, log_probabilities(model, times("score-scale", 0.8), rows=len(TOKENS)), model)
    assert (ran.status, proven_ids(ran)) == (1, ["score-scale"])


def sparse_engine(folder, seed):
    """Return a model whose indexer keeps 8 keys for each query, and an engine that runs it in bfloat16."""
    sizes = {"index_topk": 8, "index_n_heads": 8, "num_hidden_layers": 3, "first_k_dense_replace": 3}
    model = tiny_model(folder, "deepseek_v32", seed, "bfloat16", **sizes)
    return model, mlx_engine.load(model, mx.bfloat16)


@slow
@pytest.mark.parametrize("seed", range(3))
def test_near_ties_in_a_sparse_indexer_are_noise(cli, tmp_path, seed):
    model, engine = sparse_engine(tmp_path / "model", seed)
    mlx_engine.dump(engine, TOKENS, tmp_path / "native")
    assert check(cli, "native", model).status == 0


@slow
def test_a_mistake_in_a_sparse_indexer_is_named_despite_near_ties(cli, tmp_path):
    model, engine = sparse_engine(tmp_path / "model", 1)
    for layer in engine.layers:
        rope = layer.self_attn.indexer.rope
        layer.self_attn.indexer.rope = initialize_rope(rope.dims, rope.base, not rope.traditional)
    mlx_engine.dump(engine, TOKENS, tmp_path / "native")
    ran = check(cli, "native", model)
    assert (ran.status, proven_ids(ran)) == (1, ["rope-pairing"])


def hidden_states_and_one_row(model, *plants):
    """Write every row of the hidden states, and the last row of logits as a plain vector."""
    tensors = computed(model, *plants, dtype="bfloat16", keep=("hidden_states", "logits"))
    logits = tensors.pop("logits")[0]
    native = saved(tensors, "bfloat16")
    np.save(native / "logits.npy", logits)
    return native


@slow
@pytest.mark.parametrize(("plants", "causes"), [([], []), ([times("logits", 1.2)], ["scale-factor"])])
def test_the_last_row_of_logits_is_judged_beside_every_row_of_hidden_states(cli, plants, causes):
    model = small_model()
    ran = check(cli, hidden_states_and_one_row(model, *plants), model)
    assert ran.status == len(causes), ran.out
    assert proven_ids(ran) == causes


@pytest.mark.torch
def test_the_last_row_of_logits_passes_beside_hidden_states_under_transformers(cli):
    pytest.importorskip("torch")
    model = small_model()
    native = hidden_states_and_one_row(model)
    ran = check(cli, native, model, "--runtime", "transformers")
    assert ran.status == 0, ran.out


@slow
def test_the_last_row_of_logits_passes_in_the_verify_stage(cli, tmp_path):
    model = Model(small_model())
    plan = draw_plan(random.Random(0), model.arch)
    stages = StagedEngine(model, Style()).follow(plan)
    for tensors in stages.values():
        del tensors["next_tokens"], tensors["hidden"]
        tensors["logits"] = tensors["logits"][-1:]
    ran = check(cli, write_stages(tmp_path / "native", stages, plan, "float32"), model.folder)
    assert ran.status == 0, ran.out
    assert "verify" in ran.json["coverage"]["stages"]
