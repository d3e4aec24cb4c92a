"""Engines that run quantized weights, or round the inputs of their products."""

import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from conversions import seeded_weights, write_folder, write_gguf, write_mlx
from mlx_lm.utils import load_model
from port.seeded import write_model
from port_dumps import CHECKED, NOISE, SIZES, TOKENS, computed, plant, saved, small_model, times

slow = pytest.mark.slow
INT8 = "--weight-format", "int8:32", "--activation-format", "int8:32"


def integers(bits, top=None):
    """Round to symmetric integers in groups of 32. Another `top` is a convention that no format replays."""

    def change(x, at):
        if x.ndim < 2 or "embed" in at.module:
            return x
        groups = x.reshape(-1, 32)
        scale = np.abs(groups).max(-1, keepdims=True) / (top or 2 ** (bits - 1) - 1)
        return (np.rint(groups / scale) * scale).reshape(x.shape)

    return change


def checked(cli, model, *plants, options=()):
    ran = cli("check", saved(computed(model, *plants)), "--model", model, *NOISE, "--json", *options)
    return ran.status, [(cause["id"], cause["proof"]) for cause in ran.json["causes"]], ran.json


@slow
@pytest.mark.parametrize("top", [127, 120])
def test_a_declared_format_is_noise_whether_or_not_it_can_be_replayed(cli, top):
    rounded = plant("weight", integers(8, top)), plant("linear-input", integers(8))
    model = small_model()
    assert checked(cli, model, *rounded, options=INT8)[:2] == (0, [("rounding-noise", "pattern")])
    found = checked(cli, model, *rounded, times("score-scale", 1.2), options=INT8)
    assert found[:2] == (1, [("score-scale", "fit")])


@slow
def test_a_format_that_is_replayed_leaves_only_the_noise_of_the_dtype(cli):
    status, _, document = checked(
        cli, small_model(), plant("weight", integers(4)), options=("--weight-format", "int4:32")
    )
    assert (status, document["coverage"]["bound"] < 1e-4) == (0, True)


@slow
def test_matrices_in_float16_beside_norms_in_float32_as_in_a_gguf_file(cli):
    model = write_model(Path("model"), "llama", 1, "float32", **SIZES)
    halved = plant("weight", lambda x, _: x.astype(np.float16).astype(np.float32) if x.ndim > 1 else x)
    assert checked(cli, model, halved)[0] == 1
    status, _, document = checked(cli, model, halved, options=("--weight-format", "float16"))
    assert (status, document["coverage"]["bound"] < 1e-4) == (0, True)
    found = checked(cli, model, halved, times("score-scale", 1.01), options=("--weight-format", "f16"))
    assert found[:2] == (1, [("score-scale", "fit")])


@slow
def test_one_scale_for_a_whole_tensor_as_in_onnx_runtimes_dynamic_int8(cli):
    def unsigned(x, at):
        scale = (max(x.max(), 0) - min(x.min(), 0)) / 255
        zero = np.rint(-min(x.min(), 0) / scale)
        return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale

    def weight(x, at):
        scale = np.abs(x).max() / 127
        return x if x.ndim < 2 else unsigned(x, at) if "embed" in at.module else np.rint(x / scale) * scale

    model, options = small_model(), ("--weight-format", "int8:tensor")
    status, _, document = checked(cli, model, plant("weight", weight), options=options)
    assert (status, document["coverage"]["bound"] < 1e-4) == (0, True)
    options += "--activation-format", "uint8:tensor"
    weak = *options, "--max-hidden", "0.5"
    assert checked(cli, model, plant("weight", weight), plant("linear-input", unsigned), options=weak)[0] == 0

    def with_hidden_states(*more):
        plants = plant("weight", weight), plant("linear-input", unsigned), *more
        native = saved(computed(model, *plants, keep=("layers", "logits", "hidden_states")))
        return cli("check", native, "--model", model, *NOISE, "--json", *options)

    # Each layer starts from the engine's input, so correct runs round alike, and that rounding hides nothing.
    ran = with_hidden_states()
    assert (ran.status, ran.json["coverage"]["bound"] < ran.json["causes"][0]["residual"]) == (0, True)
    assert with_hidden_states(times("mlp-branch", 1.05)).status == 1


