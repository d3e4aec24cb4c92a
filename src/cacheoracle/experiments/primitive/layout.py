"""What arrays an operation takes, found by calling it."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.samples import Input, array_inputs
from cacheoracle.reference.mlx.operations.operation import Primitive
from cacheoracle.tensors.dtypes import FLOAT32, Array
from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.sources import Shape

_GAIN = re.compile("w|g|weights?|gains?|gamma|scales?|alpha")
_SHIFT = re.compile("bias|beta|shift")
_LABELS = re.compile("targets?|labels?|indices|y")
_MOST_ATTEMPTS = 400


def is_elementwise(operation: Primitive, count: int) -> bool:
    """Return whether each result follows its own inputs, wherever they stand and whatever stands beside them."""
    rng = np.random.default_rng(0)
    arguments = (2 * rng.standard_normal((count, 64))).astype(np.float32)
    chosen = rng.permutation(64)[:32]

    def results(rows: Array) -> Array:
        return Case.numbers(operation.forward([Tensor.of("input", row) for row in rows])[0][0])

    try:
        whole, part = results(arguments), results(arguments[:, chosen])
    except CacheOracleError:
        return False
    shapes_fit = (whole.shape, part.shape) == ((64,), (32,))
    return shapes_fit and np.allclose(whole[chosen], part, rtol=1e-3, atol=1e-6, equal_nan=True)


def fitting_inputs(operation: Primitive) -> list[Input]:
    """Return the first of the usual shapes on which the operation runs, and if possible gives finite results."""
    errors: list[CacheOracleError] = []
    runs: list[list[Input]] = []
    for inputs in itertools.islice(_candidates(operation), _MOST_ATTEMPTS):
        try:
            outputs = operation.forward(array_inputs(inputs, "ordinary", FLOAT32, 0))[0]
        except CacheOracleError as error:
            errors.append(error)
            continue
        if outputs[0].size and np.isfinite(outputs[0].values()).all():
            return inputs
        runs.append(inputs)
    if runs:
        return runs[0]
    raise errors[0]


def parameter_inputs(operation: Primitive) -> list[Input]:
    """A fresh layer's gain is all ones, which would hide a backward that drops it."""
    return [
        Input(shape, "positive" if len(shape) == 1 and not name.endswith("bias") else "normal")
        for name, shape in operation.parameters.items()
    ]


def _candidates(operation: Primitive) -> Iterator[list[Input]]:
    others = operation.array_names[1:]
    for kind in ("index",) if "Embedding" in operation.name else ("normal", "unit"):
        for shape in _first_shapes(operation):
            for rest in itertools.product(*(_further(name, shape) for name in others)):
                yield [Input(shape, kind), *rest, *parameter_inputs(operation)]


def _first_shapes(operation: Primitive) -> list[Shape]:
    widths = list(dict.fromkeys([32, *(size for size in operation.sizes if 0 < size <= 4096)]))
    if spatial := re.search("([123])d$", operation.name):
        return [(2, *[(12, 6, 4)[int(spatial[1]) - 1]] * int(spatial[1]), width) for width in (4, *widths)]
    return [*((*rows, width) for rows in ((4,), (2, 6), (1, 2, 6)) for width in widths), (16, 16), (16, 128)]


def _further(name: str, first: Shape) -> list[Input]:
    alike, vector = Input(first), Input(first[-1:])
    if _GAIN.fullmatch(name):
        return [Input(first[-1:], "positive"), alike]
    if _SHIFT.fullmatch(name):
        return [vector, alike]
    if _LABELS.fullmatch(name):
        return [Input(first, "unit"), Input(first[:-1], "index")][:: -1 if name != "y" else 1]
    return [alike, Input(first, "positive"), vector]
