"""Commands that release 0.1.0 offered, run in a copy of `samples/`, which that release wrote.

To record a release, run this file with that release's source on PYTHONPATH. It writes `samples/` and `interface.json`.
"""

import io
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from cacheoracle.cli import COMMANDS, cli, execute

HERE = Path(__file__).resolve().parent
MODEL = {"model_type": "gemma3_text", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "head_dim": 32}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": 3}
MODEL |= {"sliding_window_pattern": 2, "rope_theta": 10000.0, "rope_local_base_freq": 10000.0}
GATES = """
[[gate]]
name = "tests"
command = "true"
[[gate]]
name = "parity"
engine = "cp first/cold-prefill.safetensors {out}"
oracle = "committed.json"
"""
COPY_BATCHES = "invariance --engine 'cp {batches} batches.json'"
CALLS = {
    "init": "init --force",
    "prefill": "prefill --policy deep --layer 0 --dump new --export f32",
    "run": "run --plan run --until warm --dump new",
    "diff-identical": "diff run run/manifest.json --complete",
    "diff-different": "diff first/cold-prefill.safetensors other --markdown",
    "diff-tolerated": "diff steps/native/step-0 steps/oracle/step-0 --atol 1",
    "diff-error": "diff absent run",
    "probe": "probe other --policy deep --dump new",
    "inspect": "inspect run",
    "inspect-quantized": "inspect quantized",
    "verify-dump": "verify run",
    "verify-receipts": "verify receipts",
    "invariance": "invariance decode causal --atol 1",
    "trace": "trace --dump new",
    "trace-origin": "trace --origin layers.0.keys --index 0,0,0,1",
    "sweep": "sweep steps/native steps/oracle --envelope envelope.json",
    "gate": "gate",
    "gate-list": "gate --list",
    "doctor": "doctor",
    "primitive": "primitive abs",
    "demo": "demo",
}


def call(line):
    with redirect_stdout(io.StringIO()) as out:
        status = execute([*shlex.split(line), "--json"])
    return status, json.loads(out.getvalue())


def key_paths(value, path=""):
    """Every key, with the keys above it. Lists add no level."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}
    return {found for item in value for found in key_paths(item, path)} if isinstance(value, list) else set()


def flags(command):
    """Each flag, and each value of a flag that has choices."""
    options = [each for each in cli.get_command(None, command).params if each.opts[0].startswith("-")]
    names = {name for option in options for name in (*option.opts, *option.secondary_opts)}
    return names | {f"{each.opts[0]}={choice}" for each in options for choice in getattr(each.type, "choices", ())}


def enter_copy(folder):
    """The pin loses the lines that hold it to the machine that wrote it."""
    shutil.copytree(HERE / "samples", folder, dirs_exist_ok=True)
    os.chdir(folder)
    lines = Path("pin.toml").read_text().splitlines(keepends=True)
    Path("cacheoracle.toml").write_text("".join(line for line in lines if not line.startswith(("chip", "mlx"))))


def write_samples():
    import mlx.core as mx
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm.models import gemma3_text

    from cacheoracle import Recorder

    mx.random.seed(0)
    model = gemma3_text.Model(gemma3_text.ModelArgs.from_dict(MODEL))
    model.set_dtype(mx.bfloat16)
    Path("model").mkdir()
    mx.save_safetensors("model/model.safetensors", dict(tree_flatten(model.parameters())))
    Path("model/config.json").write_text(json.dumps(MODEL))
    for side, error in (("native", 1e-7), ("oracle", 0)):
        for step in range(2):
            recorder = Recorder(run=side, step=step)
            recorder.forward("norm", np.arange(1, 5, dtype=np.float32) * np.float32(step + 1 + error))
            recorder.write(f"steps/{side}/step-{step}")
    call("init model --tokens 1,5,9,3,7 --policy deep --device cpu")
    with Path("cacheoracle.toml").open("a") as pin:
        pin.write(GATES)
    for line in (
        "run --until warm --drafts 2 --decode 1 --turn-tokens 2,4 --dump run",
        "prefill --dump first",
        "prefill --tokens 1,5,9,4,7 --dump other",
        "sweep steps/native steps/oracle --write-envelope envelope.json",
        "gate --record",
    ):
        assert call(line)[0] != 2, line
    call(f"gate --correct {next(Path('receipts').glob('*.json'))} --note 'A note.'")
    call(COPY_BATCHES)
    Path("cacheoracle.toml").rename("pin.toml")
    shutil.copytree("model", "unwindowed")
    Path("unwindowed/config.json").write_text(json.dumps(MODEL | {"sliding_window_pattern": 1}))
    assert call("prefill --model unwindowed --tokens 1,2 --kv-bits 8 --kv-group-size 32 --dump quantized")[0] == 0
    for folder in (".cacheoracle", "unwindowed"):
        shutil.rmtree(folder)
    for path in [Path("batches.json"), *Path().glob("*/manifest.json")]:
        path.write_text(re.sub(rf"{re.escape(tempfile.gettempdir())}/[^/]+", "/project", path.read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_samples()
        shutil.copytree(scratch, HERE / "samples")
    calls = {}
    for name, line in CALLS.items():
        with tempfile.TemporaryDirectory() as scratch:
            enter_copy(scratch)
            status, document = call(line)
        calls[name] = {"status": status, "keys": " ".join(sorted(key_paths(document)))}
        print(name, status, file=sys.stderr)
    interface = {"flags": {command: " ".join(sorted(flags(command))) for command in COMMANDS}, "calls": calls}
    (HERE / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
