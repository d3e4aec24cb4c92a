"""Every stage against plain mlx-lm calls that walk the same plan."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import FAMILIES, tiny_model

from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.plan import Plan, Walk
from cacheoracle.pin.policies import Policies
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.capture import capture
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill, run

TOKENS = tuple(range(3, 36, 3))


def settings_for(folder, family, **changes):
    return Settings(model=str(tiny_model(folder, family)), tokens=TOKENS, **changes)


def numbers(array):
    return np.array(array.astype(mx.float32))


def plain_walk(model, forwards):
    cache = make_prompt_cache(model)
    for ids in forwards:
        logits = model(mx.array([ids]), cache=cache)
    return cache, logits


def assert_stage(dump, stage, cache, logits=None):
    result = judge(capture(cache, stage=stage).dump(), dump)
    assert result.verdict == "identical", stage
    if logits is not None:
        np.testing.assert_array_equal(dump.tensor("logits", stage).values(), numbers(logits))


@pytest.mark.parametrize(
    ("family", "rollback"),
    [("llama", "trim"), ("gemma3_text", "replay"), ("qwen3_next", "replay"), ("mamba", "replay")],
)
@pytest.mark.cpu
def test_each_stage_is_what_a_run_without_drafts_or_snapshots_gives(tmp_path, family, rollback):
    dump = run(settings_for(tmp_path, family, prefill_step=8), Walk(until="warm"))
    plan, model = dump.plan, load_model(tmp_path)[0]
    assert (plan["prefill_steps"], plan["rollback"]) == ([8, 3], rollback)

    prompt = [plan["tokens"][:8], plan["tokens"][8:]]
    cache, logits = plain_walk(model, prompt)
    assert_stage(dump, "cold-prefill", cache, logits[:, -1:])
    every_row = plain_walk(model, [*prompt, plan["drafts"]])[1]
    verified = [*prompt, plan["drafts"][:2]]
    assert_stage(dump, "verify", plain_walk(model, verified)[0], every_row)
    cold = verified + [[token] for token in plan["decoded"]]
    assert_stage(dump, "cold", *plain_walk(model, cold))
    assert_stage(dump, "warm", *plain_walk(model, [*cold, plan["turn"], *([token] for token in plan["warm_decoded"])]))

    greedy = [logits[0, -1].argmax().item(), *every_row[0].argmax(-1).tolist()]
    assert plan["drafts"][:2] == greedy[:2] and plan["drafts"][2] != greedy[2] == plan["decoded"][0]
    assert dump.tensor("next_tokens", "cold").bits()[0, :-1].tolist() == plan["decoded"][1:]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon_h1", {"policy": Policies("lazy")}),
        pytest.param("llama", {"kv_bits": 4, "kv_group_size": 32}, marks=pytest.mark.slow),
        pytest.param("llama", {"max_kv_size": 8}, marks=pytest.mark.slow),
        pytest.param("deepseek_v32", {}, marks=pytest.mark.slow),
    ],
)
def test_reopen_continues_as_if_the_process_had_lived(tmp_path, family, changes):
    settings = settings_for(tmp_path, family, **changes)
    dump = run(settings, Walk(decode=2), layers={1})
    plan = Plan(
        **{key: tuple(value) if isinstance(value, list) else value for key, value in list(dump.plan.items())[2:]}
    )
    unbroken = run(settings, replace(plan.until("warm"), warm_decoded=plan.warm_decoded + plan.reopen_decoded))
    for tensor in unbroken.tensors:
        if tensor.stage == "warm" and tensor.name != "next_tokens":
            reopened = dump.tensor(tensor.name, "reopen")
            assert reopened.measured().raw == tensor.measured().raw
            assert (reopened.source is None) == (tensor.layer == 0)
    assert dump.state["reopen"] == unbroken.state["warm"]


@pytest.mark.parametrize("accepted", [0, 3])
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_none_or_all_of_the_drafts_may_be_accepted(tmp_path, family, accepted):
    dump = run(settings_for(tmp_path, family), Walk(drafts=3, accepted=accepted, until="verify"))
    forwards = [list(TOKENS), dump.plan["drafts"]][: 1 + bool(accepted)]
    assert_stage(dump, "verify", plain_walk(load_model(tmp_path)[0], forwards)[0])


def test_a_plan_that_trims_what_cannot_be_trimmed_is_refused(tmp_path):
    with pytest.raises(CacheOracleError, match="rolls back by trim"):
        run(settings_for(tmp_path, "mamba"), Plan(TOKENS, (11,), (1, 2), 1, "trim"))


def test_the_bank_and_the_dump_have_separate_policies():
    reference, walk = Reference(Settings(tokens=(60, 61))), Walk(drafts=2, accepted=1, decode=1, until="warm")

    def founding_bits(**changes):
        reference.settings = replace(Settings(tokens=(60, 61)), **changes)
        dump = run(reference, walk)
        keys = [dump.tensor("layers.35.keys", stage) for stage in ("cold", "warm")]
        return [(tensor.before_snapshot().bits()[0, 1, 0, 2], tensor.bits()[0, 1, 0, 2]) for tensor in keys]

    assert founding_bits(policy=Policies("deep")) == [(0x8000, 0), (0x8000, 0)]
    assert founding_bits(bank_policy=Policies("deep")) == [(0x8000, 0x8000), (0, 0)]
    assert founding_bits(restore="clone") == [(0x8000, 0x8000), (0, 0)]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mamba"])
def test_hidden_is_the_output_of_the_final_norm(tmp_path, family):
    dump = prefill(settings_for(tmp_path, family))
    model = load_model(tmp_path)[0]
    backbone = getattr(model, "language_model", model).model
    expected = backbone(mx.array([TOKENS]), cache=make_prompt_cache(model))[:, -1:]
    np.testing.assert_array_equal(dump.tensor("hidden").values(), numbers(expected))
    assert not any(tensor.measured().health.nans for tensor in dump.tensors)


def test_the_rotation_of_each_layer_is_recorded(tmp_path):
    rope = prefill(settings_for(tmp_path, "gemma3_text")).config["cacheoracle_rope"]
    assert [(group["layers"], group["base"], group["dims"]) for group in rope] == [([0], 100, 32), ([1], 10000, 32)]
