"""Causes in the way that right values were rounded: to a narrower dtype, or towards zero."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.scene import Finding, Scene, glimpse
from cacheoracle.tensors.bits import magnitudes, round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Array, DType
from cacheoracle.tensors.views import Mapped
from cacheoracle.text import counted

Rounding = Callable[[Array, DType], Array]  # from numbers to bits
_LEAST_TRUNCATED = 20  # noise errs towards zero this often in a row once in a million tensors


def narrowed(scene: Scene, reading: Reading) -> Finding | None:
    subject, (native, oracle) = reading.exhibit, reading.profile.precisions
    if "narrowed" in scene.known or subject.code_bits or not reading.allowance.exact_so_far:
        return None
    dtypes = FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2
    for dtype in (each for each in dtypes if each.mantissa < oracle.mantissa or each.exponent < oracle.exponent):
        if dtype.mantissa < native.mantissa or reading.error > dtype.epsilon:
            continue
        replayed, complete, exact = _replay_all(scene, subject, round_to, dtype)
        # A cache that is declared narrow is rounded as a matter of course: that is noise, unless there is no other.
        if replayed and (complete or subject.a.dtype != dtype):
            cause = Cause(
                "narrowed",
                "exact" if exact else "fit",
                {"dtype": dtype.name},
                summary=f"In {counted(len(replayed), 'tensor')} the native is the oracle, rounded to {dtype}.",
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
        replayed, _, exact = _replay_all(scene, subject, _truncated, dtype)
        if replayed and subject.size >= 2 * _LEAST_TRUNCATED:
            return Finding(_truncation(subject, dtype, "exact" if exact else "fit"), settled=replayed)
    if reading.profile.gain > -0.5 * reading.profile.error:
        return None
    a, b = (magnitudes(round_to(side, dtype), dtype).astype(np.int64) for side in subject.numbers(*glimpse(subject)))
    lower, other = np.count_nonzero(b - a == 1), np.count_nonzero((b != a) & (b - a != 1))
    # Rounding goes up half the time, so truncation changes half of the elements: one step, and always towards zero.
    if lower >= _LEAST_TRUNCATED and other <= lower // 100 and 0.25 < lower / np.count_nonzero(b) < 0.75:
        return Finding(_truncation(subject, dtype, "pattern"))
    return None


def _truncation(subject: Exhibit, dtype: DType, proof: Proof) -> Cause:
    return Cause(
        "truncation",
        proof,
        {"dtype": dtype.name},
        summary=f"Where {subject.name} differs, the native value is the next {dtype} towards zero.",
        advice=f"The conversion to {dtype} drops the low bits: round to nearest, ties to even.",
        **subject.place(),
    )


def _converted(rounding: Rounding, stored: DType, dtype: DType, bits: Array) -> Array:
    return rounding(values(bits, stored), dtype)


def _truncated(numbers: Array, dtype: DType) -> Array:
    nearest = round_to(numbers, dtype)
    return np.asarray(nearest - (np.abs(values(nearest, dtype)) > np.abs(numbers)), dtype.storage)


def _replay_all(scene: Scene, subject: Exhibit, rounding: Rounding, dtype: DType) -> tuple[list[str], bool, bool]:
    """The tensors that the rounding explains, whether those are all that differ, and whether each bit was replayed."""
    names, complete, exact = [], True, True
    others = (each for each in scene.exhibits.values() if each.numeric and not each.equal and each.name != subject.name)
    for each in (subject, *others):
        replay = each.replayed(b=Mapped(each.b, partial(_converted, rounding, each.b.dtype, dtype), dtype))
        affordable = each is subject or scene.budget.spend("replays", 4 * each.size)
        if (replay if affordable else replay.leading(glimpse(each)[0][1])).confirmed_equal():
            names.append(each.name)
            exact &= affordable
        elif each is subject:
            return [], False, False
        else:
            complete = False
    return names, complete, exact
