"""What an operation that should only copy did to some bits."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from cacheoracle.tensors.bits import is_nan, magnitudes
from cacheoracle.tensors.dtypes import Array, DType

KINDS = ("negative_zero", "nan", "subnormal", "other")


@dataclass
class Alterations:
    """This counts changed elements by the kind of pattern that each had before."""

    counts: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.counts.total()

    def add(self, before: Array, after: Array, dtype: DType) -> "Alterations":
        changed = np.atleast_1d(before)[np.atleast_1d(before != after)]
        found = {}
        if dtype.is_float:
            size = magnitudes(changed, dtype)
            masks = changed == dtype.sign_bit, is_nan(changed, dtype), (size > 0) & (size < 1 << dtype.mantissa)
            found = {kind: int(mask.sum()) for kind, mask in zip(KINDS, masks, strict=False)}
        self.counts += Counter(found | {"other": changed.size - sum(found.values())})
        return self

    def to_json(self) -> dict[str, int]:
        return {"total": self.total} | {kind: self.counts[kind] for kind in KINDS}
