import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from architectures import DENSE, save, seeded
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel

import cacheoracle

pytestmark = pytest.mark.torch
TOKENS = [5, 17, 40, 3, 88, 61, 9, 23, 70, 12, 33]
IDS = "--tokens", ",".join(map(str, TOKENS))
TORCH = "--runtime", "transformers", *IDS


@pytest.mark.slow
def test_every_stage_a_trace_and_a_gate_run_where_mlx_cannot_be_imported(saved, tmp_path, monkeypatch):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/sitecustomize.py").write_text("import sys; sys.modules.update(mlx=None, mlx_lm=None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "blocked"), prepend=":")
    monkeypatch.setenv("CACHEORACLE_CACHE", str(tmp_path / "cache"))

    def command(*arguments):
        ran = subprocess.run(
            [sys.executable, "-m", "cacheoracle", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        return ran.returncode, ran.stdout + ran.stderr

    assert "not installed" in command("prefill")[1]
    assert command("init", saved("falcon_h1"), *TORCH)[0] == 0
    status, text = command("run", "--dump", "native")
    assert status == 0 and "reopen" in text and "loses state" not in text
    assert command("trace")[0] == 0
    with (tmp_path / "cacheoracle.toml").open("a") as pin:
        pin.write(GATE)
    status, text = command("gate")
    assert status == 0, text


GATE = """
[[gate]]
name = "port"
stages = ["cold-prefill", "reopen"]
engine = "cp -r native/. {out}"
"""


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1", "mamba"])
def test_the_experiments_hold(cli, saved, name):
    names = "pack", "chunk", "decode", "rollback", "restore", "causal", "observer"
    ran = cli("invariance", *names, "--model", saved(name), *TORCH, "--atol", "1e-4", "--json")
    statuses = {each["name"]: each["status"] for each in ran.json["experiments"]}
    assert statuses == dict.fromkeys(names, "passed")
    assert cli("invariance", "restore", "observer", "--model", saved(name), *TORCH).status == 0


def test_pack_finds_a_model_that_attends_to_its_padding(cli, saved, monkeypatch):
    forward = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, **given: forward(self, **given | {"attention_mask": None}))
    ran = cli("invariance", "pack", "--model", saved("llama"), *TORCH, "--atol", "1e-4", "--json")
    moved = {each["name"] for each in ran.json["experiments"][0]["factors"] if each["moves"]}
    assert (ran.status, moved) == (1, {"padding-length", "pad-token"})


def test_state_that_a_model_keeps_beside_the_layers_is_refused(cli, saved, monkeypatch):
    forward = LlamaModel.forward

    def keeping(self, **given):
        given["cache"].last_ids = given["input_ids"]
        return forward(self, **given)

    monkeypatch.setattr(LlamaModel, "forward", keeping)
    assert "keeps last_ids on its cache" in cli("prefill", "--model", saved("llama"), *TORCH).err


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_trace_has_every_probe_of_mlx_lm_in_the_same_order(cli, saved, name):
    assert cli("trace", "--model", saved(name), *TORCH, "--dump", "oracle").status == 0
    cli("trace", "--model", saved(name), *IDS, "--dump", "port")
    port, oracle = ([each.name for each in cacheoracle.load(side).ordered()] for side in ("port", "oracle"))
    assert set(port) <= set(oracle)
    assert [each for each in oracle if "rope" in each] == [each for each in port if "rope" in each]
    assert (
        oracle.index("layers.0.self_attn.rope.1")
        < oracle.index("layers.0.keys")
        < oracle.index("layers.0.self_attn.sdpa")
    )
    assert cli("diff", "port", "oracle", "--atol", "1e-4").status == 0


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "mixtral"])
def test_a_trace_has_the_routers_scores_and_choice(cli, saved, name):
    assert cli("trace", "--model", saved(name), *TORCH, "--dump", "oracle").status == 0
    cli("trace", "--model", saved(name), *IDS, "--dump", "port")
    port, oracle = cacheoracle.load("port"), cacheoracle.load("oracle")
    experts, scores = (oracle.tensor(f"layers.1.router.{part}").bits() for part in ("experts", "scores"))
    np.testing.assert_array_equal(experts, port.tensor("layers.1.router.experts").bits())
    np.testing.assert_array_equal(experts, np.sort(np.argsort(scores.view(np.float32))[..., -2:]))


def test_recurrent_state_stands_where_its_layer_wrote_it_in_every_forward(cli, saved):
    assert cli("trace", "--model", saved("qwen3_next"), *TORCH, "--prefill-step", 6, "--dump").status == 0
    for stage in ("forward-1", "forward-2"):
        names = [each.name for each in cacheoracle.load("trace").ordered() if each.stage == stage]
        places = [names.index(f"layers.0.{name}") for name in ("input_layernorm", "state.1", "linear_attn.out_proj")]
        assert places == sorted(places)


def test_two_lines_record_a_model_under_the_names_of_a_trace(cli, saved):
    model = AutoModelForCausalLM.from_pretrained(saved("llama"))
    cli("trace", "--model", saved("llama"), *TORCH, "--dump")
    for status in (0, 1):
        with cacheoracle.Recorder().modules(model) as recorder:
            model(torch.tensor([TOKENS]))
        recorder.write("native")
        ran = cli("diff", "native", "trace", "--json")
        assert ran.status == status
        model.model.layers[1].mlp.up_proj.weight.data[3] *= 2
    assert ran.json["first"]["tensor"] == "layers.1.mlp.up_proj"
    assert "__call__" not in vars(torch.nn.Linear)


