"""How much rounding noise a correct engine may show in each tensor. docs/noise.md derives the figures."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.causes.exhibit import Exhibit
from cacheoracle.causes.profile import Profile
from cacheoracle.tensors.dtypes import BFLOAT16, Array, DType

_FIRST_LAYER = 0.4  # two correct engines part by this many epsilons in the first layer
_LONG_SUMS = 64  # float32 and float64 lose more in their sums than in storing them
_ANGLE_ERROR = 2.0**-23  # radians for each position, where angles are computed in float32
_CODE_RANGE = 5.0  # the codes of a group span about this many times its root mean square
_GROWTH = 3.0  # from one layer to the next
_CEILING = 5.0  # times the estimate
_AMPLIFIED = 15  # times the floor
_REROUTED = 0.08
_MOST = 0.5  # unrelated tensors are 1.4 apart, so no noise may come near that
_PROBES_PER_LAYER = 4


@dataclass(frozen=True)
class Allowance:
    """Relative L2 errors."""

    epsilon: float
    depth: int  # the layers through which noise can have grown
    floor: float  # what is expected
    limit: float  # what is a defect
    exact_so_far: bool = False
    history: tuple[Array, Array] | None = None  # the positions and errors of the rows one layer earlier
    measured: bool = False
    inherited: bool = False  # the floor is damage from an earlier cause, which has a shape of its own

    @property
    def amplified(self) -> float:
        """The error of one row. A token on the brink of becoming an attention sink multiplies its noise."""
        usual = self.floor * min(2.5 + 1.8 * max(self.depth - 1, 0), _AMPLIFIED)
        # Some do so much more, which a fine dtype can allow for and still see a token take another route.
        fine = self.depth >= 3 and self.epsilon < BFLOAT16.epsilon
        return max(usual, min(3 * usual, _REROUTED)) if fine else usual

    def loosened(self, factor: float) -> "Allowance":
        return replace(self, floor=self.floor * factor, limit=min(self.limit * factor, _MOST))


def epsilon_of(dtype: DType) -> float:
    return dtype.epsilon * (_LONG_SUMS if dtype.size >= 4 else 1)


def estimate(epsilon: float, depth: float) -> float:
    """Each layer adds two independent roundings of the size of the first."""
    return _FIRST_LAYER * epsilon * math.sqrt(1 + 2 * depth)


@dataclass
class Floor:
    """Follows one stage in order of computation, and learns from the tensors that prove clean."""

    epsilon: float
    layers: int  # in the model's trunk
    angle_error: float  # at the last position
    _step: float = 0.0  # between the codes of a quantized cache
    _same_codes: bool = False  # both sides quantize, and in the same way
    _exact_through: int | None = None  # the last layer up to which all is equal in its bits
    _noisy: int = 0  # tensors so far
    _seen: dict[int, float] = field(default_factory=dict)  # the largest error of each layer's keys and values
    _rows: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, exhibits: list[Exhibit], layers: int) -> "Floor":
        """A model computes in its coarsest dtype, whatever its float32 states and logits are stored in."""
        layered = [each for each in exhibits if each.layer is not None]
        sides = (side for each in layered for side in (each.pair.native, each.pair.oracle))
        stored = min(max((side.dtype.epsilon for side in sides), default=0.0), BFLOAT16.epsilon)
        positions = max((each.first + each.rows for each in layered if each.role), default=0)
        return cls(stored, layers, positions * _ANGLE_ERROR)

    def meet(self, exhibit: Exhibit, profile: Profile | None = None) -> None:
        """Whatever is computed from a coarsely rounded tensor is as coarse."""
        dtypes = profile.precisions if profile else (exhibit.a.dtype, exhibit.b.dtype)
        self.epsilon = max(self.epsilon, *map(epsilon_of, dtypes))
        if exhibit.quantized_bits:
            self._same_codes = exhibit.code_bits > 0
            self._step = max(self._step, _CODE_RANGE / 2**exhibit.quantized_bits)

    def allowance(self, exhibit: Exhibit) -> Allowance:
        layer = self._layer(exhibit)
        depth = self._noisy // _PROBES_PER_LAYER + 1 if layer is None else layer + (exhibit.role is None)
        if layer is not None and self._exact_through is not None:
            depth = min(depth, max(layer - self._exact_through, 0) + (exhibit.role is None))
        allowance = self._estimated(depth, rotated=depth > 0 or exhibit.role == "keys")
        floor = allowance.floor
        limit, history = allowance.limit, self._rows.get(layer - 1) if layer else None
        earlier = [self._seen[at] for at in (layer - 1, layer - 2, layer - 3) if at in self._seen] if layer else []
        output = exhibit.layer is None
        if exhibit.role and depth == 0:
            limit = 2.5 * floor
        elif earlier and (exhibit.role or output):
            limit = min(max(_GROWTH * max(earlier), 2 * floor), limit)
        # Among few rows, one amplified row weighs on the whole. For an output, the last layer has shown which they are.
        if exhibit.positional and output and history:
            limit = max(limit, _GROWTH * float(history[1][-exhibit.rows :].max()))
        elif exhibit.positional:
            limit = max(limit, 1.25 * allowance.amplified / math.sqrt(exhibit.rows + 1))
        return replace(allowance, limit=min(limit, _MOST), history=history)

    def loosest(self) -> Allowance:
        """For a tensor that may hold any layer's data."""
        return self._estimated(self.layers, rotated=True)

    def record(self, exhibit: Exhibit, error: float, profile: Profile | None = None) -> None:
        """A clean tensor's error."""
        layer = self._layer(exhibit)
        self._noisy += error > 0
        if layer is None:
            return
        if not self._noisy:
            self._exact_through = layer - (exhibit.role != "values")
        if exhibit.role:
            self._seen[layer] = max(self._seen.get(layer, 0.0), error)
        if exhibit.role and profile:
            positions, errors = exhibit.first + profile.rows, profile.by_row
            if layer in self._rows and np.array_equal(self._rows[layer][0], positions):
                errors = np.maximum(errors, self._rows[layer][1])
            self._rows = {at: rows for at, rows in self._rows.items() if at == layer - 1} | {layer: (positions, errors)}

    def _estimated(self, depth: int, *, rotated: bool) -> Allowance:
        """Quantization touches the cache alone and not the residual stream, so its error grows more slowly."""
        quantization = estimate(self._step, depth / 4)
        if self._same_codes:  # then they part only where noise carries a value over to the next code
            quantization = min(quantization, 2 * math.sqrt(estimate(BFLOAT16.epsilon, depth) * self._step))
        epsilon = max(self.epsilon, self.angle_error * rotated)
        floor = min(math.hypot(estimate(epsilon, depth), quantization), _MOST / 2)
        return Allowance(max(epsilon, self._step), depth, floor, min(floor * _CEILING, _MOST), not self._noisy)

    def _layer(self, exhibit: Exhibit) -> int | None:
        if exhibit.layer is not None:
            return exhibit.layer + self.layers * exhibit.name.startswith("mtp.")
        return self.layers if self.layers and exhibit.name.rpartition(".")[2] in ("logits", "hidden") else None
