"""A report leads with the cause and what to do."""

import numpy as np
import pytest
from causes_cases import BF16, cache, copied, diff, noisy

import cacheoracle
from cacheoracle.report.sentences import proof_text
from cacheoracle.text import factor

MODEL = {"model": "my models/tiny", "runtime": "transformers"}


def words(result):
    return " ".join(cacheoracle.render(result).split())


def test_an_unknown_leads_with_its_place_and_the_next_command_and_not_with_noise():
    oracle = cache()
    native = noisy(oracle) | dict(list(noisy(oracle, 0.2).items())[2:])
    report = cacheoracle.render(diff(native, oracle, provenance=MODEL))
    assert report.split("\n\n")[1].startswith("Cause: unknown in layers.1.keys")
    assert "\n  cacheoracle check NATIVE --model 'my models/tiny' --runtime transformers --tokens TOKENS" in report
    assert "layers.0.keys" not in report


def test_a_pass_as_noise_gives_the_command_too_and_a_proven_cause_does_not():
    oracle = cache()
    assert "cacheoracle check NATIVE --model MODEL" in words(diff(noisy(oracle), oracle))
    assert "cacheoracle check" not in words(diff({name: x[:, ::-1] for name, x in oracle.items()}, oracle))


def test_a_factor_is_never_rounded_away():
    oracle = cache(dtype=np.float32)
    assert "1.00002 times" in words(diff({name: x * np.float32(1.00002) for name, x in oracle.items()}, oracle))
    assert [factor(each) for each in (1.5, 0.99999, 128.0, 1 + 1e-9, -1.0)] == [
        "1.5",
        "0.99999",
        "128",
        "1.000000001",
        "-1",
    ]


@pytest.mark.parametrize("widened", [False, True])
def test_a_float32_engine_is_told_to_get_a_float32_oracle(widened):
    exact = np.random.default_rng(0).normal(size=(1, 2, 32, 16)).astype(np.float32)
    native = (exact * 1.001).astype(BF16).astype(np.float32) if widened else exact
    notes = diff({"layers.0.values": native}, {"layers.0.values": exact.astype(BF16)}).explanation.notes
    assert any("--dtype float32" in note for note in notes) != widened


def test_captions_say_what_was_done():
    native = copied(oracle := cache())
    native["layers.1.keys"][0, 0, 3, 3], oracle["layers.1.keys"][0, 0, 3, 3] = -0.0, 0.0
    assert proof_text(diff(native, oracle).causes[0]) == "seen in the bits"
    native = {name: np.concatenate([x[:, ::-1, :18], cache(seed=5)[name][:, :, 18:]], 2) for name, x in oracle.items()}
    captions = [proof_text(cause) for cause in diff(native, oracle).causes]
    assert captions == ["the replay explains only part of the error", "suggested, not replayed"]


def test_the_report_says_where_a_token_list_would_have_helped():
    oracle = cache()
    assert "tokens.json" in words(diff({name: x[:, :, [0, *range(23)]] for name, x in oracle.items()}, oracle))


LOGITS = np.r_[np.float32([-np.inf]), np.arange(7, dtype=np.float32)].reshape(1, 1, 8)
KEYS = cache()["layers.0.keys"]


@pytest.mark.parametrize(
    ("arrays", "config"),
    [
        ({"layers.0.1.keys": KEYS, "layers.0.1.values": np.zeros_like(KEYS)}, {"index_topk": 8}),
        ({"layers.2.values": KEYS, "layers.3.values": KEYS}, {"use_cla": True, "cla_share_factor": 2}),
        ({"logits": LOGITS}, {}),
    ],
    ids=["indexer", "shared", "banned"],
)
def test_what_a_model_has_by_design_is_a_note_and_no_warning(arrays, config):
    result = diff(copied(arrays), arrays, config=config)
    assert (len(result.concerns), "Warning" in words(result), "need no fix" in words(result)) == (1, False, True)


@pytest.mark.parametrize(
    ("native", "oracle"),
    [
        ({"layers.1.values": KEYS, "layers.2.values": KEYS},) * 2,
        ({"logits": LOGITS.astype(np.float16)},) * 2,
        ({"logits": LOGITS}, {"logits": np.nan_to_num(LOGITS, neginf=0)}),
    ],
    ids=["other layers", "float16", "native alone"],
)
def test_anything_else_stays_a_warning(native, oracle):
    assert "Warning" in words(diff(copied(native), oracle, config={"use_cla": True, "cla_share_factor": 2}))
