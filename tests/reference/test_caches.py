"""Each cache class, on a model that uses it, against the rows that the model handed to it."""

from collections import namedtuple

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache as caches
from tiny_models import NEEDS_FLOAT32, tiny_config

from cacheoracle.align.load import load
from cacheoracle.judge.verdict import judge
from cacheoracle.reference.capture import capture
from cacheoracle.reference.entries import fork
from cacheoracle.reference.mlx.backend import BACKEND
from cacheoracle.reference.mlx.seeded import seeded_model
from cacheoracle.reference.saving import load_cache, save_cache
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT32
from cacheoracle.tensors.hints import Quantization


def model_of(family, **overrides):
    return seeded_model(tiny_config(family, **overrides), 0, FLOAT32 if family in NEEDS_FLOAT32 else BFLOAT16)


def numbers(array):
    return np.array(array.astype(mx.float32))


class History:
    """Runs a model and keeps every row that it gave to each entry, in order."""

    def __init__(self, monkeypatch, model, cache):
        self.model, self.cache, self.rows, self.position = model, cache, {}, 0
        entries = [member for entry in cache for member in getattr(entry, "caches", [entry])]
        for kind in {type(entry) for entry in entries if hasattr(entry, "update_and_fetch")}:
            monkeypatch.setattr(kind, "update_and_fetch", self._recording(kind.update_and_fetch))

    def _recording(self, update):
        def recorded(entry, keys, values):
            self.rows.setdefault(id(entry), []).append((keys[...], values[...]))
            return update(entry, keys, values)

        return recorded

    def feed(self, *lengths, batch=1):
        for length in lengths:
            ids = (np.arange(batch * length).reshape(batch, length) * 7 + self.position * 3) % 128
            mx.eval(self.model(mx.array(ids), cache=self.cache))
            self.position += length
        return capture(self.cache).dump()

    def written(self, entry, role):
        return mx.concatenate([pair[role == "values"] for pair in self.rows[id(entry)]], axis=2)

    def check(self, dump, prefix, entry, positions):
        for role in ("keys", "values"):
            expected = numbers(self.written(entry, role))[:, :, list(positions)]
            np.testing.assert_array_equal(dump.tensor(f"{prefix}.{role}").values(), expected, strict=True)


@pytest.fixture
def history(monkeypatch):
    def make(family, entry=None, **overrides):
        model = model_of(family, **overrides)
        cache = [entry() for _ in model.layers] if entry else caches.make_prompt_cache(model)
        return History(monkeypatch, model, cache)

    return make


@pytest.mark.parametrize("family", ["llama", "qwen3", "deepseek_v3", "glm4_moe_lite", "minicpm3"])
def test_plain_and_latent_caches_hold_their_live_rows(history, family):
    run = history(family)
    dump = run.feed(9, 1, 3)
    for layer, entry in enumerate(run.cache):
        run.check(dump, f"layers.{layer}", entry, range(13))
    assert dump.state[None] == {"layers.0.offset": 13, "layers.1.offset": 13}


@pytest.mark.parametrize("entry", [caches.KVCache, caches.ConcatenateKVCache])
def test_trimmed_rows_are_no_state(history, entry):
    run = history("llama", entry)
    run.feed(9, 2)
    caches.trim_prompt_cache(run.cache, 3)
    run.check(capture(run.cache).dump(), "layers.1", run.cache[1], range(8))


@pytest.mark.parametrize(
    ("lengths", "keep", "positions", "cursor"),
    [
        ((5,), 0, range(5), 5),
        ((3, 1, 1), 0, range(5), 5),  # the buffer has grown past the live rows
        ((12,), 0, range(12), 12),  # overfull
        ((6, 1, 1), 0, range(8), 8),  # just full
        ((6, 1, 1, 1, 1, 1), 0, range(3, 11), 3),  # wrapped
        ((12, 1, 1), 0, range(6, 14), 2),
        ((12, 1, 1, 4), 0, range(7, 18), 11),  # overfull again after a wrap
        ((6, 1, 1, 1, 1, 1), 2, [0, 1, *range(5, 11)], 5),
        ((12, *[1] * 6), 2, [0, 1, *range(12, 18)], 8),
        ((12, 1, 3), 2, [0, 1, *range(8, 16)], 10),
    ],
)
def test_a_ring_is_read_oldest_first(history, lengths, keep, positions, cursor):
    run = history("llama", lambda: caches.RotatingKVCache(8, keep))
    dump = run.feed(*lengths)
    run.check(dump, "layers.1", run.cache[1], positions)
    state = {name.removeprefix("layers.1."): value for name, value in dump.state[None].items() if ".1." in name}
    assert state == {"offset": sum(lengths), "cursor": cursor, "keep": keep, "max_size": 8}
    assert dump.tensor("layers.1.keys").positions.of(keep) == positions[keep]


