"""Small results for the tests of reports."""

import numpy as np

from cacheoracle.align.options import ReadOptions
from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor


def cache(layers=4, heads=2, positions=20, dims=8):
    random = np.random.default_rng(0)
    names = [f"layers.{layer}.{part}" for layer in range(layers) for part in ("keys", "values")]
    return {name: random.standard_normal((1, heads, positions, dims), np.float32) for name in names}


def copied(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def dump_of(arrays, label="dump", **fields):
    return Dump(label, [Tensor.of(name, array) for name, array in arrays.items()], **fields)


def judged(native, oracle, explain=False, positions=None, **fields):
    sides = dump_of(native, "native", **fields), dump_of(oracle, "oracle", **fields)
    return judge(*sides, Criteria(explain=explain), ReadOptions(positions=positions))


def one_zero_sign(name="layers.2.keys", index=(0, 1, 11, 2), **shape):
    oracle = cache(**shape)
    oracle[name][index] = 0.0
    native = copied(oracle)
    native[name][index] = -0.0
    return native, oracle


def rotated(keys, base):
    half = keys.shape[-1] // 2
    turn = np.exp(1j * np.arange(keys.shape[2])[:, None] * base ** (-np.arange(half) / half))
    turned = (keys[..., :half] + 1j * keys[..., half:]) * turn
    return np.concatenate([turned.real, turned.imag], -1).astype(np.float32)


def wrong_rope_base():
    """The two sides, and the oracle's config."""
    plain = cache(positions=40, dims=32)
    sides = [
        {name: rotated(array, base) if name.endswith("keys") else array for name, array in plain.items()}
        for base in (1e4, 1e5)
    ]
    return *sides, {"rope_theta": 1e5, "head_dim": 32}
