"""The search through one stage: find the first tensor above the noise, explain it, set that damage aside, go on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.detectors import (
    bits,
    layers,
    layout,
    pages,
    quantized,
    rounding,
    routing,
    rows,
    unknown,
    upstream,
)
from cacheoracle.causes.detectors.rounding_noise import NoisyTensor
from cacheoracle.causes.noise import NoiseLimit
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import bin_span
from cacheoracle.causes.replay import Detector, Hypothesis, confirm
from cacheoracle.causes.stage import MOST_ROWS, StageState
from cacheoracle.text import counted


def rope_faults(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    from cacheoracle.causes.rope import detect  # imported late: it is large, and most searches end without it

    return detect.rope_faults(state, analysis)


# These show in the bits, however small the error is.
ROUNDINGS: tuple[Detector, ...] = rounding.narrowed, rounding.truncation
# These are proven by a replay, so they can be found even in a tensor that an earlier cause has reached.
REPLAYS: tuple[Detector, ...] = (
    quantized.wrong_scales,
    layers.kv_swap,
    pages.page_order,
    layout.misplaced,
    layout.rope_layout_at_position_zero,
    layers.other_layers,
    rows.unwritten_rows,
    rows.other_rows,
    rope_faults,
)
PATTERNS: tuple[Detector, ...] = routing.tie, upstream.by_position, routing.isolated_events, unknown.unknown

_MOST_DEFECTS = 24  # each takes a pass over all tensors
_MOST_FAULTS_IN_A_TENSOR = 4


class _Step(NamedTuple):
    """What one look at a tensor showed."""

    state: StageState
    again: bool = False  # a cause has changed the tensor, so another may show now
    limit: NoiseLimit | None = None
    noise: NoisyTensor | None = None
    downstream: bool = False


@dataclass(frozen=True)
class StageResult:
    state: StageState
    limits: dict[str, NoiseLimit] = field(default_factory=dict)
    noise: list[NoisyTensor] = field(default_factory=list)
    downstream: set[str] = field(default_factory=set)


def search_stage(state: StageState) -> StageResult:
    result = StageResult(state)
    for name, original in state.pairs.items():
        for _ in range(_MOST_FAULTS_IN_A_TENSOR):
            pair = state.pairs[name]
            if pair.numeric and not (pair.equal and pair.layer is None):
                noise = state.noise.with_precision(pair)
                state = state if noise is state.noise else replace(state, noise=noise)
            step = _examine(state, pair)
            if pair.numeric and not original.equal:
                result.limits[name] = step.limit or state.noise.limit_for(pair)
            if step.noise:
                result.noise.append(step.noise._replace(tf32=state.noise.tf32))
            if step.downstream:
                result.downstream.add(name)
            state = step.state
            if not step.again:
                break
    blamed = {*state.origins, *state.tainted_from}  # a probe can turn out to hold more than noise
    return replace(result, state=state, noise=[each for each in result.noise if each.pair.name not in blamed])


def _examine(state: StageState, pair: TensorPair) -> _Step:
    if pair.equal:
        return _Step(state if pair.name in state.tainted_from else _with_clean(state, pair))
    if pair.name in state.settled:
        return _Step(_with_damage(state, pair.compared_error))
    if state.defects >= _MOST_DEFECTS:
        return _Step(state, downstream=True)
    if found := confirm(state, rows.unequal_lengths(state, pair)):
        return _Step(_with_cause(state, found), again=True)
    if not pair.size or (pair.comparison and pair.comparison.differing == 0):
        return _Step(state)
    if pair.comparison is None and (pair.parts or state.budget.spend("comparisons", pair.size)):
        pair = pair.compared()
        state = replace(state, pairs={**state.pairs, pair.name: pair})
    clean_rows, explained = state.clean_prefix_length(pair), False
    if clean_rows == pair.rows or (pair.comparison and pair.comparison.non_finite):
        special, explained = bits.special_values(state, pair)
        for hypothesis in special:
            state = _with_cause(state, hypothesis)
    if explained or pair.equal:
        return _Step(state)
    if clean_rows < pair.rows:
        return _examine_tainted(state, pair, clean_rows) if pair.numeric else _Step(state, downstream=True)
    if pair.numeric:
        return _examine_untainted(state, pair)
    what = f"differs in {counted((pair.comparison and pair.comparison.differing) or 1, 'integer')}"
    found = confirm(state, routing.other_experts(state, pair)) or unknown.unexplained(state, pair, what)
    return _Step(_with_cause(state, found))


def _examine_untainted(state: StageState, pair: TensorPair) -> _Step:
    if not state.budget.spend("analyses") and not state.measured and (noise := _plain_noise(state, pair)):
        return _Step(_with_clean(state, pair, noise.error), noise=noise)
    analysis = _analyse_widely(state, pair)
    state, limit = replace(state, noise=state.noise.with_precision(pair, analysis.profile)), analysis.noise
    if found := _first(state, analysis, ROUNDINGS):
        state = _with_cause(state, found)
        if pair.name in state.settled:
            return _Step(state, limit=limit)
    if analysis.damage:
        return _Step(_with_explained(state, analysis), again=True, limit=limit)
    if _keys_are_suspect(state, analysis) and (found := confirm(state, rope_faults(state, analysis))):
        return _Step(_with_cause(state, found), again=True, limit=limit)
    return _Step(_with_clean(state, pair, analysis.error, analysis), limit=limit, noise=NoisyTensor.of(analysis))


def _examine_tainted(state: StageState, pair: TensorPair, clean_rows: int) -> _Step:
    """Downstream of a cause, another one shows in the rows before it, or as a leap in the error."""
    listed, limit = pair.comparison.elements if pair.comparison else [], state.noise.limit_for(pair)
    if listed and pair.positional and pair.row_of(listed[0].index) >= clean_rows:
        state = replace(state, noise=state.noise.with_clean(pair, 0.0))
    elif clean_rows >= th.CLEAN_ROWS and state.budget.spend("analyses"):
        analysis = state.analyse(pair.cut(clean_rows))
        state = replace(state, noise=state.noise.with_precision(pair, analysis.profile))
        if analysis.damage:
            return _Step(_with_explained(state, analysis), again=True)
        state = replace(state, noise=state.noise.with_clean(pair, analysis.error, analysis.profile))
    leaps = pair.compared_error > th.DOWNSTREAM_LEAP * max(state.largest_damage, limit.limit)
    if leaps and not state.other_history and state.budget.spend("searches", 3):
        most = max(th.INHERITED_LIMIT * state.largest_damage, limit.limit)
        analysis = state.analyse(pair, replace(limit, floor=most / th.LOWEST_LIMIT, limit=most, inherited=True))
        if found := _first(state, analysis, (*REPLAYS, routing.more_than_an_event)):
            return _Step(_with_cause(state, found), again=True)
    return _Step(_with_damage(state, pair.compared_error), downstream=True)


def _analyse_widely(state: StageState, pair: TensorPair) -> ErrorAnalysis:
    """Widen the sample until it accounts for the largest errors that the comparison saw."""
    analysis, bins = state.analyse(pair), pair.comparison.binned_error_squares if pair.comparison else None
    if analysis.damage == "unseen" and pair.positional and bins is not None:
        start, stop = bin_span(int(bins.argmax()), bins.size, pair.rows)
        analysis = analysis.with_rows([(start, min(stop, start + MOST_ROWS))])
    return analysis.with_rows([(0, MOST_ROWS)]) if analysis.damage == "unseen" else analysis


def _plain_noise(state: StageState, pair: TensorPair) -> NoisyTensor | None:
    """Among thousands of tensors, one whose largest error is too small to hide anything is not read again."""
    found, error, noise = pair.comparison, pair.compared_error, state.noise.limit_for(pair)
    if found is None or error > th.PLAIN_NOISE * noise.limit:
        return None
    most = th.PLAIN_ELEMENT * max(error, th.PLAIN_ROUNDING * noise.epsilon) * found.scale
    return None if found.max_error > most else NoisyTensor(pair, error, noise.limit)


def _keys_are_suspect(state: StageState, analysis: ErrorAnalysis) -> bool:
    """A slightly wrong rotation stays under the limit, but it makes the keys worse than those before them."""
    pair, floor, found = analysis.pair, analysis.noise.floor, analysis.pair.comparison
    if pair.role != "keys" or pair.rows < th.SUSPECT_ROWS or (found and found.differing == len(found.elements)):
        return False
    expected, angle_error = min(floor, state.keys_error or 1), state.noise.angle_error
    least = max(th.SUSPECT_RISE * expected, th.SUSPECT_FLOORS * floor, th.SUSPECT_ANGLES * angle_error)
    return analysis.error >= least and state.budget.spend("searches")


def _first(state: StageState, analysis: ErrorAnalysis, detectors: Iterable[Detector]) -> Hypothesis | None:
    return next(filter(None, (confirm(state, detector(state, analysis)) for detector in detectors)), None)


def _with_explained(state: StageState, analysis: ErrorAnalysis) -> StageState:
    stray = analysis.is_sparse and len(analysis.peaks) <= th.STRAY_ELEMENTS
    found = None if stray else _first(state, analysis, REPLAYS)
    if found is None:
        shared, worse = state.shared_damage(analysis)
        analysis = shared[0] if worse else analysis  # what the layer's tensors share arose first
        state, analysis = _at_first_probe(state, analysis)
        found = _first(state, analysis, PATTERNS)
    if found and (found.tainted or not found.repaired):
        state = _with_damage(state, min(analysis.error, 2.0))
    return _with_cause(state, found) if found else state


def _at_first_probe(state: StageState, analysis: ErrorAnalysis) -> tuple[StageState, ErrorAnalysis]:
    """Keys and values have tighter limits than probes. Go back to the layer's first probe that has their error."""
    pair, pairs = analysis.pair, list(state.pairs.values())
    for at, probe in enumerate(pairs[: list(state.pairs).index(pair.name)] if pair.role else ()):
        if probe.key.prefix != pair.key.prefix or probe.key.role or probe.layer is None or not probe.numeric:
            continue
        ratio = probe.compared_error / (pair.compared_error or 1)
        copied = probe.size == pair.size and 1 - th.COPIED_ERROR < ratio < 1 + th.COPIED_ERROR
        same = ratio > th.PROBE_SHARE if analysis.damage in ("whole", "gain") else copied
        if same and state.inputs.oracle.in_execution_order and probe.name not in (*state.tainted_from, *state.settled):
            state = replace(state, last_clean=pairs[at - 1] if at else None)
            return state, state.analyse(probe, analysis.noise)
    return state, analysis


def _with_damage(state: StageState, error: float) -> StageState:
    return replace(state, largest_damage=error) if error > state.largest_damage else state


def _with_clean(
    state: StageState, pair: TensorPair, error: float = 0, analysis: ErrorAnalysis | None = None
) -> StageState:
    noise = state.noise.with_clean(pair, error, analysis.profile if analysis else None)
    keys_error = error if pair.role == "keys" and error else state.keys_error
    return replace(state, noise=noise, last_clean=pair, keys_error=keys_error)


def _with_cause(state: StageState, found: Hypothesis) -> StageState:
    cause = found.cause
    state = replace(state, causes=(*state.causes, cause), known=state.known | {cause.id})
    if cause.id in kinds.HARMLESS:
        return state
    tainted = {name: min(at, state.tainted_from.get(name, at)) for name, at in found.tainted.items()}
    return replace(
        state,
        pairs={**state.pairs, **{pair.name: pair for pair in found.repaired}},
        tainted_from={**state.tainted_from, **tainted},
        other_history=state.other_history or cause.id in kinds.OTHER_ROWS,
        settled=state.settled.union(found.settled),
        origins={**state.origins, **dict.fromkeys(found.settled, cause.params.get("position", 0))},
        defects=state.defects + 1,
    )
