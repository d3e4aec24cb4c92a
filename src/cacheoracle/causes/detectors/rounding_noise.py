"""The answer where nothing but rounding was found, with what that could have missed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import median
from cacheoracle.text import counted, percent


class NoisyTensor(NamedTuple):
    """A tensor that differs by no more than noise."""

    pair: TensorPair
    error: float
    limit: float
    row_limit: float = 0.0
    sampled: bool = True
    measured: bool = False
    gain: float | None = None  # in epsilons, for the large keys and values of early layers

    @classmethod
    def of(cls, analysis: ErrorAnalysis) -> "NoisyTensor":
        pair, noise, profile = analysis.pair, analysis.noise, analysis.profile
        early = pair.role and noise.depth < 4 and pair.size >= 1024 and not pair.code_bits
        gain = profile.gain / profile.precisions[0].epsilon if early else None
        row_limit = float(analysis.row_limits.max())
        return cls(pair, analysis.error, noise.limit, row_limit, analysis.is_sampled, noise.measured, gain)


def noise_cause(noise: list[NoisyTensor]) -> Cause | None:
    if not noise:
        return None
    first, gains = noise[0], np.array([each.gain for each in noise if each.gain is not None])
    if gains.size >= 4 and gains.max() < -th.TOWARDS_ZERO / 2 and -1 < median(gains) < -th.TOWARDS_ZERO:
        summary = "The errors are of the size of noise, but they lean towards zero in every early layer."
        advice = "A conversion probably drops the low bits: round to nearest, ties to even."
        return first.pair.cause(kinds.TRUNCATION, "pattern", summary, advice)
    error, name = max((each.error, each.pair.name) for each in noise)
    limit, row_limit = max(each.limit for each in noise), max(each.row_limit for each in noise)
    measured, sampled = sum(each.measured for each in noise), sum(each.sampled for each in noise)
    floor = "measured" if measured == len(noise) else "partly measured" if measured else "estimated"
    summary = f"The error is at most {percent(error)}, in {name}: within the {floor} noise, with no structure "
    summary += "in position, head, dim or sign."
    least = f" ({percent(first.limit)} in {first.pair.name})" if percent(first.limit) != percent(limit) else ""
    advice = (
        f"This could hide a defect of up to {percent(limit)} of a tensor{least}, or {percent(row_limit)} of one row."
    )
    if sampled:
        advice += f" Of {counted(sampled, 'tensor')}, only sampled rows were searched for structure."
    details = {"sensitivity": limit, "row_sensitivity": row_limit, "floor": floor, "sampled_tensors": sampled}
    cause = first.pair.cause(kinds.ROUNDING_NOISE, "pattern", summary, advice)
    return replace(cause, residual=error, flag="--tolerance noise", details=details)
