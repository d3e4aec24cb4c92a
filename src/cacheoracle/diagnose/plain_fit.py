"""Set the reference up as the dump shows the engine to be: its inputs, its states and how it rounds its weights."""

import math
from dataclasses import replace

import numpy as np

from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.observations import Observation
from cacheoracle.diagnose.states import as_the_reference_stores_them
from cacheoracle.diagnose.tensor_fit import FitSetup, TensorFit
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.run import Run
from cacheoracle.reference.editing.worker import Worker
from cacheoracle.tensors.dtypes import FLOAT32, DType


def plain_fit(
    editor: Editor,
    observations: list[Observation],
    dtype: DType,
    run: Run,
    approximation: Approximation,
    kind: type[TensorFit] = TensorFit,
) -> TensorFit:
    """Return the fit with no mistake. A run goes on with the dump's own layer inputs and probes."""
    whole = [each for each in observations if each.axis is not None and len(each.native) == len(editor.plan.tokens)]
    run = replace(
        run,
        probes={
            each.name: each.as_dumped
            for each in whole
            if run.with_probes and not each.moment.stage and each.axis in (0, 1)
        },
    )
    inputs = (each for each in whole if each.place == (0, f"layers.{each.moment.depth}.input"))
    columns = next((each.columns for each in observations if each.name == "logits"), np.zeros(1, int))
    run = replace(run, inputs={each.moment.depth: each.as_dumped for each in inputs}, columns=columns, rounding=None)

    observations, transposed = as_the_reference_stores_them(editor, observations, run)

    def distance(run: Run, approximation: Approximation, layers: float) -> float:
        stage, depth, _ = observations[0].moment
        first = [each for each in observations if each.moment[:2] <= (stage, depth + layers)]
        arrays = editor.run(
            replace(run, edits=approximation.edits(editor), stop=max(each.moment for each in first))
        ).arrays
        return float(
            sum(abs(each.native - each.rows(arrays)).mean() / (abs(each.native).mean() or 1) for each in first)
        )

    if dtype != FLOAT32 and dtype.name != editor.adapter.reference.provenance.get("dtype"):
        # An engine that computes in a narrow dtype may have cast the weights to it. That is noise, and known.
        run = min((replace(run, rounding=dtype), run), key=lambda each: distance(each, approximation, 1))
    if variants := list(approximation.variants(editor.structure)):
        # The first layer shows whether the format is replayed, even if a later one has a fault.
        best = min(
            variants,
            key=lambda each: (round(math.log(distance(run, each, 0) + 1e-30), 1), distance(run, each, math.inf)),
        )
        approximation = min(best, approximation, key=lambda each: distance(run, each, 0))
    if cast := approximation.cast:
        run = min((replace(run, rounding=cast), run), key=lambda each: distance(each, approximation, 1))
        approximation = approximation if run.rounding == cast else replace(approximation, cast=None)
    return kind(FitSetup(editor, observations, dtype, run, approximation, Worker(editor), transposed))
