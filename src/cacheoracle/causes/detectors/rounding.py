"""Right values that were rounded in another way: to a narrower dtype, or towards zero."""

from collections.abc import Callable, Iterator

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.replay import Hypothesis, Replay
from cacheoracle.causes.stage import StageState
from cacheoracle.tensors.bits import magnitudes, round_to, values
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, Array, DType
from cacheoracle.tensors.views import Mapped


def narrowed(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    pair, (native, oracle) = analysis.pair, analysis.profile.precisions
    if kinds.NARROWED in state.known or pair.code_bits or not analysis.noise.exact_so_far:
        return
    for dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2):
        narrower = dtype.mantissa < oracle.mantissa or dtype.exponent < oracle.exponent
        if narrower and dtype.mantissa >= native.mantissa and analysis.error <= dtype.epsilon:
            summary = f"The native values are the oracle's, rounded to {dtype}."
            advice = f"Look for a {dtype} buffer or cast on the way to the dump; "
            advice += f"if the cache is meant to be {dtype}, dump the oracle with that dtype or pass --rtol."
            cause = pair.cause(kinds.NARROWED, "exact", summary, advice, dtype=dtype.name)
            # A cache that is declared narrow is rounded as a matter of course. That is noise, unless there is no other.
            declared = pair.native.dtype == dtype
            yield Hypothesis(cause, analysis, _rounded(round_to, dtype), "all rounded" if declared else "rounded")


def truncation(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    pair, profile, (dtype, oracle) = analysis.pair, analysis.profile, analysis.profile.precisions
    if kinds.TRUNCATION in state.known or profile.gain >= 0 or analysis.error > 2 * dtype.epsilon:
        return
    summary = f"Where {pair.name} differs, the native value is the next {dtype} towards zero."
    advice = f"The conversion to {dtype} drops the low bits: round to nearest, ties to even."
    if dtype.mantissa < oracle.mantissa and pair.size >= 2 * th.TRUNCATED_ELEMENTS:
        cause = pair.cause(kinds.TRUNCATION, "exact", summary, advice, dtype=dtype.name)
        yield Hypothesis(cause, analysis, _rounded(_truncated, dtype), "rounded")
    if profile.gain > -th.TRUNCATION_GAIN * profile.error:
        return
    ours, theirs = (magnitudes(round_to(x, dtype), dtype).astype(np.int64) for x in pair.numbers(*pair.sample_rows()))
    lower, differing = np.count_nonzero(theirs - ours == 1), np.count_nonzero(theirs != ours)
    # Rounding goes up half the time, so truncation changes half of the elements: one step, and always towards zero.
    one_way = lower >= max(th.TRUNCATED_ELEMENTS, differing / (1 + th.TRUNCATION_EXCEPTIONS))
    if one_way and th.TRUNCATED_SHARE < lower / np.count_nonzero(theirs) < 1 - th.TRUNCATED_SHARE:
        yield Hypothesis(pair.cause(kinds.TRUNCATION, "pattern", summary, advice, dtype=dtype.name))


def _rounded(rounding: Callable[[Array, DType], Array], dtype: DType) -> Replay:
    return lambda x: x.replaced(
        oracle=Mapped(x.oracle, lambda bits: rounding(values(bits, x.oracle.dtype), dtype), dtype)
    )


def _truncated(numbers: Array, dtype: DType) -> Array:
    nearest = round_to(numbers, dtype)
    return np.asarray(nearest - (np.abs(values(nearest, dtype)) > np.abs(numbers)), dtype.storage)
