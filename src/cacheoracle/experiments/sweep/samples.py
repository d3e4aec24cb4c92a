"""What is kept of one sample once it has been judged."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cacheoracle.causes import kinds
from cacheoracle.causes.events import find_events
from cacheoracle.causes.findings import Cause
from cacheoracle.experiments.sweep.errors import (
    BACKWARD_TIERS,
    Key,
    ProbeError,
    context_fault,
    label_of,
    routing_cause,
    tier_of,
)
from cacheoracle.experiments.sweep.spread import Spread
from cacheoracle.judge.result import Result, Verdict

# An error is taken to arise in a probe if it is this many times all that the probe could have inherited.
JUMP = 10.0
AREA_WIDE_SHARE = 0.25


@dataclass(frozen=True)
class RoutingEvents:
    probe: Key
    count: int
    largest: float


@dataclass(frozen=True)
class Fault:
    """A fault is a sample's first difference that changes values, and is neither noise nor a routing event."""

    cause: Cause
    relative_error: float | None
    share: float | None  # of the probe's elements that are off by more than noise
    inherited: bool  # it grew out of the steps before, and did not arise here

    @property
    def probe(self) -> Key:
        return self.cause.stage, self.cause.tensor or ""

    @property
    def area_wide(self) -> bool:
        return self.share is not None and self.share >= AREA_WIDE_SHARE

    @property
    def in_forward(self) -> bool:
        return self.cause.tensor is not None and tier_of(self.cause.tensor) not in BACKWARD_TIERS

    @property
    def parts_the_runs(self) -> bool:
        """A fault that arises in the backward pass reaches the weights only with the next step."""
        return self.inherited or self.in_forward


@dataclass(frozen=True)
class SweepSample:
    name: str
    verdict: Verdict
    errors: dict[str, float | None]  # the worst relative L2 error in each tier; None where every bit is equal
    events: RoutingEvents | None
    fault: Fault | None
    harmless: list[tuple[str, Key]]  # each such cause, and where it arises
    unbounded: str | None  # a difference that no envelope can describe
    breaches: list[str]


def summarise(
    name: str,
    result: Result,
    measured: Mapping[Key, tuple[ProbeError, Spread]],
    previous: tuple[SweepSample, Mapping[Key, float]] | None,
    breaches: list[str],
) -> SweepSample:
    """`previous` is the step before, with its probes' relative errors. Batches have none."""
    errors: dict[str, float | None] = {}
    for (_, probe), (error, spread) in measured.items():
        worst = errors.setdefault(tier := tier_of(probe), None)
        errors[tier] = worst if error.equal else max(worst or 0.0, spread.relative)
    odd = (f"{label_of(key)}: {error.unbounded}" for key, (error, _) in measured.items() if error.unbounded)
    return SweepSample(
        name,
        result.verdict,
        errors,
        _events(result),
        _fault(result, {key: spread for key, (_, spread) in measured.items()}, previous),
        [(cause.id, (cause.stage, cause.tensor or "")) for cause in result.causes if cause.id in kinds.HARMLESS],
        context_fault(result) or next(odd, None),
        breaches,
    )


def _events(result: Result) -> RoutingEvents | None:
    cause = routing_cause(result)
    if cause is None:
        return None
    key = cause.stage, cause.tensor or ""
    comparisons = (outcome.comparison for outcome in result.outcomes)
    found = next((each for each in comparisons if (each.pair.stage, each.pair.name) == key), None)
    return RoutingEvents(key, max(find_events(found).count, 1), found.max_error) if found else None


def _fault(
    result: Result, spreads: Mapping[Key, Spread], previous: tuple[SweepSample, Mapping[Key, float]] | None
) -> Fault | None:
    cause = next((each for each in result.causes if each.id not in (kinds.ROUTING_EVENT, *kinds.SLIGHT)), None)
    if cause is None or result.verdict == "measurement":
        return None
    key = cause.stage, cause.tensor or ""
    if (spread := spreads.get(key)) is None:
        return Fault(cause, None, None, inherited=False)
    limit = result.explanation.limits.get(key)
    share = None if limit is None else spread.share_above(limit * spread.scale)
    fault = Fault(cause, spread.relative, share, inherited=False)
    if previous is None or cause.id == kinds.NON_FINITE:
        return fault
    # A few ill-conditioned rows amplify drift out of all proportion to the probe's other errors.
    slight = [limit] if limit and cause.id == kinds.UNKNOWN and not fault.area_wide else []
    return replace(fault, inherited=0 < spread.relative <= JUMP * max(_sources(key, spreads, *previous, slight)))


def _sources(
    key: Key, spreads: Mapping[Key, Spread], before: SweepSample, errors_before: Mapping[Key, float], drift: list[float]
) -> list[float]:
    """Return the errors that a probe could have inherited: from earlier probes, and through the weights."""
    keys = list(spreads)
    sources = [0.0, *(spreads[earlier].relative for earlier in keys[: keys.index(key)])]
    if tier_of(key[1]) not in BACKWARD_TIERS:
        return [*sources, *errors_before.values(), *drift]
    if before.fault is not None and before.fault.probe == key and not before.fault.inherited:
        return sources  # the same fault again
    return [*sources, errors_before.get(key, 0.0), *drift]
