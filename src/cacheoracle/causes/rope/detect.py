"""Faults of the rotary embedding: fit candidates to a sample of the keys, and propose the simplest that fits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis, onset_of
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.reading import distance, finite, rows_in, spread_rows
from cacheoracle.causes.replay import Hypothesis
from cacheoracle.causes.rope import hypotheses, no_config, positions
from cacheoracle.causes.rope.config import Pairing, RopeSchedule, rotary_spans
from cacheoracle.causes.rope.fit import FREE, KeySample, Phases, RopeFault
from cacheoracle.causes.stage import StageState
from cacheoracle.causes.views import Recomputed
from cacheoracle.text import ranges

_MOST_PAIRINGS = 4
_ADVICE = {
    kinds.ROPE_PAIRING: "Check the pairing (traditional or interleaved, against half-split), the rotary fraction, "
    "and whether the Q and K weights were permuted for the other convention.",
    kinds.ROPE_FREQUENCY: "Check that rope_theta and rope_scaling reach the kernel, for each kind of layer.",
    kinds.ROPE_OFFSET: "Check the offset given to RoPE after a restore, a trim or a prefill chunk: "
    "it must count the tokens in the cache.",
    kinds.ROPE_MISSING: "The engine caches keys before RoPE, skips it, or gives every token position 0.",
    kinds.ROPE_POSITION_PRECISION: "Compute positions, frequencies and angles in float32, and round only the result.",
}
Span = tuple[int, int]  # of the rotary dims


def rope_faults(state: StageState, analysis: ErrorAnalysis) -> Iterator[Hypothesis]:
    pair = analysis.pair
    if not _may_be_rotated(state, pair) or analysis.profile.energy == 0:
        return
    row = _first_rotated_row(analysis)
    spans = spread_rows(pair.rows, min(400, max((1 << 21) // pair.width, 8)), [row])
    native, oracle = finite(*(side[:4] for side in pair.numbers(*spans)))
    # Without offsets, a cache with fewer rows than tokens may hold the last of them.
    unplaced = len(state.inputs.oracle.tokens or ()) - pair.positions.of(state.pairs[pair.name].rows)
    for shift in dict.fromkeys([0, max(unplaced, 0)]):
        sample = KeySample(native, oracle, shift + pair.positions.of_rows(rows_in(spans)))
        for group in _candidates(state, analysis, sample, shift + pair.positions.of(row)):
            if fault := _simplest(group, sample, analysis.noise.floor):
                yield _hypothesis(state, analysis, fault, shift)


def _first_rotated_row(analysis: ErrorAnalysis) -> int:
    errors = analysis.profile.by_row
    least = max(analysis.damaged_row, float(errors.max()) / th.ROTATION_RANGE)
    return int(analysis.profile.rows[onset_of(errors, least)])


def _may_be_rotated(state: StageState, pair: TensorPair) -> bool:
    """Latent attention keeps its rotary part in the values. Without a config, they are the narrower of the two."""
    if pair.role == "values":
        return "kv_lora_rank" in state.config.table or any(x.shape[3] > pair.shape[3] for x in state.layer_of(pair))
    return pair.role == "keys" or (pair.positional and "rope" in pair.name.lower())


def _candidates(
    state: StageState, analysis: ErrorAnalysis, sample: KeySample, onset: int
) -> Iterator[Iterable[RopeFault]]:
    """Yield candidates in groups, the cheap and likely ones first. A config may be wrong, so the data is asked too."""
    dims, layer, limit = sample.native.shape[2], analysis.pair.layer, analysis.noise.limit
    spans, ropes = rotary_spans(dims, state.config, layer), [RopeSchedule(*each) for each in state.config.ropes(layer)]
    every = _fitting_phases(sample, spans, limit)
    if not state.config.rotates(layer):
        yield (each for phases in every[:_MOST_PAIRINGS] for each in hypotheses.unwanted_rotation(phases, ropes))
        return
    stated = state.config.rotary_span(dims, layer) or ((0, dims) if ropes and (0, dims) in spans else None)
    for known in [ropes, []] if ropes else [[]]:
        fitting = ([x for x in every if known and (x.pairing.start, x.pairing.stop) == stated] or every)[
            :_MOST_PAIRINGS
        ]
        yield (
            each for x in fitting for each in (hypotheses.frequencies(x, known) if known else no_config.frequencies(x))
        )
        if analysis.error > th.POSITION_FLOORS * analysis.noise.floor:
            yield (each for phases in fitting for each in positions.offsets(phases, known, onset))
            yield (each for phases in fitting[:2] for each in positions.precision(phases, known))
        if analysis.damage and (not every or every[0].pairing.neighbours):
            yield from _other_pairings(sample, [stated] if known and stated else spans, spans, known, limit)
        if known:
            yield (each for phases in fitting for each in hypotheses.free_frequencies(phases, known))
        if analysis.damage is None:
            return
    yield (each for phases in every[:_MOST_PAIRINGS] for each in hypotheses.free_frequencies(phases, []))
    if not ropes:
        yield (each for phases in every[:_MOST_PAIRINGS] for each in no_config.steady_rotation(phases, onset))


def _fitting_phases(sample: KeySample, spans: list[Span], limit: float) -> list[Phases]:
    """Find the pairings under which the native's pairs are the oracle's, rotated alike in every head."""
    few = sample.thinned(24)
    pairings = [Pairing(neighbours, *span) for span in spans for neighbours in (False, True)]
    misfit = {pairing: Phases(few, pairing).unexplained for pairing in pairings}
    best = min(misfit.values(), default=0)
    most = min(limit**2 * float(np.square(few.oracle).sum()), th.PAIRING_MISFIT * best + 1e-300)
    return [Phases(sample, pairing) for pairing in pairings if misfit[pairing] <= most]


def _other_pairings(
    sample: KeySample, theirs: list[Span], ours: list[Span], ropes: list[RopeSchedule], limit: float
) -> Iterator[Iterable[RopeFault]]:
    """Any rotation keeps the total length of the rotary dims, and leaves the other dims alone."""
    lengths = [np.sqrt(np.square(side).sum(2)) for side in (sample.native, sample.oracle)]
    if distance(*lengths) > limit and all(rope.gain == 1 for rope in ropes):
        return
    errors, most = np.square(sample.native - sample.oracle).sum((0, 1)), limit**2 * np.square(sample.oracle).sum()
    enough = [span for span in ours if errors.sum() - errors[slice(*span)].sum() <= most]
    swapped = [span for span in theirs if span in enough][: _MOST_PAIRINGS + 2]
    pairs = [(Pairing(own, *span), Pairing(not own, *span)) for span in swapped for own in (True, False)]
    yield (each for both in pairs for each in hypotheses.pairings(sample, *both, ropes, free=False))
    widths = [(own, other) for own in ours[:5] for other in theirs[:5] if own != other and {own, other} & set(enough)]
    resized = [(Pairing(kind, *own), Pairing(kind, *other)) for own, other in widths for kind in (False, True)]
    yield (each for both in resized for each in hypotheses.pairings(sample, *both, ropes, free=False))
    if not ropes and sample.positions.size >= th.FREE_PAIRING_ROWS:
        yield (each for both in pairs for each in hypotheses.pairings(sample, *both, ropes, free=True))


def _simplest(faults: Iterable[RopeFault], sample: KeySample, floor: float) -> RopeFault | None:
    few = sample.thinned(131)
    scored = [(distance(few.native, fault.apply(few.oracle, few.positions)), fault) for fault in faults]
    best = min((error for error, _ in scored), default=math.inf)
    if not best < th.REPLAY_GAIN * distance(few.native, few.oracle):
        return None
    most = max((1 + th.SAME_FIT) * best, best + floor / th.SAME_FIT_RANGE)
    as_good = ((error, fault) for error, fault in scored if error <= most)
    return min(as_good, key=lambda each: (each[1].complexity, each[0]))[1]


def _replayed(fault: RopeFault, shift: int, pair: TensorPair) -> TensorPair:
    at = pair.positions.of_rows
    return pair.replaced(oracle=Recomputed(pair.oracle, lambda keys, rows: fault.apply(keys, shift + at(rows))))


def _hypothesis(state: StageState, analysis: ErrorAnalysis, fault: RopeFault, shift: int) -> Hypothesis:
    """The summary also lists the later layers whose keys the same fault brings closer."""
    pair, replay = analysis.pair, partial(_replayed, fault, shift)
    tainted = state.downstream(pair, fault.params.get("position", 0))
    peers = (each for name in tainted if pair.role and (each := state.pairs[name]).role == pair.role and each.numeric)
    later = [each for each in peers if each.shape[3] == pair.shape[3] and not each.equal][:256]
    closer = [each for each in later if replay(each).sample_error() < th.CLOSER * each.sample_error()]
    layers = [each.layer for each in (pair, *closer) if each.layer is not None]
    summary = f"In {ranges('layer', layers) if layers else pair.name} the native {fault.summary}."
    cause = pair.cause(fault.kind, "fit", summary, _ADVICE[fault.kind], **fault.params)
    # Besides its parameters, the rotary dims and their pairing were searched. A free table has a number for each pair.
    numbers = 1 + fault.fitted_numbers + (pair.shape[3] // 2 if fault.complexity >= FREE else 0)
    return Hypothesis(
        replace(cause, details={"layers": layers}), analysis, replay, tainted=tainted, fitted_numbers=numbers
    )
