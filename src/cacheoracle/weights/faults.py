"""Names what happened to a weight that does not fit. A fault is proven by making it in the expected weight."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array
from cacheoracle.tensors.sources import Shape
from cacheoracle.text import counted, factor, percent, ranges
from cacheoracle.weights import orders
from cacheoracle.weights.closeness import Closeness, measure
from cacheoracle.weights.pairs import WeightPair, stepped
from cacheoracle.weights.precision import plain_format
from cacheoracle.weights.result import ConversionFault

EXPLAINED = 0.7  # a replay must leave at most this share of the error, or it fits only by luck
RIGHT_CODES = 0.5  # the most relative error that undoing a block's scale may leave; a coarse format would allow more
UNRELATED = 0.1  # weights that correlate less than this have nothing in common
FEWEST_CORRELATED = 1000  # fewer weights correlate that much by chance
MOST_LOOKALIKES = 3
_FINGERPRINT = 128
_SCALED_RUN = 16  # the fewest weights that share a scale in any format


class Fingerprint(NamedTuple):
    """The start of an expected weight's first row, which lets a swap be found without reading every weight again."""

    pair: WeightPair
    shape: Shape
    start: Array

    @classmethod
    def of(cls, pair: WeightPair, expected: Array) -> "Fingerprint":
        return cls(pair, expected.shape, expected.flat[:_FINGERPRINT])


class _Replay(NamedTuple):
    cause: str
    text: str
    expected: Array
    params: Mapping[str, Any] = {}


def diagnose(pair: WeightPair, actual: Array, expected: Array, others: list[Fingerprint]) -> ConversionFault:
    with np.errstate(all="ignore"):
        return _Diagnosis(pair, actual, expected, others).fault()


