import json

import mlx.core as mx
import numpy as np
import pytest
from blake3 import blake3
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, KVCache

from cacheoracle.errors import CacheOracleError
from cacheoracle.judge.verdict import judge
from cacheoracle.pin.facts import BUILT_IN_DIGEST
from cacheoracle.pin.policies import Policies
from cacheoracle.reference.capture import capture
from cacheoracle.reference.entries import NamedCache
from cacheoracle.reference.mlx.arrays import from_bits, snapshot_array, to_bits
from cacheoracle.reference.mlx.seeded import BUILT_IN_CONFIG, builtin_model
from cacheoracle.tensors.dtypes import BFLOAT16, DTYPES, FLOAT16

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("policy", ["raw", "lazy"])
def test_raw_and_lazy_keep_every_pattern(dtype, policy):
    bits, found = to_bits(snapshot_array(from_bits(EVERY_PATTERN, dtype), policy))
    assert found == dtype
    np.testing.assert_array_equal(bits, EVERY_PATTERN)


@pytest.mark.parametrize("name", ["float32", "int8", "int32", "int64", "uint32", "bool"])
def test_bits_of_strided_empty_and_scalar_arrays(name):
    values = (np.arange(24).reshape(2, 3, 4) - 5).astype(name)
    for cut in (lambda x: x.transpose(2, 0, 1)[::-2], lambda x: x[:, :0], lambda x: x[1, 2, 3]):
        bits, dtype = to_bits(cut(mx.array(values)))
        assert (dtype, bits.shape, bits.tobytes()) == (DTYPES[name], cut(values).shape, cut(values).tobytes())


def negative_zeros():
    """A trunk with an attention and a recurrent layer, and an MTP head, each holding one -0.0."""
    rows = mx.array([1.0, -0.0, 0.0, 2.0], mx.bfloat16).reshape(1, 1, 2, 2)
    entries = [KVCache(), ArraysCache(1), KVCache()]
    entries[1][0] = rows[...]
    for entry in entries[::2]:
        entry.update_and_fetch(rows, mx.ones_like(rows))
    return NamedCache(entries, ["layers.0", "layers.1", "mtp.layers.0"])


@pytest.mark.parametrize(
    ("specs", "changed"),
    [
        (["raw"], []),
        (["lazy"], []),
        (["deep"], ["layers.0.keys", "layers.1.state.0", "mtp.layers.0.keys"]),
        (["lazy", "mtp=deep"], ["mtp.layers.0.keys"]),
        (["recurrent=deep", "trunk=lazy"], ["layers.1.state.0"]),
        (["attention=deep", "mtp=raw"], ["layers.0.keys"]),
    ],
)
def test_each_group_follows_its_policy_and_has_a_witness(specs, changed):
    cache = negative_zeros()
    dump = capture(cache, Policies.parse(specs)).dump()
    witnessed = {tensor.name: tensor.witness for tensor in dump.tensors if tensor.before_snapshot() is not tensor}
    assert list(witnessed) == changed
    for witness in witnessed.values():
        assert [part.tolist() for part in (witness.indices, witness.before, witness.after)] == [[1], [0x8000], [0]]
        assert witness.raw == blake3(np.array([0x3F80, 0x8000, 0, 0x4000], "<u2").tobytes()).hexdigest()
    assert judge(capture(cache).dump(), dump).verdict == ("measurement" if changed else "identical")


@pytest.mark.parametrize("policy", ["raw", "lazy", "deep"])
def test_a_capture_outlives_the_next_write(policy):
    cache = negative_zeros()
    taken = capture(cache, Policies(policy))
    cache[0].trim(2)
    mx.eval(cache[0].update_and_fetch(*[mx.full((1, 1, 2, 2), 9, mx.bfloat16)] * 2))
    assert taken.dump().tensor("layers.0.keys").values().ravel().tolist() == [1, 0, 0, 2]


def test_a_snapshot_that_aliases_its_source_is_witnessed():
    entry = ArraysCache(1)
    entry[0] = mx.ones((1, 2))
    taken = capture([entry], Policies("lazy"), hold=lambda name, entry, policy: entry)
    entry[0][0, 1] = 5
    assert taken.tensors[0].witness.indices.tolist() == [1]


@pytest.mark.parametrize("cache", [KVCache(), [3]])
def test_what_is_no_cache_is_refused(cache):
    with pytest.raises(CacheOracleError, match="cache"):
        capture(cache)


def test_the_built_in_weights_are_the_pinned_ones():
    digest = blake3(json.dumps(BUILT_IN_CONFIG, sort_keys=True).encode())
    for name, array in sorted(tree_flatten(builtin_model().parameters()), key=lambda item: item[0]):
        digest.update(name.encode() + to_bits(array)[0].tobytes())
    assert digest.hexdigest() == BUILT_IN_DIGEST
