"""One forward pass, in which edited operations are computed by NumPy and the others as the model computes them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cacheoracle.reference.backend import is_array
from cacheoracle.reference.calls import Call, is_float
from cacheoracle.reference.editing.adapter import Adapter, Change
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
    Weight,
)
from cacheoracle.reference.editing.structure import AT_ATTENTION, ENTERING, FINISHED, LOGITS, Moment, Structure
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType


@dataclass(frozen=True, eq=False)
class Edit:
    sites: Collection[Site]
    change: Callable[[Any], Operation]


@dataclass(eq=False)
class Recording:
    arrays: dict[str, Array] = field(default_factory=dict)  # by their names in a dump
    results: list[Any] = field(default_factory=list)  # what each call of a layer returned


@dataclass(frozen=True, eq=False)
class Run:
    """What to compute. A step is one call of a layer, and most models call each layer once."""

    edits: Sequence[Edit] = ()
    changes: Sequence[Change] = ()
    dtype: DType = FLOAT32
    rounding: DType | None = None  # the weights are first rounded to this
    inputs: Mapping[int, Array] = field(default_factory=dict)  # by step: what the layer gets in place of its own input
    with_inputs: bool = False  # each layer's input is recorded too
    logit_rows: int = 1  # only the last so many are computed
    resume: Recording | None = None  # the steps before `start` are taken from this
    start: int = 0
    stop: Moment | None = None


class Stopped(BaseException):
    """The forward pass has reached the moment that was asked for. It is no failure, so nothing may catch it as one."""


class Forward:
    def __init__(self, adapter: Adapter, structure: Structure, run: Run, weight: Callable[[Weight], Weight]) -> None:
        self.adapter, self.structure, self.run, self.dtype = adapter, structure, run, run.dtype
        self.recording = Recording()
        self.layer_inputs: dict[str, DeviceArray] = {}
        self.layer: int | None = None
        self.step = self._attended = -1
        self.stack: list[tuple[str, Any]] = []  # the running modules, with their paths
        self.seen: dict[tuple[str, int], tuple[DeviceArray, DeviceArray]] = {}  # this layer's inputs and outputs
        self._weight = weight
        self._turns: Counter[str] = Counter()
        self._edits: dict[Site, list[Edit]] = {}
        for edit in run.edits:
            for site in edit.sites:
                self._edits.setdefault(site, []).append(edit)
        self._watched = {site.layer for site in self._edits}
        self._fast = adapter.slow_products

    def on_module(self, call: Call) -> Any:
        module = call.target
        if self.stack and self.stack[-1][1] is module:  # a subclass calls its parent class
            return call()
        if self.layer is None and id(module) in self.structure.layer_numbers:
            return self._run_layer(call)
        path = self.structure.paths[self.layer].get(id(module))
        return call() if path is None else self._run_module(call, path)

    def on_tied_head(self, call: Call) -> Any:
        weight = self.structure.embeddings.get(id(call.target))
        return call() if weight is None else self._linear(call, self.site(Linear, "lm_head"), weight, None)

    def on_function(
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
        fast = kind is Attention and self._fast and self.dtype == FLOAT32 and site in self.structure.operations
        result = convert(self.edited(site, build()).run()) if fast or site in self._edits else original()
        self.remember(site, result, result)
        return result

    def finish(self, logits: DeviceArray, hidden: DeviceArray | None) -> None:
        numbers = self.adapter.to_numpy(logits[:, -self.run.logit_rows :])
        self.recording.arrays["logits"] = self.edited(LOGITS, ModuleOutput(numbers, numbers)).run()
        if hidden is not None:
            self.recording.arrays["hidden"] = self.adapter.to_numpy(hidden)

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
            operation = replace(operation, site=site, earlier=self.earlier)
            for edit in edits:
                operation = edit.change(operation)
        return operation

    def earlier(self, site: Site) -> tuple[Array, Array]:
        given, result = self.seen[site.path, site.turn]
        return self.adapter.to_numpy(given), self.adapter.to_numpy(result)

    def remember(self, site: Site, given: DeviceArray, result: DeviceArray) -> None:
        if self.layer in self._watched:
            self.seen[site.path, site.turn] = self.adapter.keep(given), self.adapter.keep(result)

    def reach(self, phase: int) -> None:
        if self.run.stop is not None and self.layer is not None and (self.step, phase) >= self.run.stop:
            raise Stopped

    def reach_attention(self) -> None:
        """Where a layer attends twice, what it writes after the first time counts as written at its end."""
        if self._attended != self.step:
            self._attended = self.step
            self.reach(AT_ATTENTION)

    def after_module(self, site: Site, call: Call, result: Any) -> None:
        """A subclass may look at each call that a module has finished."""

    def _run_layer(self, call: Call) -> Any:
        self.step += 1
        if self.run.resume and self.step < self.run.start:
            self.recording.results.append(self.run.resume.results[self.step])
            return self._kept(self.recording.results[-1])
        outside, self.layer = self._turns, self.structure.layer_numbers[id(call.target)]
        self._turns, self.seen = Counter(), {}
        if self.run.with_inputs:
            self.layer_inputs[f"layers.{self.step}.input"] = self.adapter.keep(call.arrays[0])
        self.reach(ENTERING)
        if self.step in self.run.inputs:
            call = self._with_input(call, self.run.inputs[self.step])
        with self.adapter.casting(self.structure.modules[self.layer], self.dtype, self.run.rounding):
            result = self._run_module(call, "")
            if not self._fast:  # this frees the widened weights, which the next product through NumPy would do too
                self.adapter.reference.backend.evaluate([first_array(result)])
        self.recording.results.append(self._kept(result))
        self.reach(FINISHED)
        self.layer, self._turns = None, outside
        return result

    def _run_module(self, call: Call, path: str) -> Any:
        site, module = self.site(ModuleOutput, path), call.target
        if not call.arrays:
            with self._running(path, module):
                return call()
        watched, to_numpy = self.layer in self._watched, self.adapter.to_numpy
        if watched:
            call = self._with_edited_input(call, site)
        given = self.adapter.keep(call.arrays[0]) if watched else call.arrays[0]
        if watched and not path:
            self.remember(site, given, given)
        if (weight := self.structure.linears.get(id(module))) is not None:
            result = self._linear(call, site._replace(kind=Linear), weight, getattr(module, "bias", None))
        elif (norm := self._rebuilt(site, Norm, call)) is not None:
            result = self.adapter.from_numpy(self.edited(norm.site, norm).run(), given)
        else:
            with self._running(path, module):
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
        x = call.arrays[0]
        if site == self.structure.head:
            x = x[:, -self.run.logit_rows :]
        if self._fast or site in self._edits or site == self.structure.head:
            operation = self.linear(x, call.arrays[1:], self._weight(weight), bias)
            return self.adapter.from_numpy(self.edited(site, operation).run(), x)
        return call()

    def linear(self, x: DeviceArray, rest: Sequence[DeviceArray], weight: Weight, bias: DeviceArray | None) -> Linear:
        rows, experts = self.adapter.to_numpy(x), None
        if len(weight.shape) == 3:
            experts = self.adapter.to_numpy(rest[0])[..., None]
            shape = np.broadcast_shapes(experts.shape, rows.shape[:-1])
            rows, experts = np.broadcast_to(rows, (*shape, rows.shape[-1])), np.broadcast_to(experts, shape)
        return Linear(rows, weight, None if bias is None else self.adapter.to_numpy(bias), experts)

    def _with_input(self, call: Call, numbers: Array, at: int = 0) -> Call:
        old = call.arrays[at]
        new = self.adapter.from_numpy(numbers.reshape(old.shape), old)
        arguments = tuple(new if each is old else each for each in call.arguments)
        return replace(call, arguments=arguments, options={k: new if v is old else v for k, v in call.options.items()})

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


def first_array(result: Any) -> Any:
    return result[0] if type(result) in (tuple, list) and result else result
