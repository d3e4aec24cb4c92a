"""Near ties in a top-k, such as a router's or an indexer's. Every run must decide them as the engine did."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from cacheoracle.diagnose import thresholds
from cacheoracle.reference.editing.operations import Selection, Site
from cacheoracle.reference.editing.run import Edit
from cacheoracle.reference.executor import PlanStep
from cacheoracle.tensors.dtypes import Array

Choice = tuple[PlanStep, Site]
Flip = tuple[Choice, int, int, int]  # in this row, the first candidate goes above the cut and the second below
_RANKS = 4  # so many candidates on each side of the cut may be tied


@dataclass(eq=False)
class Routing:
    sites: list[Site]
    flips: tuple[Flip, ...] = ()
    margins: Mapping[Site, float] = field(default_factory=dict)  # scores closer than this are a near tie
    baseline: dict[Choice, tuple[Selection, Array]] = field(default_factory=dict)  # its scores, and their order

    @property
    def followed(self) -> int:
        """How many rows of the baseline choose otherwise than their scores say."""
        return sum(
            int((np.sort(order[:, : each.cut]) != np.sort(each.compute()[:, : each.cut])).any(-1).sum())
            for each, order in self.baseline.values()
        )

    def deciding(self) -> Edit:
        """Return the edit for the baseline run. It makes the flips and keeps the scores."""

        def change(selection: Selection) -> Selection:
            choice, order = (selection.step, selection.site), selection.compute()
            for _, row, one, other in (flip for flip in self.flips if flip[0] == choice):
                is_near = abs(selection.x[row, one] - selection.x[row, other]) <= self.margins[selection.site]
                if is_near and one in order[row, : selection.cut] and other in order[row, selection.cut :]:
                    order[row] = np.select([order[row] == one, order[row] == other], [other, one], order[row])
            self.baseline[choice] = replace(selection, x=selection.x.copy(), earlier=None), order  # type: ignore[arg-type]
            return selection.then(lambda _: order)

        return Edit(self.sites, change)

    def following(self, changed: set[tuple[PlanStep, int]] | None = None) -> Edit:
        """Return the edit for a run with a mistake. A row keeps the baseline's choice while its scores stay near.

        `changed` collects the rows that choose otherwise.
        """

        def change(selection: Selection) -> Selection:
            if (order := self._order_for(selection)) is None:
                return selection
            ranked = np.take_along_axis(selection.x, order, -1)
            overlap = ranked[:, : selection.cut].max(-1) - ranked[:, selection.cut :].min(-1)
            far = overlap > self.margins.get(selection.site, 0)
            if changed is not None:
                changed.update((selection.step, row) for row in np.flatnonzero(far).tolist())
            return selection.then(lambda own: np.where(far[:, None], own, order))

        return Edit(self.sites, change)

    def holding(self, deviations: dict[Site, list[Array]]) -> Edit:
        """Return the edit for a run that measures noise. It keeps every choice, and notes how far the scores move."""

        def change(selection: Selection) -> Selection:
            if (order := self._order_for(selection)) is None:
                return selection
            plain = self.baseline[selection.step, selection.site][0].x
            pair = order[:, selection.cut - 1 : selection.cut + 1]
            moved = np.diff(np.take_along_axis(selection.x - plain, pair, -1))
            unmasked = np.abs(np.take_along_axis(plain, pair, -1)).max(-1, keepdims=True) < 1e9
            deviations.setdefault(selection.site, []).append(moved[unmasked & np.isfinite(moved) & (moved != 0)])
            return selection.then(lambda _: order)

        return Edit(self.sites, change)

    def with_margins(self, deviations: Mapping[Site, list[Array]]) -> None:
        moved = {site: np.concatenate(each) for site, each in deviations.items()}
        spreads = {site: float(np.sqrt(np.sum(each**2) / max(each.size, 1))) for site, each in moved.items()}
        self.margins = {site: thresholds.NEAR_TIE * spread for site, spread in spreads.items()}

    def near_ties(self, choice: Choice, row: int) -> Iterator[Flip]:
        """Yield the flips that rounding could make in a row, the closest first."""
        selection, order = self.baseline[choice]
        scores, cut = selection.x[row], selection.cut
        pairs = product(order[row, max(cut - _RANKS, 0) : cut].tolist(), order[row, cut : cut + _RANKS].tolist())
        gaps = {
            pair: abs(float(scores[pair[1]]) - float(scores[pair[0]])) for pair in pairs if abs(scores[pair[0]]) < 1e9
        }
        near = (pair for pair, gap in gaps.items() if gap <= self.margins.get(choice[1], -1))
        return ((choice, row, *pair) for pair in sorted(near, key=gaps.__getitem__))

    def gap(self, flip: Flip) -> float:
        """Return how far apart its two scores are, as a share of the margin."""
        choice, row, one, other = flip
        scores = self.baseline[choice][0].x[row]
        return abs(float(scores[one]) - float(scores[other])) / (self.margins[choice[1]] or 1)

    def next_ties(self, choice: Choice, rows: Sequence[int], tried: set[Flip]) -> list[Flip]:
        """Return the closest untried flip of each row that has one."""
        firsts = (next((each for each in self.near_ties(choice, row) if each not in tried), None) for row in rows)
        return [flip for flip in firsts if flip]

    def _order_for(self, selection: Selection) -> Array | None:
        decided, order = self.baseline.get((selection.step, selection.site), (None, None))
        alike = decided is not None and (decided.x.shape, decided.cut) == (selection.x.shape, selection.cut)
        return order if alike and 0 < selection.cut < selection.x.shape[-1] else None
