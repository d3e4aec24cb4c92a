"""A slip that no catalogue lists is named by the line or the parameter of the model that it changes."""

import hashlib
from pathlib import Path

import mlx.core as mx
import pytest
from port import mlx_engine
from port.source_edits import Edit
from port.source_trials import INSTALLED, dump, edited_engine, edited_statements
from port_dumps import TOKENS, VOCABULARY, check, dumped, ids, plant, proven, proven_ids, report, small_model
from tiny_models import tiny_model

import cacheoracle
from cacheoracle.reference.editing.editor import CannotRun

slow = pytest.mark.slow
NO_GATE = Edit(
    "llama/no-gate",
    "mlp",
    {"swiglu(self.gate_proj(x), self.up_proj(x))": "nn.silu(self.gate_proj(x)) + self.up_proj(x)"},
)
OLD_STATE = Edit("qwen3_next/old-state", "linear_attn", {"y = (state * q": "y = (old_state * q"}, "gated_delta.py")


def edited_dump(edit, model, dtype="float32"):
    with edited_engine(edit):
        dump(model, dtype, TOKENS, Path("native"), with_cache=True)
    return Path("native")


def with_parameter(model, ending, change):
    engine = mlx_engine.load(model, mx.float32)
    for path, module in engine.named_modules():
        for key in [key for key in module if f"{path}.{key}".endswith(ending)]:
            module[key] = change(module[key])
    mlx_engine.dump(engine, TOKENS, Path("native"))
    return Path("native")


def test_a_changed_operator_is_shown_as_a_diff_and_no_file_changes(cli):
    model, file = tiny_model("model", "llama"), INSTALLED / "activations.py"
    before = hashlib.sha256(file.read_bytes()).digest()
    result = cacheoracle.check(edited_dump(NO_GATE, model), model=str(model), tolerance="noise")
    [cause], text = result.causes, cacheoracle.render(result)
    assert (cause.id, cause.proof) == ("source-change", "fit")
    assert "-   return nn.silu(gate) * x\n  +   return nn.silu(gate) + x" in text
    first = result.suspects[0]
    assert (first.module, first.layers, first.file, first.code) == (
        "mlp",
        [0, 1],
        file.name,
        "return nn.silu(gate) * x",
    )
    assert file.read_text().splitlines()[first.line - 1].strip() == first.code
    assert hashlib.sha256(file.read_bytes()).digest() == before
    dump(model, "float32", TOKENS, Path("right"), with_cache=True)
    assert check(cli, "right", model).status == 0


@slow
def test_a_variables_earlier_value_in_a_recurrence_is_named(cli):
    model = tiny_model("model", "qwen3_next")
    ran = check(cli, edited_dump(OLD_STATE, model), model)
    assert proven_ids(ran) == ["source-change"]
    first = ran.json["suspects"][0]
    assert (first["module"], first["file"]) == ("linear_attn", "gated_delta.py")
    assert first["line"] in edited_statements(OLD_STATE)[0]


@slow
def test_a_change_that_no_rewrite_makes_gets_its_line_and_no_diff(cli):
    edit = Edit(
        "llama/ripple",
        "mlp",
        {"self.up_proj(x))": "self.up_proj(x) * mx.cos(40 * self.gate_proj(x)) ** 2)"},
    )
    model = tiny_model("model", "llama")
    status, text = report(cli, edited_dump(edit, model), model)
    assert (status, "[fit]" in text, "acts as if" in text) == (1, False, False), text
    assert "The likeliest place is layers.0.mlp" in text


@slow
@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        ("A_log", lambda values: -mx.exp(values), "parameter-change"),
        ("conv1d.weight", lambda values: values[:, ::-1], "parameter-change"),
        ("dt_bias", mx.ones_like, "weight-missing"),
    ],
    ids=["transformed-twice", "reversed", "as-initialised"],
)
def test_a_parameter_of_an_unrecognised_operation_is_named(cli, ending, change, cause):
    model = tiny_model("model", "qwen3_next")
    ran = check(cli, with_parameter(model, ending, change), model)
    assert [(each["id"], each["params"]["parameter"]) for each in proven(ran)] == [(cause, f"linear_attn.{ending}")]
    assert ran.json["suspects"][0]["code"] == f"linear_attn.{ending}"


@slow
def test_a_state_that_is_stored_transposed_hides_no_slip_and_never_passes(cli):
    model = tiny_model("model", "qwen3_next")
    engine = mlx_engine.load(model, mx.float32)
    for layer in (each for each in engine.layers if each.is_linear):
        layer.linear_attn.A_log += 1
    cache, _ = mlx_engine.forward(engine, TOKENS)
    states = {n: entry[1].swapaxes(-1, -2) for n, entry in enumerate(cache) if engine.layers[n].is_linear}
    assert all(each.shape[-1] == each.shape[-2] for each in states.values())
    mx.save_safetensors("states.safetensors", {f"layers.{n}.state.1": each for n, each in states.items()})
    ran = check(cli, "states.safetensors", model, "--tokens", ",".join(map(str, TOKENS)))
    assert (ran.status, ids(ran), proven_ids(ran)) == (1, ["parameter-change", "axis-order"], ["parameter-change"])


@slow
def test_the_catalogue_names_what_a_changed_line_would_also_do(cli):
    model = small_model()
    ran = check(cli, dumped(model, plant("mlp-branch", lambda x, _: 0.3 * x, (1,))), model)
    assert proven_ids(ran) == ["scale-factor"]


@pytest.mark.torch
def test_a_line_of_transformers_is_named_for_an_engine_on_mlx(cli):
    pytest.importorskip("torch")
    model = small_model()
    ran = check(cli, edited_dump(NO_GATE, model), model, "--runtime", "transformers")
    [cause], first = proven(ran), ran.json["suspects"][0]
    assert (cause["id"], first["module"], first["file"]) == ("source-change", "mlp", "modeling_llama.py")
    assert "self.act_fn(self.gate_proj(x)) + self.up_proj(x)" in cause["details"]["diff"][-1]


@slow
def test_a_model_that_cannot_run_while_its_expressions_are_watched_gets_a_note_and_its_place(cli, monkeypatch):
    def failing(*_):
        raise CannotRun("It fails when watched.")

    monkeypatch.setattr("cacheoracle.reference.editing.source_survey.values", failing)
    model = tiny_model("model", "llama")
    ran = check(cli, edited_dump(NO_GATE, model), model)
    assert (ran.status, ids(ran)) == (1, ["unknown"])
    assert ran.json["suspects"][0]["module"].startswith("mlp")
    assert "Some changes of the model's source could not be derived. It fails when watched." in ran.json["notes"]


@slow
@pytest.mark.torch
def test_a_change_that_gives_the_state_and_not_the_output_is_no_proof(cli):
    """transformers runs this recurrence in chunks, where a shifted decay gives the same last state as the slip does."""
    pytest.importorskip("torch")
    import architectures

    model = architectures.save("qwen3_next", Path("model"), vocab_size=VOCABULARY)
    architectures.add_classic_keys("qwen3_next", model, vocab_size=VOCABULARY)
    edit = Edit(
        "qwen3_next/recall", "linear_attn", {"kv_mem = (state * k": "kv_mem = (old_state * k"}, "gated_delta.py"
    )
    ran = check(cli, edited_dump(edit, model), model, "--runtime", "transformers")
    assert (ids(ran), ran.json["suspects"][0]["module"]) == (["unknown"], "linear_attn")
