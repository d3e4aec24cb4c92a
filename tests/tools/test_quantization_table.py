"""The table of ggml's own quantizers in docs/weights.md can be made again."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "quantization-table"


@pytest.mark.llamacpp
def test_honest_tensors_pass_and_damaged_ones_do_not():
    command = [sys.executable, TOOL, "--matrices", "1", "--types", "Q4_K", "IQ2_XS"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Five matrices; Q4_K with and without an importance matrix, and IQ2_XS only with one.
    assert "| as quantized | 15 | 15 | 0 | 0 |" in table
    assert "| with one block of zeros | 15 | 0 | 15 | 0 |" in table
