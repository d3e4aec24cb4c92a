"""Editing a running model: what the survey finds, and that an edit changes just what it says."""

from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.utils import load_model
from tiny_models import FAMILIES, tiny_model

import cacheoracle
from cacheoracle.pin.plan import Plan
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.editing.activations import ACTIVATIONS
from cacheoracle.reference.editing.editor import Editor, adapter_for
from cacheoracle.reference.editing.exact import exact_dump
from cacheoracle.reference.editing.operations import Activation, Attention, ExpertWeights, Linear, Norm
from cacheoracle.reference.editing.run import Edit, Run
from cacheoracle.reference.editing.structure import AT_ATTENTION, Moment
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16

TOKENS = tuple(range(3, 123, 6))
PLAN = Plan(TOKENS, (len(TOKENS),))
GEMMA2 = {"model_type": "gemma2", "query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}


def editor_of(folder):
    return Editor(adapter_for(Reference(Settings(model=str(folder)))), PLAN)


def logits_of(folder, change=lambda model: None, **config):
    """The last logits as mlx-lm itself gives them in float32."""
    model, _ = load_model(folder, model_config=config)
    model.set_dtype(mx.float32)
    change(model)
    return np.array(model(mx.array([TOKENS]))[:, -1:])


def assert_close(found, wanted):
    assert np.linalg.norm(found - wanted) < 1e-4 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("family", "counts"),
    [
        ("llama", {"Norm": 5, "Rope": 4, "Attention": 2, "Activation": 2, "Linear": 15}),
        ("qwen3_moe", {"Norm": 9, "Activation": 2, "Selection": 2, "ExpertWeights": 2}),
        ("deepseek_v3", {"Attention": 2, "Activation": 3, "ExpertWeights": 1}),
        ("qwen3_next", {"Attention": 1, "Activation": 4}),
    ],
)
def test_the_survey_finds_each_operation_and_a_plain_run_is_the_model(tmp_path, family, counts):
    editor = editor_of(folder := tiny_model(tmp_path, family))
    found = Counter(site.kind.__name__ for site in editor.structure.operations)
    assert {kind: found[kind] for kind in counts} == counts
    assert [each.label for each in editor.structure.branches][-2:] == ["attention", "MLP"]
    assert_close(editor.run(Run()).arrays[0, "logits"], logits_of(folder))


def test_what_a_module_computes_is_read_from_its_numbers(tmp_path):
    gemma = editor_of(tiny_model(tmp_path / "gemma", "gemma3_text")).structure
    assert {(norm.gain_offset, norm.centered) for norm in gemma.find(Norm).values()} == {(1, False)}
    assert {each.function for each in gemma.find(Activation).values()} == {"gelu_tanh"}
    assert [each.window for each in gemma.find(Attention).values()] == [8, None]
    routed = editor_of(tiny_model(tmp_path / "moe", "qwen3_moe")).structure
    assert {(each.scoring, each.normalized) for each in routed.find(ExpertWeights).values()} == {("softmax", True)}


def test_attention_that_calls_no_kernel_can_be_edited(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "gemma2", GEMMA2)
    editor = editor_of(folder := tiny_model(tmp_path, "gemma2"))
    edit = Edit(editor.structure.find(Attention), partial(replace, softcap=0.5))
    assert_close(editor.run(Run([edit])).arrays[0, "logits"], logits_of(folder, attn_logit_softcapping=0.5))


def test_an_edit_in_one_layer_resumes_from_the_plain_run_and_can_stop_early(tmp_path):
    editor = editor_of(folder := tiny_model(tmp_path, num_hidden_layers=4))
    sites = [site for site in editor.structure.find(Linear) if site[:2] == (2, "mlp.down_proj")]
    run = Run([Edit(sites, lambda linear: linear.then(lambda y: 3 * y))], resume=editor.run(Run()), start=Moment(0, 2))

    def triple(model):
        model.layers[2].mlp.down_proj.weight *= 3

    assert editor.resumable
    assert_close(editor.run(run).arrays[0, "logits"], logits_of(folder, triple))
    early = editor.run(replace(run, stop=Moment(0, 3, AT_ATTENTION))).arrays
    assert (0, "logits") not in early
    np.testing.assert_array_equal(early[0, "layers.3.keys"], editor.run(run).arrays[0, "layers.3.keys"])


@pytest.mark.parametrize(("key", "value"), [("rope_theta", 50.0), ("norm_topk_prob", False)])
def test_a_changed_config_gives_the_model_that_mlx_lm_builds_from_it(tmp_path, key, value):
    editor = editor_of(folder := tiny_model(tmp_path, "qwen3_moe"))
    changed = editor.run(Run(changes=[editor.adapter.with_config({key: value})]))
    assert_close(changed.arrays[0, "logits"], logits_of(folder, **{key: value}))
    assert_close(editor.run(Run()).arrays[0, "logits"], logits_of(folder))


def test_edits_leave_the_reference_as_it_was(tmp_path):
    settings = Settings(model=str(tiny_model(tmp_path)), tokens=TOKENS)
    reference = Reference(settings)
    editor = Editor(adapter_for(reference), PLAN)
    editor.run(Run([Edit(editor.structure.find(Norm), partial(replace, eps=1.0))], dtype=FLOAT16, stop=Moment(0, 1)))
    assert cacheoracle.diff(prefill(reference), prefill(settings)).verdict == "identical"


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_casting_one_layer_at_a_time_gives_the_bits_of_a_cast_model(tmp_path, dtype):
    settings = Settings(model=str(tiny_model(tmp_path, "gemma3_text", dtype="float32")), tokens=TOKENS)
    by_layer = exact_dump(adapter_for(Reference(settings)), PLAN, Run(dtype=dtype))
    assert (
        cacheoracle.diff(by_layer, prefill(replace(settings, dtype=dtype.name)), complete=True).verdict == "identical"
    )


def test_the_activations_are_those_of_mlx():

    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    theirs = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx, "quick_gelu": nn.gelu_fast_approx}
    for name, function in theirs.items():
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(ACTIVATIONS[name](x), np.array(function(mx.array(x))), atol=3e-6)
