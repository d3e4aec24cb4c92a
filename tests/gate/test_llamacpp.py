"""llama.cpp, which shares no kernel with MLX, gated on SmolLM2."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.llamacpp

TOOLS = Path(__file__).parents[2] / "tools"
NOISE = 'tolerance = { noise = true, reason = "other kernels, and a float16 cache" }\n'


def test_a_correct_cache_passes_as_noise_and_a_wrong_rope_base_fails_by_name(project, smollm2):
    subprocess.run([sys.executable, TOOLS / "llamacpp-gguf", smollm2, "model.gguf"], check=True)

    def pin(options, tolerance):
        project.pin(
            f'[reference]\nmodel = "{smollm2}"\nprompt = "Count from one to ten."\ndtype = "float32"\n'
            f'[[gate]]\nname = "llama.cpp"\ntensors = ["layers.*"]\ntimeout = 300\n{tolerance}'
            f"engine = \"python '{TOOLS}/llamacpp-dump' model.gguf {{plan}} {{out}} --threads 1 {options}\"\n"
        )

    pin("", NOISE)
    passed = project.passes()
    assert (passed["verdict"], passed["compared"]) == ("within-tolerance", 60)
    assert any("llama.cpp's keys were read" in note for note in passed["notes"])

    pin("", "")
    project.fails("rounding-noise")
    (native,), (oracle,) = (Path(".cacheoracle").glob(pattern) for pattern in ("runs/*/*/native", "oracles/*"))
    assert project.cli("diff", native, oracle, "--tolerance", "noise").status == 0

    pin("--rope-freq-base 10000", NOISE)
    (cause,) = project.fails("rope-frequency")["causes"]
    assert cause["params"]["base"] == pytest.approx(10000, rel=0.02)
    Path("model.gguf").unlink()
