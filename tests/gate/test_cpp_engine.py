"""The C++ engine, built against the wheel's libmlx and gated on real weights."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.native, pytest.mark.weights]

CAUSES = {
    "rope-base": ("rope-frequency", {"base": 10000}),
    "rope-scale": ("rope-frequency", {"scale": 0.5}),
    "rope-pairing": ("rope-pairing", {}),
    "rope-offset": ("rope-offset", {"offset": 1}),
    "rope-missing": ("rope-missing", {}),
    "chunk-reset": ("rope-offset", {"offset": -20, "position": 20}),
    "causal-leak": ("causal-leak", {}),
    "double-bos": ("token-mismatch", {}),
    "kv-swap": ("kv-swap", {}),
    "stride-ignored": ("stride-ignored", {}),
    "wrong-offset": ("metadata", {}),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("engine") / "llama-prefill",
        Path(__file__).parents[2] / "tools/llama_prefill",
    )
    subprocess.run(["make", "-C", source, f"PYTHON={sys.executable}", f"OUT={path}", "CXXFLAGS=-Werror"], check=True)
    return path


def test_the_engine_matches_in_every_bit_and_each_defect_is_named(project, engine, smollm2):
    def gate(name, option="", step=1000):
        command = f"{engine} {{model}} {{plan}} {{out}} {option}"
        return f'[[gate]]\nname = "{name}"\nengine = "{command}"\nstate = ["*"]\nreference.prefill_step = {step}\n'

    reference = f'[reference]\nmodel = "{smollm2}"\nprompt = "Count from one to ten."\n'
    project.pin(reference + gate("whole") + gate("in steps", step=20))
    project.passes()
    assert [(each["verdict"], each["compared"]) for each in project.receipt["gates"]] == [("identical", 62)] * 2

    usage = subprocess.run([engine], capture_output=True, text=True).stderr
    assert {line.split(":")[0].strip() for line in usage.splitlines() if line.startswith("  ")} == CAUSES.keys()
    steps = {"chunk-reset": 20}
    project.pin(reference + "".join(gate(name, f"--defect {name}", steps.get(name, 1000)) for name in CAUSES))
    project.fails()
    found = {each["name"]: each for each in project.receipt["gates"]}
    assert {name: (each["passed"], [cause["id"] for cause in each["causes"]]) for name, each in found.items()} == {
        name: (False, [cause]) for name, (cause, _) in CAUSES.items()
    }
    for name, (cause, params) in CAUSES.items():
        assert cause in found[name]["summary"]
        assert {key: found[name]["causes"][0]["params"][key] for key in params} == pytest.approx(params, rel=0.02)
