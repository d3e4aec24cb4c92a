"""Causes in the encoding of single values: zeros, NaNs, subnormals, and the way they were rounded."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit, bin_span, exhibit_of, merged, read_rows
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.scene import Finding, Scene, glimpse
from cacheoracle.causes.words import counted
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.bits import is_nan, magnitudes, round_to, values, widen
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Array, DType
from cacheoracle.tensors.views import Mapped

_MOST_ORDINARY = 64  # among more differences than this, an odd zero is part of the noise
_LEAST_TRUNCATED = 20  # noise errs towards zero this often in a row once in a million tensors
_SPECIALS = {
    "signed-zero": (
        "in the sign of a zero alone",
        "Arithmetic such as x + 0 clears that sign: look at how each side copies the cache out, "
        "and dump the oracle with --policy raw.",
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
                facts = {"summary": summary, "advice": advice, "details": {"elements": count}, "residual": 0.0}
                findings.append(Finding(Cause(name, "exact", **subject.place(), **facts)))  # type: ignore[arg-type]
        if row is not None and "non-finite" not in scene.known:
            findings.append(_non_finite(scene, subject, found.non_finite - counts.get("nan-payload", 0), row, side))
        elif found.non_finite > counts.get("nan-payload", 0) and "non-finite" not in scene.known:
            findings.append(_non_finite(scene, subject, found.non_finite, 0, "one side"))
    return findings if unexplained or not findings else [*findings, Finding(None, settled=[subject.name])]


def _census(scene: Scene, found: Comparison) -> tuple[dict[str, int], int | None, str]:
    """The count of each special kind, and the first row and the side of a lone NaN or infinity."""
    dtype, counts, seen = found.pair.dtype, dict.fromkeys(_SPECIALS, 0), 0
    first, side = None, ""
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
    return counts, first, side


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


def narrowed(scene: Scene, reading: Reading) -> Finding | None:
    subject, (native, oracle) = reading.exhibit, reading.profile.precisions
    if "narrowed" in scene.known or subject.code_bits or not reading.allowance.exact_so_far:
        return None
    dtypes = FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2
    for dtype in (each for each in dtypes if each.mantissa < oracle.mantissa or each.exponent < oracle.exponent):
        if dtype.mantissa < native.mantissa and reading.error < dtype.epsilon / 100 and subject.b.dtype != BFLOAT16:
            continue
        replayed, complete, exact = _replay_all(scene, subject, partial(_rounded, dtype=dtype))
        # A cache that is declared narrow is rounded as a matter of course: that is noise, unless there is no other.
        if replayed and (complete or subject.a.dtype != dtype):
            cause = Cause(
                "narrowed",
                "exact" if exact else "fit",
                {"dtype": dtype.name},
                summary=f"The native values are the oracle's, rounded to {dtype}, in {counted(len(replayed), 'tensor')}.",
                advice=f"Look for a {dtype} buffer or cast on the way to the dump; "
                f"if the cache is meant to be {dtype}, dump the oracle with that dtype or pass --rtol.",
                residual=0.0,
                **subject.place(),
            )
            return Finding(cause, settled=replayed)
    return None


def truncation(scene: Scene, reading: Reading) -> Finding | None:
    subject, (dtype, oracle) = reading.exhibit, reading.profile.precisions
    if "truncation" in scene.known or reading.profile.gain >= 0 or reading.error > 2 * dtype.epsilon:
        return None
    if dtype.mantissa < oracle.mantissa:
        replayed, _, exact = _replay_all(scene, subject, partial(_truncated, dtype=dtype))
        if replayed and subject.size >= 2 * _LEAST_TRUNCATED:
            return Finding(_truncation(subject, dtype, "exact" if exact else "fit"), settled=replayed)
    if reading.profile.gain > -0.5 * reading.profile.error:
        return None
    a, b = (magnitudes(round_to(side, dtype), dtype).astype(np.int64) for side in subject.numbers(*glimpse(subject)))
    lower, other = np.count_nonzero(b - a == 1), np.count_nonzero((b != a) & (b - a != 1))
    # Rounding goes up half the time, so truncation changes half of the elements: one step, and always towards zero.
    if lower >= _LEAST_TRUNCATED and other <= lower // 100 and 0.25 < lower / max(np.count_nonzero(b), 1) < 0.75:
        return Finding(_truncation(subject, dtype, "pattern"))
    return None


def _truncation(subject: Exhibit, dtype: DType, proof: str) -> Cause:
    return Cause(
        "truncation",
        proof,  # type: ignore[arg-type]
        {"dtype": dtype.name},
        summary=f"Where {subject.name} differs, the native value is the next {dtype} towards zero.",
        advice=f"The conversion to {dtype} drops the low bits: round to nearest, ties to even.",
        **subject.place(),
    )


def _rounded(numbers: Array, dtype: DType) -> Array:
    return round_to(numbers, dtype)


def _truncated(numbers: Array, dtype: DType) -> Array:
    nearest = round_to(numbers, dtype)
    return np.asarray(nearest - (np.abs(values(nearest, dtype)) > np.abs(numbers)), dtype.storage)


def _replay_all(scene: Scene, subject: Exhibit, narrow: Callable[..., Array]) -> tuple[list[str], bool, bool]:
    """The tensors that the conversion explains, whether those are all that differ, and whether each bit was replayed."""
    dtype: DType = narrow.keywords["dtype"]  # type: ignore[attr-defined]
    names, complete, exact = [], True, True
    others = (each for each in scene.exhibits.values() if each.numeric and not each.equal and each.name != subject.name)
    for each in (subject, *others):
        source = Mapped(each.b, lambda bits, stored=each.b.dtype: narrow(values(bits, stored)), dtype)  # type: ignore[misc]
        replay = each.replayed(b=source)
        affordable = each is subject or scene.budget.spend("replays", 4 * each.size)
        if (replay if affordable else replay.leading(glimpse(each)[0][1])).confirmed_equal():
            names.append(each.name)
            exact &= affordable
        elif each is subject:
            return [], False, False
        else:
            complete = False
    return names, complete, exact
