"""Proving a routing tie by its margin, where both sides hold the router's scores."""

import re
from dataclasses import replace

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit, finite, read_numbers
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.rotary import positive
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.tensors.dtypes import Array
from cacheoracle.text import counted

_SCORES = re.compile(r"(.*(?:router|routing|gate))[._](?:scores|logits|probs)")
_CHOICE = re.compile(r"(.*(?:router|routing|gate))[._](?:experts|choice|indices)")
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts", "experts_per_token"
_NUMBERED = re.compile(r"^[0-9]+[._]")


def chosen_otherwise(scene: Scene, subject: Exhibit) -> Finding | None:
    """For a router's choice of experts that differs."""
    match = _CHOICE.fullmatch(_NUMBERED.sub("", subject.name))
    if match is None or subject.b.dtype.is_float or not subject.size:
        return None
    scores = next((each for each in scene.exhibits.values() if _router(each) == match[1]), None)
    if scores is not None and (scores.shape[:3] != subject.shape[:3] or scores.name not in scene.clean):
        scores = None
    return _judged(scene, subject, scores, subject, subject.shape[3])


def tie(scene: Scene, reading: Reading) -> Finding | None:
    """For isolated damage after clean scores, where the choice itself was not recorded."""
    count = next(filter(None, (positive(scene.config.get(key)) for key in _TOP_K)), None)
    scores = next((each for name in reversed(scene.clean) if _router(each := scene.exhibits[name])), None)
    subject, profile = reading.exhibit, reading.profile
    if scores is None or count is None or not count < scores.shape[3] or not subject.positional:
        return None
    finding = _judged(scene, subject, scores, None, int(count))
    damaged = subject.first + profile.rows[reading.bad_rows]
    if finding and finding.cause and finding.cause.params.get("position") in damaged[:1].tolist():
        return replace(finding, settled=[each.name for each in scene.layer_of(subject)])
    return None


def _router(exhibit: Exhibit) -> str | None:
    match = _SCORES.fullmatch(_NUMBERED.sub("", exhibit.name))
    return match[1] if match and exhibit.numeric else None


def _judged(
    scene: Scene, subject: Exhibit, scores: Exhibit | None, choice: Exhibit | None, count: int
) -> Finding | None:
    rows, margins, allowed = _disagreements(scene, scores, choice, count)
    if not rows:
        return None
    position = (scores or subject).first + rows[0]
    tokens = counted(len(rows), "token")
    advice = "This is no defect of the formula: break ties in the same way, or compare on an input without one."
    cause = Cause("routing-event", "pattern", {"position": position}, advice=advice, **subject.place())
    if scores is None and len(rows) <= max(subject.rows // 5, 1):
        summary = f"The router chose other experts for {tokens}, first at position {position}."
        cause = replace(cause, summary=summary, advice="Record the router's scores on both sides to see if they tie.")
    elif scores is not None and all(margin <= most for margin, most in zip(margins, allowed, strict=True)):
        summary = (
            f"The router chose other experts for {tokens}, first at position {position}, where their scores are "
            f"{margins[0]:.2g} apart and noise reaches {allowed[0]:.2g}."
        )
        details = {"events": len(rows), "margin": margins[0], "noise": allowed[0], "scores": scores.name}
        cause = replace(cause, proof="fit", summary=summary, details=details)
    else:
        apart = f", though their scores are up to {max(margins):.2g} apart" if scores else ""
        summary = f"The router chose other experts for {tokens}{apart}: that is no tie."
        advice = "Check the top-k selection: its k, its order, and any bias or group mask that it applies."
        cause = replace(cause, id="unknown", summary=summary, advice=advice)
    spoiled = scene.downstream(subject, position)
    return Finding(cause, spoiled=spoiled, settled=[subject.name])


def _disagreements(
    scene: Scene, scores: Exhibit | None, choice: Exhibit | None, count: int
) -> tuple[list[int], list[float], list[float]]:
    """The rows with other experts; how far apart the scores of those experts are; how far noise could move them."""
    rows: list[int] = []
    margins: list[float] = []
    allowed: list[float] = []
    lead = scores or choice
    if lead is None:
        return rows, margins, allowed
    epsilon = scene.floor.epsilon
    for span in lead.blocks([(0, scene.sound_rows(lead))]):
        ranked = finite(*scores.numbers(span)) if scores else ()
        if choice:
            ours, theirs = (np.sort(read_numbers(side, span), -1) for side in (choice.a, choice.b))
        else:
            ours, theirs = (np.sort(np.argsort(-side, -1, kind="stable")[..., :count], -1) for side in ranked)
        for row, head in np.argwhere((ours != theirs).any(-1).T)[: 4096 - len(rows)].tolist():
            rows.append(span[0] + row)
            if ranked:
                a, b = (side[head, row] for side in ranked)
                margins.append(_margin(b, ours[head, row], theirs[head, row]))
                allowed.append(
                    2 * float(np.abs(a - b).max()) + epsilon * float(np.abs(b[_at(theirs[head, row], b)]).max())
                )
    return rows, margins, allowed


def _at(experts: Array, scores: Array) -> Array:
    return np.asarray(experts.clip(0, scores.size - 1), np.int64)


def _margin(scores: Array, ours: Array, theirs: Array) -> float:
    """The spread of the oracle's scores over the experts on which the sides disagree."""
    disputed = np.array(sorted(set(ours.tolist()) ^ set(theirs.tolist())))
    if disputed.size < 2 or disputed.min() < 0 or disputed.max() >= scores.size:
        return float("inf")
    return float(np.ptp(scores[_at(disputed, scores)]))
