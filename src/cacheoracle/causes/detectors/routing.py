"""Ties in routing or pooling that the two sides broke in different ways."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.detectors.unknown import unexplained
from cacheoracle.causes.detectors.upstream import ISOLATED_ADVICE
from cacheoracle.causes.events import events_in
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import finite
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.text import counted, percent

_SCORES = re.compile(r"(?:[0-9]+[._])?(.*(?:router|routing|gate))[._](?:scores|logits|probs)")
_CHOICE = re.compile(r"(?:[0-9]+[._])?(.*(?:router|routing|gate))[._](?:experts|choice|indices)")


def other_experts(state: StageState, choice: TensorPair) -> Iterator[Hypothesis]:
    """Explain a router's recorded choice of experts that differs."""
    if (match := _CHOICE.fullmatch(choice.name)) and choice.size:
        scores = _clean_scores(state, choice).get(match[1])
        fitting = scores if scores and scores.shape[:3] == choice.shape[:3] else None
        yield from _disputed(state, choice, fitting, choice, choice.shape[3])


def tie(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """Explain damaged rows after a router's clean scores, where its choice was not recorded."""
    pair, count = analysis.pair, state.config.experts_per_token
    for scores in list(_clean_scores(state, pair).values())[-1:]:
        for found in _disputed(state, pair, scores, None, count) if count and count < scores.shape[3] else ():
            if pair.positional and found.cause.params["position"] in analysis.positions[analysis.bad_rows][:1]:
                yield replace(found, settled=[each.name for each in state.layer_of(pair)])


def _clean_scores(state: StageState, before: TensorPair) -> dict[str, TensorPair]:
    """Return, by router, the scores that were computed before a tensor and showed only noise."""
    names = list(state.pairs)
    earlier = (state.pairs[name] for name in names[: names.index(before.name)] if name not in state.settled)
    clean = (each for each in earlier if each.numeric and state.clean_prefix_length(each) == each.rows)
    return {match[1]: each for each in clean if (match := _SCORES.fullmatch(each.name))}


def _disputed(
    state: StageState, pair: TensorPair, scores: TensorPair | None, choice: TensorPair | None, count: int
) -> Iterator[Hypothesis]:
    """The scores prove a tie if the experts in dispute are no further apart than noise moves them."""
    if not (disputes := list(_disputes(state, scores, choice or scores or pair, count))):
        return
    (row, margin, noise), tokens = disputes[0], counted(len(disputes), "token")
    position = (scores or pair).positions.of(row)
    summary = f"The router chose other experts for {tokens}, first at position {position}"
    if scores is None and len(disputes) <= max(th.EVENT_ROWS * pair.rows, 1):
        advice = "Record the router's scores on both sides to see if they tie."
        cause = pair.cause(kinds.ROUTING_EVENT, "pattern", f"{summary}.", advice, position=position)
    elif scores and all(apart <= most for _, apart, most in disputes):
        summary += f", where their scores are {margin:.2g} apart and noise reaches {noise:.2g}."
        advice = "This is no defect of the formula: break ties in the same way, or compare on an input without one."
        details = {"events": len(disputes), "margin": margin, "noise": noise, "scores": scores.name}
        cause = replace(pair.cause(kinds.ROUTING_EVENT, "fit", summary, advice, position=position), details=details)
    else:
        widest = f", though their scores are up to {max(each[1] for each in disputes):.2g} apart" if scores else ""
        summary = f"The router chose other experts for {tokens}{widest}: that is no tie."
        advice = "Check the top-k selection: its k, its order, and any bias or group mask that it applies."
        cause = pair.cause(kinds.UNKNOWN, "pattern", summary, advice, position=position)
    yield Hypothesis(cause, tainted=state.downstream(pair, position), settled=[pair.name])


def _disputes(
    state: StageState, scores: TensorPair | None, choice: TensorPair, count: int
) -> Iterator[tuple[int, float, float]]:
    """Yield each row with other experts, how far apart their scores are, and how far noise could move them."""
    room = 4096
    for span in (scores or choice).blocks([(0, state.clean_prefix_length(scores or choice))]):
        ranked = finite(*scores.numbers(span)) if scores else ()
        chosen = [np.argsort(-x, -1, kind="stable")[..., :count] for x in ranked] if choice is scores else None
        ours, theirs = (np.sort(side, -1) for side in chosen or choice.numbers(span))
        for row, head in np.argwhere((ours != theirs).any(-1).T)[:room].tolist():
            room, margin, noise = room - 1, np.inf, 0.0
            experts = sorted(map(int, set(ours[head, row].tolist()) ^ set(theirs[head, row].tolist())))
            if ranked and len(experts) >= 2 and experts[0] >= 0 and experts[-1] < ranked[0].shape[2]:
                native, oracle = (side[head, row] for side in ranked)
                largest = np.abs(oracle[theirs[head, row].clip(0, oracle.size - 1).astype(np.int64)]).max()
                margin, noise = (
                    np.ptp(oracle[experts]),
                    2 * np.abs(native - oracle).max() + state.noise.epsilon * largest,
                )
            yield span[0] + row, float(margin), float(noise)


def isolated_events(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """In probes, find a value sent to another place, a row sent another way, or a gate that noise has tipped."""
    pair, profile = analysis.pair, analysis.profile
    if pair.role or pair.name == "logits" or not state.budget.spend("comparisons", min(pair.size, 1 << 26)):
        return
    events = events_in(pair)
    if events is None or events.relative_error > max(analysis.noise.limit, analysis.error / th.EVENT_GAIN):
        return
    # A tie needs noise to tip it, unless it is exact: then only the gradients show who won.
    tipped = not analysis.noise.exact_so_far or events.relative_error > 0 or "grad" in pair.name
    gated = profile.peak_oracle[profile.peak_error.argmax()] in (0, profile.peak_error.max())  # zero against a value
    if not (events.pairs or events.rows or (tipped and (events.count > 1 or gated))):
        return
    first, rest = events.listed[0], events.relative_error
    shape = "a +v/-v pair" if first.paired else "a whole row" if first.whole_row else "one element"
    summary = f"{pair.name} has {counted(events.count, 'isolated difference')}, the first {shape} of "
    summary += f"{abs(first.error):.3g} at {list(first.index)}; no other exceeds {events.max_error:.2g}."
    advice = "A tie in pooling or routing may have been broken the other way: compare the inputs of that choice."
    # In a gradient, a value that went to a neighbour or was gated away shows the choice by itself.
    kind = kinds.ROUTING_EVENT
    if not (state.may_tie_before(pair) or ("grad" in pair.name and (events.pairs or gated))):
        kind, advice = kinds.ISOLATED_ROWS, ISOLATED_ADVICE
    params = {} if first.position is None else {"position": first.position}
    details = {"events": events.count, "index": list(first.index), "error_without_events": rest}
    cause = replace(pair.cause(kind, "pattern", summary, advice, **params), residual=rest, details=details)
    position = min(each.position or 0 for each in events.listed)
    yield Hypothesis(cause, tainted=state.downstream(pair, position), settled=[pair.name])


def more_than_an_event(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    """An isolated event can spread, but it cannot make most of a later tensor far worse than it was itself."""
    pair, wrong = analysis.pair, analysis.profile.by_channel > analysis.noise.limit
    isolated = state.known & {kinds.ROUTING_EVENT, kinds.ISOLATED_ROWS}
    if pair.layer is None and isolated and wrong.mean() >= th.WIDE_DAMAGE and pair.size >= th.WIDE_DAMAGE_ELEMENTS:
        what = f"is off by {percent(analysis.error)} throughout, which is more than the isolated differences explain"
        yield unexplained(state, pair, what)
