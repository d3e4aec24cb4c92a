"""The formats that weights are stored in, and how much error an honest conversion to each leaves."""

import math
from dataclasses import dataclass

from cacheoracle.tensors.dtypes import BFLOAT16, DType

# The relative error of each ggml type on normally distributed weights.
_GGML_ERRORS = {
    **{"Q8_0": 0.0054, "Q5_1": 0.038, "Q5_0": 0.043, "Q4_1": 0.078, "Q4_0": 0.086},
    **{"Q6_K": 0.018, "Q5_K": 0.036, "Q4_K": 0.072, "Q3_K": 0.15, "Q2_K": 0.30},
    **{"IQ4_NL": 0.076, "IQ4_XS": 0.077, "IQ3_S": 0.17, "IQ3_XXS": 0.21, "IQ2_S": 0.27, "IQ2_XS": 0.30},
    **{"IQ2_XXS": 0.35, "IQ1_M": 0.43, "IQ1_S": 0.48, "TQ1_0": 0.81, "TQ2_0": 0.81, "MXFP4": 0.115, "NVFP4": 0.10},
}
# A gain is the factor that best turns the original weights into the quantized ones. These ranges hold what ggml's
# quantizers usually leave in trained weights, and seldom 1.1 times more or less.
_USUAL_GAINS = 0.94, 1.06
_TWO_BIT_GAINS = 0.87, 0.97  # MLX gives zero a code, and so clips one end of a group
_GGML_GAINS = {
    **{"Q3_K": (0.93, 1.03), "Q2_K": (0.91, 1.0), "IQ3_S": (0.96, 1.07), "IQ3_XXS": (0.94, 1.05)},
    **{
        "IQ2_S": (0.945, 1.05),
        "IQ2_XS": (0.9, 1.02),
        "IQ2_XXS": (0.88, 1.0),
        "IQ1_M": (0.85, 0.95),
        "IQ1_S": (0.85, 0.95),
    },
}
CALIBRATED = 2.5  # the leeway of GPTQ's updates and AWQ's clipping
IMPORTANCE_WEIGHTED = 1.5  # the leeway of llama.cpp with an importance matrix
_SMALLEST_E4M3 = 2.0**-9
_SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class WeightFormat:
    name: str
    error: float  # the relative L2 error that it leaves in normally distributed weights
    block: int = 1  # how many consecutive weights share a scale
    floor: float = 0.0  # the absolute error that is left where a scale or a value underflows
    dtype: DType | None = None  # only for plain numbers, which have no scale
    leeway: float = 1.0  # how many times that error its quantizer may leave, to keep the layer's output close
    gains: tuple[float, float] = _USUAL_GAINS

    @property
    def quantized(self) -> bool:
        return self.dtype is None or (self.dtype.is_float and self.dtype.size == 1)


def crest(block: int) -> float:
    """Return about the largest magnitude among this many draws from the standard normal distribution."""
    return max(math.sqrt(2 * math.log(block)) - 0.28, 1.0)


def plain_format(dtype: DType) -> WeightFormat:
    smallest = 2.0 ** (2 - 2 ** (dtype.exponent - 1) - dtype.mantissa) if dtype.is_float else 0.0
    return WeightFormat(dtype.name, dtype.epsilon / math.sqrt(12), floor=smallest / 2, dtype=dtype)


def integer_format(name: str, bits: int, block: int, leeway: float = 1.0) -> WeightFormat:
    """Describe evenly spaced levels. Their scale may be rounded to bfloat16, which shows at 8 bits."""
    step = 2 * crest(block) / (2**bits - 1)
    error = math.hypot(step / math.sqrt(12), BFLOAT16.epsilon / 2)
    return WeightFormat(
        name,
        error,
        block,
        2**bits * _SMALLEST_FLOAT16,
        leeway=leeway,
        gains=_TWO_BIT_GAINS if bits <= 2 else _USUAL_GAINS,
    )


def ggml_format(name: str, block: int) -> WeightFormat | None:
    if name in ("MXFP4", "NVFP4"):
        return WeightFormat(name, _GGML_ERRORS[name], block, _SMALLEST_E4M3 * (name == "NVFP4"))
    # A block of 256 multiplies its float16 scale by a second one, and so magnifies its underflow.
    floor = _SMALLEST_FLOAT16 * (256 if block == 256 else 64)
    gains = _GGML_GAINS.get(name, _USUAL_GAINS)
    return WeightFormat(name, _GGML_ERRORS[name], block, floor, gains=gains) if name in _GGML_ERRORS else None


def scaled_float_format(name: str, dtype: DType) -> WeightFormat:
    return WeightFormat(name, plain_format(dtype).error)


def microscaling_format(name: str, has_global_scale: bool = False) -> WeightFormat:
    """Describe mxfp4, mxfp8 or nvfp4. A scale that is a power of two may clip the largest values of its block."""
    if name == "nvfp4":
        return WeightFormat(name, _GGML_ERRORS["NVFP4"], 16, 0.0 if has_global_scale else _SMALLEST_E4M3)
    return WeightFormat(name, _GGML_ERRORS["MXFP4"] if name == "mxfp4" else 0.036, 32)
