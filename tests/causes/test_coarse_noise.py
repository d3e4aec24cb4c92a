"""Noise that is coarser than the dtypes of the dumps: quantized caches, TF32, routers. And what a pass may hide."""

import ml_dtypes
import numpy as np
import pytest
from causes_cases import BF16, cache, diff, dump, named, noisy
from faults.engine import Engine, Forward
from faults.models import seeded, smollm2
from safetensors.numpy import save_file

import cacheoracle
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.invariance.checks import Checker
from cacheoracle.experiments.invariance.results import Experiment
from cacheoracle.judge.result import Criteria

NOISE = [("rounding-noise", "pattern")]
FP8 = ml_dtypes.float8_e4m3fn


@pytest.fixture(scope="module", params=[2, 4])
def run(request):
    rng = np.random.default_rng(request.param)
    model = seeded(rng)
    tokens = model.prompt(rng, 40)
    return lambda engine: engine.prefill(model, tokens)


def stored_as(rounding, dtype="bfloat16", **faults):
    return Engine(dtype, faults={"stored": lambda _, x: rounding(x).astype(np.float32), **faults})


@pytest.mark.parametrize("dumped_as", [FP8, BF16, np.float32])
def test_an_fp8_cache_is_noise_however_it_is_dumped_and_a_wrong_mlp_in_it_is_not(run, dumped_as):
    def judged(**faults):
        native = run(stored_as(lambda x: x.astype(FP8), **faults))
        return diff({name: x.astype(dumped_as) for name, x in native.items()}, run(Engine("float32")))

    assert (named(correct := judged()), correct.causes[0].details["sensitivity"] < 0.2) == (NOISE, True)
    assert judged(**{"mlp-branch": lambda _, x: 1.25 * x}).exit_status == 1


def test_an_fp8_cache_that_was_scaled_before_it_was_widened(run):
    native = run(stored_as(lambda x: (x / 0.123).astype(FP8).astype(np.float32) * 0.123, "float32"))
    assert named(diff(native, run(Engine("float32")))) == NOISE


@pytest.mark.parametrize("rounding", [np.rint, lambda x: x.astype(FP8)], ids=["integers", "fp8"])
def test_a_cache_that_the_model_itself_quantizes_differs_only_by_noise(run, rounding):
    assert named(diff(run(stored_as(rounding)), run(stored_as(rounding, "float32")))) == NOISE


@pytest.mark.parametrize("part", ["keys", "window"])
def test_a_quantized_cache_whose_codes_are_all_equal_excuses_no_error_in_the_logits(part):
    oracle = {f"layers.{n}.{part}": np.rint(x) for n, x in enumerate(cache(2, dtype=np.float32).values())}
    logits = {"logits": np.random.default_rng(2).standard_normal((1, 1, 512), np.float32)}
    assert named(diff(oracle | noisy(logits, 1e-6), oracle | logits)) == NOISE
    assert named(diff(oracle | noisy(logits, 0.1), oracle | logits)) == [("unknown", "pattern")]
    first = {name: x for name, x in oracle.items() if name.startswith("layers.0.")}  # later codes may differ unseen
    assert named(diff(first | noisy(logits, 0.1), first | logits)) == NOISE
    moved = oracle[f"layers.3.{part}"].copy()
    moved.flat[::97] += np.resize([1, -1], moved.flat[::97].size)
    assert named(diff(oracle | {f"layers.3.{part}": moved} | noisy(logits, 0.1), oracle | logits)) == NOISE


def test_a_signed_zero_alone_is_still_found_in_a_quantized_cache():
    native, oracle = ({name: np.rint(x) + 0.0 for name, x in cache(dtype=np.float32).items()} for _ in range(2))
    native["layers.1.keys"][0, 0, 3, 3], oracle["layers.1.keys"][0, 0, 3, 3] = -0.0, 0.0
    assert named(diff(native, oracle)) == [("signed-zero", "exact")]


def test_a_pass_that_could_hide_too_much_needs_the_users_word(run, cli):
    save_file(run(stored_as(lambda x: x.astype(ml_dtypes.float8_e5m2))), "native.safetensors")
    save_file(run(Engine("float32")), "oracle.safetensors")
    command = "diff", "native.safetensors", "oracle.safetensors"
    refused = cli(*command, "--tolerance", "noise", "--json")
    assert (refused.json["verdict"], "unquantized" in str(refused.json), "--max-hidden" in str(refused.json)) == (
        "error",
        True,
        True,
    )
    assert cli(*command, "--json").json["verdict"] == "different"
    assert cli(*command, "--tolerance", "noise", "--max-hidden", "0.5", "--json").json["verdict"] == "within-tolerance"
    for options in ({"max_hidden": 0.5}, {"max_hidden": 30, "tolerance": "noise"}):
        with pytest.raises(CacheOracleError, match="max-hidden"):
            cacheoracle.diff(*command[1:], **options)


