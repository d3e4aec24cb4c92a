"""What MLX does beside the dtype of a run: TF32, microscaled embeddings, global scales and compiled activations."""

import json
import os
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from port_dumps import TOKENS, check, dumped, ids, plant, proven_ids, saved, small_model, times
from tiny_models import tiny_model

from cacheoracle.pin.environment import apply_switches
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.mlx.editing import MlxAdapter
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import BFLOAT16

IDS = "--tokens", "3,1,4,1,5,9,2,6"


def quantized(family, mode, dtype="bfloat16", **options):
    folder = tiny_model("model", family, dtype=dtype, **options)
    model, config = load_model(folder)
    nn.quantize(model, mode=mode)
    mx.save_safetensors("quantized.safetensors", dict(tree_flatten(model.parameters())))
    Path("quantized.safetensors").replace(folder / "model.safetensors")
    config["quantization"] = {"mode": mode, "bits": 4, "group_size": 16 if mode == "nvfp4" else 32}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_dump(engine, dtype="float32"):
    return saved({"logits": np.array(engine(mx.array([TOKENS])).astype(mx.float32))[0]}, dtype)


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_a_microscaled_embedding_takes_the_dtype_that_was_asked_for(cli, stored):
    ran = cli("prefill", "--model", quantized("llama", "mxfp4", stored), *IDS, "--dtype", "float16", "--json")
    assert {each["dtype"] for each in ran.json["tensors"]} == {"float16"}


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_float32_engine_on_a_microscaled_embedding_passes(cli, stored):
    model = quantized("gemma3_text", "nvfp4", stored, hidden_size=96)
    engine, table = load_model(model)[0], nn.Embedding(1, 1)
    table.weight = engine.model.embed_tokens(mx.arange(128))
    engine.model.embed_tokens = table
    engine.set_dtype(mx.float32)
    assert check(cli, logits_dump(engine), model).status == 0


def test_a_global_scale_stays_in_float32(tmp_path):
    """Only a GPU multiplies with such a scale, so the model is cast and not run."""
    reference = Reference(Settings(str(tiny_model(tmp_path / "model", "qwen3_moe")), tokens=(1,)))
    experts = reference.model.layers[0].mlp.switch_mlp.up_proj
    experts.global_scale = mx.ones(4)
    with MlxAdapter(reference).casting([experts], BFLOAT16, None):
        assert (experts.weight.dtype, experts.global_scale.dtype) == (mx.bfloat16, mx.float32)
    reference.backend.cast(reference.model, "float16")
    assert (experts.weight.dtype, experts.global_scale.dtype) == (mx.float16, mx.float32)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("swiglu", "words"),
    [
        (lambda gate, x: nn.silu(gate.astype(mx.float32)).astype(x.dtype) * x, "SiLU in float32"),
        (lambda gate, x: (nn.silu(gate.astype(mx.float32)) * x).astype(x.dtype), "SiLU and its product in float32"),
    ],
)
def test_a_route_inside_a_compiled_function_is_found(cli, monkeypatch, swiglu, words):
    model = tiny_model("model")
    with monkeypatch.context() as patch:
        patch.setattr("mlx_lm.models.llama.swiglu", swiglu)
        native = logits_dump(load_model(model)[0], "bfloat16")
    [cause] = check(cli, native, model).json["causes"]
    assert (cause["id"], words in cause["summary"]) == ("route", True)


def in_tf32(carry):
    def cut(x, at):
        bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
        return x if x.ndim < 2 or "embed" in at.module else (bits + np.uint32(carry) & 0xFFFFE000).view(np.float32)

    return plant("weight", cut), plant("linear-input", cut)


@pytest.mark.slow
@pytest.mark.parametrize("carry", [0, 0x1000])
def test_tf32_is_named_and_is_noise_once_declared(cli, carry):
    model = small_model(num_hidden_layers=2)
    ran = check(cli, native := dumped(model, *in_tf32(carry)), model)
    assert (ran.status, proven_ids(ran), "--tf32" in ran.json["causes"][0]["advice"]) == (1, ["tf32"], True)
    assert ids(check(cli, native, model, "--tf32")) == ["rounding-noise"]
    faulty = dumped(model, *in_tf32(carry), times("score-scale", 1.02))
    assert proven_ids(check(cli, faulty, model, "--tf32")) == ["score-scale"]
    apply_switches({})


@pytest.mark.parametrize(("switch", "can_be_told"), [(None, False), ("1", True)])
def test_check_turns_tf32_off_from_the_start_unless_the_user_has_set_it(cli, monkeypatch, switch, can_be_told):
    if can_be_told and not hasattr(mx, "config"):
        pytest.skip("This MLX reads its switch only once.")
    apply_switches({})
    monkeypatch.setenv("MLX_ENABLE_TF32", switch) if switch else monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    if not can_be_told:
        monkeypatch.delattr(mx, "config", raising=False)
    model, seen, start = small_model(), [], MlxAdapter.__init__
    monkeypatch.setattr(
        MlxAdapter, "__init__", lambda *given: seen.append(os.getenv("MLX_ENABLE_TF32")) or start(*given)
    )
    check(cli, dumped(model, times("score-scale", 2)), model, "--budget", "0.01")
    assert seen == [switch or "0"]
    assert not can_be_told or mx.config.get("MLX_ENABLE_TF32", 0) == 1
    apply_switches({})
