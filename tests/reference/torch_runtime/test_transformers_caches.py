"""The runtime's dumps, against transformers called by hand and against mlx-lm on the same weights."""

import numpy as np
import pytest
import torch
from architectures import WINDOW
from transformers import AutoModelForCausalLM, StaticCache

import cacheoracle
from cacheoracle.pin.plan import Plan, Walk
from cacheoracle.pin.settings import Settings
from cacheoracle.reference.cache_run import CacheRun
from cacheoracle.reference.session import Reference
from cacheoracle.reference.stages import prefill, run
from cacheoracle.reference.torch.arrays import from_bits, snapshot_array, to_bits
from cacheoracle.reference.torch.batching import run_batch
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16

pytestmark = pytest.mark.torch
TOKENS = (5, 17, 40, 3, 88, 61, 9, 23, 70, 12, 33)
KINDS = ["llama", "gemma3_text", "qwen3_next", "falcon_h1", "mamba", "deepseek_v3", "gpt2"]


def settings(folder, **changes):
    return Settings(model=str(folder), runtime="transformers", tokens=TOKENS, **changes)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_only_a_deep_snapshot_changes_a_pattern(dtype):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    found = {
        policy: to_bits(snapshot_array(from_bits(patterns, dtype), policy))[0] for policy in ("raw", "lazy", "deep")
    }
    np.testing.assert_array_equal(found["raw"], patterns)
    np.testing.assert_array_equal(found["lazy"], patterns)
    assert found["deep"][0x8000] == 0


@pytest.mark.parametrize("name", ["float32", "int8", "int64", "uint8", "bool"])
def test_bits_of_strided_empty_and_scalar_tensors(name):
    values = (np.arange(24).reshape(2, 3, 4) - 5).astype(name)
    for cut in (lambda x: x.swapaxes(0, 2)[::2], lambda x: x[:, :0], lambda x: x[1, 2, 3]):
        bits, dtype = to_bits(cut(torch.from_numpy(values)))
        assert (dtype.name, bits.shape, bits.tobytes()) == (name, cut(values).shape, cut(values).tobytes())
        assert torch.equal(from_bits(bits, dtype), cut(torch.from_numpy(values)))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_forward_has_the_bits_of_transformers_called_by_hand(saved, name, dtype):
    model = AutoModelForCausalLM.from_pretrained(saved(name), dtype=getattr(torch, dtype))
    reference = Reference(settings(saved(name), dtype=dtype))
    ours, theirs = reference.make_cache(), None
    for ids in (TOKENS[:8], TOKENS[8:9], TOKENS[9:10] if name == "mamba" else TOKENS[9:]):
        with torch.no_grad():
            expected = model(torch.tensor([ids]), cache=theirs, use_cache=True)
        theirs = expected.cache
        assert torch.equal(reference.forward(ids, ours, len(ids)).logits, expected.logits)


@pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "jamba", "mamba2", "lfm2"])
def test_a_prefill_in_steps_carries_the_recurrent_state_on(saved, name):
    assert cacheoracle.diff(prefill(settings(saved(name), prefill_step=4)), prefill(settings(saved(name))), atol=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_every_stage_has_the_names_axes_and_rows_of_mlx_lm(saved, name):
    ours = run(settings(saved(name)), Walk(until="warm"))
    plan = {key: tuple(value) if isinstance(value, list) else value for key, value in ours.plan.items()}
    del plan["format"], plan["version"]
    theirs = run(Settings(model=str(saved(name))), Plan(**plan))

    def layout(dump):
        return {
            (each.stage, each.name): (each.shape, each.axis_names, each.groups, each.positions) for each in dump.tensors
        }

    assert layout(ours) == layout(theirs)
    for tensor in ours.tensors:
        expected = theirs.tensor(tensor.name, tensor.stage).values()
        np.testing.assert_allclose(tensor.values(), expected, atol=1e-4 * np.abs(expected).max(), err_msg=tensor.label)
    for stage, state in ours.state.items():
        assert state.items() <= theirs.state[stage].items()


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1"])
def test_a_saved_cache_continues_with_the_same_bits(saved, name, tmp_path):
    reference = Reference(settings(saved(name), dtype="bfloat16"))
    cache = reference.make_cache()
    CacheRun(reference, cache).prefill(TOKENS)
    reference.runtime.save(cache, tmp_path / "cache.safetensors")
    loaded = reference.runtime.load(tmp_path / "cache.safetensors", reference.make_cache())
    dumps = [reference.capture(each, None, reference.forward([7], each)).dump() for each in (loaded, cache)]
    assert cacheoracle.diff(*dumps, complete=True).verdict == "identical"


@pytest.mark.parametrize("name", [*KINDS, "lfm2"])
def test_a_users_cache_is_the_references_as_a_snapshot_and_as_a_file(saved, name, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved(name))
    with torch.no_grad():
        cache = model(torch.tensor([TOKENS]), use_cache=True).cache
    oracle = prefill(settings(saved(name)))
    cacheoracle.save(cacheoracle.snapshot(cache, config=model.config), tmp_path / "snapshot")
    torch.save(cache, tmp_path / "cache.pt")
    for native in ("snapshot", "cache.pt"):
        result = cacheoracle.diff(tmp_path / native, oracle)
        assert (result.verdict, result.compared) == ("identical", len(oracle.tensors) - 2)
    assert bool(cacheoracle.snapshot(cache).notes) == (name in ("falcon_h1", "qwen3_next"))


def test_a_users_cache_that_lost_a_row_of_its_window_differs(saved):
    cache = AutoModelForCausalLM.from_pretrained(saved("gemma3_text"))(torch.tensor([TOKENS])).past_key_values
    layer = cache.layers[0]
    layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
    assert cacheoracle.diff(cacheoracle.snapshot(cache), prefill(settings(saved("gemma3_text")))).verdict == "different"


def test_a_snapshot_gives_the_positions_of_a_window_and_the_live_rows_of_a_buffer(saved):
    model, ids = AutoModelForCausalLM.from_pretrained(saved("gemma3_text")), torch.tensor([TOKENS])
    whole = prefill(settings(saved("gemma3_text")))
    for cache, rows in ((None, WINDOW - 1), (StaticCache(model.config, 32), WINDOW)):
        with torch.no_grad():
            dump = cacheoracle.snapshot(model(ids, cache=cache, use_cache=True).past_key_values)
        keys = dump.tensor("layers.0.keys")
        assert keys.positions.of(0) == len(TOKENS) - rows
        np.testing.assert_array_equal(keys.bits(), whole.tensor("layers.0.keys").bits()[:, :, -rows:])
        assert dump.tensor("layers.1.keys").shape[2] == len(TOKENS)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_a_request_taken_out_of_a_batch_is_that_request_alone(saved, name):
    reference = Reference(settings(saved(name)))
    batched = run_batch(reference, [list(TOKENS), [7, 8, 9]], [2, 4])[1]
    alone = CacheRun(reference).prefill([7, 8, 9]).decode([2, 4]).capture().dump()
    assert cacheoracle.diff(batched, alone, atol=1e-4).compared == len(alone.tensors) - 1
    assert cacheoracle.diff(batched, alone, atol=1e-4)


def test_a_lazy_snapshot_of_state_that_transformers_overwrites_is_witnessed(saved):
    model = AutoModelForCausalLM.from_pretrained(saved("mamba")).requires_grad_(False)
    cache = model(torch.tensor([TOKENS]), use_cache=True).cache
    raw, lazy = cacheoracle.snapshot(cache), cacheoracle.snapshot(cache, "lazy")
    model(torch.tensor([[4]]), cache=cache, use_cache=True)
    assert cacheoracle.diff(raw, lazy).verdict == "measurement"