class _Diagnosis:
    def __init__(self, pair: WeightPair, actual: Array, expected: Array, others: list[Fingerprint]) -> None:
        self.pair, self.actual, self.expected, self.others = pair, actual, expected, others
        self.stored, self.same_shape = pair.allowed, actual.shape == expected.shape
        self.is_norm = expected.ndim == 1 and any(word in pair.name for word in ("norm", "ln_"))

    @cached_property
    def found(self) -> Closeness:
        return measure(self.actual, self.expected, self.stored)

    def fault(self) -> ConversionFault:
        if self.same_shape and (fault := self.non_finite()):
            return fault
        searches: list[Callable[[], Iterator[_Replay]]] = [self.steps, self.transposed, self.other_weights]
        if self.same_shape:
            searches = [self.constant, *searches, self.casts, self.arithmetic, self.permuted, self.rearranged]
        for replay in itertools.chain.from_iterable(search() for search in searches):
            if fault := self.proven(replay):
                return fault
        if not self.same_shape:
            text = f"has the shape {list(self.actual.shape)}, where {list(self.expected.shape)} is expected"
            return ConversionFault(kinds.WEIGHT_LAYOUT, "pattern", self.pair.name, text)
        return self.bad_blocks() or self.unexplained()

    def proven(self, replay: _Replay) -> ConversionFault | None:
        if replay.expected.shape != self.actual.shape:
            return None
        stored = self.stored
        if replay.cause in (kinds.NORM_GAIN, kinds.SCALE_FACTOR, kinds.PARAMETER_CHANGE):
            stored = replace(self.pair, computed=True).allowed  # the faulty arithmetic was rounded too
        if replay.cause == kinds.NORM_GAIN:  # and 1 + w may have been rounded before 1 was taken off again
            stored = replace(stored, floor=stored.error)
        after = measure(self.actual, replay.expected, stored)
        before = self.found.error if self.same_shape else None
        # A factor shows in the gain, even where it adds little to the error.
        clear = before is None or after.error <= EXPLAINED * before or replay.cause == kinds.SCALE_FACTOR
        if not (after.fits and clear):
            return None
        name, params = self.pair.name, dict(replay.params)
        return ConversionFault(
            replay.cause, "fit" if after.differing else "exact", name, replay.text, params, before, after.error
        )

    def pattern(self, cause: str, text: str) -> ConversionFault:
        return ConversionFault(cause, "pattern", self.pair.name, text, error=self.found.error)

    def non_finite(self) -> ConversionFault | None:
        lost = ~np.isfinite(self.actual) & np.isfinite(self.expected)
        if not lost.any():
            return None
        text = f"has {counted(int(lost.sum()), 'NaN or infinity', 'NaNs or infinities')}, the first at {_place(lost)}"
        if self.stored.dtype == FLOAT16 and np.array_equal(self.actual, self.expected.astype(np.float16)):
            return ConversionFault(kinds.OVERFLOW, "exact", self.pair.name, f"overflows float16: it {text}")
        return self.pattern(kinds.NON_FINITE, text)

    def constant(self) -> Iterator[_Replay]:
        if self.actual.size > 1 and (value := self.actual.flat[0]) in (0, 1) and (self.actual == value).all():
            yield _Replay(kinds.WEIGHT_MISSING, f"is all {abs(value):g}, as if it was never loaded", self.actual)

    def steps(self) -> Iterator[_Replay]:
        steps = self.pair.steps
        joined = self.pair.joined() if steps else self.expected
        for at, step in enumerate(steps):
            yield _Replay(step.cause, f"lacks {step.text}", stepped(joined, steps[:at] + steps[at + 1 :]))
            yield _Replay(step.cause, f"went through {step.text} twice", stepped(joined, steps[: at + 1] + steps[at:]))

    def transposed(self) -> Iterator[_Replay]:
        if self.expected.ndim > 1:
            turned = self.expected.swapaxes(-1, -2)
            yield _Replay(kinds.WEIGHT_LAYOUT, "is transposed", turned)
            if self.same_shape and turned.shape != self.expected.shape:
                yield _Replay(kinds.WEIGHT_LAYOUT, "is transposed, in its old shape", turned.reshape(self.actual.shape))
                text = "has the values of its transpose's shape, transposed"
                yield _Replay(kinds.WEIGHT_LAYOUT, text, self.expected.reshape(turned.shape).swapaxes(-1, -2))
            elif turned.shape == self.actual.shape:
                text = "has its values in order, in the shape of its transpose"
                yield _Replay(kinds.WEIGHT_LAYOUT, text, self.expected.reshape(turned.shape))

    def other_weights(self) -> Iterator[_Replay]:
        start = self.actual.flat[:_FINGERPRINT]
        alike = [each for each in self.others if each.shape == self.actual.shape and each.pair.name != self.pair.name]
        alike.sort(key=lambda each: np.nan_to_num(np.linalg.norm(each.start - start), nan=math.inf))
        for other in alike[:MOST_LOOKALIKES]:
            text, params = f"holds the weights of {other.pair.name}", {"source": other.pair.name}
            yield _Replay(kinds.WEIGHT_SWAP, text, other.pair.expected(), params)
            # The mix-up may have come before the converter's steps.
            if (self.pair.steps or other.pair.steps) and (joined := other.pair.joined()).shape == self.expected.shape:
                yield _Replay(kinds.WEIGHT_SWAP, text, stepped(joined, self.pair.steps), params)

    def casts(self) -> Iterator[_Replay]:
        if self.stored.quantized or self.expected.dtype != np.float32:
            return
        cut = (np.ascontiguousarray(self.expected).view(np.uint32) & 0xFFFF0000).view(np.float32)
        for dtype in (BFLOAT16, FLOAT16):
            if np.array_equal(self.actual, values(round_to(self.expected, dtype), dtype)):
                text = f"was rounded to {dtype}, though it is stored as {self.stored.name}"
                yield _Replay(kinds.NARROWED, text, self.actual)
        if np.array_equal(self.actual, cut):
            yield _Replay(kinds.TRUNCATION, "was cut to bfloat16, where it should be rounded", cut)

    def arithmetic(self) -> Iterator[_Replay]:
        shift = np.round(np.mean(self.actual - self.expected, dtype=np.float64))
        if abs(shift) in (1, 2):
            cause = kinds.NORM_GAIN if self.is_norm else kinds.PARAMETER_CHANGE
            yield _Replay(cause, f"is shifted by {shift:+g}", self.expected + float(shift), {"shift": int(shift)})
        wide = self.expected.astype(np.float64)
        gain = float(np.vdot(self.actual, wide) / np.vdot(wide, wide))
        # The factor must account for a good part of the error, or it would only tip a near miss into its limit.
        if self.expected.size > 1 and math.isfinite(gain) and abs(gain - 1) >= (1 - EXPLAINED) * self.found.error:
            yield _Replay(kinds.SCALE_FACTOR, f"is scaled by {factor(gain)}", self.expected * gain, {"factor": gain})

    def permuted(self) -> Iterator[_Replay]:
        """Try the permutation of queries and keys for every head count, on the original and on what is expected."""
        if self.expected.ndim not in (1, 2):
            return
        rows = len(self.expected)
        actual = orders.sample_columns(self.actual.reshape(rows, -1))
        for source in (self.pair.joined(), self.expected) if self.pair.steps else (self.expected,):
            if source.shape != self.expected.shape:
                continue
            sample = orders.sample_columns(source.reshape(rows, -1))
            tried = orders.head_permutations(rows)
            if best := min(tried, key=lambda each: np.linalg.norm(actual - sample[each[2]]), default=None):
                heads, inverse, order = best
                text = f"has its rows permuted {'back ' if inverse else ''}for {counted(heads, 'head')}"
                wanted = [step.text for step in self.pair.steps if step.cause == kinds.WEIGHT_LAYOUT]
                text += f", where it needs {wanted[0]}" if wanted else ", where it needs no permutation"
                yield _Replay(kinds.WEIGHT_LAYOUT, text, source[order], {"heads": heads})

    def rearranged(self) -> Iterator[_Replay]:
        """Find any other order of the experts, rows or columns, by matching each with its nearest."""
        shape = self.expected.shape
        if len(shape) == 1 and self.expected.size >= orders.FEWEST_MATCHED_COLUMNS and not self.stored.error:
            moved = np.empty_like(self.expected)
            moved[np.argsort(self.actual)] = np.sort(self.expected)
            yield _Replay(kinds.WEIGHT_LAYOUT, "has its values in another order", moved)
        for axis in range(len(shape) if len(shape) > 1 else 0):
            sides = (np.moveaxis(each, axis, 0).reshape(shape[axis], -1) for each in (self.actual, self.expected))
            if (order := orders.nearest_rows(*sides)) is None:
                continue
            noun = ("column", "row", "slice")[min(len(shape) - 1 - axis, 2)]
            noun = "expert" if noun == "slice" and ("exp" in self.pair.name or "switch" in self.pair.name) else noun
            places = np.arange(len(order))
            wrong = np.flatnonzero(order != places)
            if len(wrong):
                cause = kinds.WEIGHT_SWAP if noun == "expert" else kinds.WEIGHT_LAYOUT
                text = f"has {counted(len(wrong), noun)} out of place: {noun} {wrong[0]} holds {noun} {order[wrong[0]]}"
                if noun == "row" and np.array_equal(order, np.roll(places, len(order) // 2)):
                    cause, text = kinds.WEIGHT_SWAP, "has its two halves swapped"
                yield _Replay(cause, text, np.take(self.expected, order, axis))

    def bad_blocks(self) -> ConversionFault | None:
        """Explain damage that is confined to some blocks, or that a wrong scale or offset in each block undoes."""
        bad = self.found.bad_runs
        if not bad.any():  # the damage is spread evenly
            bad = ~bad
        mask = np.repeat(bad, self.actual.size // len(bad)).reshape(self.actual.shape)
        rows = np.flatnonzero(mask.reshape(-1, self.actual.shape[-1]).any(1)) if mask.ndim > 1 else None
        where = f"{counted(int(mask.sum()), 'weight')} from {_place(mask)} on"
        where += "" if rows is None else f", in {ranges('row', rows.tolist(), 3)}"
        zeroed = _Replay(kinds.PARAMETER_CHANGE, f"has zeros for {where}", np.where(mask, 0, self.expected))
        if not self.actual[mask].any() and (fault := self.proven(zeroed)):
            return fault
        if self.stored.dtype is None and (undone := self.with_scales_undone()) is not None:
            after = measure(undone, self.expected, self.stored)
            left, before, size = (_distance(each, self.expected, mask) for each in (undone, self.actual, 0 * undone))
            if after.fits and left <= min(EXPLAINED * before, RIGHT_CODES * size):
                text = f"has the right codes under a wrong scale or offset, for {where}"
                fault = self.pattern(kinds.QUANT_SCALES, text)
                return replace(fault, proof="fit", residual=after.error)
        if bad.mean() < 0.5 and measure(np.where(mask, self.expected, self.actual), self.expected, self.stored).fits:
            return self.pattern(kinds.PARAMETER_CHANGE, f"is damaged in {where}, and is right elsewhere")
        return None

    def with_scales_undone(self) -> Array | None:
        """Fit a line to each short run of weights, and return the actual weights with those lines undone."""
        if self.actual.shape[-1] % _SCALED_RUN:
            return None
        actual, expected = (each.reshape(-1, _SCALED_RUN) for each in (self.actual, self.expected))
        mean = expected.mean(1, keepdims=True)
        centred, wanted = actual - actual.mean(1, keepdims=True), expected - mean
        slopes = np.einsum("ij,ij->i", centred, wanted) / np.einsum("ij,ij->i", centred, centred)
        return np.asarray(centred * np.nan_to_num(slopes)[:, None] + mean).reshape(self.actual.shape)

    def unexplained(self) -> ConversionFault:
        found, flat = self.found, [each.ravel() for each in (self.actual, self.expected)]
        text = f"is {percent(found.error)} off, where {self.stored.name} allows {percent(found.limit)}"
        if self.actual.size < FEWEST_CORRELATED or not abs(np.corrcoef(flat[0], flat[1])[0, 1]) < UNRELATED:
            return self.pattern(kinds.UNKNOWN, text)
        # Only unquantized values can show that they are not the original's in another order.
        if self.stored.quantized or measure(np.sort(flat[0]), np.sort(flat[1]), plain_format(BFLOAT16)).fits:
            return self.pattern(kinds.UNKNOWN, "is unrelated to the original: it was never loaded, or is scrambled")
        return self.pattern(kinds.WEIGHT_MISSING, "is unrelated to the original, as if it was never loaded")


def _place(mask: Array) -> list[int]:
    return [int(at) for at in np.unravel_index(mask.argmax(), mask.shape)]


def _distance(a: Array, b: Array, mask: Array) -> float:
    return float(np.linalg.norm((a[mask] - b[mask]).astype(np.float64)))
