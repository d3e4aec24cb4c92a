"""How much rounding noise a correct engine may show in each tensor. docs/causes.md gives the method."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.precision import tf32_epsilon
from cacheoracle.causes.profile import Profile
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array, DType

RowErrors = tuple[Array, Array]  # positions, and the error at each


@dataclass(frozen=True)
class NoiseLimit:
    """What noise may do to one tensor, in relative L2 errors."""

    epsilon: float
    depth: int  # the number of layers through which noise can have grown
    floor: float  # the expected error
    limit: float  # a larger error is a defect
    exact_so_far: bool = False
    earlier_rows: RowErrors | None = None  # from one layer earlier
    measured: bool = False
    inherited: bool = False  # the floor is the damage of an earlier cause, so it may have any structure

    @property
    def row_limit(self) -> float:
        usual = self.floor * min(th.ROW_LIMIT + th.ROW_LIMIT_PER_LAYER * max(self.depth - 1, 0), th.DEEP_ROW_LIMIT)
        fine = self.depth >= th.SINK_DEPTH and self.epsilon < BFLOAT16.epsilon
        return max(usual, min(th.RARE_SINK * usual, th.REROUTED_ROW)) if fine else usual

    def scaled(self, factor: float) -> "NoiseLimit":
        return replace(self, floor=self.floor * factor, limit=min(self.limit * factor, th.MOST_NOISE))


def epsilon_of(dtype: DType) -> float:
    """Return the epsilon of a computation with results of this dtype. fp8 only stores, and counts as quantization."""
    return dtype.epsilon * th.LONG_SUMS if dtype.size >= 4 else min(dtype.epsilon, BFLOAT16.epsilon)


def estimate(epsilon: float, depth: float) -> float:
    """Return the expected error. Roundings are independent, so their squares add up."""
    return th.FIRST_LAYER_NOISE * epsilon * math.sqrt(1 + th.ROUNDINGS_PER_LAYER * depth)


@dataclass(frozen=True)
class NoiseModel:
    """What the tensors of a stage have shown about its noise so far. Each `with_` method returns a new model."""

    epsilon: float
    layers: int  # in the model's trunk
    angle_error: float  # at the last position
    tf32: bool = False  # the matrix products round their inputs to 10 bits
    code_step: float = 0.0  # between the codes of a quantized cache
    same_codes: bool = False  # both sides quantize, and in the same way
    codes_differ: bool = False  # in some quantized tensor so far
    code_error: float = 0.0  # what quantization did to the first layer
    exact_through: int | None = None  # the last layer up to which every bit is equal
    noisy_tensors: int = 0
    layer_errors: Mapping[int, float] = field(default_factory=dict)  # of the keys and values of the last few layers
    row_errors: Mapping[int, RowErrors] = field(default_factory=dict)  # likewise, by row

    @classmethod
    def of(cls, pairs: Collection[TensorPair], layers: int) -> "NoiseModel":
        """A model computes in its coarsest dtype, whatever its float32 states and logits are stored in."""
        layered = [pair for pair in pairs if pair.layer is not None]
        sides = (side for pair in layered for side in (pair.stored.native, pair.stored.oracle))
        epsilon = min(max((side.dtype.epsilon for side in sides), default=0.0), BFLOAT16.epsilon)
        length = max((pair.positions.of(pair.rows) for pair in layered if pair.role), default=0)
        tf32 = tf32_epsilon(layered) if epsilon < FLOAT16.epsilon else 0.0
        return cls(max(epsilon, tf32), layers, length * th.ANGLE_ERROR, tf32 > 0)

    def with_precision(self, pair: TensorPair, profile: Profile | None = None) -> "NoiseModel":
        """Take in a tensor's precision. Whatever is computed from a coarsely rounded tensor is as coarse."""
        dtypes = profile.precisions if profile else (pair.native.dtype, pair.oracle.dtype)
        epsilon = max(self.epsilon, *map(epsilon_of, dtypes))
        if not pair.step:
            return self if epsilon == self.epsilon else replace(self, epsilon=epsilon)
        return replace(self, epsilon=epsilon, code_step=max(self.code_step, pair.step), same_codes=pair.same_codes)

    def with_clean(self, pair: TensorPair, error: float, profile: Profile | None = None) -> "NoiseModel":
        """Take in the error of a tensor that has proven to be clean."""
        layer, noisy = self._layer_of(pair), self.noisy_tensors + (error > 0)
        if layer is None:
            return replace(self, noisy_tensors=noisy)
        exact = self.exact_through if noisy else layer if pair.role == "values" else layer - 1
        errors, rows = self.layer_errors, self.row_errors
        if pair.role:
            errors = {at: errors[at] for at in range(layer - th.EARLIER_LAYERS, layer) if at in errors}
            errors |= {layer: max(self.layer_errors.get(layer, 0.0), error)}
        if pair.role and profile:
            positions, by_row = pair.positions.of_rows(profile.rows), profile.by_row
            if layer in rows and np.array_equal(rows[layer][0], positions):
                by_row = np.maximum(by_row, rows[layer][1])
            rows = {at: each for at, each in rows.items() if at == layer - 1} | {layer: (positions, by_row)}
        model = replace(self, noisy_tensors=noisy, exact_through=exact, layer_errors=errors, row_errors=rows)
        if not (pair.step and error):
            return model
        return replace(model, codes_differ=True, code_error=max(self.code_error, error if layer == 0 else 0.0))

    def limit_for(self, pair: TensorPair) -> NoiseLimit:
        if pair.layer is None and self._no_code_moved:
            return replace(self, code_step=0.0, same_codes=False).limit_for(pair)
        layer, depth = self._layer_of(pair), self.noisy_tensors // th.PROBES_PER_LAYER + 1
        if layer is not None:
            since_exact = min(layer, max(layer - (self.exact_through or 0), 0))
            # Any other tensor, such as a second cache in the same layer, may come after the layer's attention.
            depth = since_exact if pair.role and pair.key.part[0] not in "123456789" else since_exact + 1
        noise = self._estimated(depth, rotated=depth > 0 or pair.role == "keys")
        limit, rows = noise.limit, self.row_errors.get(layer - 1) if layer else None
        earlier = [x for at, x in self.layer_errors.items() if layer and layer - th.EARLIER_LAYERS <= at < layer]
        is_output = pair.layer is None
        leaps = self.same_codes and self.code_step > th.GROSS  # one element a step apart moves many in the next layer
        if pair.role and depth == 0:
            limit = th.FIRST_LAYER_LIMIT * noise.floor
        elif earlier and (pair.role or is_output) and not leaps:
            limit = min(max(th.LAYER_GROWTH * max(earlier), th.LOWEST_LIMIT * noise.floor), limit)
        # Among few rows, one amplified row weighs on the whole. For an output, the last layer has shown which they are.
        if pair.positional and is_output and rows:
            limit = max(limit, th.LAYER_GROWTH * float(rows[1][-pair.rows :].max()))
        elif pair.positional:
            limit = max(limit, th.ROW_IN_TENSOR * min(noise.row_limit, th.MOST_ROW_NOISE) / math.sqrt(pair.rows + 1))
        return replace(noise, limit=min(limit, th.MOST_NOISE), earlier_rows=rows)

    def loosest_limit(self) -> NoiseLimit:
        """Return the limit for a tensor that may hold any layer's data."""
        return self._estimated(self.layers, rotated=True)

    @property
    def _no_code_moved(self) -> bool:
        """Return whether the two sides have equal codes beyond the first layer. Then quantization adds no noise."""
        return self.same_codes and (self.exact_through or 0) > 0 and not self.codes_differ

    def _estimated(self, depth: int, *, rotated: bool) -> NoiseLimit:
        # Quantization touches the cache alone and not the residual stream, so its error grows more slowly.
        first = max(estimate(self.code_step, 0), self.code_error if depth else 0)
        growth = min(math.sqrt(1 + th.QUANTIZED_PER_LAYER * depth), th.QUANTIZED_GROWTH)
        quantization, spread = first * growth, th.QUANTIZED_LIMIT
        if self.same_codes:  # then the sides differ only where noise carries a value over to the next code
            flips = th.CODE_FLIPS * math.sqrt(estimate(BFLOAT16.epsilon, depth) * self.code_step)
            quantization = min(quantization, flips)
            spread *= math.sqrt(2)
        epsilon = max(self.epsilon, self.angle_error) if rotated else self.epsilon
        floor = min(math.hypot(estimate(epsilon, depth), quantization), th.MOST_NOISE / th.LOWEST_LIMIT)
        limit = min(math.hypot(th.HIGHEST_LIMIT * estimate(epsilon, depth), spread * quantization), th.MOST_NOISE)
        return NoiseLimit(max(epsilon, self.code_step), depth, floor, limit, not self.noisy_tensors)

    def _layer_of(self, pair: TensorPair) -> int | None:
        """The outputs and the layers of an MTP head count as coming after the trunk."""
        if pair.layer is not None:
            return pair.layer + self.layers if pair.key.mtp else pair.layer
        return self.layers if self.layers and pair.name.rpartition(".")[2] in ("logits", "hidden") else None
