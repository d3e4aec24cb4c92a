"""One stage under investigation, and the protocol of a family of causes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import BLOCK_ELEMENTS, Exhibit, Span, bin_span, merged, sampled_spans
from cacheoracle.causes.findings import Cause, Evidence
from cacheoracle.causes.floor import Allowance, Floor
from cacheoracle.causes.measured import MeasuredFloor
from cacheoracle.causes.profile import Profile, survey

SURVEYED_ELEMENTS = 1 << 25  # shared among the tensors that differ; beyond it they are sampled
MOST_ROWS = 1 << 19  # in one profile, which keeps a few numbers for each
GLIMPSE_ELEMENTS = 1 << 14
_LEAST_SAMPLE, _MOST_SAMPLE = 1 << 15, 1 << 22
_SPARSE_SAMPLE = 1 << 18


@dataclass(frozen=True)
class Finding:
    cause: Cause | None  # None where a tensor is accounted for by a cause that is already listed
    repaired: list[Exhibit] = field(default_factory=list)  # tensors with the fault undone, to be examined again
    spoiled: dict[str, int] = field(default_factory=dict)  # tensors, and the position from which it explains them
    settled: list[str] = field(default_factory=list)  # tensors in which nothing else is left to explain


# A family is shown the first tensor that is not yet explained. It answers None unless the cause is one of its own.
Family = Callable[["Scene", Reading], Finding | None]


@dataclass
class Budget:
    """What one explanation may still read. It is counted in elements, not seconds, so that answers repeat."""

    sample: int  # for each tensor
    replays: int = 1 << 30  # in passes that only test bits for equality
    comparisons: int = 1 << 26
    searches: int = 24  # for causes where nothing is certainly wrong

    def spend(self, account: str, amount: int) -> bool:
        affordable: bool = getattr(self, account) >= amount
        if affordable:
            setattr(self, account, getattr(self, account) - amount)
        return affordable


class Scene:
    def __init__(
        self, evidence: Evidence, exhibits: list[Exhibit], layers: int, budget: Budget, measured: MeasuredFloor | None
    ) -> None:
        self.evidence, self.budget, self.measured = evidence, budget, measured
        self.exhibits = {each.name: each for each in exhibits}
        self.floor = Floor.of(exhibits, layers)
        self.horizons: dict[str, int] = {}  # the position from which each tensor is downstream of a cause
        self.settled: set[str] = set()
        self.known: set[str] = set()  # the ids of the causes so far
        self.clean: dict[str, None] = {}  # in order
        self.last_clean: Exhibit | None = None
        self.leniency = 1.0
        self.other_history = False  # beyond their horizons, rows may be any distance from the oracle's
        self._blocks: dict[str, list[str]] = defaultdict(list)
        for each in exhibits:
            self._blocks[each.block].append(each.name)

    @property
    def config(self) -> dict[str, Any]:
        config = self.evidence.oracle.config or self.evidence.native.config or {}
        text = config.get("text_config")
        return config | text if isinstance(text, dict) else config

    def layer_of(self, subject: Exhibit) -> list[Exhibit]:
        """The keys and values of the subject's layer. Values come first: no rotation has touched them."""
        mates = (self.exhibits[name] for name in self._blocks[subject.block]) if subject.role else ()
        fitting = [each for each in mates if each.role and each.numeric and each.rows == subject.rows]
        return sorted(fitting, key=lambda each: each.role != "values") or [subject]

    def alike(self, reading: Reading) -> tuple[list[Reading], list[str]]:
        """The readings of a layer; apart from them its keys, if these are so much worse as to have their own fault."""
        subject = reading.exhibit
        layer = [
            reading if each.name == subject.name else self.reread(reading, each) for each in self.layer_of(subject)
        ]
        if len(layer) > 1 and layer[0].damage and layer[0].exhibit.role == "values":
            shared = 3 * np.maximum(layer[0].profile.by_row, reading.threshold)
            worse = [
                each for each in layer if np.count_nonzero(each.profile.by_row > shared) >= max(shared.size / 10, 3)
            ]
            return [each for each in layer if each not in worse], [each.exhibit.name for each in worse]
        return layer, []

    def downstream(self, subject: Exhibit, position: int = 0) -> dict[str, int]:
        """What is computed from the subject. No row of a later layer depends on a later position."""
        names = list(self.exhibits)
        later = (self.exhibits[name] for name in names[names.index(subject.name) + 1 :])
        causal = subject.positional and subject.layer is not None
        return {
            each.name: position if causal and each.positional and not each.name.startswith("mtp.") else 0
            for each in later
            if not (subject.role and each.role and each.block == subject.block)
        }

    def sound_rows(self, exhibit: Exhibit) -> int:
        """How many leading rows no known cause has reached."""
        horizon = self.horizons.get(exhibit.name)
        return exhibit.rows if horizon is None else min(max(horizon - exhibit.first, 0), exhibit.rows)

    def read(self, exhibit: Exhibit, allowance: Allowance | None = None, spans: list[Span] | None = None) -> Reading:
        spans = spans or self.spans(exhibit)
        profile = survey(exhibit, spans)
        if allowance is None:
            self.floor.meet(exhibit, profile)
            allowance = self.floor.allowance(exhibit)
            if self.measured:
                allowance = self.measured.applied(allowance, exhibit, spans)
            allowance = allowance.loosened(self.leniency)
        return Reading(exhibit, profile, allowance)

    def reread(self, reading: Reading, exhibit: Exhibit) -> Reading:
        """Another view of the reading's layer, over the same rows and against the same noise."""
        return self.read(exhibit.leading(reading.exhibit.rows), reading.allowance, spans_of(reading.profile))

    def spans(self, exhibit: Exhibit, around: Iterable[int] = ()) -> list[Span]:
        """All rows if they are affordable; else a sample, with the rows where the comparison saw something."""
        found, elements = exhibit.found, min(self.budget.sample, _MOST_SAMPLE)
        if found and found.differing == len(found.elements):
            elements = min(elements, _SPARSE_SAMPLE)
        listed = [exhibit.row_of(each.index) for each in found.elements] if found else []
        most = min(max(max(elements, _LEAST_SAMPLE) // exhibit.width, 8), MOST_ROWS)
        return sampled_spans(exhibit.rows, most, [*listed, *around])

    def closer(self, reading: Reading, more: list[Span]) -> Reading:
        """With further rows surveyed."""
        spans = merged([*spans_of(reading.profile), *more], reading.exhibit.rows)
        return self.read(reading.exhibit, reading.allowance, spans)

    def with_onset(self, reading: Reading, threshold: float) -> Reading:
        """With the gap in a sample closed, by halving, in which the errors of rows first rise above the threshold."""
        while (above := np.flatnonzero(reading.profile.by_row > threshold)).size and above[0]:
            start, stop = reading.profile.rows[above[0] - 1 : above[0] + 1].tolist()
            if stop - start == 1:
                break
            half, run = (start + stop) // 2, max(BLOCK_ELEMENTS // reading.exhibit.width, 1)
            reading = self.closer(reading, [(max(half - run, start), min(half + run, stop))])
        return reading

    def worst_bin(self, exhibit: Exhibit) -> list[Span]:
        bins = exhibit.found.binned_error_squares if exhibit.found and exhibit.positional else None
        if bins is None:
            return []
        start, stop = bin_span(int(bins.argmax()), bins.size, exhibit.rows)
        return [(start, min(stop, start + MOST_ROWS))]


def glimpse(exhibit: Exhibit) -> list[Span]:
    """A few rows, to try an idea on."""
    return sampled_spans(exhibit.rows, max(GLIMPSE_ELEMENTS // exhibit.width, 8))


def spans_of(profile: Profile) -> list[Span]:
    rows = profile.rows
    breaks = np.flatnonzero(np.diff(rows) > 1)
    return list(zip(rows[np.r_[0, breaks + 1]].tolist(), (rows[np.r_[breaks, -1]] + 1).tolist(), strict=True))
