import math

import numpy as np
import pytest

from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.names import TensorKey
from cacheoracle.tensors.positions import Positions, ring_order


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("layers.3.keys", (3, "keys", None, False)),
        ("mtp.layers.0.1.values.scales", (0, "values", "scales", True)),
        ("layers.3.keys.proj", (3, None, None, False)),
        ("layers.3.7", (3, None, None, False)),
        ("logits", (None, None, None, False)),
    ],
)
def test_a_name_gives_its_layer_and_role(name, facts):
    key = TensorKey.of(name)
    assert (key.layer, key.role, key.component, key.mtp) == facts


@pytest.mark.parametrize("written", range(1, 20))
def test_a_ring_is_read_oldest_first_with_its_kept_rows_at_their_own_positions(written):
    size, keep, buffer, cursor = 7, 2, np.full(7, -1), 0
    for position in range(written):
        cursor = keep if cursor == size else cursor
        buffer[cursor], cursor = position, cursor + 1
    ranges, positions = ring_order(size, cursor, cursor < written, keep, written)
    held = np.concatenate([buffer[start:stop] for start, stop in ranges])
    assert held.tolist() == sorted(buffer[buffer >= 0]) == positions.of_rows(np.arange(held.size)).tolist()
    for start in range(held.size):
        rest = positions.from_row(start)
        assert rest.of(0) == held[start]
        assert [rest.rows_before(at) for at in range(written)] == [(held[start:] < at).sum() for at in range(written)]


def test_rows_that_start_at_zero_have_dropped_nothing():
    assert Positions.starting_at(4, keep=4) == Positions()


def test_a_config_is_read_through_its_text_config_and_nonsense_counts_as_absent():
    inner = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": "2", "sliding_window_pattern": 3}
    config = ModelConfig({"hidden_size": 9, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "text_config": inner})
    assert config.kv_geometry == (4, 16)
    assert [config.ropes(layer)[0].base for layer in range(3)] == [1e4, 1e4, 1e6]


@pytest.mark.parametrize(
    ("table", "routed"),
    [({"n_routed_experts": 8}, True), ({"moe_num_experts": [8, 4]}, True), ({"num_experts": 1}, False), ({}, False)],
)
def test_a_router_needs_several_experts(table, routed):
    assert ModelConfig(table).has_router == routed


def test_relative_l2_against_zeros():
    assert [relative_l2(1, 4), relative_l2(0, 0), relative_l2(1, 0)] == [0.5, 0, math.inf]
