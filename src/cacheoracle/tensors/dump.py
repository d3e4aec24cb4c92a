"""Everything that runs a model yields a Dump of Tensors, and everything that judges takes two."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.parallel import complete
from cacheoracle.tensors.bits import from_numpy, values
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import Array, DType
from cacheoracle.tensors.hashes import raw_hash
from cacheoracle.tensors.health import Health
from cacheoracle.tensors.hints import Hints, Quantization
from cacheoracle.tensors.names import KV_AXES, TensorKey, stage_order
from cacheoracle.tensors.positions import Positions
from cacheoracle.tensors.sources import InMemory, Shape, Source, whole
from cacheoracle.tensors.survey import Survey
from cacheoracle.tensors.views import Patched, Reshaped

StateValue = int | float | bool | str | list[int] | None
State = dict[str, StateValue]  # "layers.3.offset": 46
_FROM_ZERO, _NO_HINTS = Positions(), Hints()  # both are immutable, so all tensors can share them


@dataclass(frozen=True, eq=False)
class Witness:
    """A witness records an array's bits before a lazy or deep snapshot, and which of them the snapshot changed."""

    policy: str
    raw: str
    indices: Array  # row-major, ascending
    before: Array
    after: Array

    @classmethod
    def between(cls, policy: str, before: Array, after: Array) -> "Witness":
        indices = np.flatnonzero(before != after)
        return cls(policy, raw_hash([before]), indices, before.ravel()[indices], after.ravel()[indices])


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    source: Source | None  # None where only the hashes were kept
    stage: str | None = None
    axes: tuple[str, ...] | None = None  # None: the usual ones for its name and rank
    raw: str | None = None  # as recorded; whoever reads all the bytes checks them against it
    value: str | None = None
    health: Health | None = None  # as recorded
    witness: Witness | None = None
    group: str | None = None  # "attention" or "recurrent"
    origin: str = ""  # the file and the name in it, for messages
    positions: Positions = _FROM_ZERO  # of the rows along its position axis
    quantization: Quantization | None = None
    hints: Hints = _NO_HINTS

    @classmethod
    def of(cls, name: str, array: Array, dtype: DType | None = None, *, copy: bool = True, **fields: Any) -> "Tensor":
        """Copy a NumPy array of values or, with `dtype`, of that dtype's bits.

        Pass `copy=False` only for an array that nothing will write to again.
        """
        bits, dtype = (array.view(dtype.storage), dtype) if dtype else from_numpy(array)
        return cls(name, dtype, bits.shape, InMemory(bits.copy() if copy else bits, dtype), **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def label(self) -> str:
        return f"{self.stage} {self.name}" if self.stage else self.name

    @property
    def key(self) -> TensorKey:
        return TensorKey.of(self.name)

    @property
    def layer(self) -> int | None:
        return self.key.layer

    @property
    def role(self) -> str | None:
        return self.key.role

    @property
    def axis_names(self) -> tuple[str, ...]:
        rank = len(self.shape)
        if self.axes is not None and len(self.axes) == rank:
            return self.axes
        if self.role and rank in (3, 4):
            return KV_AXES[-rank:]
        if self.name in ("logits", "hidden") and rank == 3:
            return ("batch", "position", "token" if self.name == "logits" else "dim")
        return tuple(f"axis{axis}" for axis in range(rank))

    @property
    def position_axis(self) -> int | None:
        return names.index("position") if "position" in (names := self.axis_names) else None

    @property
    def groups(self) -> tuple[str, ...]:
        """Return the policy groups that it belongs to. Outputs such as the logits belong to none."""
        if self.layer is None:
            return ()
        return "mtp" if self.key.mtp else "trunk", self.group or ("attention" if self.role else "recurrent")

    @property
    def data(self) -> Source:
        if self.source is None:
            way_out = "Dump it again" + ("." if self.layer is None else f" with --layer {self.layer}.")
            raise CacheOracleError(f"{self.origin or 'The dump'} holds only the hash of {self.label}. {way_out}")
        return self.source

    def bits(self) -> Array:
        """Return the whole array in memory, as unsigned integers."""
        return self.data.read(whole(self.shape))

    def values(self) -> Array:
        """Return the whole array in memory, as float32 or float64 numbers."""
        return values(self.bits(), self.dtype)

    def viewed(self, source: Source, **changes: Any) -> "Tensor":
        """Return the tensor with another source. What was recorded of the old bytes is dropped."""
        fresh: dict[str, Any] = {"raw": None, "value": None, "health": None, "witness": None}
        return replace(self, dtype=source.dtype, shape=source.shape, source=source, **(fresh | changes))

    def reshaped(self, shape: Shape, axes: tuple[str, ...] | None = None) -> "Tensor":
        """Return the same bytes in the same order, so that what is recorded of them still holds."""
        source = self.source if self.source is None or shape == self.shape else Reshaped(self.source, shape)
        return replace(self, shape=shape, source=source, axes=axes, hints=self.hints._replace(shapeless=False))

    def checked(self) -> "Tensor":
        """Use the recorded hash and witness now. Call this before making a view, which has neither."""
        return self if self.raw is None else self.before_snapshot().measured()

    def with_hints(self, **changes: Any) -> "Tensor":
        return replace(self, hints=self.hints._replace(**changes))

    def before_snapshot(self) -> "Tensor":
        """Return the tensor as its witness says that it was."""
        if self.witness is None or not self.witness.indices.size:
            return self
        source = self.source and Patched(self.source, self.witness.indices, self.witness.before)
        return replace(self, source=source, raw=self.witness.raw, value=None, witness=None)

    def check_hash(self, found: str) -> None:
        if self.raw is not None and found != self.raw:
            raise CacheOracleError(
                f"{self.origin}: the bytes of {self.label} hash to {found[:16]}, but the manifest records "
                f"{self.raw[:16]}. The dump was changed or damaged after it was written: dump it again."
            )

    def measured(self) -> "Tensor":
        """Return the tensor with its hashes and health. Its bytes must match the hash that is recorded, if any."""
        return measure_all([self])[0]


def measure_all(tensors: Sequence[Tensor], advance: Callable[[int], None] | None = None) -> list[Tensor]:
    """Measure many tensors at once, as `Tensor.measured` does. `advance` is told of the elements done."""
    surveys = {tensor: Survey(tensor.source, True, advance) for tensor in tensors if tensor.source is not None}
    complete(list(surveys.values()))
    measured = {}
    for tensor, survey in surveys.items():
        tensor.check_hash(survey.raw)
        measured[tensor] = replace(tensor, raw=survey.raw, value=survey.value, health=survey.health)
    return [measured.get(tensor, tensor) for tensor in tensors]


@dataclass(eq=False)
class Dump:
    label: str  # its path, or a few words for one in memory
    tensors: list[Tensor]
    kind: str = "foreign"  # or what made it: "model", "probe", "trace", "primitive" ...
    state: dict[str | None, State] = field(default_factory=dict)  # offsets, cursors and flags, by stage
    tokens: list[int] | None = None  # the prompt
    config: dict[str, Any] | None = None  # the model's config.json: geometry and RoPE settings
    provenance: dict[str, Any] = field(default_factory=dict)  # model, versions, device, switches ...
    plan: dict[str, Any] | None = None
    run_id: str | None = None
    in_execution_order: bool = False  # the list's own order stands, as for probes
    notes: list[str] = field(default_factory=list)  # what a reader should know, such as what was inferred

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(self.config)

    @property
    def stages(self) -> list[str | None]:
        return sorted({tensor.stage for tensor in self.tensors}, key=stage_order)

    def ordered(self) -> list[Tensor]:
        """Return the tensors in order of computation."""
        if self.in_execution_order:
            return sorted(self.tensors, key=lambda tensor: stage_order(tensor.stage))
        return sorted(self.tensors, key=lambda tensor: (stage_order(tensor.stage), tensor.key.order))

    def tensor(self, name: str, stage: str | None = None) -> Tensor:
        found = [tensor for tensor in self.tensors if tensor.name == name and stage in (None, tensor.stage)]
        if not found:
            raise CacheOracleError(f"{self.label} has no tensor {name}" + (f" in stage {stage}." if stage else "."))
        if len(found) > 1:
            stages = ", ".join(str(tensor.stage) for tensor in found)
            raise CacheOracleError(f"{self.label} has {name} in several stages ({stages}). Name one.")
        return found[0]
