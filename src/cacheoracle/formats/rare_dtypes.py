"""Shows element types that have no DType as ones that do. Distinct bit patterns stay distinct."""

import math
from functools import cache

import numpy as np

from cacheoracle.tensors.dtypes import FLOAT32, UINT8, Array
from cacheoracle.tensors.hints import Quantization
from cacheoracle.tensors.sources import InFile, Shape, Source, TensorFile
from cacheoracle.tensors.views import Mapped

# The bits of an element, by the name that safetensors gives its type.
RARE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "C64": 64}
_FNUZ_MANTISSA = {"F8_E4M3FNUZ": 3, "F8_E5M2FNUZ": 2}


def rare_source(code: str, file: TensorFile, offset: int, shape: Shape) -> Source:
    """Complex numbers become pairs of float32, and 8-bit floats become float32. Narrower ones stay packed bytes."""
    if code == "C64":
        return InFile(file, offset, FLOAT32, (*shape, 2))
    if RARE_BITS[code] < 8:
        return InFile(file, offset, UINT8, (math.prod(shape) * RARE_BITS[code] // 8,))
    return decoded_bytes(code, InFile(file, offset, UINT8, shape))


def decoded_bytes(code: str, source: Source) -> Source:
    return Mapped(source, lambda bits: np.asarray(_float32_bits(code).take(bits)), FLOAT32)


def rare_quantization(code: str) -> Quantization | None:
    return Quantization(8, 0, f"float8_{code[3:].lower()}") if code in _FNUZ_MANTISSA else None


@cache
def _float32_bits(code: str) -> Array:
    patterns = np.arange(256)
    if code == "F8_E8M0":
        numbers = np.where(patterns == 255, np.nan, np.ldexp(1.0, patterns - 127))
    else:  # these have no infinity and no negative zero, whose pattern is their one NaN
        mantissa = _FNUZ_MANTISSA[code]
        exponent, fraction = np.divmod(patterns & 127, 1 << mantissa)
        significand = np.where(exponent > 0, fraction + (1 << mantissa), fraction)
        magnitude = np.ldexp(significand.astype(float), np.maximum(exponent, 1) - (64 >> mantissa) - mantissa)
        numbers = np.where(patterns == 128, np.nan, np.where(patterns > 128, -magnitude, magnitude))
    return numbers.astype("<f4").view("<u4")
