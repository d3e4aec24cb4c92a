"""Faults of the computation before a tensor. A dump cannot replay them, but the rows that they damage may tell."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis, onset_of
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.reading import median
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.tensors.distance import relative_l2
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import percent, ranges

ISOLATED_ADVICE = (
    "Look at what is special about those tokens in the step before: the edge of a mask, a window or a page, "
    "rows left over from another request, or an overflow."
)


def by_position(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    pair, threshold = analysis.pair, analysis.damaged_row
    if not pair.positional or pair.layer is None or analysis.damage == "dim" or analysis.is_sparse:
        return
    analysis = analysis.with_onset(threshold)
    layer, worse = state.shared_damage(analysis)
    errors = np.sqrt(np.mean([each.new_errors**2 for each in layer], 0))
    if not (errors > threshold).any():
        threshold = th.FAINT_DAMAGE * float(errors.max())
    onset, cause = onset_of(errors, threshold), None
    # Damage that came through the residual stream is in the keys and in the values.
    shared = all(each.profile.by_row[errors.argmax()] > th.SHARED_DAMAGE * errors.max() for each in layer)
    if shared and (pair.layer > 0 or pair.role is None):
        cause = _causal_leak(state, analysis, errors, threshold) or _isolated(state, analysis, errors, threshold, onset)
    # A token that goes to another expert spoils the later ones a little, which is no boundary.
    rerouted = errors[onset] > th.OWN_FAULT * median(errors[onset:]) and state.may_tie_before(pair)
    if cause := cause or (None if rerouted else _boundary(analysis, errors, threshold, onset, shared)):
        position = min(cause.params.get("position", 0), int(analysis.positions[onset]))
        tainted = state.downstream(pair, position) | dict.fromkeys(worse, position)
        yield Hypothesis(cause, tainted=tainted, settled=[each.pair.name for each in layer])


def _causal_leak(state: StageState, analysis: ErrorAnalysis, errors: Array, threshold: float) -> Cause | None:
    """The last token has no future to see, so it alone is right, and the first token has the most."""
    pair, wrong = analysis.pair, np.flatnonzero(errors > threshold)
    if pair.positions.of(0) or errors.size < 3 or errors[0] <= threshold:
        return None
    if errors[0] > th.OWN_FAULT * errors[1:].max() and state.may_tie_before(pair):
        return None  # if the first token goes to another expert, its error fades along the sequence too
    many = wrong.size >= max(th.LEAK_SHARE * (wrong[-1] + 1), 2, min(errors.size // th.SHORT_LEAK, th.LEAK_ROWS))
    if not many or errors[-1] > min(threshold, median(errors[wrong]) / th.LEAK_DECAY):
        return None
    summary = f"In {pair.name} the first position is off by {percent(errors[0])} and the last is clean, "
    advice = "Check the causal mask of the prefill in the layer before: that it is applied, and its diagonal."
    return pair.cause(kinds.CAUSAL_LEAK, "pattern", summary + "as when tokens see those after them.", advice)


def _isolated(state: StageState, analysis: ErrorAnalysis, errors: Array, threshold: float, onset: int) -> Cause | None:
    pair, floor = analysis.pair, analysis.noise.floor
    wrong = np.flatnonzero(errors > max(threshold, th.ISOLATED_PEAK * errors.max()))
    if errors.size < 4 or not 0 < wrong.size <= max(th.ISOLATED_ROWS * errors.size, 1):
        return None
    at_the_end = wrong[0] >= errors.size - wrong.size
    if (np.diff(wrong) == 1).sum() >= 2 or (at_the_end and (wrong.size > 1 or not state.may_tie_before(pair))):
        return None
    before = max(median(errors[:onset]) if onset else floor, th.QUIET_FLOORS * floor)
    after = np.delete(errors, wrong)[wrong[0] :]
    lasts = median(after) > max(th.BOUNDARY_RISE * before, errors.max() / th.ISOLATED_DECAY)
    if lasts or np.count_nonzero(after > threshold) > th.LASTING_ROWS * after.size:
        return None
    positions = analysis.positions[wrong].tolist()
    summary = f"Only {ranges('position', positions)} of {pair.name} {'is' if wrong.size == 1 else 'are'} wrong, "
    summary += f"by up to {percent(errors.max())}."
    kind, advice = kinds.ISOLATED_ROWS, ISOLATED_ADVICE
    if state.may_tie_before(pair):
        kind, summary = kinds.ROUTING_EVENT, f"{summary} The router may have sent those tokens to other experts."
        advice = "Compare the router's scores for them with `cacheoracle trace`. If the scores are not nearly tied, "
        advice += "look for a wrong mask or a stale page."
    rest = relative_l2(float(np.delete(analysis.profile.row_error, wrong).sum()), analysis.profile.energy)
    cause = pair.cause(kind, "pattern", summary, advice, position=positions[0])
    return replace(cause, details={"events": int(wrong.size), "error_without_events": rest})


def _boundary(analysis: ErrorAnalysis, errors: Array, threshold: float, onset: int, shared: bool) -> Cause | None:
    if onset < 2 or np.count_nonzero(errors[onset:] > th.BOUNDARY_TAIL * threshold) < min(errors.size - onset, 2):
        return None
    # Position 0 attends only to itself, so it is clean under most faults of attention and proves nothing.
    before, after = median(errors[1:onset]), max(median(errors[onset : onset + 4]), errors[onset])
    rise = th.BOUNDARY_RISE if shared and onset > th.EARLY_BOUNDARY else th.WEAK_BOUNDARY * th.BOUNDARY_RISE
    if onset <= th.EARLY_BOUNDARY:  # so few rows may be quiet by chance, so the rise must last
        after = min(after, median(errors[onset:]))
    if after < rise * before or (not shared and errors[onset] < threshold):
        return None
    position, size = int(analysis.positions[onset]), percent(float(np.sqrt(np.mean(errors[onset:] ** 2))))
    summary = f"In {analysis.pair.name} the positions before {position} are clean, "
    summary += f"and those from it on are off by about {size}."
    advice = f"Look for what ends at {position}: a prefill chunk, a sliding window, a page or a restored prefix."
    return analysis.pair.cause(kinds.BOUNDARY, "pattern", summary, advice, position=position)
