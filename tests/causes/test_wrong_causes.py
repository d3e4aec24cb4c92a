"""Inputs that tempt `diff` to a cause that is false."""

import mlx.core as mx
import numpy as np
import pytest
from causes_cases import BF16, cache, copied, diff, dump, named, noisy

PLAIN = {"rope_theta": 1e4}


def with_wrong_row(layer=1, row=11):
    native = noisy(oracle := cache())
    for name in list(native)[2 * layer :]:
        native[name][:, :, row] = cache(seed=5)[name][:, :, 0]
    return native, oracle


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (None, "isolated-rows"),
        (PLAIN, "isolated-rows"),
        ({"num_experts": 1}, "isolated-rows"),
        ({"n_routed_experts": 8, "first_k_dense_replace": 1}, "isolated-rows"),
        ({"n_routed_experts": 8}, "routing-event"),
        ({"model_type": "phimoe"}, "routing-event"),
    ],
)
def test_only_a_router_makes_routing_events(config, kind):
    result = diff(*with_wrong_row(), config=config)
    assert [(cause.id, cause.params) for cause in result.causes] == [(kind, {"position": 11})]
    assert any("config.json" in note for note in result.explanation.notes) == (config is None)


def test_a_wrong_row_in_a_probe_needs_a_router_too():
    native = copied(oracle := {"layers.0.mlp": np.random.default_rng(0).standard_normal((1, 12, 64), np.float32)})
    native["layers.0.mlp"][0, 7] *= -1
    assert named(diff(native, oracle)) == [("isolated-rows", "pattern")]


def test_a_rerouted_first_token_is_no_causal_leak():
    native = noisy(oracle := cache())
    fading = 0.3 / np.r_[1, 4 * np.arange(1, 24)][:, None]
    for name in list(native)[2:]:
        native[name] = (native[name] + fading * cache(seed=5, dtype=np.float32)[name]).astype(BF16)
    assert "causal-leak" not in [cause.id for cause in diff(native, oracle, config={"num_experts": 4}).causes]


def test_one_narrow_row_cannot_prove_a_rope_offset():
    """Among thousands of offsets, one brings a row of a few dims closer by chance."""
    for seed in range(12):
        native = noisy(oracle := cache(2, (1, 1, 24, 4), seed=seed))
        for name in list(native)[2:]:
            row = cache(2, (1, 1, 24, 4), seed=99)[name][:, :, seed].astype(np.float32)
            native[name][:, :, 3] = oracle[name][:, :, 3] + 0.3 * row
        assert {cause.proof for cause in diff(native, oracle, config=PLAIN).causes} == {"pattern"}, seed


def rotated(positions, dims=32, base=1e4, scale=1.0):
    """Keys that MLX rotates row by row."""
    keys = mx.array(np.random.default_rng(0).standard_normal((1, 2, len(positions), dims), np.float32))
    settings = {"traditional": False, "base": base, "scale": scale}
    rows = [mx.fast.rope(keys[:, :, [row]], dims, offset=at, **settings) for row, at in enumerate(positions)]
    return {"layers.0.keys": np.array(mx.concatenate(rows, 2)).astype(BF16)}


@pytest.mark.parametrize("config", [PLAIN, None])
@pytest.mark.parametrize("stuck", [0, 19])
def test_decode_steps_that_are_all_rotated_as_one_position(config, stuck):
    (cause,) = diff(rotated([*range(20), *[stuck] * 4]), rotated(range(24)), config=config).causes
    assert (cause.id, cause.proof, cause.params) == ("rope-offset", "fit", {"offset": stuck - 20, "position": 20})


def test_rope_in_a_layer_that_has_none_is_not_a_scale():
    (cause,) = diff(rotated(range(24)), rotated([0] * 24), config=PLAIN | {"no_rope_layers": [0]}).causes
    assert (cause.proof, cause.params, "leaves out" in cause.summary) == ("fit", {"unrotated_layer": True}, True)


def test_no_base_is_stated_where_the_oracles_unknown_scaling_would_make_it_false():
    native, oracle = (rotated(range(24), base=base, scale=0.25) for base in (2.5e4, 5e5))
    (cause,) = diff(native, oracle).causes
    assert cause.params in ({}, {"base": 2.5e4})