@slow
@pytest.mark.parametrize(("more", "named"), [((), []), ((times("mlp-branch", 2.5),), [("scale-factor", "pattern")])])
def test_undeclared_quantization_is_no_pass_and_hides_no_mistake(cli, more, named):
    status, causes, document = checked(cli, small_model(), plant("weight", integers(5, 13.3)), *more)
    assert (status, causes) == (1, [("weight-precision", "pattern"), *named])
    assert "--weights" in document["causes"][0]["advice"]


def mlx_dump(folder, **config):
    engine, _ = load_model(Path(folder), model_config=config)
    engine.set_dtype(mx.float32)
    tokens = [token % engine.args.vocab_size for token in TOKENS]
    return saved({"logits": np.array(engine(mx.array([tokens])))[0]}, tokens=tokens)


@pytest.fixture
def converted():
    write_folder(Path("original"), weights := seeded_weights())
    write_mlx(Path("converted"), weights)
    return "--model", "original", "--weights", "converted", *NOISE, "--json"


@slow
@pytest.mark.parametrize("runtime", ["mlx-lm", pytest.param("transformers", marks=pytest.mark.torch)])
def test_the_reference_runs_the_converted_numbers_and_names_a_mistake_on_top(cli, converted, runtime):
    assert cli("check", mlx_dump("converted"), *converted, "--runtime", runtime).status == 0
    ran = cli("check", mlx_dump("converted", rope_traditional=True), *converted, "--runtime", runtime)
    assert (ran.status, [cause["id"] for cause in ran.json["causes"]]) == (1, ["rope-pairing"])


def test_a_broken_conversion_fails_although_the_engine_runs_it_faithfully(cli, converted):
    weights = seeded_weights()
    gate, up = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
    shutil.rmtree("converted")
    write_mlx(Path("converted"), weights | {gate: weights[up], up: weights[gate]})
    ran = cli("check", mlx_dump("converted"), *converted)
    assert (ran.status, [cause["id"] for cause in ran.json["causes"]]) == (1, ["weight-swap"])
    assert ran.json["suspects"][0]["layers"] == [1]


@slow
def test_a_gate_takes_the_converted_file_and_judges_again_when_it_changes(cli, converted):
    native = mlx_dump("converted")
    pin = f'[reference]\nmodel = "original"\ndtype = "float32"\ntokens = {(native / "tokens.json").read_text()}\n'
    pin += f'[[gate]]\nname = "parity"\nengine = "cp {native}/* {{out}}"\ntensors = ["logits"]\nweights = "converted"\n'
    Path("cacheoracle.toml").write_text(pin + CHECKED)
    assert cli("gate").status == 0
    shutil.rmtree("converted")
    write_mlx(Path("converted"), seeded_weights(seed=1))
    assert cli("gate").status == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--model", "original", "--weight-format", "int9:3"), "no known format"),
        (("--model", "original", "--weights", "model.gguf", "--weight-format", "q4_0"), "Drop one"),
        (("--model", "model.gguf"), "as --weights"),
    ],
)
def test_a_wrong_declaration_is_refused(cli, converted, options, words):
    write_gguf(Path("model.gguf"), seeded_weights())
    ran = cli("check", mlx_dump("converted"), *options)
    assert (ran.status, words in " ".join(ran.err.split())) == (2, True)


@slow
def test_an_even_error_in_few_directions_is_not_quantized_weights(cli):
    def shifted(x, at):
        random = np.random.default_rng(0)
        signs, directions = random.choice([-1, 1], (len(x), 4)), random.standard_normal((4, x.shape[-1]))
        return x + (0.08 * x.std() * signs @ directions).astype(np.float32)

    status, causes, _ = checked(cli, small_model(), plant("embedding", shifted), options=("--budget", "2"))
    assert (status, causes) == (1, [("unknown", "pattern")])
