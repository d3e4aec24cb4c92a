"""Proving that data was only misplaced: put it back, and compare again."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from cacheoracle.causes.damage import GROSS, Reading
from cacheoracle.causes.exhibit import Exhibit, distance
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.scene import Finding, Scene, glimpse

Undo = Callable[[Exhibit], Exhibit | None]  # None for a tensor to which it cannot apply


def witnesses(scene: Scene, reading: Reading) -> list[Reading]:
    """The grossly wrong tensors of the reading's layer. A second fault may mar the keys and spare the values."""
    layer = scene.layer_of(reading.exhibit)
    readings = (reading if each.name == reading.exhibit.name else scene.reread(reading, each) for each in layer)
    return [each for each in readings if each.damage and each.profile.by_row.max() > GROSS]


def restored(scene: Scene, before: Reading, undo: Undo) -> Reading | None:
    """The tensor after the replay, if that leaves noise, or at least cleans most of the rows that were wrong."""
    original = scene.exhibits[before.exhibit.name]
    undone = undo(original)
    if undone is None or not _helps(original.leading(before.exhibit.rows), undone.leading(before.exhibit.rows)):
        return None
    after = scene.reread(before, undone)
    if after.damage is None:
        return after if after.error < before.error / 2 and after.profile.energy > before.profile.energy / 100 else None
    wrong = before.profile.by_row > max(GROSS, 2 * before.allowance.limit)
    mended = wrong & (after.profile.by_row <= before.allowance.limit) & (after.profile.row_oracle > 0)
    return after if np.count_nonzero(mended) > max(0.6 * np.count_nonzero(wrong), 3) else None


def _helps(before: Exhibit, after: Exhibit) -> bool:
    spans = glimpse(before)
    return distance(*after.numbers(*spans)) < 0.98 * distance(*before.numbers(*spans))


def undone_everywhere(scene: Scene, witness: Reading, undo: Undo, cause: Cause) -> Finding:
    """Undoes the fault in each tensor that has it. Keys follow their values unless that makes them worse."""
    repaired: dict[str, Exhibit] = {}
    candidates = [each for each in scene.exhibits.values() if each.numeric and not each.equal]
    for each in sorted(candidates, key=lambda each: each.role != "values"):
        if each.name in scene.settled or (undone := undo(each)) is None:
            continue
        spans = glimpse(each)
        before, after = distance(*each.numbers(*spans)), distance(*undone.numbers(*spans))
        follows = before > 0.5 and any(mate.name in repaired for mate in scene.layer_of(each))
        if each.name == witness.exhibit.name or after < before * (1.1 if follows else 0.95):
            repaired[each.name] = undone
    return proven(scene, witness, repaired.values(), cause)


def proven(scene: Scene, witness: Reading, repaired: Iterable[Exhibit], cause: Cause) -> Finding:
    """Grades the cause: it is exact only if every bit of every tensor that it speaks for was replayed."""
    checked = []
    for each in repaired:
        affordable = witness.error == 0 and scene.budget.spend("replays", each.size)
        checked.append(each if each.equal else (each.confirmed_equal() if affordable else None) or each)
    proof: Proof = "exact" if all(each.equal for each in checked) else "fit"
    details = cause.details | {"tensors": len(checked), "exact_tensors": sum(each.equal for each in checked)}
    unproven = witness.allowance.inherited or witness.error > witness.allowance.limit
    graded = replace(cause, proof="pattern" if unproven else proof, residual=witness.error)
    return Finding(replace(graded, details=details), checked)
