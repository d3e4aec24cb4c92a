"""The real mtplx package, on a seeded 36-layer qwen4_exp with its MTP head."""

import os
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from tiny_models import tiny_model
from tiny_mtplx import tiny_qwen4

from cacheoracle.align.load import load
from cacheoracle.pin.environment import apply_switches
from cacheoracle.pin.plan import Walk
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill, run
from cacheoracle.tensors.names import STAGES

pytestmark = pytest.mark.mtplx
TOKENS = tuple(range(60, 106))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_qwen4(tmp_path_factory.mktemp("qwen4"))


@pytest.fixture(scope="module")
def reference(model):
    return Reference(Settings(model=str(model), runtime="mtplx", tokens=TOKENS))


def numbers(array):
    return np.array(array.astype(mx.float32))


def test_a_negative_zero_survives_the_lazy_snapshot_and_not_the_deep_one(cli, model):
    common = "--model", model, "--runtime", "mtplx"
    assert cli("run", *common, "--dump", "native").status == 0
    for policy in ("lazy", "deep"):
        assert cli("run", *common, "--plan", "native", "--policy", policy, "--dump", policy).status == 0
    native = load(Path("native"))
    assert native.stages == list(STAGES)
    assert cli("diff", "native", "lazy", "--complete").status == 0
    for stage in STAGES:
        zeros = np.argwhere(native.tensor("layers.35.keys", stage).bits() == 0x8000)
        found = cli("diff", "native", "deep", "--stage", stage, "--json").json
        assert (found["verdict"], found["differing"]) == ("measurement", len(zeros))
        first = {"stage": stage, "tensor": "layers.35.keys", "index": zeros[0].tolist(), "a": "0x8000", "b": "0x0000"}
        assert first.items() <= found["first"].items()
        offsets = native.state[stage]
        assert offsets["mtp.layers.0.offset"] == offsets["layers.35.offset"] - 1


def test_the_dump_is_what_mtplx_itself_holds(model, reference):
    from mtplx import runtime
    from mtplx.attention_context import attention_phase

    engine, ids = runtime.load(model), mx.array([TOKENS])
    cache, head = engine.make_cache(), engine.make_mtp_cache()
    with attention_phase("prefill"):
        logits, stream = engine.forward_ar(ids, cache=cache, return_hidden=True)
        engine.update_mtp_cache(stream[:, :-1], ids[:, 1:], mtp_cache=head)
    dump = prefill(reference)
    assert type(cache[35]).__name__ == "QSACache"
    for prefix, entry in (("layers.35", cache[35]), ("mtp.layers.0", head[0])):
        for part, array in zip(("keys", "values", "index_keys", "index_blocks"), entry.state, strict=True):
            np.testing.assert_array_equal(dump.tensor(f"{prefix}.{part}").values(), numbers(array), strict=True)
    np.testing.assert_array_equal(dump.tensor("logits").values(), numbers(logits[:, -1:]))
    hidden = mx.array(dump.tensor("hidden").values()).astype(mx.bfloat16)
    np.testing.assert_array_equal(numbers(engine.model.language_model.lm_head(hidden)), numbers(logits[:, -1:]))


def test_the_policies_are_mtplxs_own_functions(reference, monkeypatch):
    from mtplx import cache_state

    calls = []
    for name in ("snapshot_cache", "snapshot_cache_lazy_hybrid"):
        own = getattr(cache_state, name)
        monkeypatch.setattr(cache_state, name, lambda cache, name=name, own=own: calls.append(name) or own(cache))
    monkeypatch.setattr(reference, "settings", replace(reference.settings, policy=Policies.parse(["lazy", "mtp=deep"])))
    dump = prefill(reference)
    assert calls == ["snapshot_cache_lazy_hybrid"] * 36 + ["snapshot_cache"]
    assert [dump.tensor(name).witness.policy for name in ("layers.35.keys", "mtp.layers.0.keys")] == ["lazy", "deep"]


def test_the_head_rolls_back_with_the_trunk(reference):
    dump = run(reference, Walk(until="verify"))
    cache = reference.make_cache()
    CacheRun(reference, cache).prefill(TOKENS)
    reference.forward(dump.plan["drafts"][:2], cache, phase="verify")
    for tensor in reference.capture(cache, "verify").tensors:
        assert tensor.measured().raw == dump.tensor(tensor.name, "verify").measured().raw


def test_its_switches_are_pinned_and_recorded(cli, model, monkeypatch):
    monkeypatch.setenv("MTPLX_OWNED_RECURRENT_STATE", "1")
    assert cli("init", model, "--runtime", "mtplx").status == 0
    monkeypatch.delenv("MTPLX_OWNED_RECURRENT_STATE")
    provenance = cli("prefill", "--json").json["provenance"]
    assert provenance["switches"]["MTPLX_OWNED_RECURRENT_STATE"] == "1"
    assert provenance["versions"]["mtplx"]
    monkeypatch.setenv("MTPLX_COMPILED_GDN", "1")
    assert "MTPLX_COMPILED_GDN: pinned none, found 1" in cli("prefill").err


def test_a_model_without_a_head_runs_its_trunk(cli):
    common = "--model", tiny_model("llama", tokenizer=True), "--until", "warm"
    assert "no MTP head" in cli("run", *common, "--runtime", "mtplx", "--policy", "lazy", "--dump", "native").out
    cli("run", *common, "--dump")
    assert cli("diff", "native", "oracle", "--complete").status == 0


@pytest.mark.parametrize("policy", ["raw", "deep"])
def test_a_paged_cache_reads_as_rows(cli, monkeypatch, policy):
    options = "--model", tiny_model("llama", tokenizer=True), "--runtime", "mtplx", "--policy", policy
    options += "--tokens", ",".join(map(str, TOKENS))
    assert cli("run", *options, "--dump", "plain").status == 0
    monkeypatch.setenv("MTPLX_VLLM_METAL_PAGED_ATTN", "1")
    monkeypatch.setenv("MTPLX_VLLM_METAL_PAGED_ATTN_IMPL", "exact_gather")  # it needs no Metal kernel
    monkeypatch.setenv("MTPLX_VLLM_METAL_PAGED_NUM_BLOCKS", "8")
    paged = cli("run", *options, "--dump", "paged", "--json")
    assert paged.status == 0 and not any("unknown" in note for note in paged.json["notes"]), paged.err
    assert cli("diff", "paged", "plain", "--complete").status == 0
    reference = Reference(Settings(model="llama", runtime="mtplx"))
    assert type(reference.make_cache()[0]).__name__ == "VllmMetalPagedKVCache"


def test_a_profile_is_pinned_and_checked(cli, model, monkeypatch):
    assert "expected one of" in cli("init", model, "--runtime", "mtplx", "--profile", "fast").err
    pinned = cli("init", model, "--runtime", "mtplx", "--profile", "sustained", "--json").json
    assert (pinned["reference"]["profile"], pinned["switches"]) == ("sustained", {})
    ran = cli("run", "--until", "cold", "--json")
    assert (ran.status, os.environ["MTPLX_SUSTAINED_PREFILL"]) == (0, "1"), ran.err
    assert ran.json["provenance"]["profile"] == "sustained"
    apply_switches({})
    monkeypatch.setenv("MTPLX_VLLM_METAL_PAGED_BLOCK_SIZE", "64")
    ran = cli("prefill", "--no-pin", "--model", model, "--runtime", "mtplx", "--profile", "sustained")
    assert "Unset that switch" in ran.err
