"""What PyTorch users save, against a trace, and a native that holds more than its oracle."""

from pathlib import Path

import numpy as np
import pytest
from foreign_files import ROLES, assert_identical, assert_refused, cache, write_named

from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor

PROBES = ["layers.0.input", "layers.0.self_attn", "layers.0.mlp.input", "layers.0.output", "layers.1.input"]
ROWS = {name: np.random.default_rng(at).normal(size=(1, 4, 6)) for at, name in enumerate([*PROBES, "hidden", "logits"])}


@pytest.fixture
def trace(cli):
    Path("trace").mkdir()
    np.savez("trace/probes.npz", **{name: rows if name in PROBES else rows[:, -1:] for name, rows in ROWS.items()})
    Path("trace/tokens.json").write_text("[5, 6, 7, 8]")
    return "trace"


@pytest.mark.parametrize(
    ("spelling", "probe"),
    [
        ("hidden_states.1", "layers.1.input"),
        ("hidden_states_2", "hidden"),
        ("model.embed_tokens", "layers.0.input"),
        ("model.layers.0", "layers.0.output"),
        ("base_model.model.model.layers.0.0", "layers.0.output"),
        ("transformer.h.0.self_attn.0", "layers.0.self_attn"),
        ("model.layers.0.mlp.inputs.0", "layers.0.mlp.input"),
        ("model.norm", "hidden"),
        ("lm_head", "logits"),
        ("logits", "logits"),
    ],
)
def test_a_name_finds_its_probe(cli, trace, spelling, probe):
    np.savez("saved.npz", **{spelling: ROWS[probe]})
    ran = cli("diff", "saved.npz", trace, "--json")
    assert_identical(ran, 1)
    assert ran.json["tensors"][0]["tensor"] == probe


def test_logits_of_another_length_are_not_cut_to_fit(cli, trace):
    np.savez("saved.npz", logits=ROWS["logits"][:, 1:])
    assert cli("diff", "saved.npz", trace).status == 1


def test_an_output_that_the_model_goes_on_to_change_is_not_paired(cli, trace):
    Path("trace/config.json").write_text('{"final_logit_softcapping": 30}')
    np.savez("saved.npz", lm_head=ROWS["logits"])
    assert_refused(cli("diff", "saved.npz", trace), "lm_head", "no counterpart")


def test_every_name_that_does_not_pair_is_listed_at_once(cli, trace):
    names = ["model.layers.0.0", "model.layers.0.1", "model.layers.0.act", "model.layers.1.act", "vision.layers.0"]
    np.savez("saved.npz", **dict.fromkeys([*names, "model.rotary_emb"], ROWS["hidden"]))
    assert_refused(cli("diff", "saved.npz", trace), "5 more", "layers.*.act", "vision.layers.0", "model.rotary_emb")


@pytest.mark.parametrize(("name", "flags"), [("out.npy", []), ("out.f32", ["--shape", "2,3,3,5,8"]), ("out.f32", [])])
def test_a_stack_under_any_name(cli, name, flags):
    arrays = cache()
    write_named("oracle/cache.safetensors", arrays)
    stack = np.array([[arrays[layer, role][0] for layer in range(3)] for role in ROLES])
    np.save(name, stack) if name.endswith(".npy") else stack.tofile(name)
    assert_identical(cli("diff", name, "oracle", "--axes", "role,layer,head,position,dim", "--json", *flags), 6)


def test_a_native_that_holds_more_is_compared_on_what_both_hold_only_when_asked():
    keys = cache()[0, "keys"]
    state = {None: {"layers.0.offset": 5, "layers.0.max_size": 4}}
    native = Dump("native", [Tensor.of("layers.0.keys", keys), Tensor.of("mtp.layers.0.keys", keys)], "model", state)
    oracle = Dump("oracle", [Tensor.of("layers.0.keys", keys[:, :, -3:])], state=state)
    with pytest.raises(CacheOracleError, match="no counterpart"):
        judge(native, oracle)
    result = judge(native, oracle, Criteria(shared_only=True))
    assert (result.verdict, result.compared) == ("identical", 1)
    assert "1 tensor more: mtp.layers.0.keys" in result.notes[0]
    assert "last 3 rows" in result.notes[1]
    with pytest.raises(CacheOracleError, match="no counterpart"):
        judge(Dump("native", native.tensors[1:]), oracle, Criteria(shared_only=True))
