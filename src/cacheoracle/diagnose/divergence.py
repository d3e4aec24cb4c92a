"""How far the engine's logits are from the model's, beside a correct engine's and the cost of its weights' format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.noise import noise_edits
from cacheoracle.diagnose.observations import Observation
from cacheoracle.diagnose.result import Distance, Divergence
from cacheoracle.pin.plan import Plan
from cacheoracle.reference.editing.editor import Editor
from cacheoracle.reference.editing.run import Run
from cacheoracle.tensors.bits import values
from cacheoracle.tensors.dtypes import FLOAT32, Array, DType
from cacheoracle.tensors.names import STAGES

_MOST_LOGITS = 1 << 22  # of one stage: whole rows are needed, so only its last ones are measured
_NOISE_RUNS = 2


@dataclass(frozen=True, eq=False)
class LogitRows:
    """The engine's last rows of logits in each stage."""

    engine: Array  # [row, token]
    from_end: dict[int, Array]  # by stage: each row's index in the reference's logits, counted from their end
    normalized: bool  # they are log-probabilities

    @classmethod
    def of(cls, pairs: Sequence[Pair], normalized: bool) -> "LogitRows | None":
        parts, from_end = [], {}
        for pair in (each for each in pairs if each.name == "logits" and each.has_bytes and each.a.size):
            *leading, width = pair.shape
            rows = list(np.ndindex(*leading))
            places = np.arange(len(rows)) + pair.start - pair.oracle.size // width
            if (kept := np.flatnonzero(places >= -max(_MOST_LOGITS // width, 1))).size:
                from_end[STAGES.index(pair.stage or STAGES[0])] = places[kept]
                boxes = ((*(slice(at, at + 1) for at in rows[row]), slice(0, width)) for row in kept)
                parts += [values(pair.a.data.read(box), pair.a.dtype).ravel() for box in boxes]
        return cls(np.array(parts, np.float32), from_end, normalized) if parts else None

    def computed(self, editor: Editor, run: Run) -> Array:
        """Return the same rows of a run of the reference."""
        arrays = editor.run(replace(run, rows=-int(self.from_end[0][0]) if 0 in self.from_end else 1)).arrays
        width = self.engine.shape[-1]
        return np.concatenate([arrays[at, "logits"].reshape(-1, width)[rows] for at, rows in self.from_end.items()])

    def distance(self, reference: Array, *runs: Array) -> Distance:
        """Return the mean over all rows of these runs."""
        with np.errstate(all="ignore"):
            rows = [self._row_figures(*each) for run in runs for each in zip(reference, run, strict=True)]
            divergence, agreement, error, size = np.mean(rows, 0).tolist()
            figures = max(divergence, 0), float(np.sqrt(np.divide(error, size)))
        kl, relative = (each if np.isfinite(each) else None for each in figures)
        return Distance(kl, agreement, relative)

    def _row_figures(self, reference: Array, row: Array) -> tuple[float, bool, float, float]:
        allowed = reference > -np.inf  # a model may mask some tokens
        wanted, found = reference[allowed].astype(np.float64), row[allowed].astype(np.float64)
        log_p, log_q = _log_softmax(wanted), _log_softmax(found)
        gaps = found - wanted
        gaps -= gaps.mean() if self.normalized else 0
        agrees = not np.isnan(row).any() and row.argmax() == reference.argmax()
        return float(np.exp(log_p) @ (log_p - log_q)), agrees, float(gaps @ gaps), float(wanted @ wanted)


@dataclass(frozen=True, eq=False)
class MeasuredLogits:
    figures: Divergence
    rows: LogitRows
    reference: Array  # the same rows of the float32 reference, on the weights that the engine runs
    plan: Plan

    def with_cost(self, original: Editor) -> Divergence:
        """Return the figures with the format's own: how far the reference is from the same on the original weights."""
        return replace(self.figures, format=self.rows.distance(self.rows.computed(original, Run()), self.reference))


def equal_bits(rows: LogitRows, dtype: DType) -> Divergence:
    """An engine that has every bit of the reference is a correct engine, so nothing needs to run."""
    equal = Distance(0.0, 1.0, 0.0)
    return Divergence(len(rows.engine), dtype.name, dtype.name, equal, equal)


def measure_logits(
    rows: LogitRows, editor: Editor, observations: Sequence[Observation], dtype: DType, approximation: Approximation
) -> MeasuredLogits:
    """Each run is whole and free, as the engine's was: no layer gets the engine's input, and no router is held."""
    cast = approximation.cast
    reference = rows.computed(editor, Run(approximation.edits(editor), rounding=cast))
    stored = next((each.stored for each in observations if each.name == "logits" and not each.normalized), np.asarray)

    def noisy(seed: int) -> Array:
        edits = [*approximation.edits(editor, seed), *noise_edits(editor.structure, observations, dtype, seed)]
        return stored(rows.computed(editor, Run(edits, dtype=dtype, rounding=cast)))

    correct = rows.distance(reference, *map(noisy, range(_NOISE_RUNS)))
    figures = Divergence(len(reference), FLOAT32.name, dtype.name, rows.distance(reference, rows.engine), correct)
    measured = MeasuredLogits(figures, rows, reference, editor.plan)
    if approximation.replayed is not None or cast:
        figures = measured.with_cost(editor)
    elif approximation.weights:
        rounded = rows.computed(editor, Run(Approximation(approximation.weights).edits(editor, 0)))
        figures = replace(figures, format=rows.distance(reference, rounded), includes_format=True)
    return replace(measured, figures=figures)


def _log_softmax(row: Array) -> Array:
    shifted = row - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
