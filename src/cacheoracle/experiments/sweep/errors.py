"""One result as a sweep and an envelope see it: each probe's error, and whether a routing event has touched it."""

import math
import re
from dataclasses import dataclass

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.compare.comparison import Comparison
from cacheoracle.experiments.sweep.spread import finite_l2
from cacheoracle.judge.result import Result
from cacheoracle.tensors.names import TensorKey

Key = tuple[str | None, str]  # stage and name

PARAMETER_TIERS = "weight", "grad", "delta"
BACKWARD_TIERS = "agrad", "grad", "delta"  # computed after the forward pass
_TIERS = {tier: tier for tier in ("fwd", "agrad", "grad", "delta", "weight")} | {
    "forward": "fwd",
    "pgrad": "grad",
    "wgrad": "grad",
    "update": "delta",
    "weights": "weight",
    "param": "weight",
}


@dataclass(frozen=True, slots=True)
class ProbeError:
    key: Key
    equal: bool
    max_error: float
    relative_error: float  # L2
    after_event: bool  # it holds a routing event, or is computed after one
    unbounded: str | None  # what differs here that no number describes


def label_of(key: Key) -> str:
    return " ".join(filter(None, key))


def tier_of(name: str) -> str:
    """The first word of a probe's name gives its tier. A cache has the tiers `keys` and `values`."""
    if (key := TensorKey.of(name)).layer is not None:
        return key.role or "other"
    first = re.search("[a-z]+", name.lower())
    return _TIERS.get(first[0] if first else "", "other")


def routing_cause(result: Result) -> Cause | None:
    return next((cause for cause in result.causes if cause.id == kinds.ROUTING_EVENT), None)


def probe_errors(result: Result) -> list[ProbeError]:
    """Return each probe's error, in order of computation."""
    event, after_event, errors = routing_cause(result), False, []
    for outcome in result.outcomes:
        found, pair = outcome.comparison, outcome.comparison.pair
        after_event |= event is not None and (event.stage, event.tensor) == (pair.stage, pair.name)
        unbounded = "a snapshot changed its bits" if outcome.verdict == "measurement" else _unbounded(found)
        relative = finite_l2(found.error_squares, found.oracle_squares)  # over the chunks that differ
        key = pair.stage, pair.name
        errors.append(ProbeError(key, found.equal, found.max_error, relative, after_event, unbounded))
    return errors


def context_fault(result: Result) -> str | None:
    """Say how the tokens or the state differ, if they do."""
    if result.tokens:
        return f"the tokens differ at position {result.tokens.position}"
    return f"{result.state.differences[0].name} differs" if result.state.differences else None


def _unbounded(found: Comparison) -> str | None:
    if found.pair.lengths:
        return "the lengths differ"
    if found.differing is None:
        return "the hashes differ, and one side has no bytes"
    if found.non_finite or not math.isfinite(found.error_squares + found.oracle_squares):
        return "a NaN or an infinity differs"
    return None
