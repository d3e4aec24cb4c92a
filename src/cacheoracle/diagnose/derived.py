"""The candidates that the suspect modules themselves give: damage to a part, a changed parameter, a changed line."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cacheoracle.align.spelling import OUTPUTS
from cacheoracle.diagnose import suspects, thresholds
from cacheoracle.diagnose.bisection import confined_part
from cacheoracle.diagnose.budget import IsSpent, after_work
from cacheoracle.diagnose.candidates import Lead, LeadBatch
from cacheoracle.diagnose.observations import Observation
from cacheoracle.diagnose.result import Suspect
from cacheoracle.diagnose.tensor_fit import TensorFit
from cacheoracle.diagnose.tensor_map import damaged_rows
from cacheoracle.mistakes import damage, parameters, source
from cacheoracle.mistakes.mistake import Mistake, StepGroup, by_path
from cacheoracle.reference.editing import source_survey
from cacheoracle.reference.editing.operations import Attention, Linear, ModuleCall, Site
from cacheoracle.reference.editing.source import FunctionKey
from cacheoracle.tensors.dtypes import Array

_NUDGE = 0.9
_NEXT_BLOCK = 0.5  # the odds of a block against those of the one before it, if both account for as much
_EACH_HEAD = 0.2  # the odds of damage to a head that halving has not found
_LEAST_ODDS = 0.05
_DAMAGED_BLOCKS = 3  # so many blocks are searched for damage before anything else is derived
_OWN_CODE_RANK = 2  # a layer's own code, such as its residual sums, comes after so many of its blocks


@dataclass(frozen=True)
class _Block:
    """A child of a layer, such as its attention, in the layers in which it is a suspect."""

    name: str  # "" for the layer's own code
    layers: Collection[int | None]

    def holds(self, site: Site) -> bool:
        return site.layer in self.layers and (site.layer is None or suspects.block_of(site) == self.name)


_OUTSIDE = _Block("", [None])  # the code around the layers


@dataclass(eq=False)
class Derived:
    fit: TensorFit
    flow: Sequence[list[Site]]  # the innermost modules that can have caused the first bad tensor
    groups: Sequence[StepGroup]  # the fault is in one of these, if an earlier stage is clean

    def batches(self, ranked: Sequence[Suspect]) -> Iterator[LeadBatch]:
        """Yield a batch of each kind for each suspect block, then for the layers' own code and that around them."""
        kinds = {
            self._damage: thresholds.PRIOR_DAMAGE,
            self._parameters: thresholds.PRIOR_PARAMETER,
            self._source: thresholds.PRIOR_SOURCE,
        }
        shares = {each.block: each.share or 0 for each in reversed(ranked)}
        best = max(shares.values(), default=0)
        for at, block in enumerate(self._blocks(ranked)):
            share = shares.get(block.name, best / 2) / (best or 1)
            for leads, prior in kinds.items():
                is_early = leads == self._damage and at < _DAMAGED_BLOCKS
                odds = math.log(prior * (1 if is_early else max(_NEXT_BLOCK**at * (share or 1), _LEAST_ODDS)))
                yield LeadBatch(odds, block.name, partial(leads, block, odds))

    def _blocks(self, ranked: Sequence[Suspect]) -> list[_Block]:
        blocks = [_Block(each.block, each.layers) if each.layers else _OUTSIDE for each in ranked]
        if self.fit.first_bad and self.fit.first_bad.name in OUTPUTS:  # it sees every suspect layer whole
            layers = {
                one.name: {layer for each in blocks if each.name == one.name for layer in each.layers} for one in blocks
            }
            blocks = [_Block(each.name, sorted(layers[each.name], key=str)) for each in blocks]
        blocks.insert(_OWN_CODE_RANK, _Block("", sorted({layer for each in ranked for layer in each.layers})))
        blocks += [] if self.fit.since.depth else [_OUTSIDE]
        return list({(each.name, *each.layers): each for each in blocks}.values())

    def _damage(self, block: _Block, prior: float, is_spent: IsSpent) -> Iterator[Lead]:
        """Heads come first, and then the later of two projections, since damage to the earlier can look the same."""
        fit, structure = self.fit, self.fit.editor.structure
        positions = max(int(each.positions.max()) + 1 for each in fit.observations)
        is_spent = after_work(fit.editor, thresholds.DAMAGE_FORWARDS * fit.editor.forward_work, is_spent)
        places = self._operations(block, Attention) + self._operations(block, Linear)[::-1]
        for place in places:
            for axis in damage.axes(structure, place, max(positions, len(fit.editor.plan.tokens))):
                if axis.name == "positions" and place not in places[:2] and not damaged_rows(fit):
                    continue
                found = (
                    None if is_spent() else confined_part(axis.size, self._error, partial(self._effect, block, axis))
                )
                # After a large fault, halving may not see one head, and there are few enough to try each.
                parts = [found.part] if found else [[head] for head in range(axis.size) if axis.name == "heads"]
                evidence = -math.log(1 - min(found.share, 0.999)) if found else 0
                for mistake in (each for part in parts for each in damage.mistakes(structure, axis, part)):
                    leads = self._leads(block, mistake, prior + (0 if found else math.log(_EACH_HEAD)))
                    yield from (replace(lead, evidence=evidence) for lead in leads)

    def _parameters(self, block: _Block, prior: float, is_spent: IsSpent) -> Iterator[Lead]:
        editor, structure = self.fit.editor, self.fit.editor.structure
        modules = (Site(*place, ModuleCall) for place in structure.module_at)
        called = {site[:2] for site in structure.module_moments}
        places = {
            site.path: site for site in modules if block.holds(site) and (site.layer is not None or site[:2] in called)
        }
        found = [each for place in places.values() for each in parameters.of_module(editor.adapter, structure, place)]
        found += [
            each for place in self._operations(block, Linear) for each in parameters.of_projection(structure, place)
        ]
        by_name = ((each, 1.0, each.params["parameter"] if each.change else None) for each in found)
        return self._in_families(block, by_name, prior)

    def _source(self, block: _Block, prior: float, is_spent: IsSpent) -> Iterator[Lead]:
        fit, editor = self.fit, self.fit.editor
        functions = {key: sites for key, sites in self._callers.items() if any(map(block.holds, sites))}
        own = {site for sites in functions.values() for site in sites if block.holds(site)}
        if not own or not fit.setup.worker.can_run():
            return
        run = replace(fit.setup.run, stop=fit.horizon)
        for key, values in source_survey.values(editor, run, functions, own).items():
            paths = by_path(functions[key])
            places = {
                f", in {path}" * bool(len(paths) > 1): sites
                for path, sites in paths.items()
                if not own.isdisjoint(sites)
            }
            places |= {", wherever it runs": functions[key]} if len(paths) > 1 else {}
            yield from self._in_families(block, source.mistakes(editor.adapter, key, values, places), prior)

    def _in_families(
        self, block: _Block, found: Iterable[tuple[Mistake, float, object]], prior: float
    ) -> Iterator[Lead]:
        """The first of a family scales a value. The others change that value, and gain from what the first shows."""
        families: dict[object, list[Lead]] = {}
        for mistake, odds, family in found:
            for lead in self._leads(block, mistake, prior + math.log(odds)):
                families.setdefault((family or mistake, lead.mistake.steps), []).append(lead)
        return (replace(first, followers=others) for first, *others in families.values())

    def _leads(self, block: _Block, template: Mistake, prior: float) -> Iterator[Lead]:
        mistake = replace(template, sites=[site for site in template.sites if site.layer in block.layers])
        for at, steps in enumerate(self.groups or [None]) if mistake.sites else ():
            yield Lead(template, replace(mistake, steps=steps), prior - math.log(at + 1), 0, unlikely=True)

    def _operations(self, block: _Block, kind: type) -> list[Site]:
        """Return one site of each operation of this kind that the data flow has not cleared."""
        modules = {site[:2] for sites in self.flow for site in sites}
        found = (site for site in self.fit.editor.structure.operations if site.kind is kind and site[:2] in modules)
        return list({site[1:3]: site for site in found if site.layer is not None and block.holds(site)}.values())

    @cached_property
    def _callers(self) -> dict[FunctionKey, list[Site]]:
        return source_survey.callers(self.fit.editor, replace(self.fit.setup.run, stop=self.fit.end))

    @cached_property
    def _error(self) -> Array:
        return self._joined({each: error for each, error in self.fit.errors.items() if each.moment <= self.fit.horizon})

    def _effect(self, block: _Block, axis: damage.Axis, part: range) -> Array | None:
        nudge = next(self._leads(block, axis.scaled(part, _NUDGE), 0)).mistake
        trial = self.fit.trial(nudge, self.fit.horizon)
        return self._error - self._joined(trial.errors) if trial else None

    def _joined(self, errors: dict[Observation, Array]) -> Array:
        return np.concatenate(
            [error.ravel() for each, error in errors.items() if each in self.fit.bad_tensors], dtype=np.float64
        )
