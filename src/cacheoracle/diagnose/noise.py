"""The rounding noise of a correct engine, measured by running the reference at that engine's precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from cacheoracle.diagnose.observations import Observation
from cacheoracle.reference.editing.operations import Attention, Linear, Operation, Rope
from cacheoracle.reference.editing.run import Edit
from cacheoracle.reference.editing.structure import Structure
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType
from cacheoracle.tensors.names import TensorKey

_FLOAT32_SUMS = 6.0  # epsilons that a long sum loses when it is added up in order
_FLOAT32_ULPS = 2.0  # that any operation may be off, also before the first product
_NUDGE = 0.15  # epsilons, which is enough to make a fresh choice of each rounding and adds little noise
_POOL = 1 << 20
_FLOOR_GROWTH = 1.5  # an error grows on its way through the next layers
_PRIOR_ROWS = 12  # a channel's noise is taken as average until this many rows have shown otherwise


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise of one tensor."""

    weights: Array  # one over the standard deviation of each element
    samples: Array  # [run, row, channel], already multiplied by the weights
    size: float  # the relative L2 error

    @cached_property
    def squares(self) -> float:
        """The sum of a sample's squares, on average."""
        return float(np.vdot(self.samples, self.samples)) / len(self.samples)

    def hidden(self, error: Array, relative_error: float) -> float:
        """Return the largest relative size of a fault, which adds up with the noise to the engine's error.

        What all correct runs have in common is known, and hides nothing: a coarse format may round alike in each.
        """
        common, runs = self.samples.mean(0), len(self.samples)
        parts = error - common, (self.samples - common) / math.sqrt(runs - 1), self.samples / math.sqrt(runs)
        left, spread, whole = (float(np.linalg.norm(each / self.weights.astype(np.float64))) for each in parts)
        beyond_common = (left + max(left, spread)) / whole * self.size if whole else math.inf
        return min(relative_error + self.size, beyond_common)

    @classmethod
    def measure(
        cls, observation: Observation, plain: Array, noisy: Sequence[Array], floor: Array | None = None
    ) -> "Noise":
        """The variance is modelled as a row's times a channel's, plus the rounding of the element itself.

        `floor` adds a relative error at each position.
        """
        errors = np.stack([each - plain for each in noisy]).astype(np.float64)
        numbers = np.where(np.abs(plain) < 1e9, plain, 0).astype(np.float64)
        squares, typical = np.mean(errors**2, 0), float(np.mean(numbers**2)) or 1.0
        least = 1e-4 * FLOAT32.epsilon**2 * typical
        by_row = squares.mean(1, keepdims=True) + least
        by_channel = ((squares / by_row).sum(0) + _PRIOR_ROWS / len(noisy)) / (len(squares) + _PRIOR_ROWS / len(noisy))
        by_row = (squares / by_channel).mean(1, keepdims=True)
        by_row = np.maximum(by_row, np.median(by_row) / 2) + least
        rounding = (min(observation.precision.epsilon, 2**-7) * numbers) ** 2 / 48 + (
            _FLOAT32_ULPS * FLOAT32.epsilon * numbers
        ) ** 2
        variance = by_row * by_channel + rounding + (_spacing(errors) / 4) ** 2
        if floor is not None:
            variance += (_FLOOR_GROWTH * floor[observation.positions, None]) ** 2 * np.mean(
                numbers**2, 1, keepdims=True
            )
        weights = 1 / np.sqrt(variance)
        return cls(
            weights.astype(np.float32), (errors * weights).astype(np.float32), float(np.sqrt(squares.mean() / typical))
        )


def _spacing(errors: Array) -> float:
    """Return the spacing of the grid, for a tensor that the model itself rounds coarsely, and else 0.

    Such a tensor is mostly exact, and any of its elements may be one point of the grid off.
    """
    sizes = np.abs(errors[errors != 0])
    return float(np.median(sizes)) if 0 < sizes.size < errors.size / 4 else 0.0


@cache
def _normal_pool() -> Array:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32)


def _normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A random stretch of one pool is as good as fresh numbers, which take as long to draw as a product does."""
    if (size := math.prod(shape)) > _POOL // 2:
        return random.standard_normal(shape, np.float32)
    return _normal_pool()[random.integers(_POOL - size) :][:size].reshape(shape)


def noise_edits(structure: Structure, observations: Sequence[Observation], dtype: DType, seed: int) -> list[Edit]:
    """Return edits that make a run round differently for each seed, and attend to a cache as coarse as the engine's."""
    random = np.random.default_rng(seed)

    def nudged(operation: Operation) -> Operation:
        def nudge(result: Array) -> Array:
            noise = _normal(random, result.shape) * np.float32(dtype.epsilon)
            if dtype != FLOAT32:
                return np.asarray(result * (1 + _NUDGE * noise))
            return np.asarray(result + _FLOAT32_SUMS * noise * np.sqrt(np.mean(result**2, -1, keepdims=True)))

        return operation.then(nudge)

    errors: dict[int, Array] = {}
    gain = 1 + random.uniform(-0.5, 0.5) * dtype.epsilon

    def other_angles(rope: Rope) -> Rope:
        """Each library rounds its float32 frequencies and angles in its own way, and the gain of a scaled RoPE."""
        error = errors.setdefault(rope.dims, random.standard_normal(rope.dims // 2) * 2 * FLOAT32.epsilon)
        return replace(
            rope, frequencies=rope.frequencies * (1 + error), gain=rope.gain if rope.gain == 1 else rope.gain * gain
        )

    edits = [Edit(structure.find(Linear), nudged), Edit(structure.find(Rope), other_angles)]
    coarse = {
        TensorKey.of(each.name).role: each
        for each in observations
        if TensorKey.of(each.name).is_kv and (each.quantization or each.precision.epsilon > dtype.epsilon)
    }

    def coarse_cache(attention: Attention) -> Attention:
        arrays = {role: getattr(attention, str(role)) for role in coarse}
        stored = {str(role): replace(coarse[role], width=each.shape[-1]).stored(each) for role, each in arrays.items()}
        return replace(attention, **stored)  # type: ignore[arg-type]

    return [*edits, Edit(structure.find(Attention), coarse_cache)] if coarse else edits
