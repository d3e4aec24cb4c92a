"""What release 0.1.0 offered works on, and what it wrote opens whole."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import scenario

from cacheoracle import diff, load

INTERFACE = json.loads((scenario.HERE / "interface.json").read_text())
SLOW = ("primitive", "demo")


@pytest.fixture(autouse=True)
def project(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    scenario.enter_copy(tmp_path)


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_flag_is_still_there(command):
    assert set(INTERFACE["flags"][command].split()) - scenario.flags(command) == set()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if n in SLOW else []) for n in scenario.CALLS]
)
def test_a_command_gives_its_status_and_every_json_key(name):
    status, document = scenario.call(scenario.CALLS[name])
    assert status == INTERFACE["calls"][name]["status"], document
    assert set(INTERFACE["calls"][name]["keys"].split()) - scenario.key_paths(document) == set()


def test_the_script_runs():
    runpy.run_path(str(scenario.HERE / "script.py"), run_name="__main__")


def test_its_runtimes_run(cli):
    shutil.copy(scenario.HERE / "script.py", "released_script.py")
    logits = {}
    for factory in ("Doubled", "Engine"):
        options = "--no-pin", "--model", "model", "--tokens", "1,2", "--runtime", f"released_script.py:{factory}"
        assert cli("prefill", *options, "--dump", factory).status == 0
        logits[factory] = load(factory).tensor("logits").values()
    assert logits["Engine"].any() and np.array_equal(logits["Doubled"], 2 * logits["Engine"])


def test_an_old_plan_leads_to_the_old_dump(cli):
    assert cli("run", "--plan", "run/plan.json", "--dump", "new").status == 0
    assert json.loads(Path("new/plan.json").read_text()) == json.loads(Path("run/plan.json").read_text())
    # Another processor may round otherwise, and so choose another token.
    assert diff("new", "run", atol=0.1, rtol=0.1, ignore="*next_tokens", complete=True).passed


@pytest.mark.parametrize("dump", ["run", "other", "quantized", "steps/native/step-0"])
def test_an_old_dump_keeps_all_that_its_manifest_says(dump):
    from cacheoracle import save

    save(load(dump), "again")
    old, new = (json.loads(Path(each, "manifest.json").read_text()) for each in (dump, "again"))
    assert new["stages"] == old["stages"]


def test_an_engine_gets_the_same_batches():
    def read():
        text = Path("batches.json").read_text()
        return json.loads(text, object_hook=lambda each: each | {"out": Path(each.get("out", "")).parts[-2:]})

    released = read()
    Path("batches.json").unlink()
    scenario.call(scenario.COPY_BATCHES)
    assert read() == released
