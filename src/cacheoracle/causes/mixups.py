"""Whole tensors under the wrong name: swapped keys and values, layers out of order, one layer many times."""

from collections import Counter
from dataclasses import replace

import numpy as np

from cacheoracle.causes.damage import GROSS, Reading
from cacheoracle.causes.exhibit import Exhibit, read_numbers
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.replay import proven, restored, undone_everywhere, witnesses
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Source
from cacheoracle.text import ranges

_SIGNATURE = 128  # elements by which a tensor is recognised
_NEIGHBOURS = 256  # on either side, which is more layers than any model has
_NEAR = 0.6  # unrelated tensors are 1.4 apart


def kv_swap(scene: Scene, reading: Reading) -> Finding | None:
    def undo(each: Exhibit) -> Exhibit | None:
        other = next((mate for mate in scene.layer_of(each) if mate.role != each.role), None)
        return _holding(each, other) if other and other.shape == each.shape else None

    for witness in witnesses(scene, reading):
        if after := restored(scene, witness, undo):
            other = next(mate for mate in scene.layer_of(after.exhibit) if mate.role != after.exhibit.role)
            if _copies(other, scene.exhibits[witness.exhibit.name]):
                return None
            summary = "The native keys are the oracle's values, and its values the oracle's keys."
            advice = "Check the order of the two buffers where they are written to the cache, and where they are named."
            cause = Cause("kv-swap", "fit", summary=summary, advice=advice, **reading.exhibit.place())
            return undone_everywhere(scene, after, undo, cause)
    return None


def _copies(one: Exhibit, other: Exhibit) -> bool:
    """Whether they have the same bytes in the native, though not in the oracle."""
    if one.found is None or other.found is None:
        return False
    return one.found.raw_a == other.found.raw_a != "" and one.found.raw_b != other.found.raw_b


def _holding(owner: Exhibit, holder: Exhibit) -> Exhibit:
    """The owner's oracle against the holder's native. Equal hashes spare the reading."""
    undone = owner.replayed(a=holder.a)
    if owner.found and holder.found and holder.found.raw_a and holder.found.raw_a == owner.found.raw_b:
        return replace(undone, found=Comparison(owner.pair))
    return undone


def layers(scene: Scene, reading: Reading) -> Finding | None:
    if reading.exhibit.layer is None:
        return None
    for witness in witnesses(scene, reading):
        subject = scene.exhibits[witness.exhibit.name]
        kin = [each for each in scene.exhibits.values() if _alike(each, subject)]
        owners = _owners(subject, kin)
        repeated = Counter(owner.name for owner in owners.values())
        copies = [each for each in kin if _copies(each, subject)]
        if copies and subject.found and not (subject.found.health_a and subject.found.health_a.all_zero):
            return _duplicates(scene, reading, owners.get(subject.name), [subject, *copies], None)
        owner = owners.get(subject.name)
        if owner is not None and owner is not subject and repeated[owner.name] > 1:
            after = scene.read(_holding(owner, subject), scene.floor.loosest())
            if after.damage is None:
                return _duplicates(scene, reading, owner, [e for e in kin if owners.get(e.name) is owner], after)
        elif finding := _reordered(scene, witness, kin, owners):
            return replace(finding, cause=finding.cause and replace(finding.cause, **reading.exhibit.place()))
    return None


def _alike(one: Exhibit, other: Exhibit) -> bool:
    return one.shape == other.shape and one.part == other.part and one.numeric


def _owners(subject: Exhibit, kin: list[Exhibit]) -> dict[str, Exhibit]:
    """For each native tensor, the one whose oracle it has the hash of or, among the subject's neighbours, resembles."""
    by_hash = {each.found.raw_b: each for each in kin if each.found and each.found.raw_b}
    owners = {each.name: by_hash[each.found.raw_a] for each in kin if each.found and each.found.raw_a in by_hash}
    owners |= {each.name: each for each in kin if each.equal}
    near = kin[max(kin.index(subject) - _NEIGHBOURS, 0) :][: 2 * _NEIGHBOURS]
    theirs = np.stack([_signature(each.b) for each in near])
    sizes = np.maximum(np.square(theirs).sum(1), 1e-300)
    for at, each in enumerate(near):
        if each.name not in owners:
            apart = np.square(theirs - _signature(each.a)).sum(1) / sizes
            nearest = int(apart.argmin())
            if apart[nearest] < _NEAR**2:
                owners[each.name] = near[nearest] if apart[nearest] < apart[at] / 4 else each
    return owners


