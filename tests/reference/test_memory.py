import json
import re
import resource
import subprocess
import sys

import mlx.core as mx
import pytest
from tiny_models import tiny_model

from cacheoracle.pin.settings import Settings
from cacheoracle.reference import memory
from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.session import Reference


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce a cap on the address space")
@pytest.mark.cpu
def test_a_prompt_too_long_for_a_memory_cap_is_refused_before_it_crashes(tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps([1] * 131_072))
    command = [sys.executable, "-m", "cacheoracle", "prefill", "--model", tiny_model(tmp_path / "model")]
    ran = subprocess.run(
        [*command, "--tokens", "ids.json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30)),
    )
    assert ran.returncode == 2 and "131,072 tokens" in ran.stderr and "--prefill-step" in ran.stderr


@pytest.mark.parametrize("command", [["prefill"], ["run", "--until", "verify"], ["trace"], ["invariance", "decode"]])
def test_the_step_that_a_refusal_names_then_runs(cli, monkeypatch, command):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100_000)
    monkeypatch.setattr(memory, "SMALL_BYTES", 0)
    run = *command, "--model", tiny_model("model"), "--device", "cpu", "--tokens", ",".join(["1"] * 120)
    refused = cli(*run)
    step = re.search(r"--prefill-step\s+(\d+)", refused.out + refused.err)
    assert refused.status != 0 and step
    assert cli(*run, "--prefill-step", step[1]).status == 0


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("qwen3", "float32"), ("deepseek_v3", "float32")])
def test_the_estimate_is_just_under_the_peak_that_mlx_reports(tmp_path, family, dtype):
    reference = Reference(Settings(model=str(tiny_model(tmp_path, family, dtype=dtype)), device="cpu"))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    CacheRun(reference).prefill([1] * 768)
    assert 0.65 < reference.memory.needed(768, 768) / (mx.get_peak_memory() - before) <= 1


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert memory.available_bytes() <= 1000
