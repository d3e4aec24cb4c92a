"""`--prefill-step generate` gives the cache that mlx-lm's own generation leaves."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import tiny_model

from cacheoracle import diff, snapshot

pytestmark = pytest.mark.cpu  # mlx-lm fixes its stream when it is imported
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def generated(cli):
    """Saves the cache of `generate_step` as own.safetensors. Gives the verdict against a prefill with some options."""

    def run(family, length, config=None, **options):
        tokens = [3 + 7 * at % 101 for at in range(length)]
        Path("tokens.json").write_text(json.dumps(tokens))
        model, _ = load_model(tiny_model("model", family, **config or {}))
        cache = make_prompt_cache(model)
        with mx.stream(mx.cpu):
            list(generate_step(mx.array(tokens), model, max_tokens=0, prompt_cache=cache, **options))
        save_prompt_cache("own.safetensors", cache)

        def verdict(*flags):
            assert cli("prefill", "--model", "model", "--tokens", "tokens.json", *flags, "--dump").status == 0
            return cli("diff", "own.safetensors", "oracle", "--json").json["verdict"]

        return verdict

    return run


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3", "falcon_h1"])
def test_the_last_token_goes_alone(generated, family):
    assert generated(family, 20)("--prefill-step", "generate") == "identical"


@pytest.mark.parametrize(("length", "steps"), [(1, [1]), (2049, [2048, 1]), (2060, [2048, 11, 1])])
def test_a_long_prompt_goes_in_steps_of_2048(generated, length, steps):
    assert generated("gemma3_text", length, SMALL)("--prefill-step", "generate") == "identical"
    assert json.loads(Path("oracle/plan.json").read_text())["prefill_steps"] == steps


@pytest.mark.parametrize("start", [0, 19, 20, 5000])
def test_the_cache_is_quantized_from_the_same_position(generated, start):
    verdict = generated("llama", 20, kv_bits=4, kv_group_size=32, quantized_kv_start=start)
    flags = "--prefill-step", "generate", "--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start"
    assert verdict(*flags, start) == "identical"
    assert verdict(*flags, 20 if start < 20 else 0) != "identical"


def test_a_cache_that_mlx_lm_has_not_quantized_yet_names_the_flag(generated, cli):
    run = generated("llama", 20, kv_bits=4, kv_group_size=32, quantized_kv_start=5000)  # the default since 0.32
    assert run("--kv-bits", 4, "--kv-group-size", 32) == "error"
    assert "--quantized-kv-start 5000" in cli("diff", "own.safetensors", "oracle").err


def test_the_saved_cache_of_deepseek_v41_has_the_names_of_a_live_one(tmp_path):
    module = pytest.importorskip("mlx_lm.models.deepseek_v41")
    entry = object.__new__(module.LayerCache)
    arrays = ("window", "compress_kv", "index_k", "pending_kv")
    vars(entry).update({name: mx.full((1, 2, 4), at + 1.0) for at, name in enumerate(arrays)})
    vars(entry).update(pending_gate=None, offset=2, window_size=4)
    save_prompt_cache(str(tmp_path / "own.safetensors"), [entry])
    result = diff(tmp_path / "own.safetensors", snapshot([entry]))
    assert (result.verdict, result.compared) == ("identical", len(arrays))


@pytest.mark.slow
@pytest.mark.parametrize("start", [8, 5000])
def test_every_stage_runs_with_a_late_start(cli, start):
    options = "--model", tiny_model("model"), "--tokens", "1,2,3", "--kv-bits", 8, "--kv-group-size", 32
    ran = cli("run", *options, "--quantized-kv-start", start, "--policy", "lazy", "--json")
    names = {(each["stage"], each["tensor"]) for each in ran.json["tensors"]}
    assert {("cold-prefill", "layers.0.keys"), ("reopen", "layers.0.keys" + (".codes" if start == 8 else ""))} <= names
