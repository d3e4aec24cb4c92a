import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load as load_with_mlx_lm
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import tiny_model, write_tokenizer

from cacheoracle.align.load import load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "--model", "model", "--tokens", "5,6,7,8,9,10,11,12,13,14"


def stored(folder="oracle"):
    """The dump's arrays as MLX's own reader gives them."""
    return mx.load(f"{folder}/cold-prefill.safetensors")


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array(a).tobytes() == np.array(b).tobytes()


@pytest.mark.cpu
def test_the_built_in_model_computes_the_founding_zero(cli):
    ran = cli("prefill", "--layer", 35, "--dump", "--export", "f32")
    assert ran.status == 0 and "built-in seeded model" in ran.out
    assert "on the CPU" in ran.out
    assert set(stored()) == {"layers.35.keys", "layers.35.values", "hidden", "logits"}
    assert len(load(Path("oracle")).tensors) == 74

    keys = np.fromfile("oracle/f32/cold-prefill-key35.f32", "<u4").reshape(1, 2, 46, 256)
    assert np.argwhere(keys == 0x80000000).tolist() == [[0, 1, 0, 2]]
    Path("native").mkdir()
    keys.tofile("native/cold-prefill-key35.f32")
    assert cli("diff", "native", "oracle").status == 0
    cli("prefill", "--layer", 35, "--dump", "--policy", "deep")
    assert cli("diff", "native", "oracle").status == 3


def check_against_a_plain_forward(model, tokens):
    ids, cache, found = mx.array([tokens]), make_prompt_cache(model), stored()
    expected = {"logits": model(ids, cache=cache)[:, -1:], "hidden": model.model(ids)[:, -1:]}
    for layer, entry in enumerate(cache):
        expected[f"layers.{layer}.keys"] = entry.keys[:, :, : len(tokens)]
        expected[f"layers.{layer}.values"] = entry.values[:, :, : len(tokens)]
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].dtype == array.dtype and same_bits(found[name].view(mx.uint16), array.view(mx.uint16)), name


def test_every_bit_is_mlx_lms(cli):
    tiny_model("model")
    assert cli("prefill", *TINY, "--dump").status == 0
    check_against_a_plain_forward(load_model(Path("model"))[0], list(range(5, 15)))


@pytest.mark.weights
def test_every_bit_is_mlx_lms_on_real_weights(cli, smollm2):
    prompt = "Count from one to ten."
    ran = cli("prefill", "--model", SMOLLM2, "--prompt", prompt, "--dump", "--json")
    model, tokenizer = load_with_mlx_lm(smollm2)
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    assert (ran.json["tokens"], ran.json["provenance"]["revision"]) == (tokens, Path(smollm2).name)
    check_against_a_plain_forward(model, tokens)
    refused = cli("prefill", "--model", SMOLLM2, "--layer", 35)
    assert refused.status == 2 and "it has 30 layers, 0 to 29" in refused.err


def test_prompts_templates_and_their_arguments(cli):
    tiny_model("model", tokenizer=True)

    def text(*options):
        return "".join(
            map(chr, cli("prefill", "--model", "model", "--prompt", "Hi", *options, "--json").json["tokens"])
        )

    assert text() == "<user>Hi<assistant>"
    assert text("--no-chat-template") == "Hi"
    assert text("--template-arg", "reasoning_effort=low") == "[low]<user>Hi<assistant>"
    assert text("--template-arg", "add_generation_prompt=False") == "<user>Hi"
    assert "no use for effort" in cli("prefill", "--model", "model", "--template-arg", "effort=low").err
    turn = cli("run", "--model", "model", "--turn", "More", "--until", "warm", "--json").json["plan"]["turn"]
    assert "".join(map(chr, turn)) == "<user>More<assistant>"
    write_tokenizer(Path("model"), chat_template=None)
    assert text() == "Hi"
    assert "no chat template" in cli("prefill", "--model", "model", "--chat-template").err


def test_kv_bits_quantizes_as_generate_does(cli):
    model = load_model(tiny_model("model"))[0]
    cli("prefill", *TINY, "--kv-bits", 4, "--kv-group-size", 32, "--prefill-step", 6, "--dump")
    cache = make_prompt_cache(model)
    for ids in (range(5, 11), range(11, 15)):
        model(mx.array([list(ids)]), cache=cache)
        maybe_quantize_kv_cache(cache, 0, 32, 4)
    assert same_bits(stored()["layers.1.values.codes"], cache[1].values[0][:, :, :10])


