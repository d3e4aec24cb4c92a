"""The sweep: every sample judged in turn, and what they add up to."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cacheoracle.align.load import load
from cacheoracle.align.options import ReadOptions
from cacheoracle.errors import CacheOracleError
from cacheoracle.experiments.sweep.envelope import DEFAULT_MARGIN, Envelope, Limits, breaches
from cacheoracle.experiments.sweep.errors import Key, probe_errors, tier_of
from cacheoracle.experiments.sweep.samples import SweepSample, summarise
from cacheoracle.experiments.sweep.series import OneRun, check_same_step, pair_series
from cacheoracle.experiments.sweep.spread import Spread
from cacheoracle.experiments.sweep.tally import Tally
from cacheoracle.judge.health import Concern
from cacheoracle.judge.result import EXIT_STATUS, Criteria, Result, Verdict, combine_verdicts
from cacheoracle.judge.verdict import judge
from cacheoracle.progress import progress

Over = Literal["steps", "batches"]
MOST_BREACHES_KEPT = 8  # for each sample


@dataclass
class Sweep:
    native: Path
    oracle: Path
    over: Over
    first: Result  # the first sample's, for the criteria, the notes and where the dumps came from
    missing: list[str]  # samples that only the oracle has
    enforced: Envelope | None
    samples: list[SweepSample] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)  # of the samples before the runs diverge
    parted: int | None = None  # the index of the step from which on the runs are apart
    concerns: dict[tuple[str, str], tuple[str, Concern]] = field(default_factory=dict)  # the first of each kind

    @property
    def together(self) -> list[SweepSample]:
        """Return the samples in which both sides computed from the same weights, noise aside."""
        return self.samples[: self.parted]

    @property
    def never_agreed(self) -> bool:
        """The first step still counts as together: nothing had been learnt by then."""
        return self.parted == 1 and self.samples[0].fault is not None and self.samples[0].fault.in_forward

    @property
    def parted_at(self) -> str | None:
        return None if self.parted is None else self.samples[0 if self.never_agreed else self.parted].name

    @property
    def breaches(self) -> list[str]:
        found = [f"{sample.name}: {breach}" for sample in self.samples for breach in sample.breaches]
        fired = sum(sample.events is not None for sample in self.samples)
        if self.enforced and fired > (allowed := self.enforced.allowed_events(len(self.samples))):
            found.append(f"Routing events fire in {fired} of {len(self.samples)}; the envelope allows {allowed}.")
        return found

    @property
    def verdict(self) -> Verdict:
        verdicts = {sample.verdict for sample in self.samples}
        if self.breaches or (self.missing and self.first.criteria.complete):
            return "different"
        if self.enforced and verdicts != {"identical"}:
            return "within-tolerance"
        return combine_verdicts(verdicts)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def __bool__(self) -> bool:
        return self.exit_status == 0

    def envelope(self, margin: float = DEFAULT_MARGIN) -> Envelope:
        """Return the errors measured before the runs diverge."""
        if not 1 <= margin < 1e300:
            raise CacheOracleError(f"The margin is {margin}. Give a finite number of at least 1.")
        if odd := next((sample for sample in self.together if sample.unbounded), None):
            raise CacheOracleError(
                f"No envelope was written, because none can describe {odd.name} ({odd.unbounded}). "
                "Run `cacheoracle diff` on that sample, and mend it first."
            )
        limits = {key: Limits(row.usual.bounds, row.after_event.bounds) for key, row in self.tally.probes.items()}
        return Envelope(limits, margin, len(self.together), sum(each.events is not None for each in self.together))


def sweep(
    native: Path,
    oracle: Path,
    criteria: Criteria | None = None,
    options: ReadOptions | None = None,
    over: Over | None = None,
    envelope: Envelope | None = None,
) -> Sweep:
    """Over `steps`, each sample starts from the weights that the one before left. Over `batches`, each stands alone."""
    options = options or ReadOptions()
    series = pair_series(native, oracle, options.ignore)
    sides = OneRun(), OneRun()
    found: Sweep | None = None
    apart = Tally()  # since the runs last agreed; it counts only if they come together again
    for_good = False
    previous: tuple[SweepSample, dict[Key, float]] | None = None
    with progress("Sweeping", len(series.samples)) as advance:
        for name, *paths in series.samples:
            result = _judged(paths, sides, criteria, options)
            if found is None:
                found = Sweep(native, oracle, over or _guess_over(name, result), result, series.missing, envelope)
            comparisons = [outcome.comparison for outcome in result.outcomes]
            measured = {
                error.key: (error, Spread.of(each, name))
                for error, each in zip(probe_errors(result), comparisons, strict=True)
            }
            outside = breaches(result, envelope)[:MOST_BREACHES_KEPT] if envelope else []
            sample = summarise(name, result, measured, previous, outside)
            # Once the forward pass inherits more than noise, the weights differ, however later steps may look.
            for_good |= sample.fault is not None and sample.fault.inherited and sample.fault.in_forward
            if sample.fault is None and not for_good:
                found.tally.add(apart)
                found.parted, apart = None, Tally()
            elif previous and found.parted is None and sample.fault and sample.fault.parts_the_runs:
                found.parted = len(found.samples)
            for (error, spread), each in zip(measured.values(), comparisons, strict=True):
                (found.tally if found.parted is None else apart).take(error, spread, each.pair.oracle.dtype.is_float)
            for concern in result.concerns:
                found.concerns.setdefault((concern.kind, concern.side), (name, concern))
            found.samples.append(sample)
            if found.over == "steps":
                previous = sample, {key: spread.relative for key, (_, spread) in measured.items()}
            advance(1)
    assert found is not None  # a series is never empty
    return found


def _judged(paths: list[Path], sides: tuple[OneRun, OneRun], criteria: Criteria | None, options: ReadOptions) -> Result:
    native, oracle = load(paths[0], options), load(paths[1], options.for_oracle())
    sides[0].admit(native)
    sides[1].admit(oracle)
    check_same_step(native, oracle)
    result = judge(native, oracle, criteria, options)
    stored = [outcome.stored for outcome in result.outcomes]
    sides[0].admit_contents(native, [each.raw_a for each in stored], [each.health_a for each in stored])
    sides[1].admit_contents(oracle, [each.raw_b for each in stored], [each.health_b for each in stored])
    return result


def _guess_over(name: str, result: Result) -> Over:
    """The samples' names decide. Failing that, a run that records its weights' changes is training."""
    if "batch" in name.lower():
        return "batches"
    trains = any(tier_of(outcome.comparison.pair.name) == "delta" for outcome in result.outcomes)
    return "steps" if trains or any(word in name.lower() for word in ("step", "iter", "epoch")) else "batches"
