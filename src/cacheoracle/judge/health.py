"""Finds what is suspicious in a dump even where both sides agree."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from cacheoracle.tensors.dump import Tensor
from cacheoracle.tensors.health import Health


@dataclass(frozen=True)
class Concern:
    kind: Literal["nan", "infinity", "all-zero", "duplicate"]
    side: str  # "native", "oracle" or "both"; empty for a dump on its own
    stage: str | None
    tensor: str
    count: int = 0  # of NaNs or infinities
    twin: str | None = None  # the earlier layer's tensor with the same hash


def concerns_of(surveyed: Iterable[tuple[Tensor, str | None, Health | None]], side: str = "") -> list[Concern]:
    """Return the concerns, given each tensor with its raw hash and its health, in order of computation."""
    concerns = []
    seen: dict[tuple[str | None, str, str], str] = {}
    for tensor, raw, health in surveyed:
        if not tensor.size:
            continue
        place = side, tensor.stage, tensor.name
        if health and health.nans:
            concerns.append(Concern("nan", *place, health.nans))
        if health and health.infinities:
            concerns.append(Concern("infinity", *place, health.infinities))
        if health and health.all_zero:
            concerns.append(Concern("all-zero", *place))
        elif raw and tensor.dtype.is_float and tensor.layer is not None:
            twin = seen.setdefault((tensor.stage, tensor.key.part, raw), tensor.name)
            if twin != tensor.name:
                concerns.append(Concern("duplicate", *place, twin=twin))
    return concerns


def merged(native: list[Concern], oracle: list[Concern]) -> list[Concern]:
    """Return the concerns of two sides, with those that they share listed once."""
    sides: dict[Concern, list[str]] = {}
    for concern in native + oracle:
        sides.setdefault(replace(concern, side=""), []).append(concern.side)
    return [replace(key, side="both" if len(on) > 1 else on[0]) for key, on in sides.items()]
