"""Small dumps for the tests of causes."""

import warnings

import ml_dtypes
import numpy as np

from cacheoracle.judge.result import Criteria
from cacheoracle.judge.verdict import judge
from cacheoracle.tensors.dump import Dump, Tensor

BF16 = ml_dtypes.bfloat16


def cache(layers=3, shape=(1, 2, 24, 32), dtype=BF16, seed=0):
    rng = np.random.default_rng(seed)
    names = (f"layers.{layer}.{role}" for layer in range(layers) for role in ("keys", "values"))
    return {name: rng.standard_normal(shape, np.float32).astype(dtype) for name in names}


def copied(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def noisy(arrays, size=0.002, seed=1):
    rng = np.random.default_rng(seed)
    return {n: (x.astype(np.float64) + size * rng.standard_normal(x.shape)).astype(x.dtype) for n, x in arrays.items()}


def dump(arrays, axes=None, stage=None, **fields):
    if isinstance(arrays, Dump):
        return arrays
    tensors = [Tensor.of(name, np.asarray(x, order="C"), axes=axes, stage=stage) for name, x in arrays.items()]
    return Dump("test", tensors, **fields)


def diff(native, oracle, floor=None, **fields):
    """Judged with `--tolerance noise --max-hidden 1`. A NumPy warning is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        criteria = Criteria(accept_noise=True, floor=floor and dump(floor), max_hidden=1)
        return judge(dump(native, fields.get("axes")), dump(oracle, **fields), criteria)


def named(result):
    return [(cause.id, cause.proof) for cause in result.causes]
