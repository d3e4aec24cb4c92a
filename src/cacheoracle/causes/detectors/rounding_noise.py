"""The answer where nothing but rounding was found, with what that could have missed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.detectors.unknown import unknown_cause
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import finite, median
from cacheoracle.text import counted, factor, percent


class NoisyTensor(NamedTuple):
    """A tensor that differs by no more than noise."""

    pair: TensorPair
    error: float
    limit: float
    row_limit: float = 0.0
    sampled: bool = True
    measured: bool = False
    gain: float | None = None  # in epsilons, for the large keys and values of early layers
    tf32: bool = False

    @classmethod
    def of(cls, analysis: ErrorAnalysis) -> "NoisyTensor":
        pair, noise, profile = analysis.pair, analysis.noise, analysis.profile
        early = pair.role and noise.depth < th.LEANING_DEPTH and pair.size >= th.LEANING_ELEMENTS and not pair.code_bits
        gain = profile.gain / profile.precisions[0].epsilon if early else None
        row_limit = float(analysis.row_limits.max())
        return cls(pair, analysis.error, noise.limit, row_limit, analysis.is_sampled, noise.measured, gain)


def noise_cause(noise: list[NoisyTensor], unchecked: list[str]) -> Cause | None:
    if not noise:
        return None
    first, gains = noise[0], np.array([each.gain for each in noise if each.gain is not None])
    all_lean = gains.size >= th.LEANING_TENSORS and gains.max() < -th.LEAST_LEANING * th.TOWARDS_ZERO
    if all_lean and -th.MOST_LEANING < median(gains) < -th.TOWARDS_ZERO:
        return _leaning([each for each in noise if each.gain is not None])
    error, name = max((each.error, each.pair.name) for each in noise)
    limit, row_limit = max(each.limit for each in noise), max(each.row_limit for each in noise)
    tf32 = any(each.tf32 for each in noise)
    measured, sampled = sum(each.measured for each in noise), sum(each.sampled for each in noise)
    floor = "measured" if measured == len(noise) else "partly measured" if measured else "estimated"
    summary = f"The largest error is {percent(error)}, in {name}. That is within the {floor} noise, and no position, "
    summary += "head, dim or sign stands out."
    if tf32:
        summary += (
            " It is the noise of matrix products that keep 10 mantissa bits, as in TF32, and not of full float32."
        )
    if any(each.pair.step for each in noise):
        summary += " It includes the rounding of a quantized cache."
    least = f" ({percent(first.limit)} in {first.pair.name})" if percent(first.limit) != percent(limit) else ""
    advice = (
        f"This could hide a defect of up to {percent(limit)} of a tensor{least}, or {percent(row_limit)} of one row."
    )
    if sampled:
        advice += f" In {counted(sampled, 'tensor')}, only a sample of the rows was searched."
    if unchecked:
        advice += f" Nothing that was compared depends on {'; '.join(unchecked)}. Dump the logits to check that too."
    if tf32:
        advice += " Turn TF32 off for a sharper test."
    details = {"sensitivity": limit, "row_sensitivity": row_limit, "floor": floor, "sampled_tensors": sampled}
    details |= {"unchecked": unchecked, "tf32": tf32, "quantized": any(each.pair.step for each in noise)}
    cause = first.pair.cause(kinds.ROUNDING_NOISE, "pattern", summary, advice)
    return replace(cause, residual=error, flag="--tolerance noise", details=details)


def _leaning(early: list[NoisyTensor]) -> Cause:
    """Truncation takes the same amount off all values of one exponent. A wrong factor takes more off larger ones."""
    sides = [finite(*each.pair.numbers(*each.pair.sample_rows())) for each in early[:8]]
    native, oracle = (np.concatenate([both[side].ravel() for both in sides]) for side in (0, 1))
    shapes = np.stack([oracle, np.ldexp(np.sign(oracle), np.frexp(oracle)[1]) / np.sqrt(2)], 1)
    by_size, by_exponent = np.linalg.lstsq(shapes, native - oracle)[0]
    pair, summary = (
        early[0].pair,
        "The errors are of the size of noise, but they lean towards zero in every early layer",
    )
    if by_exponent < by_size:
        advice = "A conversion probably drops the low bits: round to nearest, ties to even."
        return pair.cause(kinds.TRUNCATION, "pattern", f"{summary}.", advice)
    summary += f": the native values are {factor(1 + by_size + by_exponent)} times the oracle's."
    advice = "Look at the norm's formula and gain, at a constant factor, and at conversions that drop the low bits."
    return unknown_cause(pair.stored, summary, advice)
