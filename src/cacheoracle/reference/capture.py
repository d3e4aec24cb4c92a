"""Read the tensors and the state of a live cache under a policy, with the witness."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.policies import RAW, Policies
from cacheoracle.reference.backend import Backend
from cacheoracle.reference.entries import backend_in, leaves, snapshot_entry
from cacheoracle.reference.logical import DeviceArray, LogicalState, Part
from cacheoracle.tensors.bits import is_nan
from cacheoracle.tensors.dump import Dump, State, Tensor, Witness
from cacheoracle.tensors.health import unused_nans
from cacheoracle.tensors.sources import boxes

TakeSnapshot = Callable[[str, Any, str], Any]  # (name, entry, policy) gives the snapshot, as an entry


class Capture:
    """This holds one stage. Lazy and deep snapshots are read when `tensors` is first asked for."""

    def __init__(self, backend: Backend, stage: str | None, layers: Collection[int] = ()) -> None:
        self.backend, self.stage = backend, stage
        self.state: State = {}
        self.notes: list[str] = []
        self._layers = layers
        self._read: list[Tensor] = []
        self._held: list[tuple[Tensor, str, DeviceArray]] = []

    def add(self, name: str, part: Part, group: str | None = None, copy: bool = True) -> None:
        self._read.append(self._drop_unwanted_bytes(self._tensor(name, part, group, copy)))

    def hold(self, name: str, part: Part, group: str, policy: str, snapshot: DeviceArray) -> None:
        self._held.append((self._tensor(name, part, group, copy=True), policy, snapshot))

    @property
    def has_lazy_snapshot(self) -> bool:
        """A lazy snapshot is meant to be read after the cache has been written to again."""
        return any(policy == "lazy" for _, policy, _ in self._held)

    @cached_property
    def tensors(self) -> list[Tensor]:
        while self._held:
            before, policy, snapshot = self._held.pop()
            bits, dtype = self.backend.to_bits(snapshot, True)
            if (dtype, bits.shape) != (before.dtype, before.shape):
                raise CacheOracleError(
                    f"The {policy} snapshot turned {before.label} from {before.dtype} {list(before.shape)} into "
                    f"{dtype} {list(bits.shape)}. Check the runtime's snapshot, or dump with --policy raw."
                )
            witness = Witness.between(policy, before.bits(), bits)
            stored = Tensor.of(before.name, bits, dtype, copy=False).source
            self._read.append(self._drop_unwanted_bytes(replace(before, source=stored, witness=witness)))
        return Dump("", self._read).ordered()

    def dump(self, label: str = "the live cache") -> Dump:
        return Dump(label, self.tensors, "model", {self.stage: self.state}, notes=self.notes)

    def _tensor(self, name: str, part: Part, group: str | None, copy: bool) -> Tensor:
        bits, dtype = self.backend.to_bits(part.array, copy)
        tensor = Tensor.of(name, bits, dtype, copy=False, stage=self.stage, axes=part.axes, group=group)
        return replace(tensor, positions=part.positions, quantization=part.quantization)

    def _drop_unwanted_bytes(self, tensor: Tensor) -> Tensor:
        wanted = not self._layers or tensor.layer is None or tensor.layer in self._layers
        return tensor if wanted else replace(tensor.measured(), source=None)


def capture(
    cache: Sequence[Any],
    policies: Policies = RAW,
    stage: str | None = None,
    layers: Collection[int] = (),
    hold: TakeSnapshot | None = None,
    final: bool = False,
    backend: Backend | None = None,
) -> Capture:
    """Layers outside `layers` keep only their hashes. A `final` cache is not written again, so it is not copied."""
    if not isinstance(cache, list | tuple):
        raise CacheOracleError(
            f"A {type(cache).__name__} is no cache. Pass mlx-lm's list of entries, or a transformers Cache."
        )
    backend = backend or backend_in(cache)
    taken, hold = Capture(backend, stage, layers), hold or (lambda name, entry, policy: snapshot_entry(entry, policy))
    nan_in_unused = []
    for prefix, entry in leaves(cache):
        live = backend.logical_state(entry)
        policy = policies.of(groups_of(prefix, live))
        held = backend.logical_state(hold(prefix, entry, policy)).parts if policy != "raw" and live.parts else {}
        for name, part in live.parts.items():
            if policy == "raw":
                taken.add(f"{prefix}.{name}", part, live.group, copy=not final)
            elif name in held:
                taken.hold(f"{prefix}.{name}", part, live.group, policy, held[name].array)
            else:
                raise CacheOracleError(f"The {policy} snapshot lost {prefix}.{name}. Check the runtime's snapshot.")
            if part.unused is not None and _holds_nan(part.unused):
                nan_in_unused.append(f"{prefix}.{name}")
        taken.state.update({f"{prefix}.{name}": value for name, value in live.state.items()})
        if live.note and live.note not in taken.notes:
            taken.notes.append(live.note)
    if nan_in_unused:
        taken.notes.append(f"There is {unused_nans(nan_in_unused, stage)}")
    return taken


def live_arrays(cache: Sequence[Any]) -> dict[str, DeviceArray]:
    """Return the logical arrays by their names in a dump, as they are before any policy."""
    return {
        f"{prefix}.{name}": part.array
        for prefix, entry in leaves(cache)
        for name, part in backend_in(cache).logical_state(entry).parts.items()
    }


def require_cached(tensors: Sequence[Tensor]) -> None:
    if all(tensor.layer is None for tensor in tensors):
        raise CacheOracleError("The forward left the cache empty. Check that the runtime passes it to the model.")


def groups_of(prefix: str, live: LogicalState) -> tuple[str, ...]:
    """Return an entry's policy groups. One that belongs to no layer, such as `mtp.hidden`, has none."""
    return ("mtp" if prefix.startswith("mtp.") else "trunk", live.group) if "layers." in prefix else ()


def _holds_nan(array: DeviceArray) -> bool:
    bits, dtype = backend_in(array).to_bits(array, False)
    return dtype.is_float and any(is_nan(bits[box], dtype).any() for box in boxes(bits.shape))
