"""Finds NaNs, infinities and arrays of zeros, which are suspicious whatever they are compared with."""

from dataclasses import dataclass

import numpy as np

from cacheoracle.tensors.bits import magnitudes
from cacheoracle.tensors.dtypes import Array, DType
from cacheoracle.text import some


@dataclass(frozen=True)
class Health:
    nans: int = 0
    infinities: int = 0
    all_zero: bool = True

    def __add__(self, other: "Health") -> "Health":
        return Health(self.nans + other.nans, self.infinities + other.infinities, self.all_zero and other.all_zero)


def health_of(bits: Array, dtype: DType) -> Health:
    if not dtype.is_float or not bits.size:
        return Health(all_zero=not bits.any())
    # The largest pattern read as signed is the largest positive one; read as unsigned, the largest negative one.
    largest = max(int(bits.view(f"<i{dtype.size}").max()), int(bits.max()) - dtype.sign_bit)
    if largest < dtype.first_non_finite:
        return Health(all_zero=largest <= 0)
    unsigned = magnitudes(bits, dtype)
    nans = int(np.count_nonzero(unsigned >= dtype.first_nan))
    return Health(nans, int(np.count_nonzero(unsigned >= dtype.first_non_finite)) - nans, all_zero=False)


def unused_nans(names: list[str], stage: str | None = None) -> str:
    """Return the end of a note on the tensors that have NaN in rows that are not live."""
    return (
        f"NaN beyond the offset in {some(names, 1)}{f' at {stage}' if stage else ''}. "
        "Those rows are not state, but a kernel that masks them by multiplying would spread it."
    )
