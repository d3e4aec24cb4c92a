"""One result as a sweep and an envelope see it: each probe's error, and whether a routing event has touched it."""

import math
import re
from dataclasses import dataclass

from cacheoracle.causes.findings import Cause
from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.tensors.names import split_name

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
    """By the first word of a probe's name that is not a number. A cache has the tiers `keys` and `values`."""
    if layered := split_name(name):
        return layered.role or "other"
    first = re.search("[a-z]+", name.lower())
    return _TIERS.get(first[0] if first else "", "other")


def routing_cause(result: Result) -> Cause | None:
    return next((cause for cause in result.causes if cause.id == "routing-event"), None)


def probe_errors(result: Result) -> list[ProbeError]:
    """In order of computation."""
    event, after_event, errors = routing_cause(result), False, []
    for outcome in result.outcomes:
        found, pair = outcome.comparison, outcome.comparison.pair
        after_event |= event is not None and (event.stage, event.tensor) == (pair.stage, pair.name)
        unbounded = "a snapshot changed its bits" if outcome.verdict == "measurement" else _unbounded(found)
        key = pair.stage, pair.name
        errors.append(ProbeError(key, found.equal, found.max_error, _relative_error(found), after_event, unbounded))
    return errors


def context_fault(result: Result) -> str | None:
    """What differs around the arrays."""
    if result.tokens:
        return f"the tokens differ at position {result.tokens.position}"
    return f"{result.state.differences[0].name} differs" if result.state.differences else None


def _relative_error(found: Comparison) -> float:
    """Against the chunks that differ, so never too small. Any error in an all-zero oracle counts as 1."""
    if not found.oracle_squares:
        return float(found.error_squares > 0)
    return math.sqrt(found.error_squares / found.oracle_squares)


def _unbounded(found: Comparison) -> str | None:
    if found.pair.lengths:
        return "the lengths differ"
    if found.differing is None:
        return "the hashes differ, and one side has no bytes"
    if found.non_finite or not math.isfinite(found.error_squares + found.oracle_squares):
        return "a NaN or an infinity differs"
    return None