def test_gemma_mixes_rings_and_plain_caches(history):
    run = history("gemma3_text")
    dump = run.feed(10, 1, 1, 1)
    run.check(dump, "layers.0", run.cache[0], range(5, 13))
    run.check(dump, "layers.1", run.cache[1], range(13))


def test_a_chunked_cache_starts_where_its_front_was_trimmed(history):
    run = history("llama4")
    dump = run.feed(12, 1)
    start = dump.state[None]["layers.0.start_position"]
    if start > 13:
        # mlx-lm 0.31 trims by the size of its buffer, not by its live rows. Its exact buffer is the case it gets right.
        assert "has lost its rows" in dump.notes[0]
        run = history("llama4")
        run.feed(256)
        dump, start = run.feed(1), 248
    assert start == run.position - 9
    run.check(dump, "layers.0", run.cache[0], range(start, run.position))
    run.check(dump, "layers.3", run.cache[3], range(run.position))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_cache_gives_codes_scales_and_biases(history, bits):
    run = history("llama", lambda: caches.QuantizedKVCache(32, bits))
    dump = run.feed(9, 1, 1)
    for role in ("keys", "values"):
        codes, scales, biases = mx.quantize(run.written(run.cache[1], role), group_size=32, bits=bits)
        found = dump.tensor(f"layers.1.{role}.codes")
        np.testing.assert_array_equal(found.bits(), np.array(codes), strict=True)
        np.testing.assert_array_equal(dump.tensor(f"layers.1.{role}.scales").values(), numbers(scales))
        np.testing.assert_array_equal(dump.tensor(f"layers.1.{role}.biases").values(), numbers(biases))
        assert found.quantization == Quantization(bits, 32)


def test_mamba_keeps_a_convolution_window_and_a_state(history):
    run = history("mamba")
    dump = run.feed(9)
    backbone = run.model.backbone
    block = backbone.layers[0]
    inputs = block.mixer.in_proj(block.norm(backbone.embeddings(mx.arange(9)[None] * 7)))[:, -3:, :128]
    np.testing.assert_array_equal(dump.tensor("layers.0.state.0").values(), numbers(inputs))
    np.testing.assert_array_equal(dump.tensor("layers.1.state.1").values(), numbers(run.cache[1][1]))
    assert {tensor.groups for tensor in dump.tensors} == {("trunk", "recurrent")}


def test_a_hybrid_has_both_groups(history):
    run = history("qwen3_next")
    dump = run.feed(9, 1)
    run.check(dump, "layers.3", run.cache[3], range(10))
    for slot in (0, 1):
        np.testing.assert_array_equal(dump.tensor(f"layers.2.state.{slot}").values(), numbers(run.cache[2][slot]))
    assert [dump.tensor(name).group for name in ("layers.2.state.1", "layers.3.keys")] == ["recurrent", "attention"]


def test_the_members_of_a_cache_list_are_numbered(history):
    run = history("falcon_h1")
    dump = run.feed(9, 1)
    run.check(dump, "layers.1.1", run.cache[1][1], range(10))
    np.testing.assert_array_equal(dump.tensor("layers.1.0.state.1").values(), numbers(run.cache[1][0][1]))
    assert dump.state[None] == {"layers.0.1.offset": 10, "layers.1.1.offset": 10}


def test_deepseeks_window_and_compressed_groups():
    architecture = pytest.importorskip("mlx_lm.models.deepseek_v41", reason="new in mlx-lm 0.32")
    entry, rows = architecture.LayerCache(4), mx.arange(12.0).reshape(1, 6, 2)
    entry.update_window(rows[:, :5])
    entry.update_window(rows[:, 5:])
    entry.compress_kv = rows[:, ::2]
    dump = capture([entry]).dump()
    assert dump.tensor("layers.0.window").values().ravel().tolist() == list(range(4, 12))
    assert dump.tensor("layers.0.window").positions.of(0) == 2
    assert dump.tensor("layers.0.compress_kv").axis_names == ("batch", "group", "dim")
    assert (dump.state[None]["layers.0.offset"], dump.notes) == (6, [])


