"""The activation functions that models and their ports use."""

import math
from collections.abc import Callable

import numpy as np

from cacheoracle.tensors.dtypes import Array

# The normal distribution function on a grid. NumPy has no erf, and this interpolation is within 2e-9 of it.
_GRID = np.linspace(-8, 8, (1 << 16) + 1)
_NORMAL_CDF = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in _GRID.tolist()])


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _gelu(x: Array) -> Array:
    place = (np.clip(np.nan_to_num(x), -8, 8).astype(np.float64) + 8) * (1 << 12)
    below = np.minimum(place.astype(np.intp), (1 << 16) - 1)
    low = _NORMAL_CDF[below]
    return np.asarray(x * (low + (_NORMAL_CDF[below + 1] - low) * (place - below)), np.float32)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "sigmoid": sigmoid,
    "identity": lambda x: x,
}
