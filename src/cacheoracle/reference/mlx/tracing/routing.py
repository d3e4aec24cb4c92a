"""Read a router's scores and choice from the `argpartition` with which it selects its experts."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.mlx.arrays import MxArray


@dataclass(frozen=True, eq=False)
class RouterChoice:
    ranked: MxArray  # as it was passed: some models negate the scores and take the front, others take the back
    order: MxArray
    kth: int

    @classmethod
    def of(cls, call: Call, order: MxArray) -> "RouterChoice | None":
        """Describe a call of `argpartition`. Return None for a selection of groups, which uses another axis."""
        given = dict(zip(("a", "kth", "axis"), call.arguments, strict=False)) | dict(call.options)
        ranked = given["a"]
        along_last = given.get("axis", -1) in (-1, ranked.ndim - 1)
        return cls(ranked[...], order[...], given["kth"]) if along_last and is_float(ranked) else None

    @property
    def chosen(self) -> MxArray:
        return self.order[..., self.kth :] if self.kth < 0 else self.order[..., : self.kth + 1]

    def scores_behind(self, chosen: MxArray) -> MxArray | None:
        """Return the scores, with the higher one winning, or None if they do not give this choice."""
        count = chosen.shape[-1]
        if chosen.size // count != self.ranked.size // self.ranked.shape[-1]:
            return None
        picked = mx.sort(chosen.reshape(*self.order.shape[:-1], count), axis=-1)
        ends = [(self.order[..., -count:], self.ranked), (self.order[..., :count], -self.ranked)]
        for end, scores in ends if self.kth < 0 else ends[::-1]:
            if mx.array_equal(mx.sort(end, axis=-1), picked):
                return scores
        return None


def choice_given_to(call: Call) -> MxArray | None:
    """Return the indices of the chosen experts, if this call goes to a module that holds stacked experts."""
    indices = [array for array in call.arrays[1:] if mx.issubdtype(array.dtype, mx.integer) and array.ndim >= 2]
    return indices[0] if indices and _holds_experts(call.target) else None


def in_expert_order(rows: MxArray, chosen: MxArray) -> MxArray:
    """Sort the rows of the chosen experts by expert, because the order of `argpartition` is unspecified."""
    if rows.shape[:-1] != chosen.shape:
        return rows
    return mx.take_along_axis(rows, mx.argsort(chosen, axis=-1)[..., None], axis=-2)


def _holds_experts(module: Any) -> bool:
    return any("switch" in type(each).__name__.lower() for each in module.modules())
