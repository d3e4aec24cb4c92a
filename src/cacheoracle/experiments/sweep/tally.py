"""What a stretch of samples adds up to, probe by probe. Its size does not grow with their number."""

from dataclasses import dataclass, field

from cacheoracle.experiments.sweep.envelope import Bounds
from cacheoracle.experiments.sweep.errors import Key, ProbeError, tier_of
from cacheoracle.experiments.sweep.spread import Spread


@dataclass
class Totals:
    spread: Spread = field(default_factory=Spread)
    bounds: Bounds | None = None  # around each sample's error; None while every bit is equal

    def add(self, other: "Totals") -> None:
        self.spread.add(other.spread)
        self.bounds = other.bounds.joined(self.bounds) if other.bounds else self.bounds


@dataclass
class Row:
    """A row is a probe or a tier. Errors after a routing event are kept apart, so that they hide nothing."""

    usual: Totals = field(default_factory=Totals)
    after_event: Totals = field(default_factory=Totals)

    def add(self, other: "Row") -> None:
        self.usual.add(other.usual)
        self.after_event.add(other.after_event)


@dataclass
class Tally:
    probes: dict[Key, Row] = field(default_factory=dict)  # in order of computation
    integers: set[Key] = field(default_factory=set)  # such as labels: their errors are of no tier's kind

    def take(self, error: ProbeError, spread: Spread, is_float: bool) -> None:
        row = self.probes.setdefault(error.key, Row())
        bounds = None if error.equal else Bounds(error.max_error, error.relative_error)
        (row.after_event if error.after_event else row.usual).add(Totals(spread, bounds))
        if not is_float:
            self.integers.add(error.key)

    def add(self, other: "Tally") -> None:
        for key, row in other.probes.items():
            self.probes.setdefault(key, Row()).add(row)
        self.integers |= other.integers

    def tiers(self) -> dict[str, Row]:
        tiers: dict[str, Row] = {}
        for key, row in self.probes.items():
            if key not in self.integers:
                tiers.setdefault(tier_of(key[1]), Row()).add(row)
        return tiers
