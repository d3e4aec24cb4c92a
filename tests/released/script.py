"""A user's script that was written for release 0.1.0. It uses all of that release's documented Python API."""

import json

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache

import cacheoracle
from cacheoracle import CacheOracleError, Dump, Recorder, Result, Tensor, diff, load, render, save, snapshot
from cacheoracle.reference.runtimes.mlx_lm import MlxLm
from cacheoracle.testing import assert_bits_equal


class Doubled(MlxLm):
    """This runtime changes one step of mlx-lm's, and uses what it inherits."""

    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        assert self.config["vocab_size"] == 16 and len(self.model.layers) == len(self.make_cache())

    def forward(self, ids, cache):
        logits, hidden = super().forward(ids, cache)
        return logits * 2, hidden


class Engine:
    """This runtime has only the required methods."""

    def __init__(self, folder, settings):
        self.inner = MlxLm(folder, settings)

    def make_cache(self):
        return self.inner.make_cache()

    def forward(self, ids, cache):
        return self.inner.model(ids, cache=cache)


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return str(error)
    raise SystemExit(f"{function.__name__} did not raise")


def snapshots_and_results():
    cache, keys = [KVCache()], mx.array([1.0, -0.0, 2.0, 3.0], mx.bfloat16).reshape(1, 1, 2, 2)
    cache[0].update_and_fetch(keys, keys + 1)
    saved = save(snapshot(cache, ["deep", "mtp=raw"], stage="cold"), "cloned")
    result = diff(snapshot(cache, policy="lazy", stage="cold"), saved)
    assert isinstance(result, Result) and not result and not result.passed
    assert (result.verdict, result.exit_status, result.compared, result.differing) == ("measurement", 3, 2, 1)
    assert (result.first.pair.stage, result.first.pair.name) == ("cold", "layers.0.keys")
    assert [(each.index, each.a, each.b) for each in result.first.elements] == [((0, 0, 0, 1), 0x8000, 0)]
    assert [(each.id, each.proof, each.params) for each in result.causes] == [("signed-zero", "exact", {})]
    assert result.causes[0].summary
    assert render(result).startswith("MEASUREMENT") and render(result, "markdown").startswith("**MEASUREMENT")
    assert json.loads(render(result, form="json"))["first"]["a"] == "0x8000"
    assert diff(snapshot(cache, "deep"), "cloned", native_policy="trunk=deep", complete=True).first is None


def dumps_and_tensors():
    dump = load("run")
    assert dump.stages == ["cold-prefill", "verify", "cold", "warm"] and dump.tokens == [1, 5, 9, 3, 7]
    assert (dump.config["head_dim"], dump.provenance["device"]) == (32, "cpu")
    assert dump.state["cold-prefill"]["layers.1.offset"] == 5
    keys = dump.tensor("layers.1.keys", stage="cold-prefill")
    assert keys in dump.tensors
    assert (keys.name, keys.stage, keys.dtype.name) == ("layers.1.keys", "cold-prefill", "bfloat16")
    assert keys.shape == keys.bits().shape == (1, 1, 5, 32) and keys.bits().dtype == np.uint16
    widened = Tensor.of("layers.1.keys", keys.values())
    assert widened.measured().value == keys.measured().value and widened.measured().raw != keys.measured().raw
    assert "absent" in raises(CacheOracleError, load, "absent")
    return Dump("ours", [widened])


def reading_options(oracle):
    rows = oracle.tensor("layers.1.keys").values()
    with open("kv2_k.bin", "wb") as file:  # noqa: PTH123
        file.write(b"head" + rows[0, :, 1:].transpose(1, 0, 2).tobytes())
    opening = {"shape": (4, 1, 32), "dtype": "float32", "skip": 4, "pattern": "kv{layer}_{role}", "ignore": "*.log"}
    opening |= {"stage": "cold-prefill", "layer_map": "2=1"}
    assert load("kv2_k.bin", **opening).tensor("layers.1.keys").shape == (4, 1, 32)
    relative = {"axes": "position,head,dim", "positions": "1:5", "rope_layout": "same", "rotation": "none"}
    assert diff("kv2_k.bin", "run", **opening, **relative).verdict == "identical"
    near = Dump("near", [Tensor.of("layers.1.keys", np.nextafter(rows, np.float32(9)))])
    assert diff(near, oracle, atol=1e-3, rtol=0).verdict == diff(near, oracle, tolerance="noise").verdict
    assert diff("other", "other/manifest.json", tolerance="noise", floor=None).passed


def recording_and_asserting():
    recorder, array = Recorder(run="ours", step=3), np.arange(4, dtype=np.float32)
    assert recorder.forward("norm", array, axes=["dim"]) is array
    recorder.activation_gradient("norm", mx.array(array))
    recorder.parameter_gradient("", {"gain": array})
    recorder.weight_delta("gain", array)
    recorder.record("loss", array[:1])
    recorder.write("step")
    names = [tensor.name for tensor in recorder.dump().tensors]
    assert names == ["fwd.norm", "agrad.norm", "grad.gain", "delta.gain", "loss"]
    assert_bits_equal(recorder.dump(), "step")
    assert_bits_equal(mx.array(array), "step", name="fwd.norm", complete=False)
    assert_bits_equal({"x": [array]}, {"x": [array.copy()]})
    assert "DIFFERENT" in raises(AssertionError, assert_bits_equal, -array, array)


if __name__ == "__main__":
    assert cacheoracle.__version__
    snapshots_and_results()
    reading_options(dumps_and_tensors())
    recording_and_asserting()
