"""Every tensor and token that the user gave is judged or refused."""

import json

import numpy as np
import pytest
from port.engine import Engine, Style
from port.model import Model
from port_dumps import LAYERS, NOISE, TOKENS, check, computed, dumped, gate, plant, report, saved, small_model

slow = pytest.mark.slow


def with_generated(model, change):
    native, generated = dumped(model), Engine(Model(model), Style()).generate(TOKENS, 24)
    (native / "generated.json").write_text(json.dumps(change(generated)))
    return native


@slow
@pytest.mark.parametrize(
    "change", [lambda tokens: TOKENS[:24], lambda tokens: [*tokens[:12], *TOKENS[:12]]], ids=["all", "later"]
)
def test_wrong_generated_tokens_fail_beside_a_clean_cache(cli, change):
    model = small_model()
    assert check(cli, with_generated(model, change), model).status == 1


@slow
def test_right_generated_tokens_pass_beside_a_clean_cache(cli):
    model = small_model()
    assert check(cli, with_generated(model, list), model).status == 0


def logits_under_a_prefix(native, tensors):
    np.save(native / "model.logits.npy", tensors["logits"][None, :, ::-1])


def logits_as_text(native, tensors):
    np.savetxt(native / "logits.csv", tensors["logits"][:, ::-1], delimiter=",")


def layer_too_high(native, tensors):
    np.save(native / f"layers.{LAYERS}.keys.npy", tensors["layers.0.keys"][None])


def second_rank(native, tensors):
    (native / "rank1").mkdir()
    cache = {name: np.full_like(x[None], np.nan) for name, x in tensors.items() if name.startswith("layers")}
    np.savez(native / "rank1/cache.npz", **cache)


def second_rank_by_suffix(native, tensors):
    np.save(native / "layers.1.keys.rank1.npy", np.full_like(tensors["layers.1.keys"][None], np.nan))


EXTRAS = {
    "model.logits*": logits_under_a_prefix,
    "logits.csv": logits_as_text,
    f"layers.{LAYERS}.*": layer_too_high,
    "rank1*": second_rank,
    "*.rank1.npy": second_rank_by_suffix,
}


def with_extra(model, pattern):
    tensors = computed(model)
    native = saved({name: x for name, x in tensors.items() if name != "logits"})
    EXTRAS[pattern](native, tensors)
    return native


@slow
@pytest.mark.parametrize("pattern", EXTRAS)
def test_a_wrong_tensor_under_an_unusual_name_is_paired_or_refused(cli, pattern):
    model = small_model()
    status, text = report(cli, with_extra(model, pattern), model)
    assert status == 1 or (status == 2 and "--ignore" in text), text


@slow
@pytest.mark.parametrize("pattern", EXTRAS)
def test_ignore_leaves_such_a_tensor_out(cli, pattern):
    model = small_model()
    assert check(cli, with_extra(model, pattern), model, "--ignore", pattern).status == 0


@pytest.mark.torch
def test_wrong_logits_in_a_private_attribute_of_a_saved_object_are_paired_or_refused(cli):
    from argparse import Namespace

    torch = pytest.importorskip("torch")
    model = small_model()
    arrays = computed(model)
    tensors = {name: torch.from_numpy(np.ascontiguousarray(x[None])) for name, x in arrays.items()}
    cache = tuple((tensors[f"layers.{n}.keys"], tensors[f"layers.{n}.values"]) for n in range(LAYERS))
    native = saved({})
    (native / "dump.safetensors").unlink()
    torch.save(Namespace(past_key_values=cache, _logits=tensors["logits"].flip(-1)), native / "output.pt")
    status, text = report(cli, native, model, "--runtime", "transformers")
    assert status in (1, 2)
    assert "logits" in text


@slow
def test_an_extra_layer_of_nans_fails_a_gate(cli):
    model = small_model()
    tensors = computed(model, keep=("layers",))
    nans = np.full_like(tensors["layers.0.keys"], np.nan)
    saved(tensors | {f"layers.{LAYERS}.keys": nans, f"layers.{LAYERS}.values": nans})
    status, entry = gate(cli, model, "cp native/* {out}", 'tensors = ["layers.*"]')
    assert status != 0
    assert f"layers.{LAYERS}" in entry["summary"]


PROBES = "layers.1.self_attn.q_proj", "layers.1.mlp.down_proj.input", "layers.2.mlp.down_proj"


def with_probes(model):
    probes = {}

    def record(suffix):
        def keep(x, at):
            probes[at.module.removeprefix("model.") + suffix] = x
            return x

        return keep

    tensors = computed(model, plant("linear-input", record(".input")), plant("linear-output", record("")))
    return tensors | {name: probes[name] for name in PROBES}


@slow
def test_right_probes_under_the_names_of_a_trace_are_compared_and_pass(cli):
    model = small_model()
    ran = check(cli, saved(with_probes(model)), model)
    assert ran.status == 0
    assert set(PROBES) <= {each["tensor"] for each in ran.json["tensors"]}


@slow
@pytest.mark.parametrize("name", PROBES)
def test_a_wrong_probe_fails_beside_a_clean_cache(cli, name):
    model = small_model()
    tensors = with_probes(model)
    ran = check(cli, saved(tensors | {name: np.roll(tensors[name], 3, axis=1)}), model)
    assert ran.status == 1
    assert ran.json["causes"][0]["tensor"] == name


@slow
def test_a_trace_that_cacheoracle_wrote_passes(cli):
    model = small_model()
    assert cli("trace", "--model", model, "--tokens", ",".join(map(str, TOKENS)), "--dump", "native").status == 0
    assert check(cli, "native", model).status == 0


@pytest.mark.slow
def test_one_wrong_logit_of_a_large_vocabulary_fails(cli):
    model = small_model(vocab_size=9000)
    logits = computed(model, dtype="bfloat16", rows=40, keep=("logits",))["logits"]
    assert cli("check", saved({"logits": logits}, "bfloat16"), "--model", model, *NOISE).status == 0
    logits[:, 4321] += 1
    assert cli("check", saved({"logits": logits}, "bfloat16"), "--model", model, *NOISE, "--budget", "3").status == 1
