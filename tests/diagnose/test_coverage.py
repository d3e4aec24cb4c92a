"""A pass says what it saw and what it could not see."""

import json
from pathlib import Path

import numpy as np
import pytest
from port.engine import Engine, Style
from port.model import Model
from port.trials import RealModel
from port_dumps import LAYERS, TOKENS, check, dumped, plant, proven, report, saved, small_model

slow = pytest.mark.slow
HIDES = "could still hide"


def activation(name, layers=None):
    return plant("activation", lambda *_: name, layers)


def assert_passes_without_a_bound(cli, native, model, *options):
    """Return the coverage of a pass that must name a gap, and must not bound what could hide."""
    status, text = report(cli, native, model, *options)
    assert (status, HIDES in text, "Not seen" in text or "Not recognised" in text) == (0, False, True), text
    coverage = check(cli, native, model, *options).json["coverage"]
    assert coverage["bound"] is None
    return coverage


def test_a_pass_that_saw_everything_gives_its_coverage_and_a_bound(cli):
    model = small_model()
    native = dumped(model, dtype="bfloat16")
    status, text = report(cli, native, model)
    assert (status, "Coverage" in text, HIDES in text) == (0, True, True)
    coverage = check(cli, native, model).json["coverage"]
    assert 0 < coverage.pop("bound") < 0.2
    assert coverage == {
        "layers": list(range(LAYERS)),
        "positions": len(TOKENS),
        "stages": ["cold-prefill"],
        "depth": 3,
        "not_reached": [],
        "not_recognised": [],
    }


@slow
def test_a_cache_alone_does_not_cover_the_last_layer(cli):
    model = small_model()
    coverage = assert_passes_without_a_bound(cli, dumped(model, keep=("layers",)), model)
    assert coverage["layers"] == list(range(LAYERS - 1))


@slow
def test_a_prompt_that_is_shorter_than_the_window_does_not_reach_it(cli):
    model = small_model("gemma3_text")
    native = dumped(model, plant("window", lambda *_: None), tokens=TOKENS[:10])
    assert "window" in " ".join(assert_passes_without_a_bound(cli, native, model)["not_reached"])


@slow
def test_one_token_reaches_neither_rope_nor_the_mask(cli):
    model = small_model()
    plants = plant("angles", lambda x, _: np.zeros_like(x)), plant("causal", lambda x, _: np.ones_like(x))
    coverage = assert_passes_without_a_bound(cli, dumped(model, *plants, tokens=TOKENS[:1]), model)
    gaps = " ".join(coverage["not_reached"])
    assert (coverage["positions"], "RoPE" in gaps, "mask" in gaps) == (1, True, True)


def test_the_cache_of_the_first_layer_alone_is_too_weak_for_a_pass(cli):
    model = small_model()
    assert check(cli, dumped(model, activation("relu"), keep=("layers.0",)), model).status == 2


@pytest.mark.torch
def test_attention_that_was_not_recognised_is_tested_or_named_as_a_gap(cli):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MptConfig(d_model=64, n_heads=4, n_layers=2, vocab_size=128, initializer_range=0.12)
    transformers.MptForCausalLM(config).to(torch.bfloat16).save_pretrained("model")
    engine = transformers.MptForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    for block in engine.transformer.blocks:
        block.attn.softmax_scale *= 1.015
    with torch.no_grad():
        logits = engine(torch.tensor([TOKENS])).logits[0].float().numpy()
    native, runtime = saved({"logits": logits}, "bfloat16"), ("--runtime", "transformers")
    ran = check(cli, native, "model", *runtime)
    if ran.status:
        assert (ran.status, [cause["id"] for cause in proven(ran)]) == (1, ["score-scale"])
    else:
        gaps = assert_passes_without_a_bound(cli, native, "model", *runtime)["not_recognised"]
        assert "attn" in " ".join(gaps).lower()


@slow
def test_another_activation_in_the_last_layer_is_named_from_one_row_of_logits(cli):
    model = small_model()
    ran = check(cli, dumped(model, activation("gelu", (LAYERS - 1,)), dtype="bfloat16"), model)
    assert ran.status == 1
    assert [(cause["id"], cause["params"].get("layer")) for cause in proven(ran)] == [("activation", LAYERS - 1)]


@pytest.mark.weights
def test_gelu_for_silu_in_the_last_layer_of_smollm2_is_named(cli, smollm2):
    tokens, last = RealModel().text[:48], json.loads(Path(smollm2, "config.json").read_text())["num_hidden_layers"] - 1
    ran = check(cli, dumped(smollm2, activation("gelu", (last,)), dtype="bfloat16", tokens=tokens), smollm2)
    assert ran.status == 1
    assert [(cause["id"], cause["params"].get("layer")) for cause in proven(ran)] == [("activation", last)]


@slow
def test_a_budget_that_runs_out_is_no_pass(cli):
    model = small_model()
    native = dumped(model, dtype="bfloat16")
    assert check(cli, native, model, "--budget", "3600").status == 0
    status, text = report(cli, native, model, "--budget", "0.000001")
    assert (status, "budget" in text) == (2, True)


@slow
def test_a_budget_that_runs_out_does_not_lose_a_large_error(cli):
    model = small_model()
    logits = Engine(Model(model), Style(), [activation("relu2")]).run(TOKENS)
    assert check(cli, saved({"logits": logits}), model, "--budget", "0.000001").status == 1
