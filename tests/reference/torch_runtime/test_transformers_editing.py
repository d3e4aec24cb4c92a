"""Editing a transformers model. Each edit must give what transformers gives for a model that is really so."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import architectures
import numpy as np
import pytest
import torch
import transformers

import cacheoracle
from cacheoracle.pin.plan import Plan
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.editing.exact import exact_dump
from cacheoracle.reference.editing.operations import Activation, Attention, ExpertWeights, Linear, Rope, Selection
from cacheoracle.reference.editing.run import Edit, Run
from cacheoracle.reference.editing.structure import Moment
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32

pytestmark = pytest.mark.torch
TOKENS = tuple(range(3, 93, 6))
PLAN = Plan(TOKENS, (len(TOKENS),))
DENSE = {"Rope": 4, "Attention": 2, "Activation": 2}
ROUTED = DENSE | {"Selection": 2, "ExpertWeights": 2, "Linear": 17}


def settings_of(folder, **options):
    return Settings(model=str(folder), runtime="transformers", tokens=TOKENS, **options)


def editor_of(folder):
    return Editor(adapter_for(Reference(settings_of(folder))), PLAN)


def assert_logits(recording, model):
    wanted = model(torch.tensor([TOKENS])).logits[:, -1:].numpy()
    assert np.linalg.norm(recording.arrays[0, "logits"] - wanted) < 1e-4 * np.linalg.norm(wanted)


def seeded(name, **overrides):
    model = architectures.seeded(name, **overrides)
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gpt2", {"Embedding": 2, "Norm": 5, "Linear": 9, "Attention": 2, "Activation": 2}),
        ("gemma2", DENSE | {"Embedding": 1, "Norm": 9, "Linear": 15}),
        ("glm", DENSE),  # RoPE is partial and interleaved
        ("deepseek_v2", {"Rope": 4, "Attention": 2, "ExpertWeights": 1}),  # RoPE is complex and scaled
        ("deepseek_v3", {"Rope": 4, "Attention": 2, "Activation": 3, "ExpertWeights": 1}),  # RoPE moves the dims
        ("gpt_oss", ROUTED),  # attention has sinks, and the experts are transposed and interleaved
        ("qwen3_next", {"Rope": 2, "Attention": 1, "Activation": 4, "ExpertWeights": 2}),
        ("falcon_h1", {"Rope": 4, "Attention": 2}),  # its config holds an infinity
    ],
)
def test_each_operation_is_found_and_numpy_computes_it_as_the_model_does(saved, name, counts):
    editor = editor_of(saved(name))
    operations = editor.structure.operations
    found = Counter(site.kind.__name__ for site in operations)
    assert {kind: found[kind] for kind in counts} == counts
    assert editor.resumable
    assert editor.structure.tied == (name in ("gpt2", "gemma2"))
    known = [site for site, each in operations.items() if getattr(each, "function", True)]
    assert_logits(editor.run(Run([Edit(known, lambda operation: operation)])), seeded(name))


@pytest.mark.parametrize(
    ("name", "kind", "changes", "config"),
    [
        ("gemma2", Attention, {"softcap": 0.5}, {"attn_logit_softcapping": 0.5}),
        ("gpt2", Activation, {"function": "relu"}, {"activation_function": "relu"}),
        ("qwen3_moe", Activation, {"function": "relu"}, {"hidden_act": "relu"}),
        ("qwen3_moe", ExpertWeights, {"normalized": False}, {"norm_topk_prob": False}),
        ("glm", Rope, {"frequencies": 50.0 ** -(np.arange(4) / 4)}, {"rope_theta": 50.0}),
    ],
)
def test_an_edit_and_a_changed_config_both_give_the_model_with_that_config(saved, name, kind, changes, config):
    editor, wanted = editor_of(saved(name)), seeded(name, **config)
    assert_logits(editor.run(Run([Edit(editor.structure.find(kind), partial(replace, **changes))])), wanted)
    paths = {f"rope_parameters.{key}" if kind is Rope else key: value for key, value in config.items()}
    assert_logits(editor.run(Run(changes=[editor.adapter.with_config(paths)])), wanted)
    assert_logits(editor.run(Run()), seeded(name))


def test_a_key_that_the_model_does_not_read_is_no_change(saved):
    assert editor_of(saved("gpt2")).adapter.with_config({"n_ctx": 7}) is None


def test_the_weights_and_the_choice_of_experts_can_be_edited(saved):
    editor, model = editor_of(saved("qwen3_moe")), seeded("qwen3_moe")
    ups = [site for site in editor.structure.find(Linear) if site[:2] == (1, "mlp.experts.up_proj")]
    tripled = Edit(ups, lambda linear: replace(linear, weight=linear.weight.by_rows(lambda rows: 3 * rows)))
    model.model.layers[1].mlp.experts.gate_up_proj[:, 24:] *= 3
    assert_logits(editor.run(Run([tripled], resume=editor.run(Run()), start=Moment(0, 1))), model)

    chosen = []
    last_two = Edit(editor.structure.find(Selection), lambda each: replace(each, x=0 * each.x + np.arange(4)))
    noted = Edit(editor.structure.find(ExpertWeights), lambda each: chosen.append(each.chosen) or each)
    editor.run(Run([last_two, noted]))
    assert np.unique(chosen).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("name", "stored", "dtype"),
    [
        ("gemma3_text", "bfloat16", FLOAT32),
        ("gemma3_text", "float32", FLOAT16),
        ("deepseek_v3", "float32", BFLOAT16),
        ("falcon_h1", "float32", BFLOAT16),
    ],
)
def test_casting_one_layer_at_a_time_gives_the_bits_of_a_model_loaded_so(tmp_path, name, stored, dtype):
    """Gemma's embedding scale is rounded at this width, DeepSeek's router stays float32, and Falcon has buffers."""
    settings = settings_of(architectures.save(name, tmp_path, dtype=getattr(torch, stored), hidden_size=48))
    reference = Reference(settings)
    by_layer = exact_dump(adapter_for(reference), PLAN, Run(dtype=dtype))
    loaded = prefill(replace(settings, dtype=dtype.name))
    assert cacheoracle.diff(by_layer, loaded, complete=True).verdict == "identical"
    assert cacheoracle.diff(prefill(reference), prefill(settings)).verdict == "identical"


def test_float32_weights_in_a_narrow_checkpoint_keep_their_bits(tmp_path):
    model = architectures.seeded("qwen3")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16() if weight.ndim > 1 else weight.data
    model.save_pretrained(tmp_path)
    assert_logits(editor_of(tmp_path).run(Run()), model.float())


def checked(cli, engine_model, model, *engine_options):
    tokens = ",".join(map(str, TOKENS))
    assert cli("prefill", "--model", engine_model, "--tokens", tokens, "--dump", "port", *engine_options).status == 0
    ran = cli("check", "port", "--model", model, "--runtime", "transformers", "--tolerance", "noise", "--json")
    return json.loads(ran.out)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_next"])
def test_the_runtime_is_identical_to_its_own_prefill(cli, saved, name):
    assert checked(cli, saved(name), saved(name), "--runtime", "transformers")["verdict"] == "identical"


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_next"])
def test_a_correct_port_to_mlx_lm_passes_and_the_report_names_both_sides(cli, saved, name):
    assert cli("prefill", "--model", saved(name), "--tokens", ",".join(map(str, TOKENS)), "--dump", "port").status == 0
    ran = cli("check", "port", "--model", saved(name), "--runtime", "transformers", "--tolerance", "noise")
    assert ran.status == 0, ran.out + ran.err
    assert "The engine is mlx-lm (port), and the reference is transformers." in ran.out


def test_another_attention_kernel_is_a_route(cli, saved):
    found = checked(cli, saved("qwen2"), saved("qwen2"), "--runtime", "transformers", "--attention", "eager")
    assert [cause["id"] for cause in found["causes"]] == ["route"]
    assert "--attention eager" in found["causes"][0]["summary"]


def test_a_mistake_in_the_experts_is_named(cli, saved, tmp_path):
    wrong = shutil.copytree(saved("qwen3_moe"), tmp_path / "wrong")
    transformers.AutoConfig.from_pretrained(wrong, norm_topk_prob=False).save_pretrained(wrong)
    found = checked(cli, wrong, saved("qwen3_moe"), "--runtime", "transformers")
    assert [cause["id"] for cause in found["causes"]] == ["expert-weights"]
