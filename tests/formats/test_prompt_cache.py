"""Files that the installed mlx-lm saves. Each row holds its own position, so the expected rows need no cache."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from foreign_files import assert_identical, assert_refused
from mlx_lm.models import cache as caches
from safetensors.numpy import save_file

from cacheoracle.align.load import load
from cacheoracle.formats.dump.files import write_dump
from cacheoracle.reference.capture import capture

SAMPLES = Path(__file__).parent / "samples_mlx_lm"


def fed(entry, *steps, batch=1):
    start = 1
    for count in steps:
        rows = mx.broadcast_to(mx.arange(start, start + count, dtype=mx.float32)[:, None], (batch, 2, count, 32))
        entry.update_and_fetch(rows, -rows)
        start += count
    return entry


def trimmed(entry, count):
    entry.trim(count)
    return entry


def chunked():
    entry = fed(caches.ChunkedKVCache(4), 256)
    entry.maybe_trim_front()
    rows = mx.full((1, 2, 1, 32), 257.0)
    entry.update_and_fetch(rows, -rows)
    return entry


def recurrent():
    entry = caches.ArraysCache(2)
    entry[0], entry[1] = mx.ones((1, 3, 8)), mx.full((1, 2, 4, 4), 2.0)
    return entry


ENTRIES = {
    "plain": (lambda: fed(caches.KVCache(), 3, 1), [1, 2, 3, 4]),
    "trimmed": (lambda: trimmed(fed(caches.KVCache(), 5), 2), [1, 2, 3]),
    "concatenating": (lambda: fed(caches.ConcatenateKVCache(), 2, 1), [1, 2, 3]),
    "filling ring": (lambda: fed(caches.RotatingKVCache(6), 2, 1), [1, 2, 3]),
    "trimmed ring": (lambda: trimmed(fed(caches.RotatingKVCache(6), 4), 1), [1, 2, 3]),
    "overfull ring": (lambda: fed(caches.RotatingKVCache(4), 5, 3), [3, 4, 5, 6, 7, 8]),
    "wrapped ring": (lambda: fed(caches.RotatingKVCache(4), 3, 1, 1, 1), [3, 4, 5, 6]),
    "ring with kept rows": (lambda: fed(caches.RotatingKVCache(5, keep=2), 4, 1, 1, 1), [1, 2, 5, 6, 7]),
    "first chunk": (lambda: fed(caches.ChunkedKVCache(4), 3), [1, 2, 3]),
    "later chunk": (chunked, [253, 254, 255, 256, 257]),
    "batch": (lambda: fed(caches.BatchKVCache([0, 1]), 3, 1, batch=2), [1, 2, 3, 4]),
    "batch ring": (lambda: fed(caches.BatchRotatingKVCache(6, [0, 1]), 2, 1, batch=2), [1, 2, 3]),
    "wrapped batch ring": (lambda: fed(caches.BatchRotatingKVCache(4, [0, 1]), 3, 1, 1, 1, batch=2), [3, 4, 5, 6]),
}
OTHERS = {
    "quantized": lambda: trimmed(fed(caches.QuantizedKVCache(32, 4), 5), 1),
    "recurrent": recurrent,
    "list": lambda: caches.CacheList(recurrent(), fed(caches.RotatingKVCache(4), 3, 1, 1)),
}


def saved(folder, entries, metadata=None):
    caches.save_prompt_cache(str(folder / "prompt.safetensors"), entries, metadata or {})
    return load(folder / "prompt.safetensors")


@pytest.mark.parametrize("kind", ENTRIES)
def test_live_rows_come_oldest_first(tmp_path, kind):
    make, expected = ENTRIES[kind]
    dump = saved(tmp_path, [make()], {"model": "a", "tokenizer.config": "{}"})
    assert dump.tensor("layers.0.keys").values()[-1, 1, :, 7].tolist() == expected
    assert (-dump.tensor("layers.0.values").values()[0, 0, :, 0]).tolist() == expected


@pytest.mark.parametrize("kind", [*ENTRIES, *OTHERS])
def test_a_file_agrees_with_a_capture_of_the_live_cache(cli, tmp_path, kind):
    entries = [fed(caches.KVCache(), 2), OTHERS[kind]() if kind in OTHERS else ENTRIES[kind][0]()]
    live, dump = capture(entries), saved(tmp_path, entries)
    write_dump(live.dump(), tmp_path / "oracle")
    assert_identical(cli("diff", "prompt.safetensors", "oracle", "--complete", "--json"), len(live.tensors))
    unsaved = {"layers.1.offset"} if kind == "later chunk" and dump.notes else set()  # by 0.31
    assert dump.state[None] == {name: value for name, value in live.state.items() if name not in unsaved}
    assert [(each.positions, each.quantization) for each in dump.ordered()] == [
        (each.positions, each.quantization) for each in live.tensors
    ]


def test_equal_rows_with_a_wrong_flag_differ(cli):
    entry = fed(caches.BatchRotatingKVCache(4, [0]), 4)
    caches.save_prompt_cache("right.safetensors", [entry])
    entry.rotated = True
    caches.save_prompt_cache("wrong.safetensors", [entry])
    ran = cli("diff", "wrong.safetensors", "right.safetensors", "--json")
    assert (ran.status, ran.json["differing"]) == (1, 0)
    assert [each["name"] for each in ran.json["state"]["differences"]] == ["layers.0.rotated"]


def test_an_unknown_class_is_read_as_saved_with_a_notice(tmp_path):
    class Novel(caches.ConcatenateKVCache):
        pass

    dump = saved(tmp_path, [fed(Novel(), 2)])
    assert sorted(tensor.name for tensor in dump.tensors) == ["layers.0.state.0", "layers.0.state.1"]
    assert "Novel is unknown" in dump.notes[0]


def sample_entries():
    """What the files in samples_mlx_lm were saved from, one by each version."""
    return [ENTRIES["ring with kept rows"][0](), OTHERS["list"](), ENTRIES["wrapped batch ring"][0]()]


@pytest.mark.parametrize("version", ["0.31", "0.32"])
def test_a_sample_of_each_version(cli, version):
    write_dump(capture(sample_entries()).dump(), Path("oracle"))
    ran = cli("diff", SAMPLES / f"{version}.safetensors", "oracle", "--complete", "--json")
    assert_identical(ran, 8)
    assert ran.json["state"]["compared"] == 14


def write_padded(offset):
    """A KVCache of 0.32 whose last row is NaN."""
    rows = np.ones((1, 1, 4, 2), np.float32)
    rows[..., 3, :] = np.nan
    metadata = {"1.0": "KVCache", "2.0": "", "2.1.0": "0.2", "2.1.1": "scalar"}
    save_file({"0.0": rows, "0.1": rows, "0.2": np.array(offset, np.int32)}, "prompt.safetensors", metadata)


def test_nan_beyond_the_offset_is_a_note(cli):
    write_padded(3)
    listing = cli("inspect", "prompt.safetensors", "--json").json
    assert listing["health"] == []
    assert "NaN beyond the offset" in listing["notes"][0]


@pytest.mark.parametrize("offset", [5, -1])
def test_an_offset_outside_the_buffer_is_refused(cli, offset):
    write_padded(offset)
    assert_refused(cli("inspect", "prompt.safetensors"), "prompt.safetensors", "offset")


def test_the_compressed_cache_of_deepseek_v41(cli):
    entry = pytest.importorskip("mlx_lm.models.deepseek_v41").LayerCache(4)
    entry.update_window(mx.arange(48.0).reshape(1, 6, 8))
    entry.index_k, entry.pending_kv = mx.ones((1, 3, 8)), mx.zeros((1, 0, 8))
    caches.save_prompt_cache("cache.safetensors", [entry])
    write_dump(capture([entry]).dump(), Path("oracle"))
    assert_identical(cli("diff", "cache.safetensors", "oracle", "--complete", "--json"), 3)
    assert load(Path("cache.safetensors")).tensor("layers.0.window").positions.of(0) == 2
