"""Rotary embeddings: which dims are paired, and the frequencies that a config asks for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cacheoracle.tensors.dtypes import Array

_FRACTIONS = 1, 0.5, 0.25, 0.75, 0.4, 0.125, 0.375, 0.9
_MOST_DIMS = 1024


@dataclass(frozen=True)
class Frame:
    """The dims that are rotated, and how they are paired."""

    neighbours: bool
    start: int
    stop: int

    def __str__(self) -> str:
        return "neighbouring dims (2i, 2i+1)" if self.neighbours else f"the two halves (i, i+{self.dims // 2})"

    @property
    def dims(self) -> int:
        return self.stop - self.start

    @property
    def halves(self) -> tuple[slice, slice]:
        if self.neighbours:
            return slice(self.start, self.stop, 2), slice(self.start + 1, self.stop, 2)
        return slice(self.start, self.start + self.dims // 2), slice(self.start + self.dims // 2, self.stop)

    def points(self, numbers: Array) -> Array:
        """Each pair as a complex number."""
        first, second = self.halves
        return np.asarray(numbers[..., first] + 1j * numbers[..., second])

    def turned(self, numbers: Array, angles: Array, gain: float = 1.0) -> Array:
        points = self.points(numbers) * (gain * np.exp(1j * angles))
        turned = numbers.astype(np.float64)
        turned[..., self.halves[0]], turned[..., self.halves[1]] = points.real, points.imag
        return turned


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        kind = self.scaling.get("rope_type") or self.scaling.get("type")
        return "yarn" if isinstance(kind, str) and "yarn" in kind else str(kind or "default")

    @property
    def factor(self) -> float:
        return self._number("factor", 1.0)

    @property
    def scaled(self) -> bool:
        return self.kind in ("linear", "llama3", "yarn", "longrope")

    @property
    def gain(self) -> float:
        """The factor on the rotated dims."""
        if self.kind != "yarn" or self.factor <= 1:
            return self._number("amplitude", 1.0)
        own, shared = (0.1 * self._number(*each) * math.log(self.factor) + 1 for each in _MSCALES)
        return self._number("attention_factor", own / shared)

    def frequencies(self, dims: int, bases: Array | None = None) -> Array:
        """Radians for each position, [pair]; or [base, pair] with other bases in place of its own."""
        base = np.asarray(self.base) if bases is None else bases[:, None]
        plain: Array = base ** (-np.arange(0, dims, 2) / dims)
        recorded = self.scaling.get("frequencies")
        if isinstance(recorded, list) and len(recorded) == dims // 2:
            table = np.array([positive(each) or 0.0 for each in recorded])
            return np.asarray(table * plain / self.base ** (-np.arange(0, dims, 2) / dims))
        stretched: Array | float = 1.0 if self.kind == "linear" else 0.0
        if self.kind == "llama3":
            low, high = self._number("low_freq_factor", 1.0), self._number("high_freq_factor", 4.0)
            turns = plain * self._number("original_max_position_embeddings", 8192) / (2 * math.pi)
            stretched = 1 - np.clip((turns - low) / max(high - low, 1e-3), 0, 1)
        elif self.kind == "yarn":
            context = self._number("original_max_position_embeddings", 4096) / (2 * math.pi)
            fast, slow = (dims * math.log(context / self._number(*each)) / (2 * np.log(base)) for each in _BETAS)
            if self.scaling.get("truncate") is not False:
                fast, slow = np.floor(fast), np.ceil(slow)
            fast, slow = np.maximum(fast, 0), np.minimum(slow, dims - 1)
            stretched = np.clip((np.arange(dims // 2) - fast) / np.maximum(slow - fast, 1e-3), 0, 1)
        elif self.kind == "longrope":
            factors = self.scaling.get("long_factor")
            if isinstance(factors, list) and len(factors) == dims // 2 and all(map(positive, factors)):
                return np.asarray(plain / np.array(factors))
        return np.asarray(plain * (1 - stretched + stretched / self.factor))

    def with_factor(self, factor: float) -> "Rope":
        return replace(self, scaling={**self.scaling, "factor": factor})

    def _number(self, key: str, default: float) -> float:
        return positive(self.scaling.get(key)) or default


_MSCALES = ("mscale", 1.0), ("mscale_all_dim", 0.0)
_BETAS = ("beta_fast", 32.0), ("beta_slow", 1.0)


def positive(value: object) -> float | None:
    """A config comes from outside, so any of its entries may be anything."""
    return float(value) if isinstance(value, int | float) and 1e-30 < value < 1e30 else None


def ropes_of(config: Mapping[str, Any], layer: int | None) -> list[Rope]:
    """Every rotation that the config names; the one that it gives this layer first."""
    table = next((each for key in ("rope_parameters", "rope_scaling") if isinstance(each := config.get(key), dict)), {})
    default = next(filter(None, (positive(config.get(key)) for key in ("rope_theta", "rotary_emb_base"))), None)
    by_type = {key: each for key, each in table.items() if isinstance(each, dict)} or {"full_attention": table}
    if local := positive(config.get("rope_local_base_freq")):
        by_type.setdefault("sliding_attention", {"rope_theta": local})
    kinds, period = config.get("layer_types"), positive(config.get("sliding_window_pattern"))
    own = "sliding_attention" if period and layer is not None and (layer + 1) % period else "full_attention"
    if isinstance(kinds, list) and layer is not None and layer < len(kinds):
        own = kinds[layer]
    ordered = (by_type[key] for key in sorted(by_type, key=lambda key: key != own))
    ropes = [Rope(base, each) for each in ordered if (base := positive(each.get("rope_theta")) or default or 0) > 1]
    if recorded := _recorded(config, layer):
        base, scale = positive(recorded.get("base")) or default or 1e4, positive(recorded.get("scale")) or 1.0
        ropes.append(Rope(max(base, 2), recorded | ({"type": "linear", "factor": 1 / scale} if scale != 1 else {})))
    return ropes


def _recorded(config: Mapping[str, Any], layer: int | None) -> dict[str, Any]:
    """What our own dumps say of the rotation that the loaded model had in this layer, whatever its config says."""
    entries = config.get("cacheoracle_rope")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(layers := entry.get("layers"), list) and layer in layers:
            return entry
    return {}


def configured_span(dims: int, config: Mapping[str, Any], layer: int | None) -> tuple[int, int] | None:
    """The rotary dims of a head, where the config says that they are not all of them."""
    table = config.get("rope_parameters")
    tables = [config, *([table] if isinstance(table, dict) else [])]
    keys = "partial_rotary_factor", "rotary_pct", "rope_pct"
    fraction = next(filter(None, (positive(each.get(key)) for each in tables for key in keys)), 0)
    trailing = int(positive(config.get("qk_rope_head_dim")) or 0)
    stated = positive(_recorded(config, layer).get("dims")) or positive(config.get("rotary_dim"))
    width = trailing or int(stated or dims * fraction + 1e-6)
    if not 2 <= width <= dims or width % 2:
        return None
    return (dims - width, dims) if trailing else (0, width)


def rotary_spans(dims: int, config: Mapping[str, Any], layer: int | None) -> list[tuple[int, int]]:
    """The dims that may be rotary, the likeliest first."""
    if dims > _MOST_DIMS:
        return []
    widths = [*(int(dims * fraction + 1e-6) for fraction in _FRACTIONS), *range(8, dims, 8)]
    spans = [
        configured_span(dims, config, layer),
        *((0, width) for width in widths),
        *((dims - w, dims) for w in (32, 64)),
    ]
    usable = (span for span in spans if span and span[0] >= 0 and span[1] - span[0] >= 4)
    return [span for span in dict.fromkeys(usable) if (span[1] - span[0]) % 2 == 0]
