"""The answer where no cause shows: the last clean tensor, the first bad one, and the steps between them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.align.pair import Pair
from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.noise import estimate
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16
from cacheoracle.text import counted, factor, percent, ranges


def unknown(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    pair, profile, (layer, worse) = analysis.pair, analysis.profile, state.shared_damage(analysis)
    sibling = next((x.pair for x in layer if x.damage is None and x.error < analysis.error / th.OWN_FAULT), None)
    if not analysis.is_sparse:
        if sibling is None and pair.role and state.last_clean and state.last_clean.cache == pair.cache:
            # Keys that only just passed do not show that the layer's input was right.
            earlier = itertools.takewhile(
                lambda each: not (each.role and each.cache == pair.cache), state.pairs.values()
            )
            clean = [each for each in earlier if each.name not in state.settled and state.clean_prefix_length(each)]
            state = replace(state, last_clean=clean[-1] if clean else None)
        coarser = _coarser_dtype(analysis) if _is_everywhere(state, analysis) else None
        found = unexplained(state, pair, _describe(analysis, coarser), sibling)
        facts = {"factor": _factor(analysis), "like_noise_of": coarser}
        found = replace(found, cause=replace(found.cause, details=found.cause.details | facts))
        yield replace(found, tainted={**found.tainted, **dict.fromkeys(worse, 0)}, settled=[x.pair.name for x in layer])
        return
    first, count = analysis.peaks[0], counted(len(analysis.peaks), "stray element")
    index = pair.index_of(int(profile.rows[first]), int(profile.peak_column[first]))
    what = f"has {count} that no rounding explains, the first off by {profile.peak_error[first]:.3g} at {index}"
    advice = "Single elements point to a stray write, a race or a damaged copy: see whether they repeat."
    cause = replace(unexplained(state, pair, what, sibling).cause, advice=advice)
    yield Hypothesis(cause, tainted=state.downstream(pair, int(analysis.positions[first])), settled=[pair.name])


def unexplained(state: StageState, pair: TensorPair, what: str, sibling: TensorPair | None = None) -> Hypothesis:
    """`sibling` is a clean tensor that was computed from the same input."""
    clean = sibling or state.last_clean
    between = _steps_between(state, clean, pair, same_input=sibling is not None)
    start = f"The last clean tensor is {clean.name}" if clean else "No tensor before it was found clean"
    advice = f"Look first at these steps: {'; '.join(between)}." if between[1:] else f"Check {between[0]}."
    cause = unknown_cause(pair.stored, f"{pair.name} {what}. {start}.", advice, clean.name if clean else None)
    cause = replace(cause, details=cause.details | {"first_bad": pair.name, "between": between})
    return Hypothesis(cause, tainted=state.downstream(pair), settled=[pair.name])


def unknown_cause(pair: Pair, summary: str, advice: str, last_clean: str | None = None) -> Cause:
    details: dict[str, object] = {"last_clean": last_clean, "first_bad": pair.name, "between": []}
    return Cause(kinds.UNKNOWN, "pattern", {}, pair.stage, pair.name, summary, advice, details=details)


def leftover(unequal: list[Comparison]) -> Cause | None:
    """Describe differences that no tensor's values show, such as unequal lengths with no row in common."""
    if not unequal:
        return None
    summary = f"{unequal[0].pair.name} differs, but not in a way that its values explain."
    return unknown_cause(unequal[0].pair, summary, "Check the shapes and lengths that the engine writes.")


