import subprocess
import sys
import types

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.recorder import Recorder

PATTERNS = np.arange(1 << 16, dtype=np.uint16)


def recorded(array):
    recorder = Recorder()
    assert recorder.forward("x", array) is array
    return recorder.dump().tensor("fwd.x")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_pattern_survives(dtype):
    for array in (mx.array(PATTERNS).view(getattr(mx, dtype)), PATTERNS.view(getattr(ml_dtypes, dtype, np.float16))):
        tensor = recorded(array)
        assert tensor.dtype.name == dtype
        assert np.array_equal(tensor.bits(), PATTERNS)


@pytest.mark.parametrize("make", [np.asarray, mx.array])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool", "uint8"])
def test_views_and_scalars(make, dtype):
    source = np.arange(24).reshape(2, 3, 4).astype(dtype)
    assert np.array_equal(recorded(make(source).transpose(2, 0, 1)[::2]).values(), source.transpose(2, 0, 1)[::2])
    scalar = recorded(make(source)[0, 0, 1])
    assert (scalar.shape, scalar.dtype.name, scalar.values()) == ((), dtype, 1)


def test_a_pytorch_tensor_is_read_through_an_integer_view(monkeypatch):
    class TorchTensor:
        def __init__(self, dtype):
            self.dtype = dtype

        detach = to_dense = cpu = resolve_neg = lambda self: self

        def view(self, dtype):
            return TorchTensor(dtype)

        def numpy(self):
            if self.dtype != "torch.int16":
                raise TypeError("unsupported ScalarType")
            return PATTERNS.view(np.int16)

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(int16="torch.int16"))
    tensor = recorded(TorchTensor("torch.bfloat16"))
    assert tensor.dtype.name == "bfloat16"
    assert np.array_equal(tensor.bits(), PATTERNS)


@pytest.mark.parametrize("make", [np.ones, mx.ones])
def test_arrays_are_copied_when_recorded(make):
    array = make(4)
    tensor = recorded(array)
    array[1] = 7
    assert tensor.values().tolist() == [1, 1, 1, 1]


def test_a_step_keeps_its_order_and_diff_names_the_first_probe(cli):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    for side, factor in (("oracle", 1), ("native", 2)):
        recorder = Recorder(run=side, step=0)

        def loss(x, recorder=recorder):
            return recorder.forward("out", model(x), axes=("batch", "unit")).sum()

        _, gradients = nn.value_and_grad(model, loss)(mx.ones((4, 3)))
        recorder.parameter_gradient("", gradients)
        recorder.weight_delta("bias", mx.ones(2) * factor)
        recorder.activation_gradient("late", mx.ones(2) * factor)
        written = recorder.write(side)
    names = ["fwd.out", "grad.layers.0.weight", "grad.layers.0.bias", "delta.bias", "agrad.late"]
    assert [tensor.name for tensor in written.ordered()] == names
    assert written.tensor("fwd.out").axis_names == ("batch", "unit")
    assert written.provenance == {"run": "native", "step": 0}
    ran = cli("diff", "native", "oracle", "--json")
    assert (ran.status, ran.json["first"]["tensor"]) == (1, "delta.bias")


@pytest.mark.parametrize(
    ("name", "array", "axes", "message"),
    [
        ("taken", np.ones(1), None, "already recorded"),
        ("", np.ones(1), None, "cannot name a probe"),
        ("tree", {"a": np.ones(1), "b": None}, None, "tree.b cannot be recorded"),
        ("complex", np.ones(1, complex), None, "complex128"),
        ("empty", {}, None, "no array"),
        ("matrix", np.ones((1, 2)), ["row"], "Name each axis"),
    ],
)
def test_bad_input_records_nothing(name, array, axes, message):
    recorder = Recorder()
    recorder.record("taken", np.ones(1))
    with pytest.raises(CacheOracleError, match=message):
        recorder.record(name, array, axes)
    assert [tensor.name for tensor in recorder.dump().tensors] == ["taken"]


def test_a_compiled_function_has_no_values_to_record():
    with pytest.raises(CacheOracleError, match="compile"):
        mx.compile(lambda x: Recorder().forward("x", x + 1))(mx.ones(2))


def test_an_empty_recording_is_refused():
    with pytest.raises(CacheOracleError, match="Nothing was recorded"):
        Recorder().dump()


def test_it_imports_no_framework():
    code = "import sys, cacheoracle.experiments.recorder; sys.exit('mlx' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