def test_a_batch_keeps_an_offset_for_each_sequence(history):
    run = history("llama", lambda: caches.BatchKVCache([2, 0]))
    dump = run.feed(6, 1, batch=2)
    run.check(dump, "layers.0", run.cache[0], range(7))
    assert (dump.state[None]["layers.0.offset"], dump.state[None]["layers.0.left_padding"]) == ([5, 7], [2, 0])


@pytest.mark.parametrize(
    ("lengths", "positions", "rotated"),
    [((5, 1), range(6), False), ((12,), range(12), False), ((7, 1, 1, 1), range(2, 10), True)],
)
def test_a_batched_ring(history, lengths, positions, rotated):
    run = history("llama", lambda: caches.BatchRotatingKVCache(8, [2, 0]))
    dump = run.feed(*lengths, batch=2)
    run.check(dump, "layers.1", run.cache[1], positions)
    assert dump.state[None]["layers.1.rotated"] is rotated


def test_equal_arrays_with_a_wrong_rotated_flag_differ(history):
    run = history("llama", lambda: caches.BatchRotatingKVCache(8, [0, 0]))
    right = run.feed(8, batch=2)
    run.cache[1].rotated = True
    result = judge(capture(run.cache).dump(), right)
    assert {outcome.verdict for outcome in result.outcomes} == {"identical"}
    assert (result.verdict, [found.name for found in result.state.differences]) == ("different", ["layers.1.rotated"])


def test_nan_beyond_the_offset_is_noted_but_is_no_state(history):
    run = history("llama")
    clean = run.feed(5)
    run.cache[1].values[0, 0, 200, 3] = float("nan")
    poisoned = capture(run.cache).dump()
    assert judge(poisoned, clean).verdict == "identical"
    assert not clean.notes
    assert "NaN beyond the offset in layers.1.values" in poisoned.notes[0]


def test_an_unknown_class_is_captured_through_its_state():
    class Summary(caches.KVCache):
        state = property(lambda self: (mx.ones((1, 4)), None, 7))

    entry = Summary()
    entry.update_and_fetch(mx.ones((1, 1, 2, 4)), mx.ones((1, 1, 2, 4)))
    dump = capture([entry]).dump()
    assert [tensor.name for tensor in dump.tensors] == ["layers.0.state.0"]
    assert dump.state[None] == {"layers.0.offset": 2, "layers.0.state.2": 7}
    assert "Summary is unknown" in dump.notes[0]


KINDS = {
    "plain": ("llama", None, 1),
    "concatenating": ("llama", caches.ConcatenateKVCache, 1),
    "ring": ("llama", lambda: caches.RotatingKVCache(8, 2), 1),
    "quantized": ("llama", lambda: caches.QuantizedKVCache(32, 4), 1),
    "recurrent": ("qwen3_next", None, 1),
    "list": ("falcon_h1", None, 1),
    "batch": ("llama", lambda: caches.BatchKVCache([2, 0]), 2),
    "batched ring": ("llama", lambda: caches.BatchRotatingKVCache(8, [2, 0]), 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_files_hold_the_same_state(history, tmp_path, kind):
    family, entry, batch = KINDS[kind]
    run, empty = history(family, entry), history(family, entry).cache
    live = run.feed(7, 1, 1, 1, batch=batch)
    save_cache(run.cache, tmp_path / "ours.safetensors")
    caches.save_prompt_cache(str(tmp_path / "theirs.safetensors"), run.cache)
    forked = fork(run.cache)
    assert judge(run.feed(1, batch=batch), live).verdict == "different"
    loaded = load_cache(tmp_path / "ours.safetensors", empty, BACKEND)
    for copy in (capture(forked).dump(), capture(loaded).dump(), load(tmp_path / "theirs.safetensors")):
        result = judge(copy, live)
        assert (result.verdict, result.missing, result.state.missing) == ("identical", [], [])


def test_a_named_tuple_in_a_saved_cache_keeps_its_class(tmp_path):
    Window = namedtuple("Window", "start rows")
    saved, fresh = caches.KVCache(), caches.KVCache()
    saved.window, fresh.window = Window(3, 8), Window(0, 0)
    save_cache([saved], tmp_path / "cache")
    [loaded] = load_cache(tmp_path / "cache", [fresh], BACKEND)
    assert loaded.window._asdict() == {"start": 3, "rows": 8}
