"""From a live cache to tensors and state, under a policy, with the witness."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.policies import RAW, Policies
from cacheoracle.reference.mlx.arrays import MxArray, snapshot_array, to_bits
from cacheoracle.reference.mlx.caches import logical_state
from cacheoracle.reference.mlx.caches.logical import Logical, Part
from cacheoracle.reference.mlx.entries import copy_entry, leaves
from cacheoracle.tensors.bits import is_nan
from cacheoracle.tensors.dump import Dump, State, Tensor, Witness
from cacheoracle.tensors.health import unused_nans
from cacheoracle.tensors.sources import boxes

Hold = Callable[[str, Any, str], Any]  # from an entry's name, the entry and a policy to the snapshot, as an entry


class Capture:
    """One stage. Lazy and deep snapshots are read when `tensors` is first asked for."""

    def __init__(self, stage: str | None, layers: Collection[int] = ()) -> None:
        self.stage = stage
        self.state: State = {}
        self.notes: list[str] = []
        self._layers = layers
        self._read: list[Tensor] = []
        self._held: list[tuple[Tensor, str, MxArray]] = []

    def add(self, name: str, part: Part, group: str | None = None, copy: bool = True) -> None:
        self._read.append(self._thinned(self._tensor(name, part, group, copy)))

    def hold(self, name: str, part: Part, group: str, policy: str, snapshot: MxArray) -> None:
        self._held.append((self._tensor(name, part, group, copy=True), policy, snapshot))

    @property
    def waiting(self) -> bool:
        """Whether it holds a lazy snapshot, which is meant to be read after the run has moved on."""
        return any(policy == "lazy" for _, policy, _ in self._held)

    @cached_property
    def tensors(self) -> list[Tensor]:
        while self._held:
            before, policy, snapshot = self._held.pop()
            bits, dtype = to_bits(snapshot)
            if (dtype, bits.shape) != (before.dtype, before.shape):
                raise CacheOracleError(
                    f"The {policy} snapshot turned {before.label} from {before.dtype} {list(before.shape)} into "
                    f"{dtype} {list(bits.shape)}. Check the runtime's snapshot, or dump with --policy raw."
                )
            witness = Witness.between(policy, before.bits(), bits)
            stored = Tensor.of(before.name, bits, dtype).source
            self._read.append(self._thinned(replace(before, source=stored, witness=witness)))
        return Dump("", self._read).ordered()

    def dump(self, label: str = "the live cache") -> Dump:
        return Dump(label, self.tensors, "model", {self.stage: self.state}, notes=self.notes)

    def _tensor(self, name: str, part: Part, group: str | None, copy: bool) -> Tensor:
        bits, dtype = to_bits(part.array, copy)
        return Tensor.of(
            name,
            bits,
            dtype,
            stage=self.stage,
            axes=part.axes,
            group=group,
            positions=part.positions,
            quantization=part.quantization,
        )

    def _thinned(self, tensor: Tensor) -> Tensor:
        wanted = not self._layers or tensor.layer is None or tensor.layer in self._layers
        return tensor if wanted else replace(tensor.measured(), source=None)


def capture(
    cache: Sequence[Any],
    policies: Policies = RAW,
    stage: str | None = None,
    layers: Collection[int] = (),
    hold: Hold | None = None,
    final: bool = False,
) -> Capture:
    """With `layers`, the others keep only their hashes. A `final` cache is never written again, so it is not copied."""
    if not isinstance(cache, list | tuple):
        raise CacheOracleError(f"A cache is a list with an entry for each layer, not a {type(cache).__name__}.")
    taken, hold = Capture(stage, layers), hold or _hold
    poisoned = []
    for prefix, entry in leaves(cache):
        live = logical_state(entry)
        policy = policies.of(groups_of(prefix, live))
        held = logical_state(hold(prefix, entry, policy)).parts if policy != "raw" and live.parts else {}
        for name, part in live.parts.items():
            if policy == "raw":
                taken.add(f"{prefix}.{name}", part, live.group, copy=not final)
            elif name in held:
                taken.hold(f"{prefix}.{name}", part, live.group, policy, held[name].array)
            else:
                raise CacheOracleError(f"The {policy} snapshot lost {prefix}.{name}. Check the runtime's snapshot.")
            poisoned += [f"{prefix}.{name}"] * (part.unused is not None and _holds_nan(part.unused))
        taken.state.update({f"{prefix}.{name}": value for name, value in live.state.items()})
        if live.note and live.note not in taken.notes:
            taken.notes.append(live.note)
    if poisoned:
        taken.notes.append(f"There is {unused_nans(poisoned, stage)}")
    return taken


def live_arrays(cache: Sequence[Any]) -> dict[str, MxArray]:
    """The logical arrays by their names in a dump, as they are before any policy."""
    return {
        f"{prefix}.{name}": part.array
        for prefix, entry in leaves(cache)
        for name, part in logical_state(entry).parts.items()
    }


def require_cached(tensors: Sequence[Tensor]) -> None:
    if all(tensor.layer is None for tensor in tensors):
        raise CacheOracleError("The forward left the cache empty. Check that the runtime passes it to the model.")


def groups_of(prefix: str, live: Logical) -> tuple[str, ...]:
    """What is no layer's state, such as the hidden row that an MTP head waits with, is in no group."""
    return ("mtp" if prefix.startswith("mtp.") else "trunk", live.group) if "layers." in prefix else ()


def _hold(prefix: str, entry: Any, policy: str) -> Any:
    return copy_entry(entry, lambda array: snapshot_array(array, policy))


def _holds_nan(array: MxArray) -> bool:
    bits, dtype = to_bits(array, copy=False)
    return dtype.is_float and any(is_nan(bits[box], dtype).any() for box in boxes(bits.shape))
