"""A parity gate with `check = true` names mistakes, and nothing that it keeps can turn a failure into a pass."""

import json
import sys
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tiny_models import tiny_model

import cacheoracle

CHECK = 'check = true\ntolerance = { noise = true, reason = "other kernels" }'


def compute(port, factor=1.0):
    """The engine computes in float32, with a factor on layer 0's MLP, and keeps its cache in bfloat16."""
    model, _ = load_model(port.root / "model")
    model.set_dtype(mx.float32)
    model.layers[0].mlp.down_proj.weight *= factor
    cache = make_prompt_cache(model)
    model(mx.array([port.TOKENS]), cache=cache)
    port.arrays = {
        f"layers.{layer}.{role}": getattr(entry, role)[:, :, : len(port.TOKENS)].astype(mx.bfloat16)
        for layer, entry in enumerate(cache)
        for role in ("keys", "values")
    }
    port.save()


def evidence(port):
    (name,) = (name for name in port.receipt["evidence"] if name.endswith(".check.json"))
    return json.loads(Path("receipts", name).read_text())


def test_kept_effects_name_a_faint_mistake_in_the_report_the_junit_and_the_receipt(port):
    port.parity(CHECK)
    compute(port)
    first = port.passes()
    assert (first["verdict"], first["check"]["source"]) == ("within-tolerance", "computed")
    assert f"{len(evidence(port)['ruled_out'])} mistakes ruled out" in first["summary"]

    compute(port, 1.03)
    status, entry = port.gate()
    assert (status, [cause["id"] for cause in entry["causes"]]) == (1, ["scale-factor"])
    assert entry["check"]["effects"]["reused"] > 3 * entry["check"]["effects"]["computed"]

    loads, ran = port.loads, port.cli("gate", "--junit", "junit.xml")
    assert (ran.status, port.loads) == (1, loads)
    for text in ran.out, Path("junit.xml").read_text():
        assert "cause: scale-factor" in " ".join(text.split())
        assert "layers.0.mlp" in text


@pytest.mark.slow
def test_kept_effects_give_the_result_of_a_plain_check_even_if_they_are_damaged(port):
    def figures(document):
        return [document[key] for key in ("verdict", "ruled_out", "not_ruled_out", "errors")]

    def plain():
        result = cacheoracle.check("made", model="model", tokens=port.TOKENS, tolerance="noise")
        return figures(json.loads(cacheoracle.render(result, "json")))

    port.parity(CHECK)
    compute(port)
    port.passes()
    files = sorted(Path(".cacheoracle/checks").glob("*/*/effects/*/*"))
    files[0].write_bytes(files[1].read_bytes())
    files[2].write_bytes(files[2].read_bytes()[:-9])
    for file in files[3::4]:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 0x40
        file.write_bytes(content)
    port.flip("layers.1.values", (0, 1, 7, 3))
    effects = port.passes()["check"]["effects"]
    assert len(files) / 5 < effects["computed"] < effects["reused"]
    assert figures(evidence(port)) == plain()


def test_a_judgement_is_repeated_only_for_the_same_dump_options_model_and_code(port, monkeypatch):
    def sources():
        return [port.passes()["check"]["source"] for _ in range(2)]

    module = ModuleType("part_of_the_check")
    module.__file__ = str(port.root / "part.py")
    Path(module.__file__).write_text("")
    port.parity()
    port.passes()  # the oracle is computed without that module
    monkeypatch.setitem(sys.modules, module.__name__, module)
    port.parity("check = true")
    assert sources() == ["computed", "cached"]
    Path(module.__file__).write_text("changed = True")
    assert sources() == ["computed", "cached"]
    port.parity(CHECK)
    assert sources() == ["computed", "cached"]
    (record,) = Path(".cacheoracle/checks").glob("*/*/record.json")
    for damaged in record.read_text().replace("every bit", "no bit"), "[]", "{":
        record.write_text(damaged)
        assert port.passes()["check"]["source"] == "computed"
    Path("made/state.json").write_text('{"layers.0.offset": 3}')
    port.fails("offset")
    Path("made/state.json").unlink()
    port.passes()
    tiny_model(port.root / "model", head_dim=16)
    port.fails()


def test_what_check_alone_would_pass_over_fails_the_gate(port):
    port.parity("check = true")
    port.save({name: array for name, array in port.arrays.items() if name != "layers.1.values"})
    port.fails("1 declared tensor missing", "layers.1.values")
    port.save()
    Path("made/tokens.json").write_text(json.dumps(port.TOKENS[::-1]))
    port.fails("other tokens than the pin's")
    Path("made/tokens.json").unlink()
    mx.save_safetensors("made/cold.safetensors", port.arrays)
    port.fails("dumps cold too")


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ('oracle = "oracle.json"', "a committed oracle"),
        ('stages = ["cold-prefill", "cold"]', "stages after the prefill"),
        ('plan = "plan.json"', "a plan"),
        ('tolerance = { envelope = "e.json", reason = "why" }', "an envelope"),
    ],
)
def test_what_check_cannot_honour_is_refused(project, extra, words):
    project.parity(f"check = true\n{extra}")
    ran = project.cli("gate")
    assert ran.status == 2
    assert words in " ".join(ran.err.split())


@pytest.mark.slow
def test_the_check_runs_in_a_process_of_its_own(project):
    project.use_model()
    compute(project)
    project.parity(f'{CHECK}\nnative = {{ ignore = ["*.log"] }}')
    assert [project.passes()["check"]["source"] for _ in range(2)] == ["computed", "cached"]
