"""The edits of tools/source-table fit the installed mlx-lm, stay in their copy, and are graded as its help says."""

import ast
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from port.seeded import write_model
from port.source_edits import EDITS, OTHERS
from port.source_trials import INSTALLED, LINE, MODULE, NAMED, PASSED, WRONG, edited_source, grade, meets_goal, plant

BY_NAME = {edit.name: edit for edit in EDITS}
SPLIT = BY_NAME["mamba/b-and-c-exchanged"]
IN_INIT = BY_NAME["falcon_h1/step-clamped-to-initial-range"]
IN_LAYER = BY_NAME["granite/multiplier-on-the-sum"]


def suspect(module, file=None, line=None, code=None, layers=(0,)):
    return SimpleNamespace(module=module, file=file, line=line, code=code, layers=layers)


def marks(edit, *suspects, causes=(("source-change", "fit"),), passed=False):
    causes = [SimpleNamespace(id=name, proof=proof) for name, proof in causes]
    return grade(SimpleNamespace(passed=passed, causes=causes, suspects=suspects), edit)


def test_each_old_text_occurs_once_and_each_copy_is_python():
    for edit in EDITS:
        source = (INSTALLED / edit.file).read_text()
        assert {source.count(old) for old in edit.replacements} == {1}, edit.name
        assert ast.dump(ast.parse(edited_source(edit))) != ast.dump(ast.parse(source)), edit.name
    assert len(BY_NAME) == 40 >= 2 * len(OTHERS)
    assert len({edit.architecture for edit in EDITS}) >= 18


@pytest.mark.parametrize("old", ["no such text", "import"])
def test_an_old_text_that_is_missing_or_repeated_is_refused(old):
    with pytest.raises(LookupError, match=r"times in .*mamba\.py"):
        edited_source(replace(SPLIT, replacements={old: ""}))


def test_an_edit_reaches_the_engine_and_not_the_installed_model(tmp_path):
    model, edit = write_model(tmp_path / "model", "qwen2", 0, "float32"), BY_NAME["qwen2/values-rotated-too"]
    size, noise = plant(edit, model, "float32", list(range(8)), tmp_path / "native", with_cache=False)
    assert size > 0.01 > 1e-5 > noise


def test_a_proof_is_named_in_the_edited_module_and_wrong_elsewhere():
    assert marks(SPLIT, suspect("mixer.conv1d"), suspect("norm")) == {NAMED, MODULE}
    assert marks(SPLIT, suspect("norm"), suspect("mixer")) == marks(SPLIT, suspect(None)) == marks(SPLIT) == {WRONG}
    assert marks(SPLIT, suspect("mixer"), suspect("norm"), causes=[("activation", "fit")] * 2) == {MODULE, WRONG}
    assert marks(SPLIT, suspect("mixer"), causes=[("source-change", "pattern")]) == {MODULE}
    assert WRONG in marks(SPLIT, suspect("mixer"), causes=[("source-change", "fit"), ("unknown", "pattern")])
    assert marks(SPLIT, suspect("norm"), causes=[("non-finite", "exact")]) == set()
    assert marks(SPLIT, passed=True) == {PASSED}


def test_no_place_in_the_layer_is_wrong_for_an_edit_in_its_own_code():
    assert marks(IN_LAYER, suspect(None)) == marks(IN_LAYER, suspect(None, layers=())) == {NAMED, MODULE}
    assert marks(IN_LAYER, suspect("mlp")) == set()
    assert marks(IN_LAYER, suspect("lm_head", layers=())) == {WRONG}


def test_the_right_line_is_any_of_the_statement_or_the_name_of_what_changes():
    lines = [line.strip() for line in (INSTALLED / "mamba.py").read_text().splitlines()]
    first = lines.index("delta, B, C = mx.split(") + 1
    last = lines.index(")", first) + 1
    found = [
        n for n in range(first - 2, last + 3) if LINE in marks(SPLIT, suspect("norm"), suspect("mixer", "mamba.py", n))
    ]
    assert found == list(range(first, last + 1))
    assert LINE not in marks(SPLIT, suspect("mixer", "ssm.py", first))
    assert LINE in marks(SPLIT, suspect("mixer", code="x_proj.weight"))
    assert LINE not in marks(SPLIT, suspect("mixer", "mamba.py", 1, "deltaBC = self.x_proj(x)"))
    assert LINE in marks(IN_INIT, suspect("mamba", "ssm.py", 1, "mx.clip(dt, *time_step_limit)"))
    assert LINE not in marks(IN_INIT, suspect("mamba", code="dt_bias"))


def test_the_goal_needs_both_shares_and_no_false_answer():
    enough = Counter({NAMED: 24, MODULE: 36})
    assert meets_goal(enough, 40)
    assert not any(meets_goal(enough - Counter([mark]), 40) for mark in (NAMED, MODULE))
    assert not any(meets_goal(enough + Counter([mark]), 40) for mark in (WRONG, PASSED))
