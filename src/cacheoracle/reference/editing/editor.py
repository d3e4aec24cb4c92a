"""The reference on one plan, ready to be run many times with edits."""

import copy
import importlib
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.plan import Plan
from cacheoracle.reference.backend import framework_of
from cacheoracle.reference.editing.adapter import Adapter, Change, Tap
from cacheoracle.reference.editing.forward import EditedRun, Taps
from cacheoracle.reference.editing.operations import Site
from cacheoracle.reference.editing.overrides import SourceEdit
from cacheoracle.reference.editing.recognition import same
from cacheoracle.reference.editing.run import Place, Recording, Run
from cacheoracle.reference.editing.structure import FINISHED, START, Moment, Structure
from cacheoracle.reference.editing.survey import StructureSurvey
from cacheoracle.reference.editing.weight import Matrix, Rows, Weight
from cacheoracle.reference.entries import fork, leaves
from cacheoracle.reference.executor import Executor
from cacheoracle.reference.logical import DeviceArray
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType
from cacheoracle.tensors.names import STAGES, TensorKey

_SMALL_MODEL = 200_000_000  # parameters; a model up to this size stays widened, and a larger one only a layer's worth
_LAYER_BYTES = 1 << 27


class CannotRun(CacheOracleError):
    """The model fails under a run's edits, as it may when its config is changed."""


def adapter_for(reference: Reference) -> Adapter:
    if not hasattr(reference.model, "named_modules") or not reference.runtime.layers:
        raise CacheOracleError(
            f"The runtime {reference.settings.runtime} shows no `model` with `layers`, so no mistake can be made in "
            "it. Give it those attributes, or compare dumps with `cacheoracle diff`."
        )
    framework = framework_of(reference.token_array([0]))
    adapter: Adapter = importlib.import_module(f"cacheoracle.reference.{framework}.editing").ADAPTER(reference)
    return adapter


