"""The reference on one prompt, ready to be run many times with edits."""

import importlib
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from cacheoracle.errors import CacheOracleError
from cacheoracle.reference.backend import framework_of
from cacheoracle.reference.editing.adapter import Adapter
from cacheoracle.reference.editing.forward import Forward, Recording, Run, Stopped
from cacheoracle.reference.editing.operations import Weight
from cacheoracle.reference.editing.recognition import same
from cacheoracle.reference.editing.structure import Moment, Structure
from cacheoracle.reference.editing.survey import StructureSurvey
from cacheoracle.reference.entries import leaves
from cacheoracle.reference.session import Reference
from cacheoracle.tensors.bits import round_to, values
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType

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
    def __init__(self, adapter: Adapter, tokens: Sequence[int]) -> None:
        self.adapter, self.tokens = adapter, list(tokens)
        adapter.use_true_float32()
        self.structure = Structure.of(adapter)
        weights = [*self.structure.linears.values(), *self.structure.embeddings.values()]
        parameters = sum(math.prod(weight.shape) for weight in weights)
        self._widened: dict[tuple[int, DType | None, int, int], Array] = {}
        self._room = 8 * parameters if parameters <= _SMALL_MODEL else _LAYER_BYTES
        self._weights = cache(self._weight)
        self.resumable = False
        self.steps_run = 0  # a measure of the work so far that is the same on every machine
        with adapter.reference.guard("run"):
            plain = self._survey()
            if not self.structure.steps:
                self.structure = Structure.of(adapter, flat=True)
                plain = self._survey()
            self.resumable = self._can_resume(plain)

    def run(self, run: Run) -> Recording:
        """Return the arrays that are complete by the run's `stop`."""
        if not self.resumable or run.resume is None:
            run = replace(run, resume=None, start=0)
        with ExitStack() as stack:
            for change in run.changes:
                stack.enter_context(change())
            forward = Forward(self.adapter, self.structure, run, self._reader(run))
            try:
                return self._execute(forward, self.adapter.make_cache())
            except MemoryError:
                raise
            except Exception as error:
                reason = " ".join(str(error).split())[:200]
                raise CannotRun(
                    f"The model cannot run with its operations edited ({type(error).__name__}: {reason}). "
                    "Compare dumps with `cacheoracle diff` instead, and please report it."
                ) from error

    def moment_of(self, name: str) -> Moment | None:
        """Return when an array is complete. A cache's arrays go by the name of their entry."""
        while name and name not in self.structure.moments:
            name = name.rpartition(".")[0]
        return self.structure.moments.get(name)

    def _execute(self, forward: Forward, live: list[Any]) -> Recording:
        run, reference, structure = forward.run, self.adapter.reference, self.structure
        modules = [module for members in structure.modules.values() for module in members]
        with (
            np.errstate(all="ignore"),
            redirect_stdout(sys.stderr),
            self.adapter.intercepting(forward, modules),
            self.adapter.any_dtype(),
            self.adapter.casting(structure.modules[None], run.dtype, run.rounding),
            suppress(Stopped),
        ):
            result = reference.runtime.forward(reference.token_array(self.tokens), live)
            forward.finish(*(result if isinstance(result, tuple) else (result, None)))
        self.steps_run += forward.step + 1 - run.start
        recording, arrays = forward.recording, dict(forward.layer_inputs)
        for prefix, entry in leaves(live):
            moment = structure.moments.get(prefix, (0, 0))
            if (moment[0] >= run.start or not run.start) and (run.stop is None or moment <= run.stop):
                parts = reference.backend.logical_state(entry).parts
                arrays |= {f"{prefix}.{name}": part.array for name, part in parts.items()}
        recording.arrays |= zip(arrays, self.adapter.all_to_numpy(arrays.values()), strict=True)
        if run.resume:
            earlier = run.resume.arrays.items()
            recording.arrays |= {name: each for name, each in earlier if (self.moment_of(name) or (0,))[0] < run.start}
        return recording

    def _survey(self) -> Recording:
        live = self.adapter.make_cache()
        return self._execute(StructureSurvey(self.adapter, self.structure, Run(), self._reader(Run()), live), live)

    def _can_resume(self, plain: Recording) -> bool:
        """Some layers read what earlier ones left in their caches, and then no layer can be skipped."""
        self.resumable, count = True, len(self.structure.steps)
        try:
            resumed = [self.run(Run(resume=plain, start=start)) for start in {1, count // 2, count - 1} if start > 0]
        except CannotRun:
            return False
        wanted = plain.arrays.items()
        return all(
            name in each.arrays and same(each.arrays[name], array, 1e-3) for each in resumed for name, array in wanted
        )

    def _reader(self, run: Run) -> partial[Weight]:
        return partial(self._weights, rounding=run.rounding or (None if run.dtype == FLOAT32 else run.dtype))

    def _weight(self, stored: Weight, rounding: DType | None) -> Weight:
        if stored.bits or (rounding and rounding.name == self.adapter.reference.provenance.get("dtype")):
            rounding = None

        def read(start: int, stop: int) -> Array:
            key = id(stored), rounding, start, stop
            if (block := self._widened.get(key)) is None:
                block = stored.read(start, stop)
                block = self._widened[key] = values(round_to(block, rounding), rounding) if rounding else block
                self._room -= block.nbytes
                while self._room < 0:
                    self._room += self._widened.pop(next(iter(self._widened))).nbytes
            return block

        return replace(stored, read=read, unrounded=stored if rounding else None)
