"""Rotary embeddings: which dims are paired, and the frequencies that a config asks for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cacheoracle.tensors.config import ModelConfig, positive
from cacheoracle.tensors.dtypes import Array

_FRACTIONS = 1, 0.5, 0.25, 0.75, 0.4, 0.125, 0.375, 0.9
_MOST_DIMS = 1024


class Pairing(NamedTuple):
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
        """Return each pair as a complex number."""
        first, second = self.halves
        return np.asarray(numbers[..., first] + 1j * numbers[..., second])

    def rotate(self, numbers: Array, angles: Array, gain: float = 1.0) -> Array:
        points = self.points(numbers) * (gain * np.exp(1j * angles))
        rotated = numbers.astype(np.float64)
        rotated[..., self.halves[0]], rotated[..., self.halves[1]] = points.real, points.imag
        return rotated


@dataclass(frozen=True)
class RopeSchedule:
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
        """Return the radians for each position as [pair], or as [base, pair] for other bases than its own."""
        base = np.asarray(self.base) if bases is None else bases[:, None]
        plain: Array = base ** (-np.arange(0, dims, 2) / dims)
        if not self.scaling:
            return plain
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

    def with_factor(self, factor: float) -> "RopeSchedule":
        return replace(self, scaling={**self.scaling, "factor": factor})

    def _number(self, key: str, default: float) -> float:
        return positive(self.scaling.get(key)) or default


PLAIN = RopeSchedule(1e4)  # for trying other bases, with no scaling
_MSCALES = ("mscale", 1.0), ("mscale_all_dim", 0.0)
_BETAS = ("beta_fast", 32.0), ("beta_slow", 1.0)


def rotary_spans(dims: int, config: ModelConfig, layer: int | None) -> list[tuple[int, int]]:
    """Return the ranges of dims that may be rotary, the likeliest first."""
    if dims > _MOST_DIMS:
        return []
    widths = [*(int(dims * fraction + 1e-6) for fraction in _FRACTIONS), *range(8, dims, 8)]
    spans = [config.rotary_span(dims, layer), *((0, width) for width in widths), (dims - 32, dims), (dims - 64, dims)]
    usable = (span for span in spans if span and span[0] >= 0 and span[1] - span[0] >= 4)
    return [span for span in dict.fromkeys(usable) if (span[1] - span[0]) % 2 == 0]
