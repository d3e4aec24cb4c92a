"""The NumPy port follows a plan as the reference does, and each fault of a stage starts in that stage."""

import random

import numpy as np
import pytest
from port.engine import Style
from port.model import Model
from port.stage_faults import STAGE_FAULTS
from port.stages import STAGES, StagedEngine, draw_plan, dump_plan
from port_dumps import LAYERS, NOISE, small_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"rollback": "replay", "prefill_steps": [16, 7, 1], "turn_steps": [5, 3]}),
        ("gemma3_text", {}),
        ("gemma3_text", {"accepted": 0, "prefill_steps": [16, 8]}),
        ("gemma3_text", {"accepted": 5}),
        ("gemma3_text", {"tokens": [5, 6, 7, 8], "rollback": "trim"}),
    ],
)
def test_the_correct_port_agrees_with_the_reference_in_every_stage(cli, tmp_path, kind, changes):
    model = small_model(kind)
    native = dump_plan(tmp_path / "native", model, draw_plan(random.Random(0), Model(model).arch) | changes)
    assert cli("run", "--model", model, "--dtype", "float32", "--plan", native / "plan.json", "--dump").status == 0
    ran = cli("diff", native, "oracle", *NOISE, "--json")
    assert (ran.status, ran.json.get("compared")) == (0, len(STAGES) * (2 * LAYERS + 3)), ran.out


@pytest.mark.parametrize("name", STAGE_FAULTS)
def test_a_fault_first_shows_in_its_stage(tmp_path, name):
    model, fault = Model(small_model(folder=tmp_path)), STAGE_FAULTS[name]
    plan = draw_plan(random.Random(0), model.arch)
    right, wrong = (StagedEngine(model, Style(), plants).follow(plan) for plants in ((), (fault.plant,)))
    changed = [
        stage for stage in STAGES if any(not np.array_equal(x, wrong[stage][n]) for n, x in right[stage].items())
    ]
    assert changed[0] == fault.stage
