"""Near ties in a router. Rounding decides them, so every run must decide them as the engine did."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cacheoracle.check import thresholds
from cacheoracle.reference.editing.forward import Edit
from cacheoracle.reference.editing.operations import Selection, Site
from cacheoracle.tensors.dtypes import Array

Flip = tuple[Site, int]  # a selection, and the row in which the two scores at its cut change places


@dataclass(eq=False)
class Routing:
    sites: list[Site]
    flips: frozenset[Flip] = frozenset()
    margins: Mapping[Site, float] = field(default_factory=dict)  # scores closer than this are a near tie
    baseline: dict[Site, Selection] = field(default_factory=dict)  # the scores that decided the baseline run

    def deciding(self) -> Edit:
        """Return the edit for the baseline run. It makes the flips and keeps the scores."""

        def change(selection: Selection) -> Selection:
            scores, near = selection.x.copy(), self._near_ties(selection)
            for row in (row for site, row in self.flips if site == selection.site and row in near):
                pair = np.argsort(scores[row], kind="stable")[selection.cut - 1 : selection.cut + 1]
                low, high = scores[row, pair]
                scores[row, pair] = np.nextafter(high, np.float32(np.inf)), low
            self.baseline[selection.site] = selection = replace(selection, x=scores, earlier=None)  # type: ignore[arg-type]
            return selection

        return Edit(self.sites, change)

    def following(self) -> Edit:
        """Return the edit for a run with a mistake. A row keeps the baseline's choice while its scores stay near."""

        def change(selection: Selection) -> Selection:
            decided = self.baseline.get(selection.site)
            if decided is None or (decided.x.shape, decided.cut) != (selection.x.shape, selection.cut):
                return selection
            order = decided.compute()
            ranked = np.take_along_axis(selection.x, order, -1)
            if not 0 < selection.cut < order.shape[-1]:
                return selection
            overlap = ranked[:, : selection.cut].max(-1) - ranked[:, selection.cut :].min(-1)
            near = overlap <= self.margins.get(selection.site, 0)
            return replace(selection, x=np.where(near[:, None], decided.x, selection.x))

        return Edit(self.sites, change)

    def holding(self, deviations: dict[Site, list[Array]]) -> Edit:
        """Return the edit for a run that measures noise. It keeps every choice, and notes how far the scores move."""

        def change(selection: Selection) -> Selection:
            decided = self.baseline.get(selection.site)
            if decided is None or decided.x.shape != selection.x.shape:
                return selection
            pair = decided.compute()[:, max(selection.cut - 1, 0) : selection.cut + 1]
            moved = np.take_along_axis(selection.x - decided.x, pair, -1)
            deviations.setdefault(selection.site, []).append(moved[:, -1] - moved[:, 0])
            return replace(selection, x=decided.x)

        return Edit(self.sites, change)

    def with_margins(self, deviations: Mapping[Site, list[Array]]) -> None:
        moved = {site: np.nan_to_num(np.concatenate(each), posinf=0, neginf=0) for site, each in deviations.items()}
        self.margins = {site: thresholds.NEAR_TIE * float(np.sqrt(np.mean(each**2))) for site, each in moved.items()}

    def near_ties(self, site: Site) -> set[int]:
        return self._near_ties(self.baseline[site]) if site in self.baseline else set()

    def with_flips(self, flips: Iterable[Flip]) -> "Routing":
        return Routing(self.sites, self.flips | set(flips), self.margins)

    def _near_ties(self, selection: Selection) -> set[int]:
        if not 0 < selection.cut < selection.x.shape[-1]:
            return set()
        ranked = np.sort(selection.x, -1)
        with np.errstate(invalid="ignore"):  # two masked scores give a NaN, which is no tie
            gaps = ranked[:, selection.cut] - ranked[:, selection.cut - 1]
        return set(np.flatnonzero(gaps <= self.margins.get(selection.site, -1)).tolist())
