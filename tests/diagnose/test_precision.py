"""The allowance for noise comes from the engine's precision, and never from the tensor that it judges."""

import ml_dtypes
import numpy as np
import pytest
from port_dumps import check, computed, dumped, gate, ids, plant, proven, report, saved, small_model, times

slow = pytest.mark.slow
HIDDEN = "hidden_states", "logits"


def mantissa_cut(x, bits):
    return (np.ascontiguousarray(x, np.float32).view(np.uint32) >> (23 - bits) << (23 - bits)).view(np.float32)


def fp8(x):
    return x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)


@pytest.mark.parametrize(
    ("mistake", "cause", "params"),
    [
        (times("score-scale", 1.004), "score-scale", {"factor": 1.004}),
        pytest.param(plant("eps", lambda *_: 1e-6), "norm-eps", {"eps": 1e-6}, marks=slow),
    ],
    ids=["scores", "epsilon"],
)
def test_a_bfloat16_embedding_does_not_make_a_float32_engine_coarse(cli, mistake, cause, params):
    model = small_model()
    ran = check(cli, dumped(model, mistake, keep=HIDDEN, rows=40), model)
    assert (ran.status, ran.json["precision"]) == (1, "float32")
    assert [(each["id"], each["params"]) for each in proven(ran)] == [(cause, pytest.approx(params, rel=1e-3))]


@slow
def test_a_correct_float32_engine_passes_on_its_hidden_states_as_float32(cli):
    model = small_model()
    ran = check(cli, dumped(model, keep=HIDDEN, rows=40), model)
    assert (ran.status, ran.json["precision"]) == (0, "float32")


@slow
@pytest.mark.parametrize(
    ("dtype", "name", "narrow"),
    [
        ("bfloat16", "layers.1.values", lambda x: mantissa_cut(x, 2)),
        ("bfloat16", "layers.2.keys", fp8),
        ("float32", "layers.0.keys", lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32)),
    ],
    ids=["two-bits", "fp8", "bfloat16"],
)
def test_a_tensor_that_is_coarser_than_its_peers_is_a_finding(cli, dtype, name, narrow):
    model = small_model()
    tensors = computed(model, dtype=dtype)
    ran = check(cli, saved(tensors | {name: narrow(tensors[name])}, dtype), model)
    assert ran.status == 1
    assert (ids(ran), ran.json["causes"][0]["tensor"]) == (["narrowed"], name)


@slow
def test_values_that_are_fp8_in_every_layer_are_the_engines_precision(cli):
    model = small_model()
    narrow = plant("stored", lambda x, at: fp8(x) if at.role == "values" else x)
    assert check(cli, dumped(model, narrow, dtype="bfloat16", keep=("layers",)), model).status == 0


@slow
def test_one_fp8_layer_fails_a_gate_that_is_pinned_to_bfloat16(cli):
    model = small_model()
    tensors = computed(model, dtype="bfloat16", keep=("layers",))
    saved({name: fp8(x) if name.startswith("layers.1") else x for name, x in tensors.items()}, "bfloat16")
    status, entry = gate(cli, model, "cp native/* {out}", 'tensors = ["layers.*"]', 'dtype = "bfloat16"')
    assert status == 1
    assert "narrowed" in [cause["id"] for cause in entry["causes"]]


def exp_truncated(_, at):
    powers = mantissa_cut(np.exp(at.scores - at.scores.max(-1, keepdims=True)), 5)
    return powers / powers.sum(-1, keepdims=True)


def few_channels_scaled(branch, _):
    return branch * np.where(np.arange(branch.shape[1]) % 16 == 3, np.float32(1.06), np.float32(1))


SMALL_BUGS = {"exp": plant("probabilities", exp_truncated), "channels": plant("mlp-branch", few_channels_scaled)}


@slow
@pytest.mark.parametrize("bug", SMALL_BUGS)
def test_a_dtype_is_not_suggested_for_a_bug_that_has_only_the_size_of_its_rounding(cli, bug):
    model = small_model()
    status, text = report(cli, dumped(model, SMALL_BUGS[bug]), model)
    assert status == 1
    assert "--dtype bfloat16" not in text
    assert "--dtype float16" not in text


@slow
@pytest.mark.parametrize("bug", SMALL_BUGS)
def test_a_float32_dump_does_not_pass_as_bfloat16_in_silence(cli, bug):
    model = small_model()
    status, text = report(cli, dumped(model, SMALL_BUGS[bug]), model, "--dtype", "bfloat16")
    assert status != 0 or "float32" in text.partition("Warning:")[2], text


@slow
def test_a_dtype_is_suggested_for_an_error_with_the_shape_of_its_rounding(cli):
    """The engine computes in bfloat16, and a last step in float32 hides that from the dump's values."""
    model, rng = small_model(), np.random.default_rng(0)
    tensors = computed(model, dtype="bfloat16")
    native = saved({name: x * rng.normal(1, 1e-4, x.shape) for name, x in tensors.items()})
    status, text = report(cli, native, model)
    assert (status, "--dtype bfloat16" in text) == (1, True), text
    assert check(cli, native, model, "--dtype", "bfloat16").status == 0
