import json
import math
from dataclasses import fields, replace
from pathlib import Path

import mlx.core as mx
import pytest
from html_page import Page
from mlx_lm.utils import load_model
from report_cases import judged, one_zero_sign
from tiny_models import tiny_model

from cacheoracle.causes.findings import Cause, Explanation
from cacheoracle.diagnose.result import Candidate, CheckResult, TensorError, TensorEvidence

MARKUP = "<script>alert(1)</script>"
EVIDENCE = TensorEvidence([0], "layers.0.mlp", [], [], None, 0.3, 0.004, 1.0, 0.02)
CAUSE = Cause("activation", "fit", {}, None, "layers.1.keys", "The engine uses ReLU.", "Check hidden_act.", 0.005)


def checked(**changes):
    compared = judged(*one_zero_sign())
    found = {
        "verdict": "different",
        "explanation": Explanation([CAUSE]),
        "evidence": {CAUSE.id: EVIDENCE},
        "candidates": [
            Candidate("weight-swap", "swaps two weights", "ruled-out", 0.0, 0.01),
            Candidate("norm-gain", "adds 1 to the gain", "ruled-out"),
            Candidate("softcap", "caps nothing", "no-effect", advice="Dump the logits too."),
            Candidate("norm-eps", "has another epsilon", "too-faint", 40.0, 30.0, "Run the engine in float32."),
            Candidate("activation", "uses ReLU", "confirmed", 1.0, 0.02),
        ],
        "errors": [
            TensorError("layers.0.keys", 0.004, 0.004, 0.004, "cold-prefill"),
            TensorError("layers.1.keys", 0.3, 0.005, 0.004, "cold-prefill"),
        ],
        "precision": "bfloat16",
        "searched": True,
    }
    return CheckResult(**{each.name: getattr(compared, each.name) for each in fields(compared)} | found | changes)


def test_the_mistake_comes_first_and_what_was_ruled_out_last():
    text = Page(checked()).text
    order = ["The engine uses ReLU.", "layers.0.mlp", "Error by depth", "Confirmed", "has another", "caps", "adds 1"]
    assert [text.index(words) for words in order] == sorted(text.index(words) for words in order)
    assert all(words in text for words in ("1: 30%", "1: 0.5%", "1.000 ± 0.020", "Run the engine in float32."))


def test_a_bar_reaches_one_only_if_its_mistake_is_not_ruled_out():
    page = Page(checked())
    one = float(page.drawn("path", "ticks")[0]["d"].split("M")[2].split()[0])
    ends = [(float(each["d"][1:].split()[0]), float(each["d"].split("H")[1])) for each in page.drawn("path", "reach")]
    assert [start <= one <= stop for start, stop in ends] == [True, True, False]
    assert len(page.drawn("circle", "beyond")) == 1


@pytest.mark.parametrize("error", [0.0, math.inf, math.nan])
def test_figures_without_a_size_give_no_broken_coordinates(error):
    errors = [TensorError("logits", error, None, 0.0, "cold-prefill")]
    page = Page(checked(errors=errors, candidates=[Candidate("overflow", "overflows", "ruled-out", error, error)]))
    places = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("d", "cx", "cy")]
    assert places
    assert not [value for value in places if "nan" in value or "inf" in value]


def test_names_and_prompts_stay_text():
    result = checked(
        explanation=Explanation([replace(CAUSE, summary=MARKUP)]),
        evidence={CAUSE.id: replace(EVIDENCE, module=MARKUP)},
        candidates=[Candidate(MARKUP, MARKUP, status, 0.0, 1.0, MARKUP) for status in ("too-faint", "ruled-out")],
        errors=[TensorError(MARKUP, 0.1, None, 0.01, "cold-prefill")],
    )
    page = Page(replace(result, oracle=replace(result.oracle, provenance={"model": MARKUP, "prompt": MARKUP})))
    assert "script" not in [tag for tag, _ in page.tags]
    assert page.text.count(MARKUP) >= 8


@pytest.mark.slow
def test_every_report_can_be_written_for_text_alone(cli, tmp_path):
    file = str(tiny_model(tmp_path / "model") / "model.safetensors")
    weights = mx.load(file)
    weights["lm_head.weight"] *= 16  # text tells little where the logits are nearly flat
    mx.eval(weights)
    mx.save_safetensors(file, weights)
    port, _ = load_model(tmp_path / "model")
    for layer in port.layers:
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    tokens = [(37 * n + 11) % 128 for n in range(8)]
    for _ in range(40):
        tokens.append(port(mx.array([tokens]))[0, -1].argmax().item())
    Path("native").mkdir()
    Path("native/tokens.json").write_text(json.dumps(tokens[:8]))
    Path("native/generated.json").write_text(json.dumps(tokens[8:]))
    ran = cli("check", "native", "--model", "model", "--html", "page.html", "--coordinates", "all.csv", "--markdown")
    page = Path("page.html").read_text()
    assert (ran.status, ran.out[:3]) == (1, "```")
    assert all("swaps the weights" in text and "of the 40 generated tokens" in text for text in (ran.out, page))
    assert "Error by depth" not in page
    assert Path("all.csv").read_text() == "stage,tensor,index,native,oracle\n"
