"""A run in which each edited operation is computed from its plain data, and the others as the model computes them."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.editing.adapter import Adapter
from cacheoracle.reference.editing.operations import (
    Activation,
    Attention,
    Embedding,
    ExpertWeights,
    Linear,
    ModuleOutput,
    Norm,
    Operation,
    Site,
)
from cacheoracle.reference.editing.overrides import Override
from cacheoracle.reference.editing.run import Edit, LayerRun, Recording, Run, first_array
from cacheoracle.reference.editing.structure import AT_ATTENTION, LOGITS, Structure
from cacheoracle.reference.editing.weight import Weight
from cacheoracle.reference.executor import PlanStep
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.session import Output
from cacheoracle.tensors.dtypes import FLOAT32, Array

_MODULES_A_UNIT, _PRODUCTS_A_UNIT = 12, 7e7  # so many calls of modules, or multiplications, are one unit of work
_TOKENS_A_UNIT = 6  # and so many tokens of a recurrence
_QUICK_PRODUCT = 30_000  # multiplications; with fewer, the wait for the result costs more than NumPy saves
_FEWEST_ROWS = 8  # a product of fewer rows takes as long, since it waits for the weights


@dataclass(frozen=True, eq=False)
class Taps:
    """The sites at whose results a gradient is taken."""

    sites: Collection[Site]
    add: Callable[[tuple[PlanStep, Site], DeviceArray], DeviceArray]
    # Each product's result and its pull-back, since a framework may repeat the run for each gradient.
    products: dict[tuple[PlanStep, Site], tuple[Array, Callable[[Array], Array]]]


class EditedRun(LayerRun):
    def __init__(
        self,
        adapter: Adapter,
        structure: Structure,
        run: Run,
        weight: Callable[[Weight], Weight],
        taps: Taps | None = None,
    ) -> None:
        super().__init__(adapter, structure, run)
        self.recording, self.dtype, self.work = Recording(), run.dtype, 0.0
        self._weight, self._taps = weight, taps

    def forward(self, ids: Sequence[int], cache: list[Any]) -> Output:
        self.stack: list[tuple[str, Any]] = []  # the running modules, with their paths
        self.seen: dict[tuple[str, int], tuple[DeviceArray, DeviceArray]] = {}  # this layer's inputs and outputs
        self._attended, self._turns, self._edits = -1, Counter[str](), dict[Site, list[Edit]]()
        for edit in self.run.edits:
            for site in edit.sites if edit.in_step(self.step) else ():
                self._edits.setdefault(site, []).append(edit)
        self._overrides: dict[tuple[int | None, str], list[tuple[Override, Site]]] = {}
        for override in (each for each in self.run.overrides if each.in_step is None or each.in_step(self.step)):
            for site in override.sites:
                self._overrides.setdefault(override.during(site), []).append((override, site))
        self._watched = self.watched_layers()
        self.reference.runtime.phase = self.step.kind
        result = self.reference.runtime.forward(self.reference.token_array(ids), cache)
        return self.finish(*(result if isinstance(result, tuple) else (result, None)))

    def watched_layers(self) -> Collection[int | None]:
        return {site.layer for site in (*self._edits, *(self._taps.sites if self._taps else ()))}

    def finish(self, logits: DeviceArray, hidden: DeviceArray | None) -> Output:
        rows, columns = max(self.step.rows, 1), self.run.columns
        logits = logits[:, -rows:]
        if columns is not None and logits.shape[-1] != len(columns):
            logits = logits[..., self.adapter.indices(columns, logits)]
        if LOGITS in self._edits:
            numbers = self.adapter.to_numpy(logits)
            logits = self.adapter.from_numpy(self.edited(LOGITS, ModuleOutput(numbers, numbers)).run(), logits)
        return Output(self._tapped(LOGITS, logits), None if hidden is None else hidden[:, -rows:])

    def casting(self, layer: int | None) -> AbstractContextManager[Any]:
        return self.adapter.casting(self.structure.modules[layer], self.dtype, self.run.rounding)

    def on_module(self, call: Call) -> Any:
        skips = self.run.resume and self.depth + 1 < self.run.start.depth
        if not skips or id(call.target) not in self.structure.layer_numbers:
            return super().on_module(call)
        self.depth += 1
        return self._kept(self.run.resume.results[self.depth])  # type: ignore[union-attr]

    def run_layer(self, call: Call) -> Any:
        outside, self._turns, self.seen = self._turns, Counter(), {}
        if not self.step.stage and self.depth in self.run.inputs:
            call = self._with_input(call, self.run.inputs[self.depth][self.step.start :][: self.step.length])
        products = self.structure.layer_size * max(self.step.length, _FEWEST_ROWS)
        self.work += products / _PRODUCTS_A_UNIT
        result = self.run_module(call)
        if not self.adapter.slow_products:  # this frees the widened weights, as a product through NumPy does too
            self.reference.backend.evaluate([first_array(result)])
        if self.step[:2] == (0, 0):
            self.recording.results.append(self._kept(result))
        self._turns = outside
        return result

    def run_module(self, call: Call) -> Any:
        path = self.structure.paths[self.layer].get(id(call.target))
        if path is None or (self.stack and self.stack[-1][1] is call.target):  # a subclass calls its parent class
            return call()
        site, self.work = self.site(ModuleOutput, path), self.work + 1 / _MODULES_A_UNIT
        if call.arrays and self.layer in self._watched:
            call = self._with_edited_input(call, site)
        if (given := self._engine_probe(site, ".input", call.arrays[0] if call.arrays else None)) is not None:
            inner = _with_array(call, 0, given)
        else:
            inner = call
        result = self.probes.on_module(replace(call, function=lambda *_, **__: self._overridden(inner, site)))
        if (given := self._engine_probe(site, "" if path else ".output", first_array(result))) is not None:
            return given if is_array(result) else type(result)((given, *result[1:]))
        return result

    def on_function(self, name: str, call: Call) -> Any:
        self.work += self.step.length / _TOKENS_A_UNIT if name == "recurrence" else 0
        return super().on_function(name, call)

    def on_tied_head(self, call: Call) -> Any:
        weight = self.structure.embeddings.get(id(call.target))
        return call() if weight is None else self._linear(call, self.site(Linear, "lm_head"), weight, None)

    def on_operation(
        self,
        kind: type[Operation],
        name: str,
        build: Callable[[], Operation],
        original: Callable[[], DeviceArray],
        convert: Callable[[Array], DeviceArray],
    ) -> DeviceArray:
        site = self.function_site(kind, name)
        if kind is Attention:
            self.reach_attention()
        faster = kind is Attention and self.adapter.slow_products and self.dtype == FLOAT32 and not self._taps
        rebuilt = site in self._edits or (faster and site in self.structure.operations)
        result = self._tapped(site, convert(self.edited(site, build()).run()) if rebuilt else original())
        self.remember(site, result, result)
        return result

    def site(self, kind: type[Operation], path: str) -> Site:
        self._turns[path] += 1
        return Site(self.layer, path, kind, self._turns[path] - 1)

    def function_site(self, kind: type[Operation], name: str) -> Site:
        """A module that only wraps the function is left out of the path, since a config may change its class."""
        paths = [path for path, _ in self.stack]
        if paths and paths[-1].rpartition(".")[2] in ("rope", "rotary_emb"):
            paths.pop()
        return self.site(kind, f"{paths[-1] if paths else ''}.{name}()".removeprefix("."))

    def edited(self, site: Site, operation: Operation) -> Operation:
        if edits := self._edits.get(site):
            operation = replace(operation, site=site, step=self.step, earlier=self.earlier)
            for edit in edits:
                operation = edit.change(operation)
        return operation

    def earlier(self, site: Site) -> tuple[Array, Array]:
        given, result = self.seen[site.path, site.turn]
        return self.adapter.to_numpy(given), self.adapter.to_numpy(result)

    def remember(self, site: Site, given: DeviceArray, result: DeviceArray) -> None:
        if self.layer in self._watched:
            self.seen[site.path, site.turn] = self.adapter.keep(given), self.adapter.keep(result)

    def reach_attention(self) -> None:
        """Where a layer attends twice, what it writes after the first time counts as written at its end."""
        if self._attended != self.depth:
            self._attended = self.depth
            self.reach(AT_ATTENTION)

    def after_module(self, site: Site, call: Call, result: Any) -> None:
        """A subclass may look at each call that a module has finished."""

    def linear(self, x: DeviceArray, rest: Sequence[DeviceArray], weight: Weight, bias: DeviceArray | None) -> Linear:
        rows, experts = self.adapter.to_numpy(x), None
        if len(weight.shape) == 3:
            experts = self.adapter.to_numpy(rest[0])[..., None]
            shape = np.broadcast_shapes(experts.shape, rows.shape[:-1])
            rows, experts = np.broadcast_to(rows, (*shape, rows.shape[-1])), np.broadcast_to(experts, shape)
        return Linear(rows, self._weight(weight), None if bias is None else self.adapter.to_numpy(bias), experts)

    def _engine_probe(self, site: Site, part: str, own: Any) -> DeviceArray | None:
        """Return the engine's values of a module's input or output, if the run is to go on with those."""
        if not self.run.probes or self.step.stage or site.layer is None or not is_array(own):
            return None
        rows = self.run.probes.get(
            f"{site}.{site.turn}{part}", None if site.turn else self.run.probes.get(f"{site}{part}")
        )
        fits = rows is not None and rows.size == math.prod(own.shape) and is_float(own)
        return self.adapter.from_numpy(np.reshape(rows, own.shape), own) if fits else None  # type: ignore[arg-type]

    def _overridden(self, call: Call, site: Site) -> Any:
        if not (overrides := self._overrides.get(site[:2])):
            return self._edited_module(call, site)
        with ExitStack() as stack:
            for override, owner in overrides:
                module = self.structure.module_at[owner[:2]]
                stack.enter_context(override.edit.applied(self.adapter, module, override.value))
            return self._edited_module(call, site)

    def _edited_module(self, call: Call, site: Site) -> Any:
        module, to_numpy = call.target, self.adapter.to_numpy
        watched = bool(call.arrays) and self.layer in self._watched
        given = self.adapter.keep(call.arrays[0]) if watched else None
        if watched and not site.path:
            self.remember(site, given, given)
        if (weight := self.structure.linears.get(id(module))) is not None:
            result = self._linear(call, site._replace(kind=Linear), weight, getattr(module, "bias", None))
        elif watched and (norm := self._rebuilt(site, Norm, call)) is not None:
            result = self.adapter.from_numpy(self.edited(norm.site, norm).run(), given)
        else:
            with self._running(site.path, module):
                result = call()
        if not watched or not is_array(output := first_array(result)) or not is_float(output):
            return result
        if (lookup := site._replace(kind=Embedding)) in self._edits:
            rows = Embedding(to_numpy(output), self.structure.embeddings[id(module)])
            output = self.adapter.from_numpy(self.edited(lookup, rows).run(), output)
        if len(call.arrays) == 2 and (ratios := self._expert_ratios(site, call)) is not None:
            output = self.adapter.from_numpy(to_numpy(output) * ratios.reshape(*output.shape[:-1], 1), output)
        if site in self._edits:
            edited = self.edited(site, ModuleOutput(to_numpy(given), to_numpy(output)))
            output = self.adapter.from_numpy(edited.run(), output)
        for kind in (Norm, Embedding, ModuleOutput) if self._taps else ():
            output = self._tapped(site._replace(kind=kind), output)
        self.remember(site, given, output)
        result = output if is_array(result) else type(result)((output, *result[1:]))
        self.after_module(site, call, result)
        return result

    def _with_edited_input(self, call: Call, site: Site) -> Call:
        """An activation, or attention that calls no kernel, is edited as the input of the projection after it."""
        for kind in (Activation, Attention):
            if (operation := self._rebuilt(site, kind, call)) is not None:
                numbers = self.edited(operation.site, operation).run()
                call = self._with_input(call, numbers.swapaxes(1, 2) if kind is Attention else numbers)
            if self._taps:
                call = _with_array(call, 0, self._tapped(site._replace(kind=kind), call.arrays[0]))
        if len(call.arrays) == 3 and (ratios := self._expert_ratios(site, call)) is not None:
            weights = self.adapter.to_numpy(call.arrays[2])
            call = self._with_input(call, weights * ratios.reshape(weights.shape), 2)
        return call

    def _expert_ratios(self, site: Site, call: Call) -> Array | None:
        """Return what each expert's share must be multiplied by, for it to get its edited weight."""
        weights = self._rebuilt(site, ExpertWeights, call)
        return None if weights is None else np.nan_to_num(self.edited(weights.site, weights).run() / weights.run())

    def _rebuilt(self, site: Site, kind: type[Operation], call: Call) -> Operation | None:
        site = site._replace(kind=kind)
        return replace(self.structure.recipes[site](self, call), site=site) if site in self._edits else None

    def _linear(self, call: Call, site: Site, weight: Weight, bias: DeviceArray | None) -> DeviceArray:
        """Of the head, only the rows and the columns that are wanted are computed."""
        x, columns = call.arrays[0], None
        if site == self.structure.head:
            x, columns = x[:, -max(self.step.rows, 1) :], self.run.columns if self.structure.head_is_last else None
        is_slow = self.adapter.slow_products and math.prod((*x.shape[:-1], *weight.shape)) > _QUICK_PRODUCT
        if not (is_slow or self._taps or site in self._edits or columns is not None):
            return _with_array(call, 0, x)()
        products = self._taps.products if self._taps else {}
        if (key := (self.step, site)) not in products:
            operation = self.edited(site, replace(self.linear(x, call.arrays[1:], weight, bias), columns=columns))
            if self._taps is None:
                return self.adapter.from_numpy(operation.run(), x)
            assert isinstance(operation, Linear)
            products[key] = operation.run(), partial(_pulled_back, operation.without_data(), tuple(x.shape))
        return self._tapped(site, self.adapter.differentiable(x, *products[key]))

    def _tapped(self, site: Site, array: DeviceArray) -> DeviceArray:
        return self._taps.add((self.step, site), array) if self._taps and site in self._taps.sites else array

    def _with_input(self, call: Call, numbers: Array, at: int = 0) -> Call:
        return _with_array(call, at, self.adapter.from_numpy(numbers.reshape(call.arrays[at].shape), call.arrays[at]))

    def _kept(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(self._kept, result))
        return self.adapter.keep(result) if is_array(result) else result

    @contextmanager
    def _running(self, path: str, module: Any) -> Iterator[None]:
        self.stack.append((path, module))
        try:
            yield
        finally:
            self.stack.pop()


def _with_array(call: Call, at: int, new: DeviceArray) -> Call:
    old = call.arrays[at]
    arguments = tuple(new if each is old else each for each in call.arguments)
    return replace(call, arguments=arguments, options={k: new if v is old else v for k, v in call.options.items()})


def _pulled_back(linear: Linear, shape: tuple[int, ...], gradient: Array) -> Array:
    """Return the gradient of the input. One row of it may have gone through several experts."""
    rows = linear.pulled_back(gradient)
    if rows.size != math.prod(shape):
        rows = rows.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    return rows.reshape(shape)
