"""Faults of the rotary embedding: propose them on a sample, and confirm the best on the whole tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from cacheoracle.causes import rope_faults, rope_positions
from cacheoracle.causes.damage import Reading, onset_of
from cacheoracle.causes.exhibit import Exhibit, distance, finite, rows_in, sampled_spans
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.phases import Phases, Sample
from cacheoracle.causes.rope_faults import Hypothesis
from cacheoracle.causes.rotary import Frame, Rope, configured_span, ropes_of, rotary_spans
from cacheoracle.causes.scene import Finding, Scene, glimpse
from cacheoracle.causes.views import Recomputed
from cacheoracle.text import percent, ranges

_SAMPLE_ROWS, _SAMPLE_HEADS, _SAMPLE_ELEMENTS = 400, 4, 1 << 21
_MOST_FRAMES = 4
_MOST_LAYERS = 256
_ADVICE = {
    "rope-pairing": "Check the pairing (traditional or interleaved, against half-split), the rotary fraction, "
    "and whether the Q and K weights were permuted for the other convention.",
    "rope-frequency": "Check that rope_theta and rope_scaling reach the kernel, for each kind of layer.",
    "rope-offset": "Check the offset given to RoPE after a restore, a trim or a prefill chunk: "
    "it must count the tokens in the cache.",
    "rope-missing": "The engine caches keys before RoPE, skips it, or gives every token position 0.",
    "rope-position-precision": "Compute positions, frequencies and angles in float32, and round only the result.",
}


def rotation(scene: Scene, reading: Reading) -> Finding | None:
    subject = reading.exhibit
    if not _may_be_rotated(scene, subject) or reading.profile.energy == 0:
        return None
    nearly: tuple[Hypothesis, Reading] | None = None
    # Without offsets, a cache with fewer rows than tokens may hold the last of them.
    dropped = len(scene.evidence.oracle.tokens or ()) - scene.exhibits[subject.name].rows
    for first in dict.fromkeys([subject.first, max(subject.first, dropped)]):
        sample, onset = _sample(reading, first)
        for tier in _tiers(scene, reading, sample, onset):
            hypothesis = _simplest(tier, sample, reading)
            if hypothesis is None:
                continue
            after = scene.reread(reading, _replayed(subject, hypothesis, first))
            if after.damage is None and after.error < 0.7 * reading.error:
                return _finding(scene, hypothesis, after, first, "pattern" if reading.allowance.inherited else "fit")
            if after.error < (nearly[1].error if nearly else reading.error / 8):
                nearly = hypothesis, after
    if nearly is None or reading.damage is None or reading.allowance.inherited:
        return None
    isolated = np.count_nonzero(nearly[1].profile.by_row > reading.allowance.limit) <= reading.profile.rows.size // 16
    return _finding(scene, *nearly, subject.first, "fit" if isolated else "pattern")


def _may_be_rotated(scene: Scene, subject: Exhibit) -> bool:
    """Latent attention keeps its rotary part in the values. Without a config, they are the narrower of the two."""
    if subject.role == "values":
        return "kv_lora_rank" in scene.config or any(
            each.shape[3] > subject.shape[3] for each in scene.layer_of(subject)
        )
    return subject.role == "keys" or (subject.positional and "rope" in subject.name.lower())


def _sample(reading: Reading, first: int) -> tuple[Sample, int]:
    subject, profile = reading.exhibit, reading.profile
    onset = int(profile.rows[onset_of(profile.by_row, max(reading.threshold, float(profile.by_row.max()) / 20))])
    spans = sampled_spans(subject.rows, min(_SAMPLE_ROWS, max(_SAMPLE_ELEMENTS // subject.width, 8)), [onset])
    a, b = finite(*(side[:_SAMPLE_HEADS] for side in subject.numbers(*spans)))
    return Sample(a, b, first + rows_in(spans)), first + onset


def _tiers(scene: Scene, reading: Reading, sample: Sample, onset: int) -> Iterator[Iterable[Hypothesis]]:
    """Hypotheses in groups, the cheap and the well-founded first. A config may be wrong, so the data is asked too."""
    dims, config, layer = sample.a.shape[2], scene.config, reading.exhibit.layer
    spans, ropes = rotary_spans(dims, config, layer), ropes_of(config, layer)
    frames = _frames(sample, spans, reading.allowance.limit)
    stated = configured_span(dims, config, layer) or ((0, dims) if ropes and (0, dims) in spans else None)
    for known in [ropes, []][not ropes :]:
        fitting = [each for each in frames if not known or (each.frame.start, each.frame.stop) == stated] or frames
        fitting = fitting[:_MOST_FRAMES]
        yield (each for phases in fitting for each in rope_faults.frequencies(phases, known))
        if reading.error > 2 * reading.allowance.floor:
            yield (each for phases in fitting for each in rope_positions.offsets(phases, known, onset))
            yield (each for phases in fitting[:2] for each in rope_positions.precision(phases, known))
        if reading.damage and (not frames or frames[0].frame.neighbours):
            yield from _pairing_tiers(reading, sample, [stated] if known and stated else spans, spans, known)
        if known:
            yield (each for phases in fitting for each in rope_faults.free_frequencies(phases, known))
        if reading.damage is None:
            return
    yield (each for phases in frames[:_MOST_FRAMES] for each in rope_faults.free_frequencies(phases, []))
    if not ropes:
        yield (each for phases in frames[:_MOST_FRAMES] for each in rope_positions.steady_turn(phases, onset))


def _frames(sample: Sample, spans: list[tuple[int, int]], limit: float) -> list[Phases]:
    """The pairings under which the native's pairs are the oracle's, turned alike in every head."""
    few = sample.thinned(24)
    frames = [Frame(neighbours, *span) for span in spans for neighbours in (False, True)]
    misfit = {frame: Phases(few, frame).unexplained for frame in frames}
    most = min(limit**2 * float(np.square(few.b).sum()), 1.5 * min(misfit.values(), default=0) + 1e-300)
    return [Phases(sample, frame) for frame in frames if misfit[frame] <= most]


def _pairing_tiers(
    reading: Reading, sample: Sample, theirs: list[tuple[int, int]], ours: list[tuple[int, int]], ropes: list[Rope]
) -> Iterator[Iterable[Hypothesis]]:
    """Any rotation keeps the length of the rotary dims together, and leaves the others alone."""
    lengths = [np.sqrt(np.square(side).sum(2)) for side in (sample.a, sample.b)]
    if distance(*lengths) > reading.allowance.limit and all(rope.gain == 1 for rope in ropes):
        return
    errors = np.square(sample.a - sample.b).sum((0, 1))
    outside = {span: errors.sum() - errors[slice(*span)].sum() for span in ours}
    enough = [span for span in ours if outside[span] <= reading.allowance.limit**2 * np.square(sample.b).sum()]
    swapped = [span for span in theirs if span in enough][: _MOST_FRAMES + 2]
    pairs = [(Frame(own, *span), Frame(not own, *span)) for span in swapped for own in (True, False)]
    yield (each for frames in pairs for each in rope_faults.pairings(sample, *frames, ropes, free=False))
    widths = [(own, other) for own in ours[:5] for other in theirs[:5] if own != other and {own, other} & set(enough)]
    resized = [(Frame(kind, *own), Frame(kind, *other)) for own, other in widths for kind in (False, True)]
    yield (each for frames in resized for each in rope_faults.pairings(sample, *frames, ropes, free=False))
    if not ropes and sample.positions.size >= 8:
        yield (each for frames in pairs for each in rope_faults.pairings(sample, *frames, ropes, free=True))


def _simplest(tier: Iterable[Hypothesis], sample: Sample, reading: Reading) -> Hypothesis | None:
    few = sample.thinned(131)
    scored = [(distance(few.a, each.replay(few.b, few.positions)), each) for each in tier]
    best = min((error for error, _ in scored), default=math.inf)
    if not best < 0.7 * distance(few.a, few.b):
        return None
    near = max(1.05 * best, best + reading.allowance.floor / 20)
    return min(((each.complexity, error, each) for error, each in scored if error <= near), key=lambda e: e[:2])[2]


def _replayed(exhibit: Exhibit, hypothesis: Hypothesis, first: int) -> Exhibit:
    return exhibit.replayed(b=Recomputed(exhibit.b, lambda keys, rows: hypothesis.replay(keys, first + rows)))


def _finding(scene: Scene, hypothesis: Hypothesis, after: Reading, first: int, proof: Proof) -> Finding:
    subject = scene.exhibits[after.exhibit.name]
    position = hypothesis.params.get("position", 0)
    spoiled = scene.downstream(subject, position)
    kin = (each for name in spoiled if (each := scene.exhibits[name]).role == subject.role and each.numeric)
    later = [each for each in kin if each.shape[3] == subject.shape[3] and subject.role][:_MOST_LAYERS]
    layers = [subject.layer]
    for each in later:
        spans, replayed = glimpse(each), _replayed(each, hypothesis, first - subject.first + each.first)
        if not each.equal and distance(*replayed.numbers(*spans)) < 0.98 * distance(*each.numbers(*spans)):
            layers.append(each.layer)
    numbers = [layer for layer in layers if layer is not None]
    where = ranges("layer", numbers) if numbers else subject.name
    left = "" if proof == "fit" else f", though its replay leaves an error of {percent(after.error)}"
    cause = Cause(
        hypothesis.id,
        proof,
        hypothesis.params,
        summary=f"In {where} the native {hypothesis.summary}{left}.",
        advice=_ADVICE[hypothesis.id],
        residual=after.error,
        details={"layers": numbers},
        **subject.place(),
    )
    if proof == "fit" and after.damage:
        return Finding(cause, [replace(_replayed(subject, hypothesis, first), uncut=None)], spoiled)
    return Finding(cause, spoiled=spoiled, settled=[subject.name])
