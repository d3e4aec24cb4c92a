"""Installing a dump's tensors in a real cache, to see what each snapshot policy does to those very bits."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.align.axes import canonical
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.alterations import Alterations
from cacheoracle.pin.environment import machine_facts
from cacheoracle.pin.policies import POLICIES, Policies
from cacheoracle.pin.settings import RESTORES
from cacheoracle.progress import progress
from cacheoracle.reference.mlx.arrays import choose_device, stream_for
from cacheoracle.reference.mlx.snapshot_check import SnapshotCheck, try_policy
from cacheoracle.tensors.bits import convert, describe
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT32, Array, DType, holds
from cacheoracle.tensors.dump import Dump, Tensor, Witness
from cacheoracle.tensors.views import Mapped, Patched

_OUTPUTS = ("logits", "hidden", "next_tokens", "mtp.hidden", "mtp.logits")  # no snapshot holds these


@dataclass
class Combination:
    """This sums up one dtype, policy and way to restore, over all tensors."""

    dtype: DType
    policy: str
    restore: str
    by_snapshot: Alterations = field(default_factory=Alterations)
    by_restore: Alterations = field(default_factory=Alterations)
    damaged: dict[str, str] = field(default_factory=dict)  # "source", "bank" or "offsets": the first tensor

    def add(self, tensor: Tensor, bits: Array, trial: SnapshotCheck) -> None:
        self.by_snapshot.add(bits, trial.banked, self.dtype)
        self.by_restore.add(trial.banked, trial.restored, self.dtype)
        for part in ("source", "bank", "offsets"):
            if not getattr(trial, f"{part}_intact"):
                self.damaged.setdefault(part, tensor.label)


@dataclass
class ProbeResult:
    source: str
    dump: Dump  # under the policies that were asked for
    combinations: dict[tuple[DType, str, str], Combination] = field(default_factory=dict)
    changes: list[tuple[Tensor, Witness]] = field(default_factory=list)  # by any policy, at the tensor's own dtype
    installed: int = 0

    @property
    def intact(self) -> bool:
        return not any(each.damaged for each in self.combinations.values())


def probe(source: Dump, options: ReadOptions, policies: Policies, device: str | None = None) -> ProbeResult:
    """`options.dtype` is the dtype that the engine computes in."""
    provenance = {"policy": str(policies), **machine_facts(choose_device(device))}
    held = [tensor for tensor in source.ordered() if tensor.source is not None]
    left = len(source.tensors) - len(held)
    notes = [f"{left:,} tensors of {source.label} are hashes alone, so they were not probed."] if left else []
    dump = replace(source, tensors=[], kind="probe", provenance=provenance, run_id=uuid.uuid4().hex)
    probed = ProbeResult(source.label, replace(dump, notes=notes))
    with progress("Probing", sum(tensor.size for tensor in held)) as advance:
        for tensor in held:
            probed.dump.tensors.append(_probed(_prepared(tensor, options), policies, probed))
            advance(tensor.size)
    if not probed.installed:
        raise CacheOracleError(f"{source.label} holds the bytes of no cache array. Dump a layer with --layer.")
    return probed


def _prepared(tensor: Tensor, options: ReadOptions) -> Tensor:
    if tensor.hints.shapeless:
        raise CacheOracleError(f"{tensor.origin} has no header, so its shape is unknown. Pass --shape.")
    tensor = canonical(tensor.before_snapshot().measured(), options)
    target = options.dtype
    if target is None or not (target.is_float and tensor.dtype.is_float) or target == tensor.dtype:
        return tensor
    bits = tensor.bits()
    if (lost := convert(bits, tensor.dtype, target)[1]).any():
        index = [int(along) for along in np.unravel_index(int(lost.argmax()), lost.shape)]
        pattern = int(bits[tuple(index)])
        raise CacheOracleError(
            f"{tensor.origin}: {target} cannot hold {int(lost.sum()):,} of its values, the first at {index}: "
            f"{tensor.dtype.hex(pattern)} ({describe(pattern, tensor.dtype)}). Narrowing would lose bits, so this "
            f"is no export of {target}. Correct --dtype, or leave it out."
        )
    stored = tensor.dtype
    return tensor.viewed(Mapped(tensor.data, lambda chunk: convert(chunk, stored, target)[0], target))


def _probed(tensor: Tensor, policies: Policies, probed: ProbeResult) -> Tensor:
    """Return the tensor as its policy's snapshot holds it."""
    if tensor.name in _OUTPUTS or not tensor.size:
        return tensor
    probed.installed += 1
    as_rows = tensor.role is not None and len(tensor.shape) == 4
    witnesses: dict[str, Witness] = {}
    for dtype, bits in _widths(tensor):
        for policy in POLICIES:
            for restore in RESTORES:
                with stream_for(dtype):
                    trial = try_policy(bits, dtype, as_rows, policy, clone=restore == "clone")
                key = dtype, policy, restore
                probed.combinations.setdefault(key, Combination(*key)).add(tensor, bits, trial)
            if dtype == tensor.dtype:
                witnesses[policy] = Witness.between(policy, bits, trial.banked)
    probed.changes += [(tensor, witness) for witness in witnesses.values() if witness.indices.size]
    witness = witnesses[policies.of(tensor.groups) if tensor.groups else policies.default]
    if not witness.indices.size:
        return replace(tensor, witness=None if witness.policy == "raw" else witness)
    return tensor.viewed(Patched(tensor.data, witness.indices, witness.after), witness=witness)


def _widths(tensor: Tensor) -> Iterator[tuple[DType, Array]]:
    """Return the bits in their own dtype, and in bfloat16 and float32 where those hold them all."""
    bits = tensor.bits()
    yield tensor.dtype, bits
    for dtype in (BFLOAT16, FLOAT32):
        if dtype != tensor.dtype and (holds(dtype, tensor.dtype) or tensor.dtype == FLOAT32):
            converted, lost = convert(bits, tensor.dtype, dtype)
            if not lost.any():
                yield dtype, converted