def _describe(analysis: ErrorAnalysis, coarser: str | None) -> str:
    pair, profile, noise = analysis.pair, analysis.profile, analysis.noise
    text = f"is off by {percent(analysis.error)}, where rounding would give about {percent(noise.floor)}"
    heads, rows = profile.by_head, profile.by_row
    if analysis.damage == "unseen":
        return "has errors far above the noise in rows that are too many to search"
    if profile.gain == -1:
        return "is all zero in the native"
    if (ratio := _factor(analysis)) is not None:
        return f"is {factor(ratio)} times the oracle's"
    if pair.role and heads.size > 1 and heads.min() < heads.max() / th.UNEVEN_HEADS:
        return f"{text}, mostly in {ranges('head', np.flatnonzero(heads > heads.max() / th.UNEVEN_HEADS).tolist())}"
    if analysis.damage == "dim":
        return f"{text}, mostly in dim {int(profile.by_channel.argmax()) % pair.shape[3]}"
    if pair.positional and analysis.damage == "rows":
        return f"{text}, mostly at {ranges('position', analysis.positions[analysis.bad_rows].tolist())}"
    if pair.positional and pair.positions.of(0) == 0 and rows.size > 2 and rows[0] <= analysis.damaged_row < rows[1]:
        return f"{text}, except at position 0, where attention scores do not matter"
    return f"{text}, as if the engine computed in {coarser}" if coarser else text


def _factor(analysis: ErrorAnalysis) -> float | None:
    """Return the factor between the sides, if it makes up nearly all of the error."""
    return 1 + analysis.profile.gain if abs(analysis.profile.gain) > th.ONE_FACTOR * analysis.profile.error else None


def _is_everywhere(state: StageState, analysis: ErrorAnalysis) -> bool:
    """Return whether the error has the shape of rounding, which leaves no tensor, row or head exact."""
    profile, exact = analysis.profile, analysis.damaged_row
    if analysis.damage != "whole" or _factor(analysis) is not None or profile.rows.size < th.STRUCTURE_ROWS:
        return False
    slices = (profile.row_error, profile.row_oracle), (profile.channel_error.sum(1), profile.channel_oracle.sum(1))
    if any((error < exact**2 * energy).any() for error, energy in slices):
        return False
    # The embedding is looked up and not computed, so it is exact in any dtype that holds the weights.
    computed = (each for each in state.pairs.values() if each.numeric and each.name != "layers.0.input")
    return not any(each.comparison and each.compared_error < exact for each in computed)


def _coarser_dtype(analysis: ErrorAnalysis) -> str | None:
    """Return a dtype that the dumps do not show, and whose noise has the size of the error."""
    coarser = (dtype for dtype in (FLOAT16, BFLOAT16) if dtype.epsilon > analysis.noise.epsilon)
    floors = {dtype.name: analysis.error / estimate(dtype.epsilon, analysis.noise.depth) for dtype in coarser}
    return next((name for name in floors if th.LEAST_LIKE_NOISE < floors[name] < th.MOST_LIKE_NOISE), None)


def _steps_between(state: StageState, clean: TensorPair | None, bad: TensorPair, *, same_input: bool) -> list[str]:
    oracle, layer = state.inputs.oracle, bad.layer
    if bad.name in ("logits", "hidden"):
        steps = ["the last layer's attention and MLP", "the final norm"]
        return [*steps, "the output head"] if bad.name == "logits" else steps
    if bad.role is None or layer is None or oracle.in_execution_order:
        names = [each.name for each in oracle.ordered() if each.stage == bad.stored.oracle.stage]
        start = names.index(clean.stored.name) + 1 if clean and clean.stored.name in names else 0
        skipped = names[start : names.index(bad.stored.name) if bad.stored.name in names else 0]
        return [*(skipped if len(skipped) <= 6 else [*skipped[:6], "..."]), f"the operation that computes {bad.name}"]
    own = ["K projection", "its key norm and RoPE"] if bad.role == "keys" else ["V projection"]
    steps = [f"layer {layer}'s {own[0]}", *own[1:], "the write to the cache"]
    if same_input:
        return steps
    steps.insert(0, f"layer {layer}'s input norm")
    first = clean.layer if clean and clean.layer is not None and clean.layer <= layer else None
    if earlier := range(first or 0, layer):
        attention = "queries, score scale, mask, head grouping, output projection"
        steps = [f"the attention of {ranges('layer', earlier)} ({attention})", "the MLP", *steps]
    return ["the embedding", *steps] if first is None else steps
