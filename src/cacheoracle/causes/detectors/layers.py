"""Whole tensors under the wrong name: swapped keys and values, layers out of order, one layer many times."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import read_numbers
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.stage import StageState
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import Array
from cacheoracle.tensors.sources import Source
from cacheoracle.text import ranges

_NEIGHBOURS = 256  # on either side, which is more layers than any model has


def kv_swap(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    def undo(pair: TensorPair) -> TensorPair | None:
        other = next((mate for mate in state.layer_of(pair) if mate.role != pair.role), None)
        fits = other is not None and other.shape == pair.shape and not _same_native_bytes(other, pair)
        return _crossed(pair, other) if other and fits else None

    summary = "The native keys are the oracle's values, and its values the oracle's keys."
    advice = "Check the order of the two buffers where they are written to the cache, and where they are named."
    for wrong in state.badly_wrong_tensors(analysis):
        yield Hypothesis(analysis.pair.cause(kinds.KV_SWAP, "exact", summary, advice), wrong, undo, "misplaced")


def other_layers(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    for wrong in state.badly_wrong_tensors(analysis) if analysis.pair.layer is not None else ():
        pair = state.pairs[wrong.pair.name]
        peers = [x for x in state.pairs.values() if x.shape == pair.shape and x.key.part == pair.key.part and x.numeric]
        sources = _sources(pair, peers)
        source, health = sources.get(pair, pair), pair.comparison.health_a if pair.comparison else None
        copies = [each for each in peers if _same_native_bytes(each, pair)]
        alike = [each for each in peers if sources.get(each) is source]
        if copies and not (health and health.all_zero):
            yield _duplicates(state, analysis.pair, sources.get(pair), [pair, *copies])
        elif source is not pair and len(alike) > 1:
            shown, replay = _duplicates(state, analysis.pair, source, alike), {pair: _crossed(source, pair)}.get
            loosely = replace(wrong, noise=state.noise.loosest_limit())
            yield replace(shown, cause=replace(shown.cause, proof="fit"), tested_on=loosely, replay=replay)
        else:
            yield from _reordered(state, analysis.pair, wrong, {x: y for x, y in sources.items() if x is not y})


def _same_native_bytes(one: TensorPair, other: TensorPair) -> bool:
    """Whether two tensors have the same bytes in the native, though not in the oracle."""
    first, second = one.comparison, other.comparison
    return bool(first and second and first.raw_a == second.raw_a != "" and first.raw_b != second.raw_b)


def _crossed(source: TensorPair, target: TensorPair) -> TensorPair:
    """Compare the oracle's tensor `source` with the native's tensor `target`. Equal hashes spare the reading."""
    crossed = source.replaced(native=target.native)
    if source.comparison and target.comparison and source.comparison.raw_b == target.comparison.raw_a != "":
        return replace(crossed, comparison=Comparison(source.stored))
    return crossed


def _sources(pair: TensorPair, peers: list[TensorPair]) -> dict[TensorPair, TensorPair]:
    """Find which of the oracle's tensors each native one holds: by its hash or, near `pair`, by its first rows."""
    by_hash = {each.comparison.raw_b: each for each in peers if each.comparison and each.comparison.raw_b}
    sources = {x: by_hash[x.comparison.raw_a] for x in peers if x.comparison and x.comparison.raw_a in by_hash}
    sources |= {each: each for each in peers if each.equal}
    near = peers[max(peers.index(pair) - _NEIGHBOURS, 0) :][: 2 * _NEIGHBOURS]
    theirs = np.stack([_signature(each.oracle) for each in near])
    sizes = np.maximum(np.square(theirs).sum(1), 1e-300)
    for at, each in enumerate(near):
        if each not in sources:
            apart = np.sqrt(np.square(theirs - _signature(each.native)).sum(1) / sizes)
            if apart.min() < th.SAME_LAYER:
                sources[each] = near[int(apart.argmin())] if apart.min() < th.NEARER_LAYER * apart[at] else each
    return sources


def _signature(source: Source) -> Array:
    """Return about 128 elements of the first rows, which the fewest faults reach."""
    rows = read_numbers(source, (0, min(source.shape[2], 2))).ravel()
    return np.nan_to_num(rows[:: max(rows.size // 128, 1)].astype(np.float64), posinf=0, neginf=0)


def _duplicates(state: StageState, pair: TensorPair, source: TensorPair | None, copies: list[TensorPair]) -> Hypothesis:
    layers = sorted(each.layer for each in copies if each.layer is not None)
    whose, params = (f": the oracle's layer {source.layer}", {"source": source.layer}) if source else ("", {})
    summary = f"The native's {ranges('layer', layers)} hold the same data{whose}."
    advice = "One buffer is shared or reused between layers, or it was read only after the last layer had run."
    cause = pair.cause(kinds.DUPLICATE_LAYERS, "exact", summary, advice, layers=layers, **params)
    lost = {mate.name for each in copies if each is not source for mate in state.layer_of(each)}
    first = next(each for each in state.pairs.values() if each.name in lost)
    return Hypothesis(replace(cause, residual=0.0), tainted=state.downstream(first), settled=list(lost))


def _reordered(
    state: StageState, first_bad: TensorPair, wrong: ErrorAnalysis, sources: dict[TensorPair, TensorPair]
) -> Iterator[Hypothesis]:
    held_by = {source.key.prefix: target.key.prefix for target, source in sources.items()}
    if (pair := state.pairs[wrong.pair.name]).key.prefix not in held_by:
        if pair not in sources:
            return
        wrong = state.analyse(sources[pair], state.noise.loosest_limit())

    def undo(source: TensorPair) -> TensorPair | None:
        target = state.pairs.get(f"{held_by.get(source.key.prefix)}.{source.key.part}")
        return _crossed(source, target) if target and target.shape == source.shape and target.numeric else None

    mapping = dict(sorted((target.layer or 0, source.layer or 0) for target, source in sources.items()))
    entries, shifts = [f"{ours}={theirs}" for ours, theirs in mapping.items()], {y - x for x, y in mapping.items()}
    shown = ", ".join(entries if len(entries) <= 6 else [*entries[:6], "..."])
    summary = f"The native's layers hold other layers of the oracle (native=oracle: {shown})."
    advice = "Check how the layers are numbered: from 0 or 1, sorted as text, or counting only attention layers."
    cause = first_bad.cause(kinds.LAYER_ORDER, "exact", summary, advice, layers={str(x): y for x, y in mapping.items()})
    flag = "--layer-map " + (f"{shifts.pop():+}" if len(shifts) == 1 and len(entries) > 1 else ",".join(entries))
    unmatched = [each for each in state.pairs.values() if not each.equal and undo(each) is None]
    lost = [each.name for each in unmatched if each.key.prefix in held_by.values()]  # their data is not in the dump
    tainted = {each.name: 0 for each in unmatched if lost and each.key.prefix not in held_by}
    yield Hypothesis(replace(cause, flag=flag), wrong, undo, "misplaced", tainted, lost)