def test_a_model_without_layers_is_recorded_child_by_child():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
    with cacheoracle.Recorder().modules(model) as recorder:
        output = model(torch.ones(2, 4))
    np.testing.assert_array_equal(recorder.dump().tensor("1.output").values(), output.detach().numpy())
    with pytest.raises(cacheoracle.CacheOracleError, match="inside"), cacheoracle.Recorder().modules(model):
        pass


def test_the_pin_holds_the_versions_the_attention_and_tf32(cli, saved, monkeypatch):
    assert cli("init", saved("llama"), *TORCH).status == 0
    pin = tomllib.loads(text := Path("cacheoracle.toml").read_text())
    assert (pin["reference"]["attention"], pin["reference"]["tf32"]) == ("sdpa", False)
    assert (
        pin["pinned"]["torch"] == torch.__version__ and "transformers" in pin["pinned"] and "mlx" not in pin["pinned"]
    )
    provenance = cli("prefill", "--attention", "eager", "--tf32", "--json").json["provenance"]
    assert (provenance["attention"], provenance["tf32"]) == ("eager", True)
    assert "overrode the pin's attention" in cli("prefill", "--attention", "eager").out
    with monkeypatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "1")
        assert "NVIDIA_TF32_OVERRIDE: pinned none, found 1" in cli("prefill").err
    Path("cacheoracle.toml").write_text(text.replace(torch.__version__, "2.0.0"))
    assert "torch: pinned 2.0.0" in cli("prefill").err


def test_the_forward_runs_under_the_chosen_tf32_switch_and_leaves_it_as_it_was(cli, saved):
    seen, switch = [], torch.backends.cudnn.conv
    before = switch.fp32_precision
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: seen.append(switch.fp32_precision)):
        for flag, precision in (("--no-tf32", "ieee"), ("--tf32", "tf32")):
            seen.clear()
            cli("prefill", "--model", saved("llama"), *TORCH, flag)
            assert (set(seen), switch.fp32_precision) == ({precision}, before)


def test_a_cap_on_scores_gets_the_attention_that_applies_it(cli, saved):
    assert cli("prefill", "--model", saved("gemma2"), *TORCH, "--json").json["provenance"]["attention"] == "eager"


def test_the_dtype_is_that_of_the_weights_and_not_of_the_config(cli):
    config = save("llama", "model", dtype=torch.bfloat16) / "config.json"
    config.write_text(config.read_text().replace("bfloat16", "float32"))
    assert cli("prefill", "--model", "model", *TORCH, "--json").json["provenance"]["dtype"] == "bfloat16"


def test_a_peft_adapter_applies_and_is_pinned(cli, saved):
    adapted = peft.get_peft_model(seeded("llama"), peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained("lora")
    run = "prefill", "--model", saved("llama"), "--adapter", "lora"
    provenance = cli(*run, *TORCH, "--dump", "--json").json["provenance"]
    expected = adapted(torch.tensor([TOKENS])).logits[:, -1:].detach().numpy()
    np.testing.assert_array_equal(cacheoracle.load("oracle").tensor("logits").values(), expected)
    assert provenance["versions"]["peft"] == peft.__version__

    weights = load_file(path := "lora/adapter_model.safetensors")
    save_file({name: weight * 2 for name, weight in weights.items()}, path)
    assert cli(*run, *TORCH, "--json").json["provenance"]["digest"] != provenance["digest"]
    save_file(dict(list(weights.items())[1:]), path)
    assert "does not fit this model" in cli(*run, *TORCH).err


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_hidden_layers": 3}, (), "They would be random"),
        ({"intermediate_size": 96}, (), "They would be random"),
        ({"quantization": {"bits": 4, "group_size": 32}}, (), "quantized in MLX's format"),
        ({"model_type": "novel"}, (), "does not know the model_type"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, (), "--trust-remote-code"),
        ({}, ("--device", "metal"), "Use cpu or mps or cuda"),
        ({}, ("--kv-bits", "4"), "mlx-lm's caches"),
    ],
)
def test_what_cannot_run_is_a_clear_error(cli, saved, changes, options, message):
    shutil.copytree(saved("llama"), "model")
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(**changes)
    ran = cli("prefill", "--model", "model", *TORCH, *options)
    assert (ran.status, Path("ran").exists()) == (2, False) and message in ran.err


def test_a_pad_token_beyond_the_vocabulary_changes_nothing(cli, saved):
    shutil.copytree(saved("llama"), "model")
    cli("prefill", "--model", "model", *TORCH, "--dump")
    edit_config(pad_token_id=32000)
    cli("prefill", "--model", "model", *TORCH, "--dump", "native")
    assert cli("diff", "native", "oracle", "--complete").status == 0


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_an_absent_device_is_named(cli, saved, monkeypatch, device):
    monkeypatch.setattr(getattr(torch, device), "is_available", lambda: False)
    assert (
        f"The device {device} was asked for"
        in cli("prefill", "--model", saved("llama"), *TORCH, "--device", device).err
    )


def test_the_origin_of_an_element_needs_mlx(cli, saved):
    ran = cli("trace", "--model", saved("llama"), *TORCH, "--origin", "logits", "--index", "0,0,0")
    assert ran.status == 2 and "--runtime mlx-lm" in ran.err


@pytest.mark.parametrize("name", ["recurrent_gemma", "rwkv", "minimax"])
def test_a_model_that_keeps_its_state_elsewhere_is_refused(cli, name):
    config = AutoConfig.for_model(name, **DENSE | {"head_dim": 16, "num_hidden_layers": 3})
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    assert "outside a DynamicCache" in cli("prefill", "--model", "model", *TORCH).err
