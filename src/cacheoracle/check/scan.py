"""A quick look at every mistake of the catalogue, in all layers and in each one, for those worth a closer look."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cacheoracle.check import thresholds
from cacheoracle.check.fit import Estimate, Fit, loss, ratio
from cacheoracle.check.parameters import Trial
from cacheoracle.mistakes.mistake import Mistake
from cacheoracle.progress import progress
from cacheoracle.reference.editing.structure import Moment

_LAYERS_A_SAMPLE = 9
_IN_SOME_LAYERS = 0.2  # an estimate above this may come from a mistake that only some layers have
_FAR_LARGER = 400  # an effect whose mean square is this many times the engine's error is not what the engine shows


@dataclass(frozen=True, eq=False)
class Lead:
    template: Mistake  # as the catalogue has it
    mistake: Mistake  # with its layers, and the best value so far
    gain: float  # by which it lowers the loss


@dataclass(eq=False)
class Scan:
    fit: Fit
    templates: Sequence[Mistake]
    # The size of each mistake's effect on the first tensors that it reaches. Later scans share it.
    first_sizes: dict[tuple[str, tuple[int, ...]], float] = field(default_factory=dict)
    too_large: list[Mistake] = field(default_factory=list)  # ruled out by that size alone
    estimates: dict[Mistake, Estimate] = field(default_factory=dict)  # of each template, in all of its layers
    fitted: dict[Lead, list[Trial]] = field(default_factory=dict)  # the leads that have had their closer look
    unscreened: set[Mistake] = field(default_factory=set)  # the budget ran out before they were tried by layer

    @property
    def horizon(self) -> Moment:
        """Nothing after the first bad layer is needed, since its error already stands clear of the noise."""
        bad = self.fit.first_bad
        return self.fit.end if bad is None else self._end_of_step(bad.moment[0])

    def in_all_layers(self, far: bool = False) -> list[Lead]:
        """Try each mistake as the catalogue has it. With `far`, try the other guesses of each parameter instead."""
        leads, structure = [], self.fit.setup.editor.structure
        with progress("Trying each mistake", len(self.templates)) as advance:
            for template in self.templates:
                advance(1)
                if self.fit.first_bad is None and self.first_sizes.get(_key(template), 0) > _FAR_LARGER:
                    self.too_large.append(template)
                    continue
                start = template.first_step(structure)
                stops = sorted({min(self._end_of_step(start + 1), self.horizon), self.horizon})
                self.estimates.setdefault(template, Estimate())
                for mistake in _guesses(template, far) if start <= self.horizon[0] else ():
                    for stop in stops:
                        estimate, lead = self._look(template, mistake, stop)
                        if not far:
                            self.estimates[template] = estimate
                        if stop == stops[0] and not template.parameter:
                            self.first_sizes[_key(template)] = estimate.size
                        if stop == self.horizon:
                            leads += [lead] if lead else []
                        elif _is_absent(mistake, estimate, far):
                            break
        return leads

    def in_single_layers(self, layers: Iterable[int], budget: int, far: bool = False) -> list[Lead]:
        """Try each mistake on one layer's own input, and look at the next tensors. `budget` counts runs of a layer.

        A layer is skipped where the mistake, in the layers that were sampled, is far larger than the engine's error.
        """
        editor, leads = self.fit.setup.editor, list[Lead]()
        steps = {layer: step for layer in layers if (step := editor.structure.steps.index(layer)) <= self.horizon[0]}
        templates = [each for each in self.templates if each.by_layer and len(each.layers) > 1]
        templates.sort(key=lambda each: -self.estimates.get(each, Estimate()).from_absent)
        with progress("Trying each mistake in each layer", len(templates)) as advance:
            for template in templates:
                chosen = [layer for layer in template.layers if layer in steps]
                sampled, sizes = chosen[_LAYERS_A_SAMPLE::_LAYERS_A_SAMPLE], [self.first_sizes.get(_key(template), 0)]
                for layer in dict.fromkeys([*sampled, *chosen]):
                    stop = min(self._end_of_step(steps[layer] + 1), self.horizon)
                    if layer not in sampled and min(sizes) * len(sizes) ** 2 > _FAR_LARGER * self._error_at(stop):
                        continue
                    if budget <= 0:
                        self.unscreened.add(template)
                        break
                    for mistake in _guesses(template, far):
                        budget -= stop[0] - steps[layer] if editor.resumable else stop[0]
                        estimate, lead = self._look(template, mistake.in_layers([layer]), stop)
                        sizes += [estimate.size] if layer in sampled else []
                        leads += [lead] if lead else []
                advance(1)
        return leads

    def _look(self, template: Mistake, mistake: Mistake, stop: Moment) -> tuple[Estimate, Lead | None]:
        fit, parameter = self.fit, mistake.parameter
        errors = fit.trial(mistake, stop)
        if errors is None or not fit.has_effect(estimate := fit.estimate(errors)):
            return Estimate(), None
        changed = [each for each in errors if errors[each] is not fit.errors[each]]
        before, after = ({each: side[each] for each in changed} for side in (fit.errors, errors))
        loud = fit.first_bad is not None and fit.first_bad.moment <= stop
        if parameter and not parameter.bounds and abs(estimate.from_absent) >= thresholds.PROMISING:
            line = {each: before[each] + np.float32(estimate.value) * (after[each] - before[each]) for each in changed}
            gain = loss(before) - min(loss(after), loss(line))
        elif loud or estimate.from_absent >= thresholds.PROMISING:
            gain = loss(before) - loss(after)
            if gain <= 0 and not loud and estimate.value > _IN_SOME_LAYERS:
                gain = estimate.from_absent**2 / 4
        else:
            gain = 0
        return estimate, Lead(template, mistake, gain) if gain > 0 else None

    def _end_of_step(self, step: int) -> Moment:
        """Return the last moment of the first observed step that is not before this one."""
        moments = [each.moment for each in self.fit.observations]
        first = next((moment[0] for moment in moments if moment[0] >= step), moments[-1][0])
        return max(moment for moment in moments if moment[0] == first)

    def _error_at(self, stop: Moment) -> float:
        return max(1, *(ratio(error) ** 2 for each, error in self.fit.errors.items() if each.moment[0] == stop[0]))


def _key(template: Mistake) -> tuple[str, tuple[int, ...]]:
    return template.description, tuple(template.layers)


def _guesses(template: Mistake, far: bool) -> list[Mistake]:
    if not far:
        return [template]
    return [
        template.with_value(value)
        for value in dict.fromkeys(template.parameter.guesses[1:] if template.parameter else ())
    ]


def _is_absent(mistake: Mistake, estimate: Estimate, far: bool) -> bool:
    """Return whether the first layers already rule the mistake out. A parameter may also be nearer than its guess."""
    if mistake.parameter and not mistake.parameter.bounds and not far:
        return estimate.size > 25 and abs(estimate.value) < 0.02 and abs(estimate.from_absent) < thresholds.PROMISING
    return estimate.value < _IN_SOME_LAYERS and estimate.from_present > 2 * thresholds.RULED_OUT
