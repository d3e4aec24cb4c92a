"""The element types. Data always travels as unsigned integers of the element's width: its bits."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cacheoracle.errors import CacheOracleError

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    code: str  # as safetensors spells it; in lower case, also the extension of a headerless file
    size: int
    kind: Literal["float", "int", "uint", "bool"]
    exponent: int = 0
    mantissa: int = 0
    has_infinity: bool = True

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.size}")

    @property
    def sign_bit(self) -> int:
        return 1 << (8 * self.size - 1)

    @property
    def first_non_finite(self) -> int:
        """Return the smallest pattern, sign aside, that is an infinity or a NaN."""
        return ((1 << self.exponent) - 1) << self.mantissa if self.has_infinity else self.sign_bit - 1

    @property
    def first_nan(self) -> int:
        return self.first_non_finite + self.has_infinity

    @property
    def epsilon(self) -> float:
        """Return the gap between 1 and the next value; 0 for integers."""
        return 2.0**-self.mantissa if self.is_float else 0.0

    def hex(self, pattern: int) -> str:
        return f"0x{pattern:0{2 * self.size}x}"


FLOAT64 = DType("float64", "F64", 8, "float", 11, 52)
FLOAT32 = DType("float32", "F32", 4, "float", 8, 23)
FLOAT16 = DType("float16", "F16", 2, "float", 5, 10)
BFLOAT16 = DType("bfloat16", "BF16", 2, "float", 8, 7)
FLOAT8_E4M3 = DType("float8_e4m3fn", "F8_E4M3", 1, "float", 4, 3, has_infinity=False)
FLOAT8_E5M2 = DType("float8_e5m2", "F8_E5M2", 1, "float", 5, 2)
BOOL = DType("bool", "BOOL", 1, "bool")

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT64,
        FLOAT32,
        FLOAT16,
        BFLOAT16,
        FLOAT8_E4M3,
        FLOAT8_E5M2,
        *(DType(f"int{8 * size}", f"I{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", f"U{8 * size}", size, "uint") for size in (1, 2, 4, 8)),
        BOOL,
    )
}
INT32, INT64, UINT8, UINT32 = (DTYPES[name] for name in ("int32", "int64", "uint8", "uint32"))

_SPELLINGS = {
    **DTYPES,
    **{dtype.code.lower(): dtype for dtype in DTYPES.values()},
    "fp64": FLOAT64,
    "fp32": FLOAT32,
    "fp16": FLOAT16,
    "float8_e4m3": FLOAT8_E4M3,
    "e4m3": FLOAT8_E4M3,
    "e5m2": FLOAT8_E5M2,
}


def find_dtype(name: str) -> DType | None:
    return _SPELLINGS.get(name.lower())


def dtype_named(name: str) -> DType:
    dtype = find_dtype(name)
    if dtype is None:
        raise CacheOracleError(f"{name!r} is not a dtype that cacheoracle reads. Use one of: {', '.join(DTYPES)}.")
    return dtype


def holds(wide: DType, narrow: DType) -> bool:
    """Return whether every value of `narrow` has a pattern of its own in `wide`."""
    if wide == narrow:
        return True
    if wide.is_float or narrow.is_float:
        return (
            wide.is_float == narrow.is_float and wide.exponent >= narrow.exponent and wide.mantissa >= narrow.mantissa
        )
    if narrow == BOOL:
        return True
    return wide.size > narrow.size and (wide.kind == "int" or narrow.kind == "uint")


def wider(a: DType, b: DType) -> DType | None:
    """Return the dtype at which two arrays compare without loss, if there is one."""
    return next((dtype for dtype in (a, b, FLOAT32, INT64) if holds(dtype, a) and holds(dtype, b)), None)
