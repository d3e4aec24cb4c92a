"""The honest answer where no cause shows: the last clean tensor, the first bad one, and what lies between."""

import numpy as np

from cacheoracle.causes.damage import Reading
from cacheoracle.causes.exhibit import Exhibit
from cacheoracle.causes.findings import Cause
from cacheoracle.causes.floor import estimate
from cacheoracle.causes.scene import Finding, Scene
from cacheoracle.compare.comparison import Comparison
from cacheoracle.tensors.dtypes import BFLOAT16, FLOAT16
from cacheoracle.text import counted, percent, ranges

_MOST_NAMED = 6


def unknown(scene: Scene, reading: Reading) -> Finding:
    subject, profile = reading.exhibit, reading.profile
    layer, worse = scene.alike(reading)
    sound = [each.exhibit for each in layer if each.damage is None and each.error < reading.error / 3]
    punctual = reading.punctual
    what = _elements(reading) if punctual else _shape(reading)
    finding = unexplained(scene, subject, what, sound[0] if sound else None, punctual)
    position = subject.first + int(profile.rows[reading.peaks[0]]) if punctual else 0
    settled = [subject.name] if punctual else [each.exhibit.name for each in layer]
    spoiled = scene.downstream(subject, position) | dict.fromkeys(() if punctual else worse, 0)
    return Finding(finding.cause, spoiled=spoiled, settled=settled)


def unexplained(
    scene: Scene, subject: Exhibit, what: str, sibling: Exhibit | None = None, punctual: bool = False
) -> Finding:
    clean = sibling or scene.last_clean
    between = _between(scene, subject, clean, sibling is not None)
    start = f"the last clean tensor is {clean.name}" if clean else "no tensor before it was found clean"
    advice = f"Look at what lies {'between them' if clean else 'before it'}: {', '.join(between)}."
    if punctual:
        advice = "Single elements point to a stray write, a race or a damaged copy: see whether they repeat."
    details = {"last_clean": clean.name if clean else None, "first_bad": subject.name, "between": between}
    summary = f"{subject.name} {what}; {start}."
    cause = Cause("unknown", "pattern", summary=summary, advice=advice, details=details, **subject.place())
    return Finding(cause, spoiled=scene.downstream(subject), settled=[subject.name])


def only_hashed(found: Comparison, last_equal: Comparison | None) -> Cause:
    pair = found.pair
    clean = last_equal.pair.name if last_equal else None
    way = "its bytes" if pair.oracle.layer is None else f"--layer {pair.oracle.layer}"
    return Cause(
        "unknown",
        "pattern",
        stage=pair.stage,
        tensor=pair.name,
        summary=f"{pair.name} differs, but one side holds only its hash"
        + (f"; the last equal tensor is {clean}." if clean else "."),
        advice=f"Dump that side again with {way} to see why.",
        details={"last_clean": clean, "first_bad": pair.name, "between": []},
    )


def _elements(reading: Reading) -> str:
    profile, first = reading.profile, reading.peaks[0]
    index = reading.exhibit.index_of(int(profile.rows[first]), int(profile.peak_column[first]))
    count = counted(len(reading.peaks), "stray element")
    return f"has {count} that no rounding explains, the first off by {profile.peak_error[first]:.3g} at {index}"


def _shape(reading: Reading) -> str:
    subject, profile, allowance = reading.exhibit, reading.profile, reading.allowance
    text = f"is off by {percent(reading.error)} where noise would be about {percent(allowance.floor)}"
    heads, rows = profile.by_head, profile.by_row
    if reading.damage == "unseen":
        return "has errors far above the noise in rows that are too many to search"
    if profile.gain == -1:
        return "is all zero in the native"
    if abs(profile.gain) > 0.9 * profile.error:
        return f"is {1 + profile.gain:.4g} times the oracle's"
    if subject.role and heads.size > 1 and heads.min() < heads.max() / 4:
        return f"{text}, mostly in {ranges('head', np.flatnonzero(heads > heads.max() / 4).tolist())}"
    if reading.damage == "dim":
        return f"{text}, mostly in dim {int(profile.by_channel.argmax()) % subject.shape[3]}"
    if subject.positional and reading.damage == "rows":
        return f"{text}, mostly at {ranges('position', (subject.first + profile.rows[reading.bad_rows]).tolist())}"
    if subject.positional and subject.first == 0 and rows.size > 2 and rows[0] <= reading.threshold < rows[1]:
        return f"{text}, except at position 0, where attention scores do not matter"
    for dtype in (FLOAT16, BFLOAT16):
        if allowance.epsilon < dtype.epsilon and 0.3 < reading.error / estimate(dtype.epsilon, allowance.depth) < 2:
            return f"{text}, as if the engine computed in {dtype} (if so, give --floor a {dtype} run of the reference)"
    return text


def _between(scene: Scene, subject: Exhibit, clean: Exhibit | None, same_input: bool) -> list[str]:
    names = [each.name for each in scene.evidence.oracle.ordered() if each.stage == subject.pair.oracle.stage]
    end = names.index(subject.pair.name) if subject.pair.name in names else 0
    start = names.index(clean.pair.name) + 1 if clean and clean.pair.name in names else 0
    layer = subject.layer
    if subject.role is None or layer is None or scene.evidence.oracle.in_execution_order:
        skipped = names[start:end]
        if subject.name in ("logits", "hidden"):
            return ["the last layer's attention and MLP", "the final norm", "the output head"][
                : 2 + (subject.name == "logits")
            ]
        return [
            *skipped[:_MOST_NAMED],
            *["..."] * (len(skipped) > _MOST_NAMED),
            f"the operation that gives {subject.name}",
        ]
    own = [f"layer {layer}'s {subject.role[0].upper()} projection"]
    own += ["its key norm and RoPE"] * (subject.role == "keys") + ["the write to the cache"]
    if same_input:
        return own
    first = clean.layer if clean and clean.layer is not None and clean.layer <= layer else None
    earlier = ranges("layer", range(first or 0, layer))
    steps = [f"the attention of {earlier} (queries, score scale, mask, head grouping, output projection)", "the MLP"]
    return ["the embedding"] * (first is None) + steps * ((first or 0) < layer) + [f"layer {layer}'s input norm", *own]
