"""Faults of the computation before a tensor. A dump cannot replay them, but their damage may have a telling shape."""

from dataclasses import replace

import numpy as np

from cacheoracle.causes.damage import Reading, onset_of
from cacheoracle.causes.events import events_in
from cacheoracle.causes.exhibit import middle
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import counted, percent, ranges

_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"


def by_position(scene: Scene, reading: Reading) -> Finding | None:
    subject = reading.exhibit
    if not subject.positional or subject.layer is None or reading.damage == "dim" or reading.punctual:
        return None
    reading = scene.with_onset(reading, reading.threshold)
    layer, worse = scene.alike(reading)
    errors = np.sqrt(np.mean([each.new_errors**2 for each in layer], 0))
    positions, threshold = subject.first + reading.profile.rows, reading.threshold
    if not (errors > threshold).any():
        threshold = float(errors.max()) / 2
    onset = onset_of(errors, threshold)
    # Damage that came through the residual stream is in the keys and in the values.
    shared = all(each.profile.by_row[errors.argmax()] > errors.max() / 8 for each in layer)
    cause = None
    if shared and (subject.layer > 0 or subject.role is None):
        cause = _causal_leak(reading, errors, threshold) or _routing(scene, reading, errors, threshold, onset)
    cause = cause or _boundary(reading, errors, threshold, onset, shared)
    if cause is None:
        return None
    position = min(cause.params.get("position", 0), int(positions[onset]))
    spoiled = scene.downstream(subject, position) | dict.fromkeys(worse, position)
    return Finding(replace(cause, **subject.place()), spoiled=spoiled, settled=[each.exhibit.name for each in layer])


def _causal_leak(reading: Reading, errors: Array, threshold: float) -> Cause | None:
    """The last token has no future to see, so it alone is right, and the first token has the most."""
    wrong = np.flatnonzero(errors > threshold)
    if reading.exhibit.first or errors.size < 3 or errors[0] <= threshold or wrong.size < max(0.3 * (wrong[-1] + 1), 2):
        return None
    if errors[-1] > threshold or errors[-1] > middle(errors[wrong]) / 2.5 or wrong.size < min(errors.size // 4, 8):
        return None
    return Cause(
        "causal-leak",
        "pattern",
        summary=f"In {reading.exhibit.name} the first position is off by {percent(errors[0])} and the last is clean, "
        "as when tokens see those after them.",
        advice="Check the causal mask of the prefill in the layer before: that it is applied, and its diagonal.",
    )


def _routing(scene: Scene, reading: Reading, errors: Array, threshold: float, onset: int) -> Cause | None:
    subject = reading.exhibit
    wrong = np.flatnonzero(errors > max(threshold, errors.max() / 4))
    if errors.size < 4 or wrong.size > max(0.15 * errors.size, 1):
        return None
    after = np.delete(errors, wrong)[wrong[0] :]
    if (np.diff(wrong) == 1).sum() >= 2 or (wrong.size > 1 and wrong[0] >= errors.size - wrong.size):
        return None
    if wrong[0] == errors.size - 1 and not any(scene.config.get(key) for key in _EXPERTS):
        return None
    before = max(middle(errors[:onset]) if onset else reading.allowance.floor, reading.allowance.floor / 2)
    if middle(after) > max(2 * before, errors.max() / 50) or np.mean(after > threshold) > 0.3:
        return None
    positions = (subject.first + reading.profile.rows[wrong]).tolist()
    return Cause(
        "routing-event",
        "pattern",
        {"position": positions[0]},
        summary=f"In {subject.name} the damage is at {ranges('position', positions)} alone, "
        f"up to {percent(errors.max())}, as when a token takes another route through the layer before.",
        advice="Compare the router's scores for that token with `cacheoracle trace`: a near tie is no defect.",
        details={"events": int(wrong.size), "error_without_events": _without(reading, wrong)},
    )


def _without(reading: Reading, rows: Array) -> float:
    profile = reading.profile
    return float(np.sqrt(np.delete(profile.row_error, rows).sum() / max(profile.energy, 1e-300)))


def _boundary(reading: Reading, errors: Array, threshold: float, onset: int, shared: bool) -> Cause | None:
    if onset < 2 or np.count_nonzero(errors[onset:] > threshold / 2) < min(errors.size - onset, 2):
        return None
    before, after = middle(errors[:onset]), middle(errors[onset : onset + 4])
    # An error that grows from nothing crosses the noise somewhere too, but that is no boundary.
    sharp = 2 if shared and onset > 3 else 4
    if max(after, errors[onset]) < sharp * before or (not shared and errors[onset] < threshold):
        return None
    position = reading.exhibit.first + int(reading.profile.rows[onset])
    return Cause(
        "boundary",
        "pattern",
        {"position": position},
        summary=f"In {reading.exhibit.name} the positions before {position} are clean, and those from it on are off by "
        f"about {percent(float(np.sqrt(np.mean(errors[onset:] ** 2))))}.",
        advice=f"Look for what ends at {position}: a prefill chunk, a sliding window, a page or a restored prefix.",
    )


def isolated_events(scene: Scene, reading: Reading) -> Finding | None:
    """In probes: a value sent to another place, a row sent another way, or a gate that noise has tipped."""
    subject = reading.exhibit
    if subject.role or not scene.budget.spend("comparisons", min(subject.size, 1 << 26)):
        return None
    events = events_in(subject)
    if events is None or events.relative_error > max(reading.allowance.limit, reading.error / 10):
        return None
    # A tie needs noise to tip it, unless it is exact: then only the gradients show who won.
    tipped = not reading.allowance.exact_so_far or events.relative_error > 0 or "grad" in subject.name
    lone = events.count - events.pairs - events.rows
    if not (events.pairs or events.rows or (tipped and (lone > 1 or _gated(reading)))) or subject.name == "logits":
        return None
    first = events.listed[0]
    shape = "a +v/-v pair" if first.paired else "a whole row" if first.whole_row else "one element"
    cause = Cause(
        "routing-event",
        "pattern",
        {} if first.position is None else {"position": first.position},
        summary=f"{subject.name} has {counted(events.count, 'isolated difference')}, the first {shape} of "
        f"{abs(first.error):.3g} at {list(first.index)}; no other exceeds {events.max_error:.2g}.",
        advice="A tie in pooling or routing was broken the other way: compare the inputs of that choice at this place.",
        residual=events.relative_error,
        details={"events": events.count, "index": list(first.index), "error_without_events": events.relative_error},
        **subject.place(),
    )
    position = min((each.position or 0 for each in events.listed), default=0)
    return Finding(cause, spoiled=scene.downstream(subject, position), settled=[subject.name])


def _gated(reading: Reading) -> bool:
    """The largest difference is between zero and a value."""
    profile = reading.profile
    at = int(profile.peak_error.argmax())
    return bool(profile.peak_oracle[at] in (0, profile.peak_error[at]))