def _signature(source: Source) -> Array:
    """From the first rows, which the fewest faults reach."""
    rows = read_numbers(source, (0, min(source.shape[2], 2))).ravel()
    return np.nan_to_num(rows[:: max(rows.size // _SIGNATURE, 1)].astype(np.float64), posinf=0, neginf=0)


def _duplicates(
    scene: Scene, reading: Reading, owner: Exhibit | None, copies: list[Exhibit], after: Reading | None
) -> Finding:
    numbers = [each.layer for each in copies if each.layer is not None]
    whose = f": the oracle's layer {owner.layer}" if owner else ""
    cause = Cause(
        "duplicate-layers",
        "fit" if after else "exact",
        {"layers": sorted(numbers)} | ({"source": owner.layer} if owner else {}),
        summary=f"The native's {ranges('layer', numbers)} hold the same data{whose}.",
        advice="One buffer is shared or reused between layers, or it was read only after the last layer had run.",
        residual=after.error if after else 0.0,
        **reading.exhibit.place(),
    )
    lost = {mate.name for each in copies if each is not owner for mate in scene.layer_of(each)}
    first = next(each for each in scene.exhibits.values() if each.name in lost)
    return Finding(cause, spoiled=scene.downstream(first), settled=list(lost))


def _reordered(scene: Scene, witness: Reading, kin: list[Exhibit], owners: dict[str, Exhibit]) -> Finding | None:
    moved = {owner.block: each for each in kin if (owner := owners.get(each.name, each)) is not each}
    subject = scene.exhibits[witness.exhibit.name]
    if subject.block in moved:
        after = scene.reread(witness, _holding(subject, moved[subject.block]))
    elif owners.get(subject.name, subject) is not subject:
        after = scene.read(_holding(owners[subject.name], subject), scene.floor.loosest())
    else:
        return None
    if after.damage and np.count_nonzero(after.profile.by_row <= after.allowance.limit) < after.profile.rows.size / 2:
        return None
    if after.error > max(GROSS, witness.error / 2):
        return None
    repaired, lost = [], []
    givers = {each.block for each in moved.values()}
    for each in scene.exhibits.values():
        holder = moved.get(each.block)
        mate = scene.exhibits.get(holder.block + each.part) if holder else None
        if mate and mate.shape == each.shape and mate.numeric and not each.equal:
            repaired.append(_holding(each, mate))
        elif each.block in givers and not each.equal:
            lost.append(each.name)  # its own data is not in the dump
    mapping = {each.layer: owners[each.name].layer for each in moved.values()}
    pairs = [f"{ours}={theirs}" for ours, theirs in sorted(mapping.items(), key=lambda item: item[0] or 0)]
    shown = ", ".join(pairs[:6]) + ", ..." * (len(pairs) > 6)
    shifts = {(theirs or 0) - (ours or 0) for ours, theirs in mapping.items()}
    cause = Cause(
        "layer-order",
        "fit",
        {"layers": {str(ours): theirs for ours, theirs in mapping.items()}},
        summary=f"The native's layers hold other layers of the oracle (native=oracle: {shown}).",
        advice="Check how the layers are numbered: from 0 or 1, sorted as text, or counting only attention layers.",
        flag="--layer-map " + (f"{shifts.pop():+}" if len(shifts) == 1 and len(pairs) > 1 else ",".join(pairs)),
    )
    finding = proven(scene, after, repaired, cause)
    unmatched = [each.name for each in scene.exhibits.values() if each.block not in moved and not each.equal]
    return replace(finding, settled=lost, spoiled=dict.fromkeys(unmatched if lost else (), 0))
