"""Whatever two dumps hold, a difference gets an explanation that can be written as JSON."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from causes_cases import BF16, cache, copied, diff, dump, named, noisy

from cacheoracle.report.document import result_document, to_json
from cacheoracle.tensors.dump import Dump

DTYPES = np.float64, np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn, np.int32, np.uint8, np.bool_
NAMES = (
    ["layers.0.keys", "layers.0.values", "layers.1.keys", "layers.1.values"],
    ["layers.3.keys", "layers.3.conv", "mtp.layers.0.keys", "logits", "hidden"],
    ["layers.0.keys.codes", "layers.0.keys.scales", "layers.0.keys.biases"],
    ["layers.1.router.scores", "layers.1.router.experts", "layers.1.rope", "fwd.pool"],
)
CONFIGS = (
    None,
    {"rope_theta": 1e4, "num_experts_per_tok": 1},
    {"rope_theta": "x", "rope_scaling": [], "layer_types": [[]], "cacheoracle_rope": [3], "text_config": 1},
    {"rope_theta": 1.0001, "partial_rotary_factor": 9, "rope_scaling": {"type": "yarn", "factor": 0, "beta_fast": -1}},
)


def pick(rng, options):
    return options[rng.integers(len(options))]


def array(rng, shape, dtype):
    size = pick(rng, [1, 1, 1, 0, 1e-30, 1e-200, 1e30, 1e200])
    if rng.random() < 0.1:
        return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype).reshape(shape)
    return np.asarray(rng.standard_normal(shape) * size).astype(dtype)


def marred(rng, x, kind):
    changed = x.copy()
    if kind == 0 or not x.size:
        return array(rng, x.shape, x.dtype)
    if kind == 1:
        changed.reshape(-1)[rng.integers(x.size)] = np.array(pick(rng, [np.nan, np.inf, 0, 3])).astype(x.dtype)
    elif kind == 2:
        changed[...] = np.array(pick(rng, [np.nan, 0])).astype(x.dtype)
    elif kind == 3 and x.ndim:
        changed = np.roll(x, 1, rng.integers(x.ndim))
    elif kind == 4 and x.ndim:
        changed[..., ::2] = x[..., ::2][..., ::-1]
    elif kind == 5:
        changed = (x.astype(np.float64) * pick(rng, [1.001, -1, 2])).astype(x.dtype)
    elif kind == 6 and x.ndim == 4:
        changed[:, :, x.shape[2] // 2 :] = array(rng, x.shape, x.dtype)[:, :, x.shape[2] // 2 :]
    return np.asarray(changed)


def random_dumps(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(pick(rng, sizes) for sizes in ([1, 1, 2], [1, 2, 3], [0, 1, 2, 5, 9, 20], [1, 2, 7, 8, 16]))
    shape = shape[pick(rng, [0, 0, 0, 0, 1, 2, 3, 4]) :]
    dtype, kind, names = pick(rng, DTYPES[: pick(rng, [4, 8])]), rng.integers(8), pick(rng, NAMES)
    with np.errstate(all="ignore"):
        oracle = {n: array(rng, shape, np.uint8 if n.endswith(("codes", "experts")) else dtype) for n in names}
        native = {n: marred(rng, x, kind if rng.random() < 0.7 else rng.integers(8)) for n, x in oracle.items()}
    if len(shape) == 4 and names is not NAMES[1] and rng.random() < 0.3:
        rows = rng.integers(12)
        native = {name: np.concatenate([x, x], 2)[:, :, :rows] for name, x in native.items()}
    axes = ("batch", "head", "position", "dim")[4 - len(shape) :] if names is not NAMES[1] else None
    sides = [side | {"anchor": np.ones(1, np.float32)} for side in (native, oracle)]
    return dump(sides[0], axes), dump(sides[1], axes, config=pick(rng, CONFIGS))


def check(seed):
    result = diff(*random_dumps(seed))
    assert bool(result.causes) == (result.verdict != "identical"), seed
    assert len({cause.id for cause in result.causes}) == len(result.causes)
    assert all(cause.summary and cause.advice for cause in result.causes)
    assert json.loads(to_json(result_document(result)))["verdict"] == result.verdict
    # Codes and scales may be far apart and still stand for the same values.
    for found in (
        each.comparison for each in result.outcomes if result.passed and ".keys." not in each.comparison.pair.name
    ):
        assert found.relative_error in (None, pytest.approx(0, abs=0.5)), seed


def test_random_dumps():
    for seed in range(250):
        check(seed)


def hashed(arrays, keep=()):
    tensors = (each.measured() for each in dump(arrays).tensors)
    return Dump("hashes", [each if each.layer in keep else replace(each, source=None) for each in tensors])


def test_a_hash_alone_says_which_layer_to_dump():
    native = copied(oracle := cache())
    native["layers.1.values"][0, 0, 3, 3] = 9
    (cause,) = diff(native, hashed(oracle)).causes
    assert (cause.id, cause.details["last_clean"], "--layer 1" in cause.advice) == ("unknown", "layers.1.keys", True)


def test_equal_value_hashes_hint_at_a_signed_zero():
    native = copied(oracle := cache())
    native["layers.1.values"][0, 0, 3, 3], oracle["layers.1.values"][0, 0, 3, 3] = -0.0, 0.0
    assert named(diff(native, hashed(oracle))) == [("signed-zero", "pattern")]


def test_noise_in_the_stored_layer_does_not_acquit_the_hashed_ones():
    oracle = cache()
    result = diff(noisy(oracle), hashed(oracle, keep=[2]))
    assert (named(result), result.exit_status) == ([("unknown", "pattern")], 1)


def test_a_stored_layer_proves_what_hashed_ones_cannot():
    oracle = cache()
    result = diff({name: x[:, ::-1] for name, x in oracle.items()}, hashed(oracle, keep=[2]))
    assert [cause.id for cause in result.causes] == ["head-order"]


def test_a_later_stage_inherits_the_damage_of_an_earlier_one():
    oracle = cache(shape=(1, 2, 30, 32))
    native = copied(oracle)
    for name in list(native)[2:]:
        native[name][:, :, 11] = cache(seed=5)[name][:, :, 0]

        native[name][:, :, 20:] = noisy({name: oracle[name]}, 0.2)[name][:, :, 20:]

    def staged(arrays):
        first = dump({name: x[:, :, :20] for name, x in arrays.items()}, stage="cold-prefill")
        return Dump("stages", first.tensors + dump(arrays, stage="warm").tensors)

    (cause,) = diff(staged(native), staged(oracle)).causes
    assert (cause.id, cause.stage, cause.params) == ("isolated-rows", "cold-prefill", {"position": 11})


def test_recurrent_state_and_integers_are_unknown():
    state = np.random.default_rng(0).standard_normal((1, 4, 8, 8), np.float32)
    result = diff({"layers.0.state": state * np.float32(1.5)}, {"layers.0.state": state})
    assert (named(result), "1.5 times" in result.causes[0].summary) == ([("unknown", "pattern")], True)
    assert named(diff({"ids": np.arange(5)}, {"ids": np.arange(5)[::-1]})) == [("unknown", "pattern")]


@pytest.mark.parametrize(("order", "name"), [((1, 2, 0), "layer-order"), ((2, 2, 2), "duplicate-layers")])
def test_hashes_show_whose_data_a_layer_holds(order, name):
    oracle = cache()
    native = {key: oracle[f"layers.{order[int(key[7])]}{key[8:]}"] for key in oracle}
    assert named(diff(native, hashed(oracle))) == [(name, "pattern")]
