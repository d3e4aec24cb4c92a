"""The mistakes that tools/zoo-check plants in mlx-lm's own models."""

import random

import mlx.core as mx
import numpy as np
import pytest
from port.mlx_engine import PLANTS, forward, load
from port.seeded import write_model

TOKENS = list(range(3, 40, 3))


def logits(model):
    return np.array(forward(model, TOKENS)[1].astype(mx.float32))


@pytest.mark.parametrize("kind", PLANTS)
def test_a_plant_changes_its_own_model_and_no_other(tmp_path, kind):
    folder = write_model(tmp_path, "qwen3_moe", seed=0)
    correct = logits(load(folder, mx.bfloat16))
    models = ((random.Random(seed), load(folder, mx.bfloat16)) for seed in range(10))
    faulty = next(model for rng, model in models if PLANTS[kind](rng, model, TOKENS))
    assert not np.array_equal(logits(faulty), correct)
    assert np.array_equal(logits(load(folder, mx.bfloat16)), correct)
