"""A kernel's slip is described by its shape, from probes and from a cache alone."""

import numpy as np
import pytest
from html_page import Page
from port_dumps import TOKENS, check, computed, dumped, plant, report, saved, small_model, tail_dropped

import cacheoracle
from cacheoracle.diagnose.bisection import confined_part

slow = pytest.mark.slow
DOWN = "layers.1.mlp.down_proj"


def in_module(name, change, site="linear-output", layers=(1,)):
    return plant(site, lambda x, at: change(x.copy()) if at.module.endswith(name) else x, layers)


def with_probes(model, *plants, modules=("down_proj",), dtype="bfloat16"):
    """Return the port's cache, with the input and the output of these projections in every layer."""
    probes = {}

    def keeping(part):
        def keep(x, at):
            if at.module.endswith(modules):
                probes.setdefault(at.module.removeprefix("model.") + part, x[None])
            return x

        return keep

    before, after = plant("linear-input", keeping(".input")), plant("linear-output", keeping(""))
    return computed(model, before, *plants, after, dtype=dtype) | probes


def first_suspect(ran):
    first = ran.json["suspects"][0]
    return first["module"], first["layers"], first["part"]


@pytest.mark.parametrize("seed", range(20))
def test_halving_finds_any_range_that_lost_its_effect(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(4, 600))
    start = int(rng.integers(size - 1))
    lost = range(start, min(start + int(rng.integers(1, size // 2 + 1)), size))
    effects = rng.standard_normal((size, 6000))
    error = effects[lost].sum(0) + 0.1 * rng.standard_normal(6000)
    assert confined_part(size, error, lambda part: effects[part].sum(0)).part == list(lost)


@pytest.mark.parametrize("whole", [0, 1])
def test_halving_finds_no_part_in_an_error_of_the_whole_or_of_none(whole):
    rng = np.random.default_rng(0)
    effects = rng.standard_normal((64, 6000))
    assert (
        confined_part(64, whole * effects.sum(0) + rng.standard_normal(6000), lambda part: effects[part].sum(0)) is None
    )


def test_ignored_inputs_are_found_from_the_cache_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = small_model()
    result = cacheoracle.check(
        dumped(model, tail_dropped(1, 11), dtype="bfloat16"), model=str(model), tolerance="noise"
    )
    [cause], first = result.causes, result.suspects[0]
    assert (cause.id, first.module, first.layers, first.part) == (
        "unknown",
        "mlp.down_proj",
        [1],
        {"inputs": list(range(85, 96))},
    )
    assert cause.summary.startswith(f"{DOWN} ignores its inputs 85-95, the last 11 of 96.")
    assert "mlp.down_proj, layer 1, inputs 85-95" in Page(result).text.replace(" ,", ",")


@slow
@pytest.mark.parametrize("keep", [("layers",), ("logits",)])
def test_one_head_with_another_key_head_is_found(cli, keep):
    model = small_model()
    fault = plant("kv-heads", lambda owners, _: np.where(np.arange(4) == 1, 1, owners))
    ran = check(cli, dumped(model, fault, dtype="bfloat16", keep=keep, rows=len(TOKENS)), model)
    assert first_suspect(ran) == (
        "self_attn",
        [0, 1, 2] if keep == ("logits",) else ran.json["suspects"][0]["layers"],
        {"heads": [1]},
    )
    assert "for head 1 what key and value head 1 would give" in ran.json["causes"][0]["summary"]


@slow
def test_a_head_of_garbage_is_placed_and_not_explained(cli):
    def garbage(x, _):
        return np.where(
            np.arange(4)[:, None, None] == 2, np.random.default_rng(0).normal(0, x.std(), x.shape), x
        ).astype(x.dtype)

    model = small_model()
    ran = check(cli, dumped(model, plant("head-outputs", garbage, (1,)), dtype="bfloat16"), model)
    assert first_suspect(ran) == ("self_attn", [1], {"heads": [2]})
    assert ran.json["causes"][0]["details"]["replay"] == "No replay accounts for the error."


def shuffled(x):
    return x[:, np.random.default_rng(0).permutation(x.shape[1])]


def last_rows_stale(x):
    x[-2:] = x[:2]
    return x


@slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            shuffled,
            "Its channels are the reference's " + ", ".join(map(str, np.random.default_rng(0).permutation(64)[:8])),
        ),
        (
            lambda x: x * np.linspace(0.5, 2, len(x), dtype=x.dtype)[:, None],
            "Each row is the reference's, multiplied by its own factor",
        ),
        (last_rows_stale, "Only the last 2 rows are wrong"),
        (lambda x: x * (np.arange(64) < 48), "zeros that were never written in channels 48-63"),
    ],
    ids=["permuted", "rows-scaled", "row-tail", "unwritten"],
)
def test_the_map_from_the_references_probe_to_the_engines_is_described(cli, change, words):
    model = small_model()
    status, text = report(
        cli, saved(with_probes(model, in_module("down_proj", change)), "bfloat16"), model, "--budget", "0.01"
    )
    assert (status, words in text, DOWN in text) == (1, True, True), text


@slow
def test_a_probe_that_was_taken_at_the_wrong_point_is_said_to_be(cli):
    model = small_model()
    tensors = with_probes(model, modules=("gate_proj", "up_proj"))
    tensors["layers.0.mlp.gate_proj"] = tensors["layers.0.mlp.up_proj"]
    _, text = report(cli, saved(tensors, "bfloat16"), model)
    assert "[fit]" not in text
    assert "It is the reference's layers.0.mlp.up_proj, so the dump may have been taken at the wrong point" in text


@slow
def test_a_faint_slip_deep_in_the_model_shows_on_the_engines_own_input(cli):
    def faint(x):
        return x * (1 + 0.015 * np.random.default_rng(0).standard_normal(x.shape)).astype(x.dtype)

    model, fault = small_model(), in_module("down_proj", faint, layers=(2,))
    assert check(cli, dumped(model, fault, dtype="bfloat16"), model).status == 0
    ran = check(cli, saved(with_probes(model, fault), "bfloat16"), model, "--budget", "0.01")
    assert (ran.status, first_suspect(ran)[:2]) == (1, ("mlp.down_proj", [2]))
    assert check(cli, saved(with_probes(model), "bfloat16"), model).status == 0


@slow
def test_a_fault_is_not_said_to_lie_in_its_worst_rows_alone(cli):
    def shrunk(x):
        x[9:] *= 1 + 0.05 * np.random.default_rng(0).standard_normal(x[9:].shape, np.float32)
        x[20:24] *= 0.3
        return x

    model = small_model()
    ran = check(cli, dumped(model, in_module("down_proj", shrunk)), model)
    assert ran.json["suspects"][0]["position"] == 9
    assert all((each["part"] or {}).get("positions", [9])[0] == 9 for each in ran.json["suspects"])
