"""An element's bits on both sides, split into sign, exponent and mantissa."""

from dataclasses import dataclass

from cacheoracle.compare.comparison import Element
from cacheoracle.tensors.bits import describe
from cacheoracle.tensors.dtypes import DType
from cacheoracle.text import counted


@dataclass(frozen=True)
class Side:
    hex: str
    value: str
    fields: list[list[tuple[str, bool]]]  # each digit, and whether the other side has another


@dataclass(frozen=True)
class Split:
    index: tuple[int, ...]
    native: Side
    oracle: Side
    distance: str


def field_widths(dtype: DType) -> dict[str, int]:
    if not dtype.is_float:
        return {"bits": 8 * dtype.size}
    return {"sign": 1, "exponent": dtype.exponent, "mantissa": dtype.mantissa}


def split(element: Element, dtype: DType) -> Split:
    def side(pattern: int) -> Side:
        places = iter(range(8 * dtype.size - 1, -1, -1))
        fields = [[next(places) for _ in range(width)] for width in field_widths(dtype).values()]
        digits = [[(str(pattern >> at & 1), bool((element.a ^ element.b) >> at & 1)) for at in each] for each in fields]
        return Side(dtype.hex(pattern), describe(pattern, dtype), digits)

    return Split(element.index, side(element.a), side(element.b), _distance(element, dtype))


def _distance(element: Element, dtype: DType) -> str:
    if not dtype.is_float:
        return ""
    a, b = (pattern & (dtype.sign_bit - 1) for pattern in (element.a, element.b))
    if min(a, b) >= dtype.first_nan:
        return "both NaN"
    if max(a, b) >= dtype.first_non_finite:
        return "not finite"
    if (element.a ^ element.b) & dtype.sign_bit:
        return "the sign alone" if a == b else "opposite signs"
    return counted(abs(a - b), "ulp")
