"""What can be said of a fault that no mistake accounts for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.estimate import ratio, row_squares
from cacheoracle.diagnose.result import Suspect, Whereabouts
from cacheoracle.diagnose.search import Search
from cacheoracle.diagnose.tensor_fit import TensorFit, plain_fit
from cacheoracle.diagnose.wording import Explained, sentence
from cacheoracle.mistakes.formats import of_size
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16
from cacheoracle.tensors.names import TensorKey
from cacheoracle.text import percent, ranges

_NOT_FINITE = 1e6  # a NaN counts as a huge number, so a larger relative error is no measure
_COARSEST_FORMAT = 0.4  # the relative error of 2 bits
_SPREAD = 4  # how many times the error of one row or channel may be that of another
_ROUNDING_RANGE = 16  # rounding gives an error within this factor of the dtype's epsilon


def unknown_cause(fit: TensorFit, start: str, suspects: Sequence[Suspect], hints: list[str], trace: str) -> Explained:
    bad = fit.first_bad or max(fit.errors, key=lambda each: ratio(fit.errors[each]))
    error, position = fit.relative_errors[bad], fit.first_bad_position
    if fit.failed:
        off = "not finite" if error > _NOT_FINITE else f"{percent(error)} off"
        summary = f"{bad.label} is the first tensor beyond the noise: {off}, "
        summary += f"where rounding gives {percent(fit.noise[bad].size)}."
    else:
        summary = f"The error is small, {percent(error)} in {bad.label}, but it has a direction that rounding has not."
    summary += f" Its rows before position {position} are clean." if position else ""
    layers = suspects[0].layers if suspects else []
    span = f" --layer {layers[0]}-{layers[-1]}" if layers[1:] else f" --layer {layers[0]}" if layers else ""
    advice = f"Run `{trace}{span} --dump trace`, dump the same tensors from your engine, and check again."
    params = {"position": position} if position else {}
    earlier = fit.observations[: fit.observations.index(bad)] if fit.failed else []
    modules = [_label(each) for each in suspects if each.module]
    return (
        Cause(kinds.UNKNOWN, "pattern", params, bad.stage, bad.name, start + summary, advice, error),
        Whereabouts(bad.name, earlier[-1].label if earlier else None, modules, hints),
    )


def near_miss_hints(search: Search[TensorFit]) -> list[str]:
    """Name the closest mistake only if it accounts for most of the error."""
    near = search.doubtful or (search.round and search.round.closest)
    if not near:
        return []
    text = sentence(near.mistake, search.fit.editor.structure)
    if not near.fit.failed:
        return [f"The error partly follows a reference that {text}. The fault is near that, and is not that."]
    share = min(near.fit.score(near.trial).share, 0.99)
    hint = f"{share:.0%} of the error goes if the reference {text}. The fault is near that, and is not that."
    return [hint] if share > thresholds.HINT_SHARE else []


def precision_hints(plain: TensorFit) -> list[str]:
    """An engine may compute in a narrower dtype than its dump shows. Then all of its error looks like rounding."""
    largest = max(plain.relative_errors.values())
    for dtype in (FLOAT16, BFLOAT16):
        if dtype.epsilon > plain.dtype.epsilon and 1 / _ROUNDING_RANGE < largest / dtype.epsilon < _ROUNDING_RANGE:
            other = plain_fit(plain.editor, plain.observations, dtype, plain.setup.run, plain.setup.approximation)
            if not other.failed and other.looks_rounded:
                return [
                    f"The dump's values look like {plain.dtype}, but each row's error is that of {dtype}'s rounding. "
                    f"If the engine computes in {dtype}, pass --dtype {dtype}."
                ]
    return []


def as_quantized(fit: TensorFit) -> tuple[Cause, TensorFit] | None:
    """Return the cause and a fit with that noise, if the first layer's error is that of quantized weights.

    Such an error is in each of its tensors, and about as large in each row. A fault has more shape.
    """
    first = [each for each in fit.observations if each.moment[:2] == (0, 0) and TensorKey.of(each.name).role]
    if fit.first_bad not in first or not first[1:] or fit.setup.approximation.weights:
        return None
    size = max(fit.relative_errors[each] for each in first)
    if size > _COARSEST_FORMAT:
        return None
    noisy = TensorFit(replace(fit.setup, approximation=Approximation(of_size(size))), fit.mistakes)
    for each in first:
        error, plain = fit.errors[each] / fit.noise[each].weights, each.rows(fit.baseline.arrays)
        rows = row_squares(error) / row_squares(plain)
        along = np.square((error * plain).mean(1)) / row_squares(plain) / row_squares(error)
        channels = np.quantile(np.square(error).mean(0), [0.05, 0.5])
        is_even = rows.max() < _SPREAD**2 * rows.min() and channels[1] < _SPREAD**2 * channels[0]
        if not is_even or along.mean() > 0.25 or ratio(noisy.errors[each]) < 1 / _SPREAD**1.5:
            return None
    summary = f"The engine seems to run quantized weights, about {percent(size)} off."
    advice = "If it should, declare them with --weights FILE or --weight-format, and check again."
    cause = Cause(kinds.WEIGHT_PRECISION, "pattern", {}, first[0].stage, first[0].name, summary, advice, size)
    return None if noisy.first_bad in first else (cause, noisy)


def _label(suspect: Suspect) -> str:
    if len(suspect.layers) == 1:
        return f"layers.{suspect.layers[0]}.{suspect.module}"
    return f"{suspect.module} in {ranges('layer', suspect.layers)}" if suspect.layers else str(suspect.module)
