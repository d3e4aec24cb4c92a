"""ONNX Runtime's own dynamic int8, as an engine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from doc_examples import ROOT

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.torch
FORMATS = "--weight-format", "int8:tensor", "--activation-format", "uint8:tensor", "--tolerance", "noise", "--json"


def test_it_passes_within_a_bound_under_its_own_error_and_a_wrong_base_is_named(cli, saved):
    subprocess.run([sys.executable, ROOT / "tools/onnxruntime-dump", saved("llama"), "native"], check=True)
    ran = cli("check", "native", "--model", saved("llama"), *FORMATS)
    assert (ran.status, ran.json["coverage"]["bound"] < ran.json["causes"][0]["residual"]) == (0, True)

    config = Path(shutil.copytree(saved("llama"), "other"), "config.json")
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"rope_theta": 3 * settings["rope_theta"]}))
    ran = cli("check", "native", "--model", "other", *FORMATS)
    assert (ran.status, [cause["id"] for cause in ran.json["causes"]]) == (1, ["rope-frequency"])
