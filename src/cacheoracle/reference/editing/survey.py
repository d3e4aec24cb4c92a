"""A step that finds the model's operations, and when each array of its cache is written."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cacheoracle.reference.cache_writes import CacheWrites
from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.editing import recognition
from cacheoracle.reference.editing.adapter import Adapter
from cacheoracle.reference.editing.forward import EditedRun
from cacheoracle.reference.editing.operations import (
    Activation,
    Attention,
    Embedding,
    ExpertWeights,
    Linear,
    ModuleOutput,
    Norm,
    Operation,
    Rope,
    Selection,
    Site,
)
from cacheoracle.reference.editing.run import Run, first_array
from cacheoracle.reference.editing.structure import ENTERING, FINISHED, LOGITS, Branch, Moment, Structure
from cacheoracle.reference.editing.weight import Weight
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.session import Output
from cacheoracle.tensors.dtypes import Array

_FUNCTION_TOLERANCE = 2e-3  # float32 angles, and kernels that use TF32, are this far from NumPy


class StructureSurvey(EditedRun):
    def __init__(self, adapter: Adapter, structure: Structure, run: Run, weight: Callable[[Weight], Weight]) -> None:
        super().__init__(adapter, structure, run, weight)
        self._moment = Moment(0, -1, FINISHED)
        self._experts: dict[str, tuple[Site, Call, Array]] = {}  # by the path of their block
        self._children: list[Site] = []  # of the running layer
        self._inside: dict[str, list[Site]] = {}  # the operations that each running module has called so far

    def forward(self, ids: Sequence[int], cache: list[Any]) -> Output:
        self._writes = CacheWrites(cache)
        return super().forward(ids, cache)

    def watched_layers(self) -> Collection[int | None]:
        return self.structure.paths.keys()

    def on_operation(
        self,
        kind: type[Operation],
        name: str,
        build: Callable[[], Operation],
        original: Callable[[], DeviceArray],
        convert: Callable[[Array], DeviceArray],
    ) -> DeviceArray:
        site, result = self.function_site(kind, name), original()
        if kind is Attention:
            self.reach_attention()
        try:
            operation = build()
            wanted = self.adapter.to_numpy(result)
            if kind is Selection or recognition.same(operation.run(), wanted, _FUNCTION_TOLERANCE):
                self._add(site, operation)
        except ValueError:  # it is called in a way that the operation cannot express, so it stays as it is
            pass
        self.remember(site, result, result)
        return result

    def on_tied_head(self, call: Call) -> Any:
        if (weight := self.structure.embeddings.get(id(call.target))) is not None:
            self._add_linear(Site(None, "lm_head", Linear), call, weight, None)
            self.structure.tied = True
        return super().on_tied_head(call)

    def reach(self, phase: int) -> None:
        if phase == ENTERING:
            self.structure.layers.append(int(self.layer or 0))
            self.structure.moments[f"layers.{self.depth}.input"] = Moment(0, self.depth)
            self._children = []
        self._moment = Moment(0, self.depth, phase)
        self._writes.look_at_all(None, self._moment)
        if phase == FINISHED:
            self._add_branches()

    def finish(self, logits: DeviceArray, hidden: DeviceArray | None) -> Output:
        output, end = super().finish(logits, hidden), Moment(0, self.depth + 1)
        self._writes.look_at_all(None, end)
        self.structure.moments |= self._writes.moments | dict.fromkeys(("hidden", "logits", "choices"), end)
        self._add(LOGITS, ModuleOutput(*[self.adapter.to_numpy(output.logits)] * 2))
        last = list(self.structure.find(Linear).items())[-1:]
        if (
            last
            and last[0][0].layer is None
            and last[0][1].x.ndim == 3
            and last[0][1].weight.shape[0] == logits.shape[-1]
        ):
            self.structure.head = last[0][0]
        return output

    def after_module(self, site: Site, call: Call, result: Any) -> None:
        module, (given, output) = call.target, self.earlier(site)
        inner = self._inside.pop(site.path, [])
        self.structure.module_moments.setdefault(site, self._moment)
        if (weight := self.structure.linears.get(id(module))) is not None:
            self._recognize_input(site, call, given)
            self._add_linear(site._replace(kind=Linear), call, weight, getattr(module, "bias", None))
        elif (weight := self.structure.embeddings.get(id(module))) is not None:
            self._add(site._replace(kind=Embedding), Embedding(output, weight))
        elif len(call.arrays) == 1 and self._try(site, Norm, recognition.norm_recipes(module), call, output):
            for each in inner:
                del self.structure.operations[each]
        elif recognition.calls_experts(call):
            self._experts[self.stack[-1][0]] = site, call, output
        if site.path in self._experts:
            inner_site, inner_call, outputs = self._experts.pop(site.path)
            if recipe := recognition.expert_recipe(self, inner_call, outputs, module, output):
                self._add(inner_site._replace(kind=ExpertWeights), recipe(self, inner_call), recipe)
        if is_float(call.arrays[0]) and tuple(first_array(result).shape) == given.shape:
            self._add(site, ModuleOutput(given, output))
            if self.layer is not None and site.path and self.stack[-1][0] == "":
                self._children.append(site)

    def _recognize_input(self, site: Site, call: Call, given: Array) -> None:
        """Find the activation, or the attention, that lies between earlier projections and this one."""
        beside = {each: self.structure.operations.get(each) for each in self._inside.get(site.parent, ())}
        widths = {each: found.weight.shape[-2] for each, found in beside.items() if isinstance(found, Linear)}
        if not widths or not site.parent or any(each.kind is Attention for each in beside):
            return
        if ropes := [each for each in beside if each.kind is Rope]:
            self._try(site, Attention, recognition.attention_recipes(self.stack[-1][1], ropes, widths), call, given)
        elif not any(np.array_equal(self.earlier(each)[0], given) for each in widths):
            self._try(site, Activation, recognition.activation_recipes(widths, given.shape[-1]), call, given)

    def _try(self, site: Site, kind: type[Operation], recipes: Any, call: Call, wanted: Array) -> bool:
        if found := recognition.accepted(recipes, self, call, wanted):
            self._add(site._replace(kind=kind), found[1], found[0])
        return found is not None

    def _add(self, site: Site, operation: Operation, recipe: recognition.Recipe | None = None) -> None:
        self.structure.operations[site] = replace(operation.without_data(), site=site)
        self.structure.site_moments.setdefault(site, self._moment)  # a layer may run again
        if self.depth < 0:
            self.structure.before_layers.add(site)
        self._inside.setdefault(site.parent, []).append(site)
        if recipe:
            self.structure.recipes[site] = recipe

    def _add_linear(self, site: Site, call: Call, weight: Weight, bias: DeviceArray | None) -> None:
        self._add(site, self.linear(call.arrays[0], call.arrays[1:], weight, bias))

    def _add_branches(self) -> None:
        operations = self.structure.operations
        norms = [site for site in self._children if site._replace(kind=Norm) in operations or "norm" in site.path]
        attends = {site.path.partition(".")[0] for site in operations if site[::2] == (self.layer, Attention)}
        for site in self._children:
            if site not in norms and "drop" not in site.path:
                given, output = self.earlier(site)
                before = next((norm for norm in norms if np.array_equal(self.earlier(norm)[1], given)), None)
                after = next((norm for norm in norms if np.array_equal(self.earlier(norm)[0], output)), site)
                is_mlp = re.search("mlp|ffn|feed_forward|moe", site.path)
                label = "attention" if site.path.partition(".")[0] in attends else "MLP" if is_mlp else site.path
                self.structure.branches.append(Branch(label, site, before, after))