class Editor:
    def __init__(self, adapter: Adapter, plan: Plan) -> None:
        self.adapter, self._reference = adapter, copy.copy(adapter.reference)
        # A quantized cache is noise, and how the prompt is cut into steps matters only to a cache that drops rows.
        settings = self._reference.settings = replace(adapter.reference.settings, kv_bits=None, prefill_step=None)
        self.plan = plan if settings.max_kv_size else replace(plan, prefill_steps=(len(plan.tokens),), turn_steps=None)
        adapter.use_true_float32()
        self.structure = Structure.of(adapter)
        weights = [*self.structure.linears.values(), *self.structure.embeddings.values()]
        self.parameters = sum(math.prod(weight.shape) for weight in weights)
        self._widened: dict[tuple[Weight, DType | None, Any], Matrix] = {}
        self._room = 8 * self.parameters if self.parameters <= _SMALL_MODEL else _LAYER_BYTES
        self._stored = set[Weight]()
        self._configs: dict[str, Change | None] = {}
        self._weights = cache(self._weight)
        self.work = 0.0  # a measure of the time spent that is the same on every machine; a tiny layer's run is 1
        self.resumable = False
        with adapter.reference.guard("run"):
            plain = self._survey()
            if not self.structure.layers:
                self.structure = Structure.of(adapter, flat=True)
                plain = self._survey()
            self.forward_work = self.work
            self._find_shortcuts(plain)

    def run(self, run: Run, kind: Callable[..., EditedRun] | None = None) -> Recording:
        """Return the arrays that are complete by the run's `stop`. Those before its `start` may be missing."""
        with self._editing(run, kind=kind) as forward:
            arrays = self._execute(forward, self.plan)
            forward.recording.arrays = dict(zip(arrays, self.adapter.all_to_numpy(arrays.values()), strict=True))
        return forward.recording

    def gradients(
        self, run: Run, sites: Collection[Site], places: Sequence[Place], cotangents: Iterable[list[Array]]
    ) -> Iterator[dict[Any, Array]]:
        """For each list of gradients of the arrays at `places`, yield those of the sites' results, by step and site."""
        products: dict[Any, Any] = {}

        def compute(tap: Tap) -> list[DeviceArray]:
            with self._editing(run, Taps(sites, tap, products)) as forward:
                arrays = self._execute(forward, self.plan)
            return [arrays[place] for place in places]

        with _failing_as_cannot_run():
            yield from self.adapter.gradients(compute, cotangents)

    def is_stored(self, weight: Weight) -> bool:
        """Return whether it is one of the model's own weights, and not one that an edit has changed."""
        return weight in self._stored

    def kept(self, weight: Weight) -> Weight:
        """Return a weight whose blocks are kept between runs, as far as there is room."""
        return self._weight(weight, None)

    def with_config(self, changes: Mapping[str, Any]) -> Change | None:
        """Each round of a search asks for the same configs, and building a model takes long."""
        if (key := repr(changes)) not in self._configs:
            self._configs[key] = self.adapter.with_config(changes)
        return self._configs[key]

    def moment_of(self, place: Place, is_probe: bool = False) -> Moment | None:
        """Return when an array is complete. A cache's arrays go by the name of their entry."""
        (stage, name), structure = place, self.structure
        if is_probe and name not in structure.moments:
            layer = TensorKey.of(name).layer if TensorKey.of(name).in_trunk else None
            return Moment(stage, structure.layers.index(layer), FINISHED) if layer in structure.layers else None
        while name and name not in structure.moments:
            name = name.rpartition(".")[0]
        return structure.moments[name]._replace(stage=stage) if name else None

    @contextmanager
    def _editing(self, run: Run, taps: Taps | None = None, kind: Any = None) -> Iterator[EditedRun]:
        in_one_step = len(self.plan.prefill_steps) == 1 and (run.stop.stage if run.stop else self.plan.drafts) in (
            0,
            None,
        )
        if run.resume is None or not (self.resumable and in_one_step):
            run = replace(run, start=Moment(run.start.stage if run.resume else 0, 0))
        weights = partial(self._weights, rounding=run.rounding or (None if run.dtype == FLOAT32 else run.dtype))
        arguments = self.adapter, self.structure, run, weights
        forward = kind(*arguments) if kind else EditedRun(*arguments, taps)
        with ExitStack() as stack, np.errstate(all="ignore"), redirect_stdout(sys.stderr), _failing_as_cannot_run():
            changes_code = any(isinstance(each.edit, SourceEdit) for each in run.overrides)
            for change in (*run.changes, self.adapter.any_dtype, *[self.adapter.plain_path] * changes_code):
                stack.enter_context(change())
            with self.adapter.intercepting(forward, self.structure.all_modules):
                yield forward
        self.work += forward.work + 1

    def _execute(self, forward: EditedRun, plan: Plan) -> dict[Place, DeviceArray]:
        run, reference, arrays = forward.run, self._reference, dict[Place, DeviceArray]()
        if run.tokens:
            plan = replace(plan, tokens=run.tokens, prefill_steps=(len(run.tokens),))
        if run.start.stage and run.resume:
            live, length = run.resume.caches[run.start.stage]
            executor = Executor(reference, fork(live), forward, length)
        else:
            executor = Executor(reference, reference.make_cache(), forward)
        for name, outputs in executor.stages(plan, run.start.stage, run.rows):
            stage, found = STAGES.index(name), forward.take(outputs)
            for prefix, entry in leaves(executor.cache):
                moment = self.moment_of((stage, prefix)) or Moment(stage, 0)
                if max(moment, START) >= run.start and (run.stop is None or moment <= run.stop):
                    parts = reference.backend.logical_state(entry).parts
                    found |= {f"{prefix}.{part}": parts[part].array for part in parts}
            if run.with_probes:
                found = {tensor.name: array for tensor, array in forward.probes.take()} | found
            arrays |= {(stage, key): array for key, array in found.items()}
            if name == plan.stages[-1] or (run.stop and stage == run.stop.stage):
                break
            forward.recording.caches[stage + 1] = fork(executor.cache), executor.position
        return arrays

    def _survey(self) -> Recording:
        with self._editing(Run(), kind=StructureSurvey) as survey:
            arrays = self._execute(survey, Plan(self.plan.tokens, (len(self.plan.tokens),)))
            survey.recording.arrays = dict(zip(arrays, self.adapter.all_to_numpy(arrays.values()), strict=True))
        return survey.recording

    def _find_shortcuts(self, plain: Recording) -> None:
        """Some layers read what earlier ones left in their caches, and some models need all of their logits."""
        count, logits = len(self.structure.layers), plain.arrays[0, "logits"]

        def gives(run: Run, wanted: dict[Place, Array]) -> bool:
            try:
                found = self.run(replace(run, resume=plain, stop=run.stop or Moment(0, count))).arrays
            except CannotRun:
                return False
            return all(same(array, wanted[place], 1e-3) for place, array in found.items() if place in wanted)

        self.resumable = self.structure.head_is_last = True
        depths = {depth for depth in (1, count // 2, count - 1) if depth > 0}
        runs = (Run(start=Moment(0, depth), stop=Moment(0, min(depth + 2, count))) for depth in depths)
        self.resumable = all(gives(run, plain.arrays) for run in runs)
        columns = np.arange(logits.shape[-1])[::-7][:16].copy()
        last = Run(start=Moment(0, count), columns=columns)
        self.structure.head_is_last = gives(last, {(0, "logits"): logits[..., columns]})

    def _weight(self, stored: Weight, rounding: DType | None) -> Weight:
        if stored.bits or (rounding and rounding.name == self.adapter.reference.provenance.get("dtype")):
            rounding = None

        def read(rows: Rows) -> Matrix:
            key = stored, rounding, (rows.start, rows.stop) if isinstance(rows, slice) else rows.tobytes()
            if (block := self._widened.get(key)) is None:
                block = stored.read(rows)
                block = self._widened[key] = stored.library.rounded(block, rounding) if rounding else block
                self._room -= block.nbytes
                while self._room < 0:
                    self._room += self._widened.pop(next(iter(self._widened))).nbytes
            return block

        weight = replace(stored, read=read, unrounded=stored if rounding else None)
        self._stored |= {stored, weight}
        return weight


@contextmanager
def _failing_as_cannot_run() -> Iterator[None]:
    try:
        yield
    except (CannotRun, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise CannotRun(
            f"The model cannot run with its operations edited ({type(error).__name__}: {reason}). "
            "Compare dumps with `cacheoracle diff` instead, and please report it."
        ) from error
