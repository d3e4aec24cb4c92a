from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from planted_layers import wrap
from tiny_models import FAMILIES, tiny_model

from cacheoracle.experiments.trace.origin import origin
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.mlx.tracing import tape
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill
from cacheoracle.report.trace import render_origin


def load(folder, family="llama", **config):
    return Reference(Settings(model=str(tiny_model(folder, family, **config)), tokens=(5, 9, 2, 77, 3)))


def arithmetic(found):
    return [(step.operation, step.value.index) for step in found.steps if not step.moves]


@pytest.mark.cpu
def test_an_element_is_followed_through_every_reshape(tmp_path):
    found = origin(load(tmp_path, "qwen3"), "layers.1.keys", (0, 1, 3, 20))
    assert arithmetic(found) == [("matmul", (0, 3, 52)), ("rms_norm", (0, 3, 1, 20)), ("rope", (0, 1, 3, 20))]
    rope = next(step for step in found.steps if step.operation == "rope")
    assert [(role, value.index[-1]) for role, value in rope.operands] == [("input", 20), ("partner", 4)]
    assert found.source is None


@pytest.mark.cpu
def test_an_element_of_an_earlier_forward_in_a_ring(tmp_path):
    reference = load(tmp_path, "gemma3_text", sliding_window=3)
    reference.settings = replace(reference.settings, prefill_step=1)
    values = prefill(reference).tensor("layers.0.values")
    found = origin(reference, "layers.0.values", (0, 1, 0, 5))
    assert arithmetic(found) == [("matmul", (0, 0, 37))]
    assert found.steps[0].value.pattern == values.bits()[0, 1, 0, 5]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_loses_the_thread(tmp_path, family):
    reference = load(tmp_path, family)
    for name in (prefill(reference).tensors[0].name, "layers.1.mixer" if family == "mamba" else "layers.1.output"):
        rank = 3 if name.endswith(("output", "mixer")) else len(prefill(reference).tensor(name).shape)
        found = origin(reference, name, (0,) * (rank - 1) + (3,))
        assert not found.disturbed
        assert found.steps[0].operation != "unseen"


@pytest.mark.parametrize("budget", [1 << 30, 1 << 15])
def test_a_nan_is_followed_through_the_layers_to_its_weight(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(tape, "MOST_HELD_BYTES", budget)
    reference = load(tmp_path, num_hidden_layers=3)
    reference.model.layers[0].mlp.gate_proj.weight[17, 40] = mx.nan
    found = origin(reference, "layers.2.values", (0, 1, 2, 3))
    assert (found.source.site, found.source.value.index) == ("layers.0.mlp.gate_proj.weight", (17, 40))
    assert "The NaN is in the weights" in render_origin(found)


def test_a_nan_that_comes_of_an_overflow(tmp_path):
    reference = load(tmp_path, dtype="float16")

    def overflow(sound, x):
        factors = mx.ones((5, 64), mx.float16)
        factors[1, 7] = 60000
        return (sound(x) + 8) * factors

    wrap(reference.model.layers[0].mlp.down_proj, overflow)
    found = origin(reference, "logits", (0, 0, 9))
    firsts = [(step.value.special, step.operation, step.site, step.value.index) for step in found.steps if step.first]
    assert firsts[0] == ("infinity", "multiply", "layers.0.mlp.down_proj", (0, 1, 7))
    assert firsts[1:] == [("NaN", "rms_norm", "layers.1.input_layernorm", (0, 1, 7))]


def test_a_value_that_appears_only_in_the_snapshot(tmp_path):
    reference = load(tmp_path)
    reference.settings = replace(reference.settings, policy=Policies("deep"))
    sound = reference.runtime.snapshot

    def spoiling(entry, policy):
        held = sound(entry, policy)
        held.keys[0, 0, 1, 2] = mx.nan
        return held

    reference.runtime.snapshot = spoiling
    found = origin(reference, "layers.0.keys", (0, 0, 1, 2))
    assert (found.source.operation, found.computed.special) == ("snapshot", None)
    assert "appears only in the snapshot" in render_origin(found)


def test_an_operation_off_the_tape_is_not_called_the_source(tmp_path):
    reference = load(tmp_path)
    wrap(reference.model.layers[0].self_attn.v_proj, lambda sound, x: mx.array(np.full((1, 5, 64), -0.0, np.float32)))
    found = origin(reference, "layers.0.values", (0, 0, 0, 0))
    assert (found.steps[0].operation, found.source) == ("unseen", None)
    assert "already in an array whose computation cannot be traced" in render_origin(found)
