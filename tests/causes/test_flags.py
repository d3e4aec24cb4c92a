"""A flag that a cause offers must make the difference go away."""

import shlex

import numpy as np
import pytest
from causes_cases import cache
from safetensors.numpy import save_file

PAIRED = np.r_[np.arange(16).reshape(2, 8).T.ravel(), 16:32]
FAULTS = {
    "axis-order": lambda c: {name: x.transpose(0, 2, 1, 3).reshape(x.shape) for name, x in c.items()},
    "rope-layout": lambda c: {name: x[..., PAIRED] if name.endswith("keys") else x for name, x in c.items()},
    "layer-order": lambda c: {name: c[f"layers.{(int(name[7]) + 1) % 3}{name[8:]}"] for name in c},
    "unwritten-rows": lambda c: {name: x[:, :, :20] for name, x in c.items()},
    "stale-rows": lambda c: {name: np.concatenate([x, x[:, :, :3]], 2) for name, x in c.items()},
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_flag_declares_the_difference(cli, name):
    oracle = cache(dtype=np.float32)
    save_file(oracle, "oracle.safetensors")
    save_file({key: np.ascontiguousarray(x) for key, x in FAULTS[name](oracle).items()}, "native.safetensors")
    command = "diff", "native.safetensors", "oracle.safetensors", "--json"
    (cause,) = cli(*command).json["causes"]
    assert cause["id"] == name
    assert cli(*command, *shlex.split(cause["flag"])).json["verdict"] == "identical"