@pytest.mark.parametrize(
    ("layer", "rows", "answer"),
    [
        (1, [8, 20], ("isolated-rows", "pattern")),
        (1, [0], ("isolated-rows", "pattern")),
        (0, [8, 20], ("unwritten-rows", "pattern")),
        (1, [22, 23], ("unwritten-rows", "pattern")),
        (0, [22, 23], ("unwritten-rows", "fit")),
    ],
)
def test_rows_of_zeros_are_proven_unwritten_only_where_no_overflow_could_have_made_them(layer, rows, answer):
    native = noisy(oracle := cache())
    for name in list(native)[2 * layer :]:
        native[name][:, :, rows] = 0
    (cause,) = diff(native, oracle).causes
    assert ((cause.id, cause.proof), "overflow" in cause.advice) == (answer, answer[1] == "pattern")


def test_a_window_that_holds_the_last_rows_ran_no_other_tokens():
    oracle = cache()
    ids = [cause.id for cause in diff({name: x[:, :, 8:] for name, x in oracle.items()}, oracle).causes]
    assert ids == ["unwritten-rows"]


def test_equal_token_lists_rule_out_other_tokens():
    native = {name: x[:, :, :20] for name, x in cache(seed=5).items()}
    result = diff(dump(native, tokens=[1] * 24), cache(), tokens=[1] * 24)
    assert named(result) == [("unknown", "pattern")]


def test_logits_of_every_row_are_no_stale_rows():
    logits = np.random.default_rng(0).standard_normal((1, 24, 64), np.float32)
    ids = [cause.id for cause in diff(cache() | {"logits": logits}, cache() | {"logits": logits[:, -1:]}).causes]
    assert not {"token-mismatch", "stale-rows"} & set(ids)


def test_the_first_probe_with_the_error_is_blamed_and_not_the_cache():
    rng = np.random.default_rng(0)
    normed, projected = (rng.standard_normal((1, 24, 64), np.float32).astype(BF16) for _ in range(2))

    def traced(v):
        values = v.reshape(1, 24, 2, 32).transpose(0, 2, 1, 3)
        return {"layers.0.input_layernorm": normed, "layers.0.self_attn.v_proj": v, "layers.0.values": values}

    native = traced((projected.astype(np.float32) * 1.012).astype(BF16))
    result = diff(native, traced(projected), in_execution_order=True)
    (cause,) = result.causes
    assert (cause.tensor, cause.details["last_clean"]) == ("layers.0.self_attn.v_proj", "layers.0.input_layernorm")
    assert not any("rounding noise" in note for note in result.explanation.notes)


def test_a_small_factor_is_no_truncation():
    exact = cache(dtype=np.float32)
    oracle, blurred = {name: x.astype(BF16) for name, x in exact.items()}, noisy(exact, 0.003)
    scaled = {name: (x * np.float32(0.9975)).astype(BF16) for name, x in blurred.items()}
    truncated = {name: (x.view(np.uint32) >> 16).astype(np.uint16).view(BF16) for name, x in blurred.items()}
    assert [named(diff(native, oracle)) for native in (scaled, truncated)] == [
        [("unknown", "pattern")],
        [("truncation", "pattern")],
    ]


def test_two_quiet_rows_and_a_noisy_one_are_no_boundary():
    native = noisy(oracle := cache())
    sizes = np.r_[0.004, 0.006, 0.04, 0.03, 0.03, [0.018] * 19][:, None]
    for name in list(native)[2:]:
        native[name] = (oracle[name] + sizes * cache(seed=5, dtype=np.float32)[name]).astype(BF16)
    assert named(diff(native, oracle)) == [("unknown", "pattern")]


def test_keys_that_only_just_pass_do_not_clear_the_layer_before():
    oracle = cache(2)
    native = noisy(oracle) | noisy({"layers.1.keys": oracle["layers.1.keys"]}, 0.008)
    (cause,) = diff(native | noisy({"layers.1.values": oracle["layers.1.values"]}, 0.02), oracle).causes
    assert (cause.tensor, cause.details["last_clean"]) == ("layers.1.values", "layers.0.values")
    assert "the MLP" in cause.details["between"]
