"""The screening by backward passes, against a replay of each mistake."""

import numpy as np
import pytest
from port.engine import Engine, Style
from port.model import DTYPES, Model
from port.seeded import write_model
from safetensors.numpy import save_file

import cacheoracle
from cacheoracle.diagnose import gradients
from cacheoracle.diagnose.search import Search


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["mlx-lm", pytest.param("transformers", marks=pytest.mark.torch)])
@pytest.mark.parametrize("most_bytes", [1 << 29, 1])
def test_a_faint_mistakes_estimate_is_that_of_its_replay(tmp_path, monkeypatch, runtime, most_bytes):
    model, tokens, searches = write_model(tmp_path / "model", "llama", 0), list(range(5, 45)), []
    logits = Engine(Model(model), Style("bfloat16")).run(tokens)
    save_file({"logits": np.ascontiguousarray(logits[None], DTYPES["bfloat16"])}, tmp_path / "dump.safetensors")
    monkeypatch.setattr(Search, "run", lambda search: searches.append(search))
    cacheoracle.check(tmp_path / "dump.safetensors", model=model, tokens=tokens, runtime=runtime, tolerance="noise")
    fit = searches[0].fit
    faint = [
        each for each in searches[0].catalogue(fit)[0] if each.id in ("scale-factor", "score-scale") and each.parameter
    ]
    monkeypatch.setattr(gradients, "_RANDOM_ERRORS", 40)
    monkeypatch.setattr(gradients, "_GRADIENT_BYTES", most_bytes)  # with no room, it takes a few sites at a time

    replays = {(each, layer): fit.trial(each.in_layers([layer])) for each in faint for layer in each.layers}
    (template, layer), planted = list(replays.items())[-1]
    fit.errors = {each: 2 * error - planted.errors[each] for each, error in fit.errors.items()}
    screened = fit.screen(faint)
    best = max(replays, key=lambda key: screened[key].estimate.from_absent)
    assert best[1] == layer
    assert screened[template, layer].estimate.value == pytest.approx(1, rel=0.5)
    assert screened[template, layer].evidence > 10 * screened[template, 0].evidence
