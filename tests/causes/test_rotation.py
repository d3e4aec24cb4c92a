"""Rotations by mlx-lm's own modules, so that the frequencies come from an independent source."""

import mlx.core as mx
import numpy as np
import pytest
from causes_cases import BF16, diff, named
from mlx_lm.models.rope_utils import initialize_rope

from cacheoracle.tensors.config import ModelConfig

CONTEXT = {"original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | CONTEXT,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | CONTEXT,
}
KEYS = np.random.default_rng(0).standard_normal((1, 2, 40, 64), np.float32)


def rotated(base=1e4, scaling=None, dims=64, traditional=False, offset=0, name="layers.0.keys"):
    rope = initialize_rope(dims, base, traditional, scaling, 4096)
    return {name: np.array(rope(mx.array(KEYS), offset=offset)).astype(BF16)}


@pytest.mark.parametrize("kind", SCALINGS)
def test_scaling_that_was_never_applied(kind):
    config = {"rope_theta": 1e4, "rope_scaling": SCALINGS[kind]}
    (cause,) = diff(rotated(), rotated(scaling=SCALINGS[kind]), config=config).causes
    assert (cause.id, cause.proof, cause.params) == ("rope-frequency", "fit", {"scale": 1.0, "scaling": "none"})


@pytest.mark.parametrize("kind", SCALINGS)
def test_another_base_under_the_configs_scaling(kind):
    config = {"rope_parameters": SCALINGS[kind] | {"rope_theta": 5e5}}
    (cause,) = diff(rotated(1e4, SCALINGS[kind]), rotated(5e5, SCALINGS[kind]), config=config).causes
    assert cause.params == {"base": 1e4}


@pytest.mark.parametrize("traditional", [False, True])
def test_without_a_config_the_data_gives_both_bases_of_a_partial_rotation(traditional):
    (cause,) = diff(*(rotated(base, dims=16, traditional=traditional) for base in (1e4, 1e6))).causes
    assert (cause.params, "1,000,000" in cause.summary) == ({"base": 1e4}, True)


def test_a_base_that_is_slightly_off():
    (cause,) = diff(rotated(10300), rotated(), config={"rope_theta": 1e4}).causes
    assert cause.params["base"] == pytest.approx(10300, rel=0.005)


def test_a_window_is_rotated_from_its_offset():
    state = {None: {"layers.0.offset": 140}}
    (cause,) = diff(rotated(1e6, offset=100), rotated(offset=100), config={"rope_theta": 1e4}, state=state).causes
    assert cause.params == {"base": 1e6}


def test_latent_attention_rotates_its_values():
    config, name = {"rope_theta": 1e4, "kv_lora_rank": 32, "qk_rope_head_dim": 64}, "layers.0.values"
    result = diff(rotated(name=name), rotated(traditional=True, name=name), config=config)
    assert named(result) == [("rope-pairing", "fit")]


@pytest.mark.parametrize("change", [np.negative, lambda x: x * 2, lambda x: x * 1.2, lambda x: x[..., ::-1]])
def test_other_changes_of_the_keys_are_no_rotation(change):
    oracle = rotated()
    assert named(diff({name: change(x).astype(BF16) for name, x in oracle.items()}, oracle)) == [("unknown", "pattern")]


def test_each_kind_of_layer_has_its_own_base():
    config = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
    assert [ModelConfig(config).ropes(layer)[0].base for layer in (0, 4, 5)] == [1e4, 1e4, 1e6]


@pytest.mark.parametrize("base", [1e4, 1e6])
def test_float32_angles_at_long_positions_are_noise(base):
    keys = np.random.default_rng(0).standard_normal((1, 1, 8192, 64), np.float32)
    turns = np.exp(1j * np.arange(8192)[:, None] * base ** (-np.arange(32) / 32))
    points = (keys[..., :32] + 1j * keys[..., 32:]) * turns
    exact = np.concatenate([points.real, points.imag], -1).astype(np.float32)
    oracle = np.array(initialize_rope(64, base, False)(mx.array(keys)))
    result = diff({"layers.0.keys": exact}, {"layers.0.keys": oracle}, config={"rope_theta": base})
    assert named(result) == [("rounding-noise", "pattern")]
