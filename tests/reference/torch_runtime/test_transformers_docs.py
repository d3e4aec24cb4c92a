"""The examples and the command of docs/transformers.md."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch
ROOT = Path(__file__).parents[3]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.weights
@pytest.mark.parametrize("model", [SMOLLM2, "distilbert/distilgpt2"])
def test_the_examples_pass(cli, model):
    page = (ROOT / "docs/transformers.md").read_text().replace(SMOLLM2, model)
    (script,) = re.findall(r"(?s)```python\n(.*?)```", page)
    exec(script, {})
    commands = [line.split()[1:] for line in page.splitlines() if line.startswith("cacheoracle ")]
    assert len(commands) == 3
    for arguments in [*commands, [*commands[0], "--runtime", "transformers"]]:
        ran = cli(*arguments)
        assert ran.status == 0, ran.out + ran.err


def test_the_parity_tool_fails_unless_each_disagreement_is_explained(monkeypatch, capsys):
    tool = runpy.run_path(str(ROOT / "tools/transformers-parity"))
    monkeypatch.setattr(sys, "argv", ["transformers-parity", "qwen3", "mistral"])
    assert tool["main"]() == 0
    assert "With the classic keys: agrees 1; differs 1" in capsys.readouterr().out
    tool["KNOWN"]["mistral"] = "a wrong reason", {"rms_norm_eps": 1e-6}
    assert tool["main"]() == 1
