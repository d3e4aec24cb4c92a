"""Each planted fault gets its own cause, in fine and coarse formats, and no other tensor is accused."""

import numpy as np
import pytest
from conversions import (
    CONFIG,
    DOWN,
    GATE,
    NORM,
    UP,
    K,
    O,
    Q,
    V,
    permuted,
    seeded_weights,
    stored_tensor,
    write_folder,
    write_gguf,
    write_mlx,
)

WRITERS = {
    "float32": write_folder,
    "F16": lambda path, weights: write_gguf(path, weights, "F16"),
    "Q8_0": lambda path, weights: write_gguf(path, weights, "Q8_0"),
    "Q4_0": write_gguf,
    "affine-3": lambda path, weights: write_mlx(path, weights, bits=3),
    "mxfp4": lambda path, weights: write_mlx(path, weights, mode="mxfp4"),
}


def with_rows(weight, rows, value):
    changed = weight.copy()
    changed[rows] = value
    return changed


FAULTS = {
    "swapped": (lambda w: {GATE: w[UP], UP: w[GATE]}, "weight-swap", "are swapped"),
    "keys and values": (lambda w: {K: w[V], V: w[K]}, "weight-swap", "are swapped"),
    "copied": (lambda w: {DOWN: w[DOWN.replace(".1.", ".0.")]}, "weight-swap", "holds the weights of"),
    "tied": (lambda w: {"lm_head.weight": w["model.embed_tokens.weight"]}, "weight-swap", "emb"),
    "halves": (lambda w: {UP: np.roll(w[UP], 64, 0)}, "weight-swap", "halves"),
    "square transposed": (lambda w: {O: w[O].T}, "weight-layout", "is transposed"),
    "transposed": (lambda w: {DOWN: w[DOWN].T}, "weight-layout", "is transposed"),
    "reshaped": (lambda w: {DOWN: w[DOWN].T.reshape(64, 128)}, "weight-layout", "old shape"),
    "permuted": (lambda w: {V: permuted(w[V], 2)}, "weight-layout", "for 2 heads"),
    "permuted again": (lambda w: {Q: permuted(w[Q], 4)}, "weight-layout", "for 4 heads"),
    "nibbles": (lambda w: {UP: w[UP][:, np.arange(64) ^ 1]}, "weight-layout", "column 0 holds column 1"),
    "norm shifted": (lambda w: {NORM: w[NORM] - 1}, "norm-gain", "shifted by -1"),
    "scaled": (lambda w: {DOWN: w[DOWN] * 8}, "scale-factor", "scaled by"),
    "scaled a little": (lambda w: {UP: w[UP] * 1.15}, "scale-factor", "scaled by 1.1"),
    "zeros": (lambda w: {UP: w[UP] * 0}, "weight-missing", "all 0"),
    "ones": (lambda w: {NORM: np.ones(64, np.float32)}, "weight-missing", "all 1"),
    "missing": (lambda w: {DOWN: None}, "weight-missing", "is missing"),
    "head missing": (lambda w: {"lm_head.weight": None}, "weight-missing", "is missing"),
    "zeroed rows": (lambda w: {UP: with_rows(w[UP], slice(120, None), 0)}, "parameter-change", "rows 120-127"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_an_honest_conversion_passes(form, seeded, audited, tmp_path):
    result = audited(WRITERS[form](tmp_path / "converted", seeded))
    assert result.verdict == ("identical" if form == "float32" else "within-tolerance")
    assert (result.compared, result.faults, result.warnings) == (21, [], [])


@pytest.mark.parametrize(
    "form",
    ["float32", "Q4_0", "affine-3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("F16", "Q8_0", "mxfp4"))],
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_proven(fault, form, seeded, audited, tmp_path):
    plant, cause, words = FAULTS[fault]
    changes = plant(seeded)
    weights = {name: each for name, each in (seeded | changes).items() if each is not None}
    result = audited(WRITERS[form](tmp_path / "converted", weights))
    assert [(each.id, each.proof != "pattern") for each in result.causes] == [(cause, True)]
    assert words in result.causes[0].summary
    assert {each.pair.sources[0].name for each in result.tensors if not each.fits} == changes.keys()
    assert not result


def test_the_head_count_of_a_wrong_permutation_is_given(seeded, audited, tmp_path):
    config = CONFIG | {"num_key_value_heads": 4}
    path = write_gguf(tmp_path / "m.gguf", seeded, config=config, settings={"llama.attention.head_count_kv": 2})
    (cause,) = audited(path).causes
    assert (cause.id, cause.params) == ("weight-layout", {"heads": 4})
    assert "needs the permutation for 2 heads" in cause.summary


def test_two_faults_are_both_named(seeded, audited, tmp_path):
    result = audited(write_gguf(tmp_path / "m.gguf", seeded | {O: seeded[O].T, DOWN: seeded[DOWN] / 2}))
    assert [cause.id for cause in result.causes] == ["weight-layout", "scale-factor"]
    assert result.causes[1].params == {"factor": pytest.approx(0.5, rel=0.02), "layer": 1}


@pytest.mark.parametrize(
    ("part", "damage", "cause", "proof"),
    [
        (slice(0, 2), lambda old: (old.view(np.float16) * 4).view(np.uint8), "quant-scales", "fit"),
        (slice(0, 2), lambda old: np.array([np.inf], np.float16).view(np.uint8), "non-finite", "pattern"),
        (slice(2, 18), lambda old: old[::-1], "parameter-change", "pattern"),
    ],
)
def test_one_bad_block_is_found(part, damage, cause, proof, seeded, audited, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", seeded)
    block = stored_tensor(path, "blk.1.ffn_down.weight")[5].reshape(4, 18)[2]
    block[part] = damage(block[part].copy())
    (found,) = audited(path).causes
    assert (found.id, found.proof, found.tensor) == (cause, proof, "blk.1.ffn_down.weight")
    assert "[5, 64]" in found.summary


def test_a_copy_may_not_change_one_bit(seeded, audited, tmp_path):
    before = seeded[UP].view(np.uint32)[3, 7]
    seeded[UP].view(np.uint32)[3, 7] ^= 1
    result = audited(write_folder(tmp_path / "copy", seeded))
    (first,) = [each.first for each in result.tensors if not each.fits]
    assert (result.differing, first.index, int(first.a, 16), int(first.b, 16)) == (1, (3, 7), before ^ 1, before)


def test_casts_that_lose_more_than_they_must_are_named(seeded, audited, tmp_path):
    cut = {name: (each.view(np.uint32) >> 16 << 16).view(np.float32) for name, each in seeded.items()}
    assert [cause.id for cause in audited(write_gguf(tmp_path / "cut.gguf", cut, "BF16")).causes] == ["truncation"]
    narrowed = {name: each.astype(np.float16).astype(np.float32) for name, each in seeded.items()}
    assert [cause.id for cause in audited(write_folder(tmp_path / "narrowed", narrowed)).causes] == ["narrowed"]


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_of_float16_is_named(seeded, audited, tmp_path):
    seeded[UP][0, 0] = 1e5
    converted = write_folder(tmp_path / "half", {name: each.astype(np.float16) for name, each in seeded.items()})
    assert [cause.id for cause in audited(converted, write_folder(tmp_path / "large", seeded)).causes] == ["overflow"]


@pytest.mark.parametrize("form", ["F16", "Q4_0"])
def test_another_model_gets_no_proven_cause(form, audited, tmp_path):
    result = audited(WRITERS[form](tmp_path / "other", seeded_weights(seed=1)))
    assert [(cause.id, cause.proof) for cause in result.causes] == [("unknown", "pattern")]
    assert not any(each.fits for each in result.tensors)


def test_a_misnamed_tensor_is_never_loaded(seeded, audited, tmp_path):
    seeded[DOWN.replace("down_proj", "w2")] = seeded.pop(DOWN)
    (cause,) = audited(write_folder(tmp_path / "renamed", seeded)).causes
    assert cause.id == "weight-missing" and "stored as model.layers.1.mlp.w2.weight" in cause.summary


def test_nans_on_both_sides_are_reported(seeded, audited, tmp_path):
    seeded[UP][0, 0] = np.nan
    result = audited(write_gguf(tmp_path / "m.gguf", seeded, "F16"), write_folder(tmp_path / "nan", seeded))
    assert result.passed and result.warnings == ["The original has NaNs or infinities in blk.1.ffn_up.weight."]


def test_only_rows_without_a_token_may_be_dropped(seeded, audited, tmp_path):
    for rows, passes in ((90, True), (89, False)):
        cut = {name: seeded[name][:rows] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        assert audited(write_gguf(tmp_path / f"{rows}.gguf", seeded | cut)).passed == passes
