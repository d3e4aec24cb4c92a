"""What can be said of a fault that no mistake accounts for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.findings import Cause
from cacheoracle.diagnose import thresholds
from cacheoracle.diagnose.approximation import Approximation
from cacheoracle.diagnose.estimate import is_bad, ratio, row_squares
from cacheoracle.diagnose.finalists import Finding
from cacheoracle.diagnose.plain_fit import plain_fit
from cacheoracle.diagnose.result import Suspect, Whereabouts
from cacheoracle.diagnose.search import Search
from cacheoracle.diagnose.suspects import place_of
from cacheoracle.diagnose.tensor_fit import TensorFit
from cacheoracle.diagnose.tensor_map import damaged_rows, simple_map
from cacheoracle.diagnose.wording import Explained, sentence
from cacheoracle.mistakes.formats import of_size
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16, Array
from cacheoracle.tensors.names import TensorKey
from cacheoracle.text import percent, ranges, some

_NOT_FINITE = 1e6  # a NaN counts as a huge number, so a larger relative error is no measure
_COARSEST_FORMAT = 0.4  # the relative error of 2 bits
_MORE_ALIKE, _MOST_ROWS = 2, 256  # its rows may be this many times as alike as the noise's, judged on so many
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
    shapes = [each.sentence for each in (simple_map(fit), damaged_rows(fit)) if each]
    if fit.is_only_dumped_wrongly:
        shapes.append("What follows it is right, so the engine did not go on with these values.")
    if position and not damaged_rows(fit):
        shapes.append(f"Its rows before position {position} are clean.")
    if start and suspects and suspects[0].module and (suspects[0].code or suspects[0].part):
        start += f"The likeliest place is {_label(suspects[0])}{part_text(suspects[0].part)}. "
    params = {"position": position} if position else {}
    earlier = fit.observations[: fit.observations.index(bad)] if fit.failed else []
    modules = list(dict.fromkeys(_label(each) for each in suspects if each.module))
    summary, advice = " ".join([start + summary, *shapes]), _probes_to_dump(fit, suspects, trace)
    return (
        Cause(kinds.UNKNOWN, "pattern", params, bad.stage, bad.name, summary, advice, error),
        Whereabouts(
            bad.name,
            earlier[-1].label if earlier else None,
            modules,
            [*hints, *_largest_steps(fit)],
            [each for each in suspects if each.code],
        ),
    )


def damage_cause(finding: Finding, before: TensorFit, after: TensorFit) -> Explained:
    """Damage is described by its shape. What the kernel's fault is, no replay can say, so the cause stays unknown."""
    bad, place = before.first_bad, place_of(finding.mistake, before.editor.structure)
    assert bad
    summary = f"{_label(place)} {finding.mistake.description}."
    summary += " Everything before it is clean." * (not before.mistakes)
    replay = (
        f"With this damage the reference comes within {percent(after.relative_errors[bad])} of {bad.label} "
        f"(noise: {percent(after.noise[bad].size)}); without, {percent(before.relative_errors[bad])}."
    )
    others = dict.fromkeys(
        f"{_label(place_of(each.mistake, before.editor.structure))} {each.mistake.description}"
        for each in finding.rivals
    )
    hints = (
        [f"This fits equally: {some([each for each in others if each not in summary], 2)}."]
        if set(others) - {summary.partition(". ")[0]}
        else []
    )
    advice = "Check the bounds and the indices of this kernel's loops."
    cause = Cause(kinds.UNKNOWN, "pattern", {}, bad.stage, bad.name, summary, advice, before.relative_errors[bad])
    return cause, Whereabouts(bad.name, None, [_label(place)], hints, replay=replay)


def with_shape(fit: TensorFit, suspects: Sequence[Suspect]) -> list[Suspect]:
    """Add the part that the first bad tensor shows. Its channels are a suspect's own only if it gave that tensor."""
    rows, shape, found = damaged_rows(fit), simple_map(fit), []
    for each in suspects:
        name = fit.first_bad.name if fit.first_bad else ""
        is_own = name in (f"layers.{layer}.{each.module}" for layer in each.layers) or TensorKey.of(name).is_kv
        part = dict(each.part or {})
        if "positions" in part and min(fit.bad_positions, default=math.inf) < part["positions"][0]:
            del part["positions"]  # the fault is not confined to them, since an earlier token is wrong
        part |= (shape.part if shape and is_own else {}) | (rows.part if rows else {})
        found.append(replace(each, part=part or None))
    return found


