"""The code path of a GPU, where products stay with the framework. Here it runs on MLX's default device."""

import mlx.core as mx
import numpy as np
import pytest
from port.mlx_engine import dump, load
from tiny_models import tiny_model

import cacheoracle
from cacheoracle.reference.mlx.editing import MlxAdapter

TOKENS = [(37 * n + 11) % 128 for n in range(12)]


@pytest.fixture
def crossed(monkeypatch):
    """Take the GPU's path, and list the size of each array that comes to the host."""
    sizes, start, to_numpy = [], MlxAdapter.__init__, MlxAdapter.to_numpy

    def on_a_gpu(adapter, reference):
        start(adapter, reference)
        adapter.slow_products = False

    def counted(adapter, array):
        sizes.append((numbers := to_numpy(adapter, array)).nbytes)
        return numbers

    monkeypatch.setattr(MlxAdapter, "__init__", on_a_gpu)
    monkeypatch.setattr(MlxAdapter, "to_numpy", counted)
    return sizes


def checked(folder, width, change=lambda engine: None):
    model = tiny_model(folder / "model", hidden_size=width, intermediate_size=width, head_dim=width // 4)
    engine = load(model, mx.bfloat16)
    change(engine)
    dump(engine, TOKENS, folder / "native")
    return cacheoracle.check(folder / "native", model=model, tolerance="noise")


@pytest.mark.slow
def test_the_bytes_that_cross_to_the_host_grow_with_the_activations_and_not_with_the_weights(tmp_path, crossed):
    totals = []
    for width in (64, 256):
        crossed.clear()
        assert checked(tmp_path / str(width), width).ruled_out
        totals.append(np.mean(crossed))
    assert max(crossed) < 4 * 256 * 256 / 8  # no array is even an eighth of a weight
    assert totals[1] < 5 * totals[0]  # the weights are 16 times as large


@pytest.mark.slow
def test_a_change_of_the_weights_is_named_there_too(tmp_path, crossed):
    def transpose(engine):
        for layer in engine.layers:
            layer.self_attn.o_proj.weight = layer.self_attn.o_proj.weight.T

    assert [(cause.id, cause.proof) for cause in checked(tmp_path, 64, transpose).causes] == [("weight-layout", "fit")]
