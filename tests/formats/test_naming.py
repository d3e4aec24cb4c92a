from pathlib import Path

import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, cache, write_bare, write_named
from hypothesis import given
from hypothesis import strategies as st

from cacheoracle.align.load import load
from cacheoracle.align.spelling import recognise
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.names import TensorKey

PROBES = """
layers.3.self_attn.k_proj layers.3.self_attn.k_norm.input layers.3.self_attn.rope.1 layers.3.router.scores
layers.3.output layers.3.state.0 layers.3.index_keys input.0 output incoming gradient.0 after.0 03.agrad.pool
01.fwd.k grad.layers.0.keys layers.0.keys.grad layers.0.keys_pre_rope blk.3.attn_k.weight Kcur-3 step3.k top_k
l3.h0.k k0_v2 next_tokens fwd.value.3 warmup verify.step keyboard3 layers.0.cross_attn.k
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("spelling", "stage", "name"),
    [
        ("key35", None, "layers.35.keys"),
        ("K_L03", None, "layers.3.keys"),
        ("blk.3.k", None, "layers.3.keys"),
        ("past_key_values.3.key", None, "layers.3.keys"),
        ("past_key_values.3.1", None, "layers.3.values"),
        ("present.12.value", None, "layers.12.values"),
        ("cache_v_l3", None, "layers.3.values"),
        ("Layer_07/V", None, "layers.7.values"),
        ("values/12", None, "layers.12.values"),
        ("keyCacheLayer4", None, "layers.4.keys"),
        ("L3K", None, "layers.3.keys"),
        ("model.layers.3.self_attn.k_cache", None, "layers.3.keys"),
        ("transformer.h.2.attn.value", None, "layers.2.values"),
        ("k3_bf16", None, "layers.3.keys"),
        ("layers.03.keys", None, "layers.3.keys"),
        ("layers.3.1.keys.codes", None, "layers.3.1.keys.codes"),
        ("k3_scales", None, "layers.3.keys.scales"),
        ("mtp_key0", None, "mtp.layers.0.keys"),
        ("deepseek_v3.layer2.k", None, "layers.2.keys"),
        ("cold-prefill-key35", "cold-prefill", "layers.35.keys"),
        ("ColdPrefill/k1", "cold-prefill", "layers.1.keys"),
        ("cache.after_prefill.layer0.keys", "cold-prefill", "layers.0.keys"),
        ("COLD_V2", "cold", "layers.2.values"),
        ("v2_warm", "warm", "layers.2.values"),
        ("verify-logits", "verify", "logits"),
        ("reopen-layers.34.state.1", "reopen", "layers.34.state.1"),
        ("warm/next_tokens", "warm", "next_tokens"),
    ],
)
def test_usual_spellings(spelling, stage, name):
    found = recognise(spelling)
    assert (found.stage, found.name) == (stage, name)


def names_of(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(exist_ok=True)
        np.save(Path(folder, f"{name}.npy"), np.ones((2, 3), np.float32))
    return sorted(tensor.name for tensor in load(folder).tensors)


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_keeps_its_name(tmp_path, name):
    assert names_of(tmp_path, [name]) == [name]


@pytest.mark.parametrize(
    "names",
    [
        ["01.embed", "02.k", "03.v"],
        ["layers.0.k", "layers.0.q", "layers.0.v"],
        ["new.layer0.keys", "old.layer0.keys"],
        ["layers.0.keys", "scratch.layers.0.keys"],
        ["k", "v"],
    ],
)
def test_neighbours_show_that_a_name_is_a_probe(tmp_path, names):
    assert names_of(tmp_path, names) == names


def test_a_name_that_the_oracle_has_to_the_letter_is_kept(cli):
    arrays = {(0, role): np.full((2, 3), index, np.float32) for index, role in enumerate("qkv")}
    write_named("oracle.safetensors", arrays, "layers.{layer}.{role}")
    write_named("native.safetensors", {(0, "k"): arrays[0, "k"]}, "layers.{layer}.{role}")
    assert_identical(cli("diff", "native.safetensors", "oracle.safetensors", "--json"), 1)


def test_the_report_says_what_was_inferred(cli):
    write_named("oracle/cache.safetensors", cache())
    write_bare(cache(), "native/engine_{r}_L{layer:02}.f32")
    ran = cli("diff", "native", "oracle", "--json")
    assert_identical(ran, 6)
    assert "engine_k_L00.f32 was read as layers.0.keys, and 5 more" in ran.json["notes"][0]


def test_a_file_name_completes_the_names_inside(cli):
    arrays = cache()
    write_named("oracle/cache.safetensors", arrays)
    for layer in range(3):
        write_named(
            f"native/layer{layer}.safetensors", {(0, role[0]): arrays[layer, role] for _, role in arrays}, "{role}"
        )
    assert_identical(cli("diff", "native", "oracle", "--json"), 6)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("native/buf{layer}x{role}x.f32", ["buf{layer}x{role}x"]),
        ("native/run/t{layer}-{r}-pre.f32", ["*{layer}-{role}-pre"]),
        ("native/{layer}w{r}.f32", ["{layer}wk=layers.{layer}.keys", "{layer}wv.f32=layers.{layer}.values"]),
    ],
)
def test_patterns(cli, name, patterns):
    write_named("oracle/cache.safetensors", cache(12))
    write_bare(cache(12), name)
    assert_refused(cli("diff", "native", "oracle"), "--pattern")
    assert_identical(cli("diff", "native", "oracle", "--json", *(f"--pattern={each}" for each in patterns)), 24)


def test_two_files_for_one_tensor_are_refused_on_either_side(cli):
    write_named("one/cache.safetensors", cache(1))
    write_bare(cache(1), "two/{r}{layer}.f32")
    write_bare(cache(1), "two/{role}_{layer}.f32")
    for sides in (("one", "two"), ("two", "one")):
        assert_refused(cli("diff", *sides), "k0.f32", "keys_0.f32", "--ignore")


@pytest.mark.parametrize(("stem", "name"), [("warm-mtp", "mtp.layers.0.keys"), ("no_mtp", "layers.0.keys")])
def test_a_file_may_be_that_of_the_mtp_head(tmp_path, stem, name):
    write_named(tmp_path / f"{stem}.safetensors", cache(1))
    assert load(tmp_path).ordered()[0].name == name


@given(st.lists(st.sampled_from([*"kvl03_.-/ ²٣İ%", "layers.", "keys", "mtp", "cold", "kv", "9" * 12])).map("".join))
def test_any_spelling_is_read_or_left_alone(spelling):
    found = recognise(spelling)
    assert found is None or found.stacked or found.stage or TensorKey.of(found.name).layer is not None


@pytest.mark.parametrize("form", ["raw", "npy"])
@pytest.mark.parametrize("stages", [["cold-prefill"], ["forward-1", "forward-2"], ["ordinary", "warm"]])
def test_exported_files_read_back(cli, stages, form):
    parts = ["self_attn.q_proj", "self_attn.k_proj", "attn.q", "attn.k", "keys", "values"]
    names = ["output.0", "a b/c", "logits", *(f"layers.1.{part}" for part in parts)]
    random = np.random.default_rng(0)
    tensors = [Tensor.of(name, random.normal(size=(1, 2, 3, 4)), stage=stage) for stage in stages for name in names]
    write_dump(Dump("", tensors, "trace"), Path("trace"), exports=[form])
    assert_identical(cli("diff", f"trace/{form}", "trace", "--complete", "--json"), len(tensors))
