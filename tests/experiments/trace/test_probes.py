import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from planted_layers import FIRST_PROBES, LAYER, wrap
from tiny_models import FAMILIES, tiny_model

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.trace.origin import origin
from cacheoracle.experiments.trace.probes import trace
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill

TOKENS = (5, 9, 2, 77, 3, 8, 1)


def load(folder, family="llama", settings=(), **config):
    return Reference(Settings(model=str(tiny_model(folder, family, **config)), **{"tokens": TOKENS, **dict(settings)}))


def numbers(array):
    return np.array(array.astype(mx.float32))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_traced_undisturbed(tmp_path, family):
    reference = load(tmp_path, family)
    found = trace(reference)
    assert found.observer.verdict == "identical"
    assert judge(prefill(reference), found.dump).verdict == "identical"  # a cache dump pairs with a trace
    names = [tensor.name for tensor in found.dump.ordered()]
    assert (names[0], names[-1], len(set(names))) == ("layers.0.input", "logits", len(names))
    assert names.index("layers.0.output") + 1 == names.index("layers.1.input")
    assert len(names) > 15 * len(reference.runtime.layers)


def test_probes_hold_what_the_modules_compute(tmp_path):
    reference = load(tmp_path)
    dump, layer = trace(reference).dump, reference.model.layers[0]
    x = reference.model.model.embed_tokens(mx.array([TOKENS]))
    normed = layer.input_layernorm(x)
    keys = layer.self_attn.k_proj(normed).reshape(1, 7, 2, 32).transpose(0, 2, 1, 3)
    expected = {
        "input": x,
        "input_layernorm": normed,
        "self_attn.rope.1.input": keys,
        "self_attn.rope.1": layer.self_attn.rope(keys),
        "keys": layer.self_attn.rope(keys),
        "self_attn": layer.self_attn(normed, "causal"),
        "post_attention_layernorm.input": x + layer.self_attn(normed, "causal"),
        "output": layer(x, "causal"),
    }
    in_order = [tensor.name.removeprefix("layers.0.") for tensor in dump.ordered()]
    assert [name for name in in_order if name in expected] == list(expected)
    assert in_order.index("values") + 1 == in_order.index("self_attn.sdpa")
    for name, array in expected.items():
        assert np.array_equal(dump.tensor(f"layers.0.{name}").values(), numbers(array)), name
    assert dump.tensor("layers.0.self_attn.sdpa").axis_names == ("batch", "head", "position", "dim")


def test_the_scores_are_what_a_plain_router_ranks(tmp_path):
    reference = load(tmp_path, "qwen3_moe", {"tokens": tuple(range(40))})  # enough for the experts to sort them
    dump = trace(reference).dump
    scores, experts = (dump.tensor(f"layers.1.router.{name}").values() for name in ("scores", "experts"))
    assert np.allclose(scores, numbers(mx.softmax(mx.array(dump.tensor("layers.1.mlp.gate").values()), axis=-1)))
    assert np.array_equal(experts, np.sort(np.argsort(-scores)[..., :2]))
    x = mx.array(dump.tensor("layers.1.post_attention_layernorm").values())
    rows = reference.model.layers[1].mlp.switch_mlp(x, mx.array(experts.astype(np.int32)))
    assert np.allclose(dump.tensor("layers.1.mlp.switch_mlp").values(), numbers(rows), atol=1e-5)


@pytest.mark.parametrize("warm", [True, False])
def test_the_scores_of_a_compiled_router_have_its_bias_and_mask(tmp_path, warm):
    reference = load(
        tmp_path, "deepseek_v3", {"tokens": tuple(range(11 + warm))}, n_routed_experts=8, n_group=2, topk_group=1
    )
    if warm:
        prefill(reference)
    with reference.backend.probing(reference.runtime.named_layers, keep=lambda layer: True) as probes:
        reference.forward(reference.tokens, reference.make_cache())
    found = {tensor.name: tensor.values() for tensor, _ in probes.take()}
    gate, scores = reference.model.layers[1].mlp.gate, found["layers.1.router.scores"]
    logits = found["layers.1.post_attention_layernorm"] @ numbers(gate.weight).T
    biased = 1 / (1 + np.exp(-logits)) + numbers(gate.e_score_correction_bias)
    assert ((scores == 0).sum(-1) == 4).all()
    assert np.allclose(scores[scores != 0], biased[scores != 0], atol=1e-5)
    assert np.array_equal(found["layers.1.router.experts"], np.sort(np.argsort(-scores)[..., :2]))


def test_a_block_that_calls_its_experts_one_by_one(tmp_path):
    reference = load(tmp_path)
    wrap(reference.model.layers[0].mlp, lambda sound, x: sound(x) * mx.argpartition(-x[..., :5], kth=0)[..., :1])
    dump = trace(reference).dump
    scores = dump.tensor("layers.0.post_attention_layernorm").values()[..., :5]
    assert np.array_equal(dump.tensor("layers.0.router.scores").values(), scores)
    assert np.array_equal(dump.tensor("layers.0.router.experts").values()[..., 0], scores.argmax(-1))


