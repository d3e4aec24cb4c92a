"""A quantizer's contract: what comes back is within one step of what went in."""

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.primitive.cases import Case
from cacheoracle.experiments.primitive.findings import ContractCheck
from cacheoracle.experiments.primitive.truth import smallest_normal
from cacheoracle.reference.mlx.operations.operation import Primitive
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT8_E4M3, Array

# Of the elements in MLX's float modes: the bits of the mantissa, and the exponents of the least and greatest binade.
_FLOAT_MODES = {"mxfp4": (1, 0, 2), "nvfp4": (1, 0, 2), "mxfp8": (3, -6, 8)}
_NVFP4_LEAST_GROUP = 6 * 2.0**-10  # a group below it has a scale that rounds to zero


def check_quantization(check: ContractCheck, case: Case, operation: Primitive, step: float | None) -> None:
    """Without an inverse the operation is itself the round trip. Without `step`, its second output holds the scales."""
    restored = operation.restore(case.outputs) if operation.has_inverse else case.outputs[0]
    x = case.arguments[0]
    if restored.shape != x.shape:
        raise CacheOracleError(
            f"The round trip gives the shape {list(restored.shape)} for an input of {list(x.shape)}. "
            "Name the function that dequantizes with --inverse."
        )
    steps = np.full(x.shape, step) if step is not None else _steps(case, operation, x)
    # The scale, the bias, their product and the sum are each rounded at the size of the row's largest element.
    row = np.abs(x).max(axis=-1, keepdims=True) if step is None else np.abs(x)
    epsilon = max(case.dtype.epsilon, restored.dtype.epsilon)
    allowed = steps + 2 * epsilon * (row + smallest_normal(case.dtype))
    finite = np.isfinite(row) & np.isfinite(x)
    check.checked += int(finite.sum())
    outside = finite & ~(np.abs(case.numbers(restored) - x) <= allowed)
    check.flag(
        "outside-step", "Quantizing and dequantizing moves a value by more than a step.", case, restored, outside, x
    )


def _steps(case: Case, operation: Primitive, x: Array) -> Array:
    scales = case.outputs[1] if len(case.outputs) > 1 else None
    if scales is None or not scales.size or x.size % scales.size:
        raise CacheOracleError(
            f"{operation.name} returns no second array of scales, so its step is unknown. Pass --step."
        )

    def spread(per_group: Array) -> Array:
        return np.repeat(per_group.ravel(), x.size // scales.size).reshape(x.shape)

    mode = next(
        (each for each in (*operation.positional, *operation.keywords.values()) if str(each) in _FLOAT_MODES), None
    )
    if mode is None or scales.dtype.is_float:
        return spread(np.abs(case.numbers(scales)))
    scale = spread(values(scales.bits(), FLOAT8_E4M3) if mode == "nvfp4" else 2.0 ** (case.numbers(scales) - 127))
    mantissa, least, greatest = _FLOAT_MODES[mode]
    steps = scale * 2.0 ** (np.clip(np.floor(np.log2(np.abs(x) / scale)), least, greatest) - mantissa)
    return np.where(scale == 0, _NVFP4_LEAST_GROUP, steps)
