"""Finds a probe at which the error jumps, after an earlier tensor has already taken the blame."""

import math
from dataclasses import replace

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.detectors.unknown import unknown_cause
from cacheoracle.causes.findings import Cause, DiffInputs
from cacheoracle.causes.noise import estimate
from cacheoracle.causes.pair import TensorPair
from cacheoracle.tensors.dtypes import BFLOAT16
from cacheoracle.text import percent


def with_jump(inputs: DiffInputs, cause: Cause) -> Cause:
    """Add the largest later jump to a cause. The jump leads if 16-bit arithmetic could have made all errors so far."""
    if kinds.KINDS[cause.id].family != "upstream":
        return cause
    found = (each for each in inputs.comparisons if each.pair.stage == cause.stage and each.pair.has_bytes)
    pairs = [pair for pair in map(TensorPair.of, found) if pair.numeric and math.isfinite(pair.compared_error)]
    names = [pair.name for pair in pairs]
    if cause.tensor not in names or all(pair.key.role or pair.name in ("logits", "hidden") for pair in pairs):
        return cause
    pairs = pairs[names.index(cause.tensor) :]
    jumps, largest = [], pairs[0].compared_error
    for at, pair in enumerate(pairs):
        if pair.compared_error > th.PROBE_JUMP * largest > 0:
            jumps.append((pair.compared_error, largest, at))
        largest = max(largest, pair.compared_error)
    if not jumps:
        return cause
    error, earlier, at = max(jumps)
    first, previous, jump = pairs[0], pairs[at - 1], pairs[at]
    text = (
        f"The error jumps from {percent(previous.compared_error)} in {previous.name} to {percent(error)} in "
        f"{jump.name}."
    )
    rounding = th.HIGHEST_LIMIT * estimate(BFLOAT16.epsilon, (jump.layer or 0) + 1)
    if cause.id != kinds.UNKNOWN or not earlier <= rounding < error:
        return replace(cause, summary=f"{cause.summary} {text}", details=cause.details | {"jump": jump.name})
    text += f" A smaller error starts before that, with {percent(first.compared_error)} in {first.name}."
    step = f"the operation that computes {jump.name}"
    leading = unknown_cause(jump.stored, text, f"Check {step} first.", previous.name)
    return replace(leading, details=leading.details | {"between": [step], "jump": jump.name})
