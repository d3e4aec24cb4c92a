import json
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from tiny_models import tiny_config, tiny_model

from cacheoracle.reference.mlx.seeded import seeded_model

DUCK = """
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

class Engine:
    def __init__(self, folder):
        print("a chatty loader")
        self.network = load_model(folder)[0]

    def make_cache(self):
        return make_prompt_cache(self.network)

    def forward(self, ids, cache):
        return self.network(ids, cache=cache)

def make(folder, settings):
    return Engine(folder)
"""
SUBCLASS = """
from cacheoracle.reference.runtimes.mlx_lm import MlxLm

class Own(MlxLm):
"""
RUN = "--model", "model", "--tokens", "1,2,3,4,5"


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    tiny_model("model")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("engine", None)


def test_any_object_with_two_methods_runs_every_stage(cli):
    Path("engine.py").write_text(DUCK)
    ran = cli("run", *RUN, "--runtime", "engine:make", "--dump", "own", "--json")
    assert ran.json["provenance"]["runtime"] == "engine:make"
    assert "reopen_decoded" in ran.json["plan"]
    assert any("no final hidden state" in note for note in ran.json["notes"])
    cli("run", *RUN, "--until", "warm", "--dump")
    assert cli("diff", "own", "oracle", "--stage", "warm").status == 0


def test_diff_names_the_first_stage_that_a_fault_reaches(cli):
    Path("engine.py").write_text(SUBCLASS + "    def trim(self, cache, count): return super().trim(cache, count - 1)")
    cli("run", *RUN, "--until", "cold", "--dump")
    cli("run", "--model", "model", "--plan", "oracle", "--runtime", "engine.py:Own", "--dump", "own")
    ran = cli("diff", "own", "oracle", "--json")
    assert (ran.status, ran.json["first"]["stage"]) == (1, "verify")


@pytest.mark.slow
def test_a_lossy_save_does_not_reach_the_oracle(cli):
    Path("engine.py").write_text(SUBCLASS + "    def load(self, path, fresh): return fresh")
    ran = cli("run", *RUN, "--runtime", "engine:Own", "--dump", "own", "--json")
    assert any("loses state (layers.0.keys changes)" in note for note in ran.json["notes"])
    cli("run", *RUN, "--dump")
    assert cli("diff", "own", "oracle", "--complete").status == 0


def test_the_source_of_a_runtime_is_pinned(cli):
    Path("engine.py").write_text(DUCK)
    assert cli("init", "model", "--tokens", "1,2", "--runtime", "engine:make").status == 0
    assert cli("prefill").status == 0
    Path("engine.py").write_text(DUCK + "# edited\n")
    assert "runtime's source: pinned" in cli("prefill").err


@pytest.mark.parametrize(
    ("source", "runtime", "message"),
    [
        ("", "absent:make", "needs the module absent"),
        ("", "engine:make", "has no make"),
        ("", "engine", "or module:factory"),
        ("def make(): pass", "engine:make", "factory(folder, settings)"),
        ("def make(folder, settings): return 3", "engine:make", "has no make_cache"),
        ("def make(folder, settings): 1 / 0", "engine:make", "ZeroDivisionError"),
        (DUCK.replace("cache=cache)", "cache=cache)[:, -1]"), "engine:make", "with every row"),
        (DUCK.replace("cache=cache", "cache=None"), "engine:make", "left the cache empty"),
    ],
)
def test_a_broken_runtime_is_a_clear_error(cli, source, runtime, message):
    Path("engine.py").write_text(source)
    ran = cli("prefill", *RUN, "--runtime", runtime)
    assert ran.status == 2 and message in ran.err


def test_gpt2_loads_under_the_names_that_transformers_now_writes(cli):
    config = {"model_type": "gpt2", "n_ctx": 32, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 32}
    config |= {"layer_norm_epsilon": 1e-5, "vocab_size": 8}
    parameters = tree_flatten(seeded_model(config).parameters())
    weights = {name.removeprefix("model."): each.T if ".c_" in name else each for name, each in parameters}
    weights["h.0.attn.bias"] = mx.ones((1, 1, 32, 32))
    for folder, prefix in (("first", ""), ("now", "transformer.")):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps(config))
        mx.save_safetensors(f"{folder}/model.safetensors", {prefix + name: each for name, each in weights.items()})
        assert cli("prefill", "--model", folder, "--tokens", "1,2,3", "--dump", f"{folder}-dump").status == 0
    assert cli("diff", "now-dump", "first-dump", "--complete").status == 0


@pytest.mark.parametrize("options", [("--model", "model", "--adapter", "lora"), ("--model", "lora")])
def test_a_peft_adapter_is_named_with_the_runtime_that_loads_it(cli, options):
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    mx.save_safetensors("lora/adapter_model.safetensors", {"lora_A.weight": mx.ones((2, 64))})
    ran = cli("prefill", *options, "--tokens", "1,2")
    assert ran.status == 2 and "PEFT adapter" in ran.err and "--runtime transformers" in ran.err


@pytest.mark.parametrize("changes", [{"model_type": "opt"}, {"num_hidden_layers": 1}, {"rms_norm_eps": None}])
def test_a_checkpoint_that_mlx_lm_cannot_load_points_to_transformers(cli, changes):
    config = {key: value for key, value in (tiny_config("llama") | changes).items() if value is not None}
    Path("model/config.json").write_text(json.dumps(config))
    ran = cli("prefill", *RUN)
    assert ran.status == 2 and "--runtime transformers" in ran.err


@pytest.mark.parametrize(("base", "noted"), [(3000.0, True), (10000.0, False)])
def test_a_rope_base_that_mlx_lm_does_not_read_gets_a_note(cli, base, noted):
    config = tiny_config("llama", rope_parameters={"rope_type": "default", "rope_theta": base})
    del config["rope_theta"]
    Path("model/config.json").write_text(json.dumps(config))
    assert any("RoPE base of 10000" in note for note in cli("prefill", *RUN, "--json").json["notes"]) == noted
