"""What a GPU does otherwise than the CPU. No GPU runs here: `emulated_gpu/` gives the CPU its habits."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from tiny_models import tiny_model

from cacheoracle.pin.environment import apply_switches

EMULATION = str(Path(__file__).with_name("emulated_gpu"))
needs_emulation = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the emulation is for x86-64 Linux"
)


def on_emulated_gpu(script):
    """Run a script in which `cli` gives a command's status and JSON. Return what it prints."""
    prelude = (
        "import contextlib, io, json\nfrom cacheoracle.cli import execute\n"
        "def cli(line):\n"
        "    with contextlib.redirect_stdout(io.StringIO()) as out: status = execute([*line.split(), '--json'])\n"
        "    return status, json.loads(out.getvalue())\n"
    )
    paths = {"PYTHONPATH": [EMULATION, *sys.path], "PATH": [EMULATION, os.environ["PATH"]]}
    variables = os.environ | {name: os.pathsep.join(path) for name, path in paths.items()}
    ran = subprocess.run([sys.executable, "-c", prelude + script], env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


@needs_emulation
def test_doctor_finds_the_habits_of_a_gpu():
    found = on_emulated_gpu("print(json.dumps([cli(f'doctor --device {name}') for name in ('gpu', 'cpu')]))")
    (status, gpu), (_, cpu) = found
    assert (status, gpu["device"], gpu["chip"]) == (0, "cuda", "Emulated GPU")
    assert gpu["habits"] == {"flushes_subnormals": True, "depends_on_rows": True, "uses_tf32": False}
    assert not any(cpu["habits"].values())


@needs_emulation
def test_a_subnormal_that_is_read_as_zero_is_no_overflow():
    script = """
from cacheoracle.experiments.primitive.audit import Named, audit_operation
names = "divide", "log10", "rsqrt", "reciprocal", "remainder"
audits = [audit_operation(Named(name, (), device="cuda"), fresh_processes=False) for name in names]
print(json.dumps([[[each.id for each in found] for found in (audit.failures, audit.notes)] for audit in audits]))
"""
    for failures, notes in on_emulated_gpu(script):
        assert not failures and "flushed-input" in notes


@needs_emulation
def test_float64_is_kept_off_the_gpu(cli):
    script = """
import mlx.core as mx, numpy as np
from cacheoracle import Recorder
from cacheoracle.reference.mlx.arrays import to_bits
np.save("layers.0.keys.npy", np.full((1, 1, 2, 2), 0.1))
array, recorder = mx.array(np.array([0.1]), mx.float64), Recorder()
recorder.record("x", array)
bits = recorder.dump().tensor("x").bits(), to_bits(array)[0]
print(json.dumps([cli("probe layers.0.keys.npy --device cuda")[0], *(each.item() for each in bits)]))
"""
    assert on_emulated_gpu(script) == [0, 0x3FB999999999999A, 0x3FB999999999999A]


@needs_emulation
def test_on_a_gpu_a_sound_model_differs_by_rounding_alone(cli):
    tiny_model("model")
    line = "invariance pack chunk decode causal --model model --tokens 3,4,5,6,7,8,9,10,11,12 --device cuda"
    (status, plain), (tolerant, _) = on_emulated_gpu(
        f"print(json.dumps([cli('{line}'), cli('{line} --tolerance noise')]))"
    )
    assert (status, plain["rounding_only"], tolerant) == (1, True, 0)
    assert plain["summary"] == "pack, chunk, decode differ by rounding alone; 1 of 4 experiments passed"


def test_pack_runs_on_the_cpu_of_a_mac(cli, monkeypatch):
    """It matters under mlx-lm 0.31, whose batch generator asks the CPU for Metal's memory limit."""
    tiny_model("model")
    arguments = "invariance", "pack", "--model", "model", "--tokens", "3,4,5", "--device", "cpu"
    assert cli(*arguments).status == 0
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    assert cli(*arguments).status == 0


@pytest.mark.parametrize(
    ("options", "switch", "seen", "recorded"),
    [
        (["--dtype", "float32"], None, "0", False),
        (["--dtype", "float32", "--tf32"], None, "1", True),
        (["--dtype", "float32"], "1", "1", True),
        (["--dtype", "bfloat16"], None, None, None),
        ([], None, "0", False),
    ],
)
def test_tf32_is_off_for_a_float32_reference_unless_asked(cli, monkeypatch, options, switch, seen, recorded):
    from cacheoracle.reference.runtimes.mlx_lm import MlxLm

    apply_switches({})
    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    if switch:
        monkeypatch.setenv("MLX_ENABLE_TF32", switch)
    during, forward = [], MlxLm.forward
    monkeypatch.setattr(MlxLm, "forward", lambda *given: during.append(os.getenv("MLX_ENABLE_TF32")) or forward(*given))
    ran = cli("prefill", "--model", tiny_model("model", dtype="float32"), "--tokens", "1,2", *options, "--json")
    assert (during, ran.json["provenance"].get("tf32")) == ([seen], recorded)
    assert not hasattr(mx, "config") or mx.config.get("MLX_ENABLE_TF32", 1) == (recorded is not False)
    apply_switches({})


@needs_emulation
def test_gpu_is_the_one_that_is_there_and_its_name_is_pinned(cli):
    tiny_model("model")
    script = """
pinned = cli("init model --tokens 1,2 --device gpu")[1]
with contextlib.redirect_stdout(io.StringIO()) as out: execute(["prefill"])
print(json.dumps([pinned["reference"]["device"], pinned["pinned"]["chip"], " ".join(out.getvalue().split())]))
"""
    device, chip, report = on_emulated_gpu(script)
    assert (device, chip) == ("cuda", "Emulated GPU") and "on CUDA (Emulated GPU)" in report


def test_a_gpu_that_is_not_there_is_named(cli, monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    assert "cuda was asked for, but MLX finds none" in cli("prefill", "--device", "cuda").err
    monkeypatch.setenv("CACHEORACLE_DEVICE", "tpu")
    assert "CACHEORACLE_DEVICE is 'tpu'" in cli("prefill").err
