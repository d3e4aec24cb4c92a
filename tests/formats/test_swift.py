"""Files in the layout of mlx-swift-lm's savePromptCache, against the live mlx-lm caches that they were made from."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused, swift_list, write_swift
from mlx_lm.models import cache as caches

import cacheoracle


def fed(entry, *steps):
    for rows in mx.split(
        mx.arange(sum(steps) * 64.0).reshape(1, -1, 2, 32).swapaxes(1, 2), np.cumsum(steps)[:-1].tolist(), 2
    ):
        entry.update_and_fetch(rows, -rows)
    return entry


def plain():
    entry = fed(caches.KVCache(), 5)
    return entry, ("KVCache", [np.array(each[:, :, :5]) for each in (entry.keys, entry.values)], [""])


def ring(*extra):
    entry = fed(caches.RotatingKVCache(4), 3, 1, 1, 1)
    return entry, ("RotatingKVCache", [np.array(entry.keys), np.array(entry.values)], [0, 4, 256, 6, 2, *extra])


def quantized():
    entry = fed(caches.QuantizedKVCache(32, 4), 5)
    return entry, (
        "QuantizedKVCache",
        [np.array(each[:, :, :5]) for each in (*entry.keys, *entry.values)],
        [256, 5, 32, 4],
    )


def second_slot():
    entry = caches.ArraysCache(2)
    entry[1] = mx.ones((1, 3, 8))
    return entry, ("MambaCache", [np.array(entry[1])], [2, "1"])


def listed():
    entries, saved = zip(second_slot(), ring("modelNative"), quantized(), strict=True)
    return caches.CacheList(*entries), swift_list(*saved)


@pytest.mark.parametrize(("make", "count"), [(ring, 2), (quantized, 6), (second_slot, 1), (listed, 9)])
@pytest.mark.parametrize("model_state", [None, np.zeros(1, np.int32)])
def test_each_class_gives_what_a_live_capture_gives(cli, make, count, model_state):
    entries, saved = zip(make(), plain(), strict=True)
    cacheoracle.save(cacheoracle.snapshot(list(entries)), "oracle")
    write_swift("cache.safetensors", saved, model_state)
    assert cli("diff", "cache.safetensors", "oracle").status == (0 if model_state is None else 2)
    ran = cli("diff", "cache.safetensors", "oracle", "--complete", "--json", "--ignore", "__mlx_lm_state_*")
    assert_identical(ran, count + 2)
    assert ran.json["state"]["compared"] >= 1


def test_a_ring_after_single_steps_pairs_with_one_after_a_prefill(cli):
    cacheoracle.save(cacheoracle.snapshot([fed(caches.RotatingKVCache(4), 6)]), "oracle")
    write_swift("cache.safetensors", [ring()[1]])
    assert_identical(cli("diff", "cache.safetensors", "oracle", "--json"), 2)
    cacheoracle.save(cacheoracle.snapshot([fed(caches.RotatingKVCache(4), 7)]), Path("oracle"))
    assert cli("diff", "cache.safetensors", "oracle").status == 1


def test_the_step_of_a_ring_that_is_not_full_is_not_read_as_its_offset(cli):
    entry = fed(caches.RotatingKVCache(512), 5)
    cacheoracle.save(cacheoracle.snapshot([entry]), "oracle")
    arrays = [np.array(entry.keys), np.array(entry.values)]
    write_swift("cache.safetensors", [("RotatingKVCache", arrays, [0, 512, 256, 5, 5])])
    assert_identical(cli("diff", "cache.safetensors", "oracle", "--json"), 2)


def test_a_list_that_does_not_describe_its_arrays_is_refused(cli):
    kind, arrays, facts = listed()[1]
    for damaged in ([2, *facts[1:]], facts[:7]):
        write_swift("cache.safetensors", [(kind, arrays, damaged)])
        assert_refused(cli("inspect", "cache.safetensors"), "cache.safetensors", "layers.0")