@pytest.mark.parametrize(("max_hidden", "harmless"), [(0.2, False), (0.5, True)])
def test_invariance_calls_only_noise_that_could_pass_harmless(run, max_hidden, harmless):
    result = diff(run(stored_as(lambda x: x.astype(ml_dtypes.float8_e5m2))), run(Engine("float32")))
    checker = Checker(Experiment("decode", ""), Criteria(max_hidden=max_hidden))
    assert named(result) == NOISE
    assert checker.compare("the same", result.native, result.oracle, ("a", "b")).rounding == harmless


def tf32(carry, **faults):
    """Return an engine whose products add `carry` to each factor, and then drop its low 13 bits."""

    def cut(x):
        return ((np.ascontiguousarray(x).view(np.uint32) + carry) & 0xFFFFE000).view(np.float32)

    class TF32(Forward):
        def product(self, x, weight):
            return cut(x) @ cut(weight)

    return Engine("float32", faults=faults, forward=TF32)


@pytest.mark.parametrize("carry", [0x1000, 0], ids=["rounded", "truncated"])
def test_tf32_products_are_noise_and_are_called_so(run, carry):
    oracle = run(Engine("float32"))
    result = diff(run(tf32(carry)), oracle)
    assert (named(result), "TF32" in result.causes[0].summary) == (NOISE, True)
    assert diff(run(tf32(carry, **{"mlp-branch": lambda _, x: 1.05 * x})), oracle).exit_status == 1


@pytest.mark.parametrize(
    "fault",
    [
        {"eps": lambda *_: 5e-4},
        {"stored": lambda _, x: x + 2.5e-4 * np.sign(np.arange(x.shape[-1]) % 2 - 0.5)},
        {"stored": lambda _, x: x * (1 + 2.5e-4 * np.sign(np.arange(x.shape[-1]) % 2 - 0.5))},
    ],
    ids=["epsilon", "bias", "gain"],
)
def test_a_defect_of_the_size_of_tf32_noise_is_no_noise(run, fault):
    assert diff(run(Engine("float32", faults=fault)), run(Engine("float32"))).exit_status == 1


@pytest.mark.parametrize(
    ("outputs", "unchecked"),
    [
        ([], ["the attention and MLP of layer 2", "layers 3-4", "the final norm", "the output head"]),
        (["hidden"], ["the output head"]),
        (["logits"], []),
    ],
)
def test_a_pass_says_which_steps_it_did_not_reach(outputs, unchecked):
    oracle = cache() | dict.fromkeys(outputs, cache()["layers.0.keys"][0, :1, :1])
    (cause,) = diff(noisy(oracle), oracle, config={"num_hidden_layers": 5}).causes
    assert cause.details["unchecked"] == unchecked
    assert all(step in cause.advice for step in unchecked)


def test_a_bfloat16_run_whose_cache_is_float32_is_the_floor_that_was_advised():
    oracle = cache(dtype=np.float32)
    native, floor = noisy(oracle, 0.003), dump(noisy(oracle, 0.003, seed=2), provenance={"dtype": "bfloat16"})
    assert any("--dtype bfloat16 --dump floor" in note for note in diff(native, oracle).explanation.notes)
    assert named(diff(native, oracle, floor=floor)) == NOISE


def test_a_floor_in_which_a_router_chose_otherwise_is_not_refused():
    floor = noisy(oracle := cache())
    for name in list(floor)[4:]:
        floor[name][:, :, 11:14] = cache(seed=5)[name][:, :, :3]
    assert named(diff(noisy(oracle, seed=2), oracle, floor=floor, config={"num_experts": 4})) == NOISE
    with pytest.raises(CacheOracleError, match="cannot measure"):
        diff(noisy(oracle, seed=2), oracle, floor=floor, config={"num_experts": 1})


def test_where_a_floor_would_settle_it_the_report_says_so():
    oracle = cache(dtype=np.float32)
    native, floor = ({name: x.astype(BF16) for name, x in noisy(oracle, 0.012, seed).items()} for seed in (1, 2))
    unaided = diff(native, oracle)
    assert (
        unaided.exit_status,
        "--dtype bfloat16 --dump floor" in cacheoracle.render(unaided).replace("\n  ", " "),
    ) == (1, True)
    assert diff(native, oracle, floor=floor).passed


@pytest.mark.weights
def test_smollm2_passes_with_an_fp8_cache_and_fails_with_gelu_too():
    model = smollm2()
    tokens = model.prompt(np.random.default_rng(0), 40)
    oracle, gelu = Engine("bfloat16").prefill(model, tokens), lambda *_: "gelu_tanh"
    for faults, status in (({}, 0), ({"activation": gelu}, 1)):
        native = stored_as(lambda x: x.astype(FP8), **faults).prefill(model, tokens)
        native = {name: x.astype(FP8) for name, x in native.items()}
        assert cacheoracle.diff(dump(native), dump(oracle), tolerance="noise").exit_status == status
