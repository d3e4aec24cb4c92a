"""`check` judges every stage of a dump that has its plan, and says in which stage a fault starts."""

import random
import shlex
import sys
from pathlib import Path

import port
import pytest
from port.model import Model
from port.stage_faults import STAGE_FAULTS
from port.stages import STAGES, draw_plan, dump_plan
from port_dumps import TOKENS, check, gate, proven, report, small_model
from safetensors.numpy import load_file, save_file

slow = pytest.mark.slow


def staged(model, fault=None, dtype="float32", folder="native", **changes):
    plan = draw_plan(random.Random(0), Model(model).arch) | changes
    return dump_plan(Path(folder), model, plan, dtype, [STAGE_FAULTS[fault].plant] if fault else [])


@pytest.mark.parametrize(
    ("kind", "dtype", "changes"),
    [
        ("llama", "float32", {}),
        pytest.param("llama", "bfloat16", {}, marks=slow),
        pytest.param("llama", "float16", {"rollback": "replay", "prefill_steps": [16, 7, 1]}, marks=slow),
        pytest.param("gemma3_text", "float32", {}, marks=slow),
        pytest.param("gemma3_text", "bfloat16", {"turn_steps": [5, 3]}, marks=slow),
    ],
)
def test_the_correct_port_passes_all_five_stages(cli, kind, dtype, changes):
    model = small_model(kind)
    ran = check(cli, staged(model, dtype=dtype, **changes), model)
    assert ran.status == 0, ran.out
    assert {tensor["stage"] for tensor in ran.json["tensors"]} == set(STAGES)
    assert ran.json["coverage"]["stages"] == list(STAGES)


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name, fault in STAGE_FAULTS.items() if fault.cause])
def test_a_mistake_of_some_forwards_is_named_in_its_stage(cli, name, dtype):
    model, fault = small_model(), STAGE_FAULTS[name]
    ran = check(cli, staged(model, name, dtype), model)
    assert ran.status == 1
    assert [(cause["id"], cause["stage"]) for cause in proven(ran)] == [(fault.cause, fault.stage)]
    stated = proven(ran)[0]["params"]
    assert {key: stated.get(key) for key in fault.plant.params} == pytest.approx(fault.plant.params, rel=0.02)


@slow
@pytest.mark.parametrize("name", [name for name, fault in STAGE_FAULTS.items() if not fault.cause])
def test_a_fault_that_the_catalogue_lacks_is_located_in_its_stage(cli, name):
    model, fault = small_model(), STAGE_FAULTS[name]
    ran = check(cli, staged(model, name, "bfloat16"), model)
    assert ran.status == 1
    assert ran.json["causes"][0]["stage"] == fault.stage
    assert {cause["id"] for cause in proven(ran)} <= set(fault.also_true)


@slow
def test_a_mistake_in_decode_is_named_behind_a_sliding_window(cli):
    model = small_model("gemma3_text")
    ran = check(cli, staged(model, "decode-scores-scaled"), model)
    assert ran.status == 1
    assert [(cause["id"], cause["stage"]) for cause in proven(ran)] == [("score-scale", "cold")]


@pytest.mark.parametrize("fault", [None, "restore-loses-channels"])
def test_later_stages_without_their_plan_are_refused(cli, fault):
    model = small_model()
    native = staged(model, fault)
    (native / "plan.json").unlink()
    for file in native.glob("*.safetensors"):
        save_file({name: x for name, x in load_file(file).items() if name.startswith("layers")}, file)
    status, text = report(cli, native, model)
    assert status == 2
    assert "plan.json" in text


@slow
@pytest.mark.parametrize("name", [None, "decode-scores-scaled", "rollback-tears-a-row", "reopen-rope-offset"])
def test_a_gate_checks_the_stages_of_the_plan_that_it_gives_the_engine(cli, name):
    tools, python = (shlex.quote(str(path)) for path in (Path(port.__file__).parents[1], sys.executable))
    engine = f"PYTHONPATH={tools} {python} -m port.stages {{model}} {{plan}} {{out}}"
    status, entry = gate(cli, small_model(), f"{engine} --fault {name}" if name else engine, f"stages = {list(STAGES)}")
    assert status == (1 if name else 0), entry["summary"]
    if name:
        fault, first = STAGE_FAULTS[name], entry["causes"][0]
        assert first["stage"] == fault.stage
        assert first["id"] == fault.cause if fault.cause else first["proof"] == "pattern"


@slow
@pytest.mark.parametrize(("name", "causes"), [(None, []), ("rollback-keeps-position", ["rope-offset"])])
def test_a_gate_checks_a_plan_that_the_user_wrote(cli, name, causes):
    model = small_model()
    staged(model, name, folder="made", tokens=TOKENS)
    status, entry = gate(cli, model, "cp made/* {out}", f'stages = {list(STAGES)}\nplan = "made/plan.json"')
    assert status == len(causes), entry["summary"]
    assert [cause["id"] for cause in entry["causes"] if cause["id"] != "rounding-noise"] == causes
