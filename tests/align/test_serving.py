"""Paged, batched and scaled caches, laid out here with NumPy alone."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign_files import ROLES, assert_identical, assert_refused, cache, write_named

from cacheoracle.tensors.sources import TensorFile

HEADS, ROWS, DIM, SLOTS, BLOCKS = 3, 11, 8, 4, 7
TABLE = [5, 0, 3, -1]
LAYERS = range(2)


def paged(rows, slots=SLOTS, table=TABLE, blocks=BLOCKS):
    """[block, slot, head, dim], with NaN wherever the sequence is not."""
    pool = np.full((blocks, slots, rows.shape[1], rows.shape[3]), np.nan if rows.dtype.kind == "f" else 0, rows.dtype)
    for position in range(rows.shape[2]):
        pool[table[position // slots], position % slots] = rows[0, :, position]
    return pool


def save(named, folder="native", **sidecars):
    Path(folder).mkdir(exist_ok=True)
    np.savez(f"{folder}/dump.npz", **named)
    for name, content in ({"tokens": list(range(ROWS))} | sidecars).items():
        if content is not None:
            Path(f"{folder}/{name}.json").write_text(json.dumps(content))


@pytest.fixture
def arrays(cli):
    made = cache(2, (1, HEADS, ROWS, DIM))
    write_named("oracle/cache.safetensors", made)
    return made


@pytest.fixture
def diff(cli):
    return lambda *flags: cli("diff", "native", "oracle", "--json", *flags)


def pools_of(arrays, **layout):
    return {f"{role}{layer}": paged(rows, **layout) for (layer, role), rows in arrays.items()}


def apart(function):
    return lambda pairs: {f"{role}.{n}": function(pairs[n][at]) for n in LAYERS for at, role in enumerate(ROLES)}


LAYOUTS = {
    "slots first": apart(lambda pool: pool),
    "heads first": apart(lambda pool: pool.swapaxes(1, 2)),
    "heads side by side": apart(lambda pool: pool.reshape(BLOCKS, SLOTS, -1)),
    "role first": lambda pairs: {f"layers.{n}.kv_cache": pairs[n] for n in LAYERS},
    "role second": lambda pairs: {f"kv_caches.{n}": pairs[n].transpose(1, 0, 3, 2, 4) for n in LAYERS},
    "layers stacked": lambda pairs: {"kv_cache": pairs},
    "kernel": lambda pairs: (
        {f"k{n}": pairs[n, 0].reshape(BLOCKS, SLOTS, HEADS, 4, 2).transpose(0, 2, 3, 1, 4) for n in LAYERS}
        | {f"v{n}": pairs[n, 1].transpose(0, 2, 3, 1) for n in LAYERS}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept_bytes", [0, 2200])  # no page, or those of about one tensor
def test_a_flipped_bit_is_found_at_its_logical_place(diff, arrays, layout, kept_bytes, monkeypatch):
    monkeypatch.setattr("cacheoracle.tensors.pages._MOST_KEPT_BYTES", kept_bytes)
    for expected in (0, 1):
        pairs = np.array([[paged(arrays[layer, role]) for role in ROLES] for layer in LAYERS])
        save(LAYOUTS[layout](pairs) | {"block_table": np.array([TABLE])})
        report = diff().json
        assert (report.get("compared"), report.get("differing")) == (4, expected), report
        arrays[1, "keys"].view(np.uint32)[0, 2, 9, 5] ^= 1
    assert (report["first"]["tensor"], report["first"]["index"]) == ("layers.1.keys", [0, 2, 9, 5])


@pytest.mark.parametrize("heads_first", [False, True])
def test_as_many_slots_as_heads(diff, arrays, heads_first):
    table = [5, 0, 3, 1]
    pools = pools_of(arrays, slots=HEADS, table=table)
    save(
        {name: pool.swapaxes(1, 2) if heads_first else pool for name, pool in pools.items()},
        state={"block_table": table},
    )
    assert_identical(diff(), 4)
    assert diff("--axes", "block,head,slot,dim").status == (0 if heads_first else 1)
    save({name: np.ones_like(pool) for name, pool in pools.items()})
    assert_refused(diff(), "more than one layout", "--axes")


@pytest.mark.parametrize("shape", [(BLOCKS, SLOTS, 12), (BLOCKS, SLOTS, 1, 12)])
def test_a_latent_pool(diff, shape):
    rows = np.random.default_rng(0).normal(size=(1, 1, ROWS, 12)).astype(np.float32)
    write_named("oracle/cache.safetensors", {(0, "keys"): rows[..., :8], (0, "values"): rows[..., 8:]})
    save({"layers.0.kv_cache": paged(rows).reshape(shape), "block_table": np.array(TABLE)})
    assert_identical(diff(), 2)


@pytest.mark.parametrize("in_state", [False, True])
def test_one_row_of_several_tables(diff, arrays, in_state):
    tables = {"block_tables": [[1, 2, 4, 6], TABLE], "seq_lens": [13, ROWS]}
    save(pools_of(arrays) | ({} if in_state else tables), tokens=None, state=tables if in_state else None)
    assert_identical(diff("--sequence", 1), 4)
    assert diff("--sequence", 0).status == 1
    assert_refused(diff(), "--sequence")
    assert_refused(diff("--sequence", 2), "--sequence")


@pytest.mark.parametrize(("table", "mention"), [([5, 7, 3], "Entry 1"), ([5, 0, -1], "is -1"), ([5, 0], "2 entries")])
def test_a_table_that_does_not_fit_its_pool_is_refused(diff, arrays, table, mention):
    save(pools_of(arrays), state={"block_table": table})
    assert_refused(diff(), mention, "block table")


def test_the_tokens_give_the_length_unless_an_offset_does(diff, arrays):
    save(pools_of(arrays), tokens=list(range(ROWS - 1)), state={"block_table": TABLE})
    assert diff().status == 1
    save(pools_of(arrays), tokens=list(range(ROWS - 1)), state={"block_table": TABLE, "offset": ROWS})
    assert_identical(diff(), 4)


def test_pages_before_a_window_may_be_freed(diff, arrays):
    write_named("oracle/cache.safetensors", {key: rows[:, :, -5:] for key, rows in arrays.items()})
    Path("oracle/state.json").write_text(json.dumps({"layers": [{"offset": ROWS, "max_size": 5}] * 2}))
    save(pools_of(arrays), state={"block_table": [-1, *TABLE[1:]]})
    assert_identical(diff(), 4)


def test_both_sides_may_be_paged(cli, arrays):
    save(pools_of(arrays), state={"block_table": TABLE})
    save(pools_of(arrays, slots=8, table=[2, 1]), "other", state={"block_table": [2, 1]})
    assert_identical(cli("diff", "native", "other", "--json"), 4)


def test_only_the_live_pages_are_read(diff, arrays, monkeypatch):
    save(pools_of(arrays, blocks=5000), state={"block_table": TABLE})
    counts, read = [], TensorFile.read
    monkeypatch.setattr(
        TensorFile, "read", lambda file, offset, count: counts.append(count) or read(file, offset, count)
    )
    assert_identical(diff(), 4)
    assert sum(counts) < Path("native/dump.npz").stat().st_size / 50


@pytest.mark.parametrize("scale_shape", [(), (HEADS,), (1, HEADS, ROWS)])
@pytest.mark.parametrize(("is_paged", "stored"), [(False, np.uint8), (True, np.uint8), (True, np.int8)])
def test_eight_bits_with_their_scales(diff, arrays, scale_shape, is_paged, stored):
    named, expected, random = {"block_table": np.array(TABLE)} if is_paged else {}, {}, np.random.default_rng(1)
    for (layer, role), rows in arrays.items():
        codes = (20 * rows).astype(ml_dtypes.float8_e4m3fn if stored == np.uint8 else stored)
        scale = np.asarray(random.uniform(0.1, 2, scale_shape), np.float32)
        spread = scale.reshape(-1, 1, 1) if scale.ndim < 2 else scale[..., None]
        expected[layer, role] = codes.astype(np.float32) * spread
        named[f"layers.{layer}.{role}"] = paged(codes.view(stored)) if is_paged else codes.view(stored)
        named[f"layers.{layer}.{role[0]}_scale"] = paged(spread)[..., 0] if is_paged and scale.ndim > 1 else scale
    write_named("oracle/cache.safetensors", expected)
    save(named)
    assert_identical(diff(), 4)


def test_scales_in_the_state(diff, arrays):
    codes = {key: rows.astype(ml_dtypes.float8_e5m2) for key, rows in arrays.items()}
    scales = {"keys": 0.5, "values": 3}
    write_named("oracle/cache.safetensors", {key: each.astype("f4") * scales[key[1]] for key, each in codes.items()})
    save({f"{role}{layer}": each for (layer, role), each in codes.items()}, state={"k_scale": 0.5, "v_scale": 3})
    assert_identical(diff(), 4)


@pytest.mark.parametrize("mask", [[0, 0] + [1] * ROWS, [1] * ROWS + [0, 0], [0] + [1] * 5 + [0] + [1] * (ROWS - 5)])
@pytest.mark.parametrize("position_major", [False, True])
def test_one_sequence_of_a_padded_batch(diff, arrays, mask, position_major):
    live, named = np.array(mask, bool), {}
    for (layer, role), rows in arrays.items():
        batch = np.ones((3, HEADS, ROWS + 2, DIM), np.float32)
        batch[2][:, live] = rows[0]
        named[f"{role}{layer}"] = batch.swapaxes(1, 2) if position_major else batch
    ids = np.full((3, ROWS + 2), 99)
    ids[2, live] = range(ROWS)
    save(named | {"attention_mask": [[1] * len(mask)] * 2 + [mask], "input_ids": ids}, tokens=None)
    Path("oracle/tokens.json").write_text(json.dumps(list(range(ROWS))))
    assert_identical(diff("--sequence", 2), 4)
    assert diff("--sequence", 0).json["tokens"]["a"] == 99
    assert_refused(diff(), "--sequence")
    assert_refused(diff("--sequence", 3), "3 sequences")


def test_one_sequence_of_a_batch_that_mlx_lm_saved(cli):
    import mlx.core as mx
    from mlx_lm.models.cache import BatchKVCache, save_prompt_cache

    rows, entry = np.random.default_rng(0).normal(size=(2, 2, 5, 4)).astype(np.float32), BatchKVCache([0, 2])
    entry.update_and_fetch(mx.array(rows), mx.array(-rows))
    save_prompt_cache("batch.safetensors", [entry])
    write_named("oracle/cache.safetensors", {(0, "keys"): rows[1:, :, 2:], (0, "values"): -rows[1:, :, 2:]})
    Path("oracle/state.json").write_text('{"offset": 3}')
    assert_identical(cli("diff", "batch.safetensors", "oracle", "--sequence", 1, "--json"), 2)
