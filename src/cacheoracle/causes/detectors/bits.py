"""Causes in the encoding of single values: zeros, NaNs, infinities and subnormals."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import bin_span, merged, read_rows
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.bits import is_nan, values, widen
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import counted

_SPECIALS = {
    kinds.SIGNED_ZERO: (
        "in the sign of a zero alone",
        "x + 0 clears that sign and a negative times 0 sets it: look at how each side masks and copies this tensor.",
    ),
    kinds.NAN_PAYLOAD: (
        "in the payload or sign of a NaN that both sides hold",
        "Casts and arithmetic rewrite NaNs, so copy through an integer view; then find out why there is a NaN.",
    ),
    kinds.SUBNORMAL_FLUSH: (
        "in that one side has zero where the other has a subnormal",
        "Look for flush-to-zero: a fast-math flag, or a conversion that drops subnormals.",
    ),
}


def special_values(state: StageState, pair: TensorPair) -> tuple[list[Hypothesis], bool]:
    """Return what counting the special values shows, which needs no replay, and whether they are all that differs."""
    shown, unexplained = [], 0
    for found in pair.parts or filter(None, [pair.comparison]):
        counts, lone = _count(state, found) if found.differing and found.pair.dtype.is_float else ({}, None)
        ordinary = (found.differing or 0) - sum(counts.values())
        unexplained += ordinary + found.non_finite if lone else ordinary
        for kind, count in counts.items():
            if count and kind != kinds.NAN_PAYLOAD and _noise_makes_zeros(state, pair):
                unexplained += count
            elif count and (kind == kinds.NAN_PAYLOAD or ordinary <= max(th.ORDINARY_DIFFERENCES, count)):
                how, advice = _SPECIALS[kind]
                summary = f"{counted(count, 'element')} of {pair.name} {'differs' if count == 1 else 'differ'} {how}."
                shown.append(
                    Hypothesis(replace(pair.cause(kind, "exact", summary, advice), details={"elements": count}))
                )
        one_sided = found.non_finite - counts.get(kinds.NAN_PAYLOAD, 0)
        if kinds.NON_FINITE not in state.known and (lone or one_sided > 0):
            shown.append(_non_finite(state, pair, one_sided, *(lone or (0, "one side"))))
    return shown, bool(shown) and not unexplained


def _noise_makes_zeros(state: StageState, pair: TensorPair) -> bool:
    """A coarse grid rounds small values to a zero with their sign, and noise can change that sign."""
    return pair.step > 0 and any(each.comparison and each.comparison.max_error for each in state.pairs.values())


def _count(state: StageState, found: Comparison) -> tuple[dict[str, int], tuple[int, str] | None]:
    """Count each special kind, up to the first NaN or infinity on one side alone. Return its row and side too."""
    dtype, counts, seen = found.pair.dtype, dict.fromkeys(_SPECIALS, 0), 0
    if found.non_finite and kinds.NON_FINITE in state.known and found.differing != len(found.elements):
        return {}, None
    smallest = max(2.0 ** (2 - 2 ** (each.dtype.exponent - 1)) for each in (found.pair.a, found.pair.b))
    for rows, native_bits, oracle_bits in _differences(state, found):
        native, oracle = values(native_bits, dtype), values(oracle_bits, dtype)
        zeros, nans = (native == 0) & (oracle == 0), is_nan(native_bits, dtype) & is_nan(oracle_bits, dtype)
        flushed = ((native == 0) != (oracle == 0)) & (np.abs(native + oracle) < smallest)
        for kind, mask in zip(_SPECIALS, (zeros, nans, flushed), strict=True):
            counts[kind] += int(np.count_nonzero(mask))
        if (lone := np.flatnonzero(~(np.isfinite(native) & np.isfinite(oracle)) & ~nans)).size:
            at = lone[rows[lone].argmin()]
            return counts, (int(rows[at]), "the oracle" if np.isfinite(native[at]) else "the native")
        seen, special = seen + rows.size, sum(counts.values())
        if not found.non_finite and seen - special > max(th.ORDINARY_DIFFERENCES, special):
            return {}, None
    return counts, None


def _differences(state: StageState, found: Comparison) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the rows and both sides' bits of the differing elements. Nothing is read if the comparison lists all."""
    pair, dtype = TensorPair.of(found), found.pair.dtype
    native, oracle = np.array([(each.a, each.b) for each in found.elements], dtype.storage).reshape(-1, 2).T.copy()
    if found.differing == len(found.elements):
        yield np.array([pair.row_of(each.index) for each in found.elements]), native, oracle
        return
    ordinary = (values(native, dtype) != 0) & (values(oracle, dtype) != 0)
    if not found.non_finite and ordinary.all() and (found.differing or 0) > th.ORDINARY_DIFFERENCES:
        return
    bins, spans = found.binned_differing, [(0, pair.rows)]
    if bins is not None and pair.positional:
        spans = merged((bin_span(at, bins.size, pair.rows) for at in np.flatnonzero(bins).tolist()), pair.rows)
    for span in pair.blocks(spans):
        if not state.budget.spend("bit tests", (span[1] - span[0]) * pair.width):
            return
        native, oracle = (widen(read_rows(side, span), side.dtype, dtype) for side in (pair.native, pair.oracle))
        at = np.flatnonzero(native != oracle)
        yield span[0] + at // native.shape[2] % native.shape[1], native.ravel()[at], oracle.ravel()[at]


def _non_finite(state: StageState, pair: TensorPair, count: int, row: int, side: str) -> Hypothesis:
    position = pair.positions.of(row) if pair.positional else 0
    where, params = (f", from position {position}", {"position": position}) if pair.positional else ("", {})
    summary = f"In {pair.name}, {side} has a NaN or an infinity of its own in {counted(count, 'element')}{where}."
    advice = "Look just before this tensor for an overflow in float16, a softmax row that is wholly masked, "
    cause = pair.cause(kinds.NON_FINITE, "pattern", summary, advice + "or memory that was never written.", **params)
    return Hypothesis(replace(cause, details={"elements": count}), tainted=state.downstream(pair, position))
