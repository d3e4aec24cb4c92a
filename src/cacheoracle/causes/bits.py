"""Causes in the encoding of single values: zeros, NaNs, infinities and subnormals."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes.exhibit import Exhibit, bin_span, exhibit_of, merged, read_rows
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.bits import is_nan, values, widen
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import counted

_MOST_ORDINARY = 64  # among more differences than this, an odd zero is part of the noise
_SPECIALS = {
    "signed-zero": (
        "in the sign of a zero alone",
        "x + 0 clears that sign and a negative times 0 sets it: look at how each side masks and copies this tensor.",
    ),
    "nan-payload": (
        "in the payload or sign of a NaN that both sides hold",
        "Casts and arithmetic rewrite NaNs, so copy through an integer view; then find out why there is a NaN.",
    ),
    "subnormal-flush": (
        "in that one side has zero where the other has a subnormal",
        "Look for flush-to-zero: a fast-math flag, or a conversion that drops subnormals.",
    ),
}


def special_values(scene: Scene, subject: Exhibit) -> list[Finding]:
    """Counts the differences that are no matter of magnitude. Where the comparison listed them all, nothing is read."""
    findings, unexplained = [], 0
    for found in subject.parts or filter(None, [subject.found]):
        counts, row, side = _census(scene, found) if found.differing and found.pair.dtype.is_float else ({}, None, "")
        ordinary = (found.differing or 0) - sum(counts.values())
        unexplained += ordinary + found.non_finite * (row is not None)
        for name, (how, advice) in _SPECIALS.items():
            if counts.get(name) and (name == "nan-payload" or ordinary <= max(_MOST_ORDINARY, counts[name])):
                count = counts[name]
                summary = f"{counted(count, 'element')} of {subject.name} {'differ' + 's' * (count == 1)} {how}."
                cause = Cause(name, "exact", summary=summary, advice=advice, details={"elements": count})
                findings.append(Finding(replace(cause, **subject.place())))
        if row is not None and "non-finite" not in scene.known:
            findings.append(_non_finite(scene, subject, found.non_finite - counts.get("nan-payload", 0), row, side))
        elif found.non_finite > counts.get("nan-payload", 0) and "non-finite" not in scene.known:
            findings.append(_non_finite(scene, subject, found.non_finite, 0, "one side"))
    return findings if unexplained or not findings else [*findings, Finding(None, settled=[subject.name])]


def _census(scene: Scene, found: Comparison) -> tuple[dict[str, int], int | None, str]:
    """The count of each special kind, and the first row and the side of a lone NaN or infinity."""
    dtype, counts, seen = found.pair.dtype, dict.fromkeys(_SPECIALS, 0), 0
    if found.non_finite and "non-finite" in scene.known and found.differing != len(found.elements):
        return {}, None, ""
    smallest = max(2.0 ** (2 - 2 ** (each.dtype.exponent - 1)) for each in (found.pair.a, found.pair.b))
    for rows, a, b in _differences(scene, found):
        x, y = values(a, dtype), values(b, dtype)
        zeros, nans = (x == 0) & (y == 0), is_nan(a, dtype) & is_nan(b, dtype)
        flushed = ((x == 0) != (y == 0)) & (np.abs(x + y) < smallest)
        for name, mask in zip(_SPECIALS, (zeros, nans, flushed), strict=True):
            counts[name] += int(np.count_nonzero(mask))
        lone = np.flatnonzero(~(np.isfinite(x) & np.isfinite(y)) & ~nans)
        if lone.size:
            at = lone[rows[lone].argmin()]
            return counts, int(rows[at]), "the oracle" if np.isfinite(x[at]) else "the native"
        seen += a.size
        special = sum(counts.values())
        if not found.non_finite and seen - special > max(_MOST_ORDINARY, special):
            return {}, None, ""
    return counts, None, ""


def _differences(scene: Scene, found: Comparison) -> Iterator[tuple[Array, Array, Array]]:
    """Rows, native bits and oracle bits, in order of position."""
    exhibit, dtype = exhibit_of(found), found.pair.dtype
    listed = (np.array([getattr(each, side) for each in found.elements], dtype.storage) for side in "ab")
    a, b = listed
    if found.differing == len(found.elements):
        yield np.array([exhibit.row_of(each.index) for each in found.elements]), a, b
        return
    ordinary = (values(a, dtype) != 0) & (values(b, dtype) != 0)
    if not found.non_finite and ordinary.all() and (found.differing or 0) > _MOST_ORDINARY:
        return
    bins, spans = found.binned_differing, [(0, exhibit.rows)]
    if bins is not None and exhibit.positional:
        spans = merged((bin_span(at, bins.size, exhibit.rows) for at in np.flatnonzero(bins).tolist()), exhibit.rows)
    for span in exhibit.blocks(spans):
        if not scene.budget.spend("replays", (span[1] - span[0]) * exhibit.width):
            return
        a, b = (widen(read_rows(side, span), side.dtype, dtype) for side in (exhibit.a, exhibit.b))
        unequal = np.flatnonzero(a != b)
        yield span[0] + unequal // a.shape[2] % a.shape[1], a.ravel()[unequal], b.ravel()[unequal]


def _non_finite(scene: Scene, subject: Exhibit, count: int, row: int, side: str) -> Finding:
    position = subject.first + row if subject.positional else 0
    where = f", from position {position}" if subject.positional else ""
    cause = Cause(
        "non-finite",
        "pattern",
        {"position": position} if subject.positional else {},
        summary=f"In {subject.name}, {side} has a NaN or an infinity of its own in {counted(count, 'element')}{where}.",
        advice="Look just before this tensor for an overflow in float16, a softmax row that is wholly masked, "
        "or memory that was never written.",
        details={"elements": count},
        **subject.place(),
    )
    return Finding(cause, spoiled=scene.downstream(subject, position))