def part_text(part: Mapping[str, list[int]] | None) -> str:
    return "".join(f", {ranges(key.removesuffix('s'), indices)}" for key, indices in (part or {}).items())


def near_miss_hints(search: Search[TensorFit]) -> list[str]:
    """Name the closest mistake only if it is from the catalogue, and accounts for most of the error."""
    near = search.doubtful or (search.round and search.round.closest)
    if not near or near.mistake.derived:
        return []
    text = sentence(near.mistake, search.fit.editor.structure)
    if not near.fit.failed:
        return [f"The error partly follows a reference that {text}. That is no proof of this mistake."]
    share = min(near.fit.score(near.trial).share, 0.99)
    hint = f"{share:.0%} of the error goes if the reference {text}. That is no proof of this mistake."
    return [hint] if share > thresholds.HINT_SHARE else []


def _largest_steps(fit: TensorFit) -> list[str]:
    """Each probe is computed from the engine's own earlier ones, so its error is what its operation adds."""
    bad = [each for each, error in fit.errors.items() if each.name in fit.setup.run.probes and is_bad(error)]
    ranked = [
        f"{each.label} ({percent(fit.relative_errors[each])})"
        for each in sorted(bad, key=fit.relative_errors.__getitem__, reverse=True)
    ]
    return (
        [f"On the engine's own inputs, these add the most error: {some(ranked, 3)}."]
        if ranked[1:] and not fit.is_only_dumped_wrongly
        else []
    )


def _probes_to_dump(fit: TensorFit, suspects: Sequence[Suspect], trace: str) -> str:
    """The input and the output of a module settle whether the fault is in it. Its last module's input halves it."""
    first, dumped = (
        next((each for each in suspects if each.module and each.layers), None),
        {each.name for each in fit.observations},
    )
    if first is None:
        return f"Run `{trace} --dump trace`, dump the same tensors from your engine, and check again."
    layer, name = first.layers[0], f"layers.{first.layers[0]}.{first.module}"
    inside = [
        str(site) for site in fit.editor.structure.module_moments if (site.layer, site.parent) == (layer, first.module)
    ]
    wanted = [each for each in (f"{name}.input", name) if each not in dumped]
    wanted = (
        wanted
        or [each for each in (f"{child}.input" for child in inside[-1:]) if each not in dumped]
        or [each for each in inside if each not in dumped]
    )
    ask = f"Dump {some(wanted, 4)} too, and check again." if wanted else f"Step through {name} in the engine."
    return f"{ask} `{trace} --layer {layer} --dump trace` writes the reference's."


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

    Such an error is in each of its tensors, about as large in each row, and its rows are no more alike than that
    rounding makes them. A fault has more shape.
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
        is_even &= _likeness(noisy.errors[each]) < _MORE_ALIKE * _likeness(noisy.noise[each].samples[0])
        if not is_even or along.mean() > 0.25 or ratio(noisy.errors[each]) < 1 / _SPREAD**1.5:
            return None
    summary = f"The engine seems to run quantized weights, about {percent(size)} off."
    advice = "If it should, declare them with --weights FILE or --weight-format, and check again."
    cause = Cause(kinds.WEIGHT_PRECISION, "pattern", {}, first[0].stage, first[0].name, summary, advice, size)
    return None if noisy.first_bad in first else (cause, noisy)


def _likeness(rows: Array) -> float:
    """Return the mean squared cosine between two rows."""
    some_rows = rows[:: len(rows) // _MOST_ROWS + 1].astype(np.float64)
    units = some_rows / (np.linalg.norm(some_rows, axis=1, keepdims=True) + 1e-30)
    return float(np.mean(np.square(units @ units.T)))


def _label(suspect: Suspect) -> str:
    if len(suspect.layers) == 1:
        return f"layers.{suspect.layers[0]}.{suspect.module}"
    return f"{suspect.module} in {ranges('layer', suspect.layers)}" if suspect.layers else str(suspect.module)
