import json
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache

import cacheoracle
from cacheoracle import CacheOracleError, diff, load, render, save, snapshot

KEYS = np.array([1.5, -0.0, 3, 4, 5, 6, 7, 8], np.float32).reshape(1, 1, 2, 4)


@pytest.fixture
def cache():
    entry = KVCache()
    entry.update_and_fetch(mx.array(KEYS), mx.array(KEYS + 10))
    return [entry]


def test_the_public_names():
    functions, classes = "check diff load render save snapshot weights", "CacheOracleError Dump Recorder Result Tensor"
    assert sorted(cacheoracle.__all__) == sorted([*functions.split(), *classes.split(), "__version__"])
    assert all(getattr(cacheoracle, name) for name in cacheoracle.__all__)


def test_a_snapshot_has_the_live_rows_and_a_deep_one_its_witness(cache):
    assert snapshot(cache).tensor("layers.0.keys").values().tobytes() == KEYS.tobytes()
    result = diff(snapshot(cache), snapshot(cache, "deep"))
    assert (result.verdict, result.exit_status, bool(result)) == ("measurement", 3, False)
    assert diff(snapshot(cache), snapshot(cache, ["deep", "attention=lazy"]))


def test_a_lazy_snapshot_outlives_later_writes(cache):
    before, lazy = snapshot(cache), snapshot(cache, "lazy")
    cache[0].trim(1)
    mx.eval(cache[0].update_and_fetch(mx.ones((1, 1, 2, 4)), mx.ones((1, 1, 2, 4))))
    assert diff(lazy, before, complete=True).verdict == "identical"
    assert diff(snapshot(cache), lazy).verdict == "different"


def test_the_api_gives_what_the_command_gives(cli, cache, tmp_path):
    save(snapshot(cache), "oracle")
    (KEYS + np.float32(0.25)).tofile("key0.f32")
    assert load("key0.f32", shape=KEYS.shape).tensors[0].shape == KEYS.shape
    result = diff("key0.f32", "oracle", atol=0.5)
    assert result.verdict == "within-tolerance"
    assert json.loads(render(result, "json")) == cli("diff", "key0.f32", "oracle", "--atol", 0.5, "--json").json
    assert render(result) + "\n" == cli("diff", "key0.f32", "oracle", "--atol", 0.5).out
    assert diff(load("key0.f32"), load(tmp_path / "oracle"), positions=(0, 1)).differing == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: diff("absent", snapshot(cache)), "absent does not exist"),
        (lambda cache: diff(snapshot(cache), snapshot(cache), shap="1"), "Did you mean shape"),
        (lambda cache: load("x", axes="position,dim"), "Pass it to diff"),
        (lambda cache: snapshot(cache, "shallow"), "not a policy"),
        (lambda cache: diff(snapshot([KVCache()]), snapshot([KVCache()])), "nothing to judge"),
    ],
)
def test_misuse_is_a_clear_error(cache, call, message):
    with pytest.raises(CacheOracleError, match=message):
        call(cache)


def test_the_api_and_the_help_import_no_mlx():
    script = "import sys, cacheoracle.api, cacheoracle.cli as cli\n"
    script += "for name in cli.COMMANDS: assert cli.execute([name, '--help']) == 0\nsys.exit('mlx' in sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
