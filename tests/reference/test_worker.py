"""Changed code runs in a second process, where a crash or an endless loop costs one run."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from tiny_models import tiny_model

from cacheoracle.pin.plan import Plan
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.editing import source_survey, worker
from cacheoracle.reference.editing.editor import CannotRun, Editor, adapter_for
from cacheoracle.reference.editing.overrides import Override, SourceEdit
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.session import Reference

TOKENS, LOGITS = (5, 6, 7), (0, "logits")


@pytest.fixture
def editor(tmp_path):
    model = tiny_model(tmp_path / "model")
    return Editor(adapter_for(Reference(Settings(str(model), tokens=TOKENS))), Plan(TOKENS, (3,)))


def returning(editor, text):
    """Return a run in which the MLP's activation returns this expression."""
    [(key, sites)] = [each for each in source_survey.callers(editor, Run()).items() if each[0].name == "swiglu"]
    source = editor.adapter.source
    span = source.file(key.file).span(source.definition(key).body[-1].value)
    return Run(overrides=[Override(sites, SourceEdit(key, ((span, text),)))])


def test_a_change_holds_only_in_its_layers_and_leaves_nothing_behind(editor):
    plain, run = editor.run(Run()).arrays, returning(editor, "x")
    [everywhere] = run.overrides
    late = editor.run(Run(overrides=[replace(everywhere, sites=everywhere.sites[1:])])).arrays
    assert np.array_equal(late[0, "layers.1.keys"], plain[0, "layers.1.keys"])
    assert not np.allclose(late[LOGITS], plain[LOGITS])
    assert np.array_equal(editor.run(Run()).arrays[LOGITS], plain[LOGITS])


@pytest.mark.slow
@pytest.mark.parametrize("code", ["__import__('os').abort()", "all(iter(lambda: 1, 0))"], ids=["crash", "endless"])
def test_a_run_that_dies_or_never_ends_costs_only_itself(editor, monkeypatch, code):
    monkeypatch.setattr(worker, "_LEAST_SECONDS", 2.0)
    base, sound = Run(), returning(editor, "x")
    with closing(worker.Worker(editor)) as second:
        with pytest.raises(CannotRun, match="died, or did not end"):
            second.run(base, returning(editor, code), [LOGITS])
        monkeypatch.undo()
        assert np.allclose(second.run(base, sound, [LOGITS])[1][LOGITS], editor.run(sound).arrays[LOGITS], atol=1e-5)


def test_a_model_that_does_not_fit_twice_starts_no_process(editor, monkeypatch):
    monkeypatch.setattr(worker, "has_room_for", lambda size: False)
    second = worker.Worker(editor)
    assert not second.can_run()
    assert "more memory" in second.failure