def test_max_kv_size_applies_though_the_model_makes_its_own_cache(cli):
    tiny_model("model")
    cli("prefill", *TINY, "--max-kv-size", 6, "--prefill-step", 1, "--dump")
    cli("prefill", *TINY, "--dump", "whole")
    kept = stored("whole")["layers.0.keys"][:, :, mx.array([0, 1, 2, 3, 8, 9])]
    assert mx.allclose(stored()["layers.0.keys"], kept, atol=0.05)


def test_dtype_casts_the_weights(cli):
    tiny_model("model")
    found = cli("prefill", *TINY, "--dtype", "f32", "--json").json
    assert {tensor["dtype"] for tensor in found["tensors"]} == {found["provenance"]["dtype"]} == {"float32"}
    assert not Path("oracle").exists()


def test_an_adapter_changes_the_digest_and_the_cache(cli):
    tiny_model("model")
    Path("adapter").mkdir()
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.k_proj"]}
    Path("adapter/adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))
    weights = {"lora_a": mx.ones((64, 2)), "lora_b": mx.ones((2, 64))}
    mx.save_safetensors(
        "adapter/adapters.safetensors", {f"model.layers.1.self_attn.k_proj.{key}": x for key, x in weights.items()}
    )
    plain, adapted = (cli("prefill", *TINY, *more, "--json").json for more in ((), ("--adapter", "adapter")))
    assert plain["provenance"]["digest"] != adapted["provenance"]["digest"]
    changed = [a["tensor"] for a, b in zip(plain["tensors"], adapted["tensors"], strict=True) if a["raw"] != b["raw"]]
    assert changed == ["layers.1.keys", "hidden", "logits"]


def test_a_models_own_code_runs_only_when_trusted(cli):
    tiny_model("model", model_file="own.py")
    Path("model/own.py").write_text("open('ran', 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs\n")
    assert "--trust-remote-code" in cli("prefill", *TINY).err
    assert not Path("ran").exists()
    assert cli("prefill", *TINY, "--trust-remote-code").status == 0
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", ["--layer", "1-2"], "no layer 2"),
        ("llama", ["--layer", "3-1"], "names no layer"),
        ("llama", ["--tokens", "1,128"], "outside this model's vocabulary of 128"),
        ("llama", ["--prompt", "Hi"], "a prompt and tokens are both given"),
        ("llama", ["--policy", "head=deep"], "is not a group"),
        ("llama", ["--prefill-step", "0"], "a whole number from 1"),
        ("llama", ["--dtype", "int8"], "Give one of: bfloat16"),
        ("llama", ["--revision", "main"], "not on the hub"),
        ("llama", ["--kv-bits", "4"], "--kv-group-size"),
        ("llama", ["--model", "./absent"], "does not exist"),
        ("llama", ["--model", "."], "has no config.json"),
        ("llama", ["--dump", "model"], "is not a cacheoracle dump"),
        ("gemma3_text", ["--kv-bits", "8"], "cannot quantize the RotatingKVCache"),
        ("mamba", ["--kv-bits", "8"], "has only ArraysCache"),
        ("mamba", ["--max-kv-size", "8"], "has only ArraysCache"),
    ],
)
def test_what_cannot_be_done_is_said(cli, family, options, message):
    tiny_model("model", family)
    ran = cli("prefill", *TINY, *options)
    assert ran.status == 2 and message in ran.err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("model/model.safetensors").unlink(), "has no model*.safetensors"),
        (lambda: Path("model/model.safetensors").write_bytes(b"\x08" * 20), "could not load"),
        (lambda: Path("model/config.json").write_text('{"model_type": "unheard_of"}'), "unheard_of not supported"),
        (lambda: Path("model/config.json").write_text("{"), "not valid JSON"),
        (lambda: None, "has no tokenizer"),
    ],
)
def test_a_damaged_model_is_a_clear_error(cli, damage, message):
    tiny_model("model")
    damage()
    ran = cli("prefill", "--model", "model")
    assert ran.status == 2 and message in ran.err
