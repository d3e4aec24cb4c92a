"""What is kept of one sample once it has been judged."""

from collections.abc import Mapping
from dataclasses import dataclass

from cacheoracle.causes.events import find_events
from cacheoracle.causes.findings import Cause
from cacheoracle.experiments.sweep.readings import (
    BACKWARD_TIERS,
    Key,
    Reading,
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
    """The first difference in a sample that is neither noise nor a routing event."""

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


@dataclass(frozen=True)
class Sample:
    name: str
    verdict: Verdict
    errors: dict[str, float | None]  # the worst relative L2 error in each tier; None where every bit is equal
    events: RoutingEvents | None
    fault: Fault | None
    unbounded: str | None  # a difference that no envelope can describe
    breaches: list[str]


def summarise(
    name: str,
    result: Result,
    measured: Mapping[Key, tuple[Reading, Spread]],
    previous: tuple[Sample, Mapping[Key, float]] | None,
    breaches: list[str],
) -> Sample:
    """`previous` is the step before, with its probes' relative errors. Batches have none."""
    errors: dict[str, float | None] = {}
    for (_, probe), (reading, spread) in measured.items():
        worst = errors.setdefault(tier := tier_of(probe), None)
        errors[tier] = worst if reading.equal else max(worst or 0.0, spread.relative)
    odd = (f"{label_of(key)}: {reading.unbounded}" for key, (reading, _) in measured.items() if reading.unbounded)
    return Sample(
        name,
        result.verdict,
        errors,
        _events(result),
        _fault(result, {key: spread for key, (_, spread) in measured.items()}, previous),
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
    return found and RoutingEvents(key, max(find_events(found).count, 1), found.max_error)


def _fault(
    result: Result, spreads: Mapping[Key, Spread], previous: tuple[Sample, Mapping[Key, float]] | None
) -> Fault | None:
    cause = next((each for each in result.causes if each.id not in ("rounding-noise", "routing-event")), None)
    if cause is None or result.verdict == "measurement":
        return None
    key = cause.stage, cause.tensor or ""
    if (spread := spreads.get(key)) is None:
        return Fault(cause, None, None, inherited=False)
    limit = result.explanation.limits.get(key)
    share = None if limit is None else spread.share_above(limit * spread.scale)
    inherited = previous is not None and cause.id != "non-finite" and _inherited(key, spreads, *previous)
    return Fault(cause, spread.relative, share, inherited)


def _inherited(key: Key, spreads: Mapping[Key, Spread], before: Sample, errors_before: Mapping[Key, float]) -> bool:
    """A forward probe inherits through the weights, so from anything in the step before; a later one, from itself."""
    keys = list(spreads)
    sources = [spreads[earlier].relative for earlier in keys[: keys.index(key)]]
    recurring = before.fault is not None and before.fault.probe == key and not before.fault.inherited
    if tier_of(key[1]) not in BACKWARD_TIERS:
        sources += errors_before.values()
    elif not recurring:
        sources.append(errors_before.get(key, 0.0))
    return 0 < spreads[key].relative <= JUMP * max(sources, default=0.0)