def test_a_routing_event_is_shown_to_be_a_tie(tmp_path):
    reference = load(tmp_path, "qwen3_moe", {"tokens": tuple(range(20))})
    gate, dumps = reference.model.layers[0].mlp.gate, []
    for nudge in (1e-7, -1e-7):
        tied = np.zeros((20, 1), bool)
        tied[13] = True
        logits = mx.array([2, 1, 1 + 2 * nudge, 0])
        object.__setattr__(gate, "__class__", nn.Linear)
        wrap(gate, lambda sound, x, logits=logits, tied=tied: mx.where(mx.array(tied), logits, sound(x)))
        dumps.append(trace(reference).dump)
    (cause,) = judge(*dumps).causes
    assert (cause.id, cause.proof, cause.params) == ("routing-event", "fit", {"position": 13})


def everything(model):
    owners = {mx, mx.fast, mx.array, *(kind for module in model.modules() for kind in type(module).__mro__)}
    calls = []
    compiled = mx.compile(lambda x: calls.append(x) or x)
    compiled(mx.ones(1)), compiled(mx.ones(1))
    held = {(owner, name): id(value) for owner in owners for name, value in vars(owner).items() if name[:5] != "__ann"}
    return held, [type(module) for module in model.modules()], len(calls)


def test_everything_is_put_back_even_after_a_failure(tmp_path):
    reference = load(tmp_path, "deepseek_v3")
    before = everything(reference.model)
    trace(reference)
    origin(reference, "layers.1.keys", (0, 0, 0, 0))
    assert everything(reference.model) == before
    with pytest.raises(CacheOracleError), reference.backend.probing(reference.runtime.named_layers):
        reference.forward(mx.array([TOKENS]), [object(), object()])
    assert everything(reference.model) == before


def test_each_forward_is_a_stage(tmp_path):
    dump = trace(load(tmp_path, settings={"prefill_step": 4}), layers=[1]).dump
    assert dump.stages == ["forward-1", "forward-2"]
    assert dump.tensor("layers.1.mlp", "forward-2").shape == (1, 3, 64)
    assert dump.tensor("layers.1.keys", "forward-2").shape == (1, 2, 7, 32)
    assert {tensor.layer for tensor in dump.tensors if tensor.source} == {1, None}


def assert_traced(folder, fault, oracle, **settings):
    native = trace(Reference(Settings(model=str(folder), runtime=f"planted_layers:{fault}", **settings)), [LAYER])
    assert native.observer.passed
    assert judge(native.dump, oracle).first.pair.name == f"layers.{LAYER}.{FIRST_PROBES[fault]}"


@pytest.mark.parametrize("fault", FIRST_PROBES)
def test_a_planted_fault_is_traced_to_its_operation(tmp_path, fault):
    assert_traced(tmp_path, fault, trace(load(tmp_path), [LAYER]).dump, tokens=TOKENS)


@pytest.mark.weights
def test_planted_faults_in_smollm2(smollm2):
    oracle = trace(Reference(Settings(model=smollm2, tokens=TOKENS)), [LAYER]).dump
    for fault in FIRST_PROBES:
        assert_traced(smollm2, fault, oracle, tokens=TOKENS)


@pytest.mark.mtplx
def test_the_mtplx_runtime(tmp_path):
    from tiny_mtplx import tiny_qwen4

    reference = Reference(Settings(model=str(tiny_qwen4(tmp_path)), runtime="mtplx", tokens=tuple(range(60, 106))))
    found = trace(reference, [35, 0])
    assert found.observer.passed
    names = {tensor.name for tensor in found.dump.tensors}
    assert {"layers.35.self_attn.k_norm", "layers.35.router.scores", "mtp.layers.0.self_attn.k_proj"} <= names
    index = tuple(np.argwhere(found.dump.tensor("layers.35.keys").bits() == 0x8000)[0].tolist())
    followed = origin(reference, "layers.35.keys", index)
    assert not followed.disturbed
    assert followed.source.site.startswith("layers.35.self_attn")
    assert "layers.35.self_attn.k_norm" in [step.site for step in followed.steps]


def shifted_cache(runtime_class, tmp_path):
    return Reference(
        Settings(model=str(tiny_model(tmp_path)), tokens=(1, 2, 3), runtime=f"planted_layers:{runtime_class}")
    )


def between(names, first, middle, last):
    return names.index(first) < names.index(middle) < names.index(last)


def test_a_cache_with_an_entry_before_the_layers_is_placed_where_it_is_written(tmp_path):
    dump = trace(shifted_cache("EntryBeforeTheLayers", tmp_path), [1]).dump
    names = [tensor.name for tensor in dump.ordered()]
    assert names[0] == "layers.0.state.0"
    assert between(names, "layers.0.self_attn.rope.1", "layers.1.keys", "layers.0.self_attn.sdpa")
    assert between(names, "layers.1.self_attn.rope.1", "layers.2.keys", "layers.1.self_attn.sdpa")
    assert dump.tensor("layers.2.keys").source is not None
    assert any("layers.1 is written by layers.0" in note for note in dump.notes)


def test_a_layer_that_runs_twice_has_each_entry_placed_in_its_own_call(tmp_path):
    dump = trace(shifted_cache("LoopedLayers", tmp_path)).dump
    names = [tensor.name for tensor in dump.ordered()]
    assert between(names, "layers.0.self_attn.rope.1", "layers.0.keys", "layers.0.self_attn.sdpa.0")
    assert between(names, "layers.0.self_attn.rope.3", "layers.2.keys", "layers.0.self_attn.sdpa.1")
