"""From the evidence to its causes."""

import itertools
from dataclasses import replace

import numpy as np

from cacheoracle.causes import history
from cacheoracle.causes.exhibit import Exhibit, exhibit_of
from cacheoracle.causes.findings import HARMLESS, Cause, Evidence, Explanation
from cacheoracle.causes.hashed import from_hashes
from cacheoracle.causes.inquiry import Inquiry
from cacheoracle.causes.measured import MeasuredFloor
from cacheoracle.causes.noise import Noise
from cacheoracle.causes.quantized import joined
from cacheoracle.causes.scene import SURVEYED_ELEMENTS, Budget, Scene
from cacheoracle.compare.comparison import Comparison
from cacheoracle.text import counted, percent

_MOVES_OFFSETS = {*history.OTHER_ROWS, "ring-order"}


def explain(evidence: Evidence) -> Explanation:
    with np.errstate(all="ignore"):  # damaged dumps hold any numbers, and what is not finite is counted apart
        return _explain(evidence)


def _explain(evidence: Evidence) -> Explanation:
    explanation, noise = Explanation(), Noise()
    unequal = [found for found in evidence.comparisons if not found.equal]
    layers = _layer_count(evidence)
    budget = Budget(SURVEYED_ELEMENTS // max(len(unequal), 1))
    measured = MeasuredFloor(evidence.floor, evidence.oracle, layers) if evidence.floor else None
    causes: list[Cause] = []
    horizons: dict[str, int] = {}  # a later stage holds the rows of an earlier one, and their damage
    downstream = 0
    for stage, group in itertools.groupby(evidence.comparisons, lambda found: found.pair.stage):
        comparisons = [found for found in group if found.pair.has_bytes]
        if all(found.equal for found in comparisons):
            continue
        scene = Scene(evidence, _exhibits(evidence, stage, comparisons), layers, budget, measured)
        if evidence.tokens:
            horizons = dict.fromkeys(scene.exhibits, evidence.tokens.position) | horizons
        if horizons:  # what has no row for each position depends on all of them
            horizons |= {name: 0 for name, each in scene.exhibits.items() if not each.role}
        scene.horizons, scene.other_history = horizons, bool(horizons)
        inquiry = Inquiry(scene, noise, causes.append)
        inquiry.run()
        downstream += len(set(inquiry.downstream) - {cause.tensor for cause in causes if cause.stage == stage})
        horizons = inquiry.origins | horizons
        for name, allowance in inquiry.allowances.items():
            for stored in [part.pair.name for part in scene.exhibits[name].parts] or [name]:
                explanation.floors[stage, stored], explanation.limits[stage, stored] = allowance.floor, allowance.limit

    causes = _with_hashes(evidence, causes, explanation.notes)
    if evidence.tokens:
        causes.insert(0, history.other_tokens(evidence.tokens))
    if evidence.state and not _MOVES_OFFSETS & {cause.id for cause in causes}:
        causes.append(history.metadata(evidence.state, not unequal))
    if downstream and causes:
        verb = "differs" if downstream == 1 else "differ"
        explanation.notes.append(f"{counted(downstream, 'later tensor')} {verb} downstream of that.")
    if not causes:
        uneven = [found for found in unequal if found.pair.lengths]  # no rounding adds or drops a row
        causes += filter(None, [_leftover(uneven) or noise.cause() or _leftover(unequal)])
    elif noise.count and noise.worst[0]:
        count, error = counted(noise.count, "tensor"), percent(noise.worst[0])
        explanation.notes.append(f"Beside that there is rounding noise, of at most {error}, in {count}.")
    first_of: dict[str, Cause] = {}
    for cause in causes:
        first_of.setdefault(cause.id, cause)
    explanation.causes.extend(first_of.values())
    return explanation


def _layer_count(evidence: Evidence) -> int:
    return 1 + max((each.layer for each in evidence.oracle.tensors if each.layer is not None), default=-1)


def _exhibits(evidence: Evidence, stage: str | None, comparisons: list[Comparison]) -> list[Exhibit]:
    """Each with the position of its first row: a window, and the logits, hold the last rows of the sequence."""
    exhibits = joined([exhibit_of(found) for found in comparisons])
    state = evidence.oracle.state.get(None, {}) | evidence.oracle.state.get(stage, {})

    def held(each: Exhibit) -> int:
        return each.pair.oracle.shape[each.pair.position_axis or 0]

    longest = max((held(each) for each in exhibits if each.role), default=0)
    placed = []
    for each in exhibits:
        offset = state.get(f"{each.block}.offset", state.get("offset"))
        length = offset if isinstance(offset, int) and each.role else 0 if each.name.startswith("mtp.") else longest
        dropped = min(max(length - held(each), 0), 1 << 40) if each.positional else 0
        placed.append(replace(each, first=each.first + dropped) if dropped else each)
    return placed


def _with_hashes(evidence: Evidence, causes: list[Cause], notes: list[str]) -> list[Cause]:
    """What only hashes show goes by its place, unless it is `unknown` and the stored layers prove a cause."""
    hashed = from_hashes(evidence.comparisons) if any(not each.pair.has_bytes for each in evidence.comparisons) else []
    if not hashed:
        return causes
    order = {(each.pair.stage, each.pair.name): at for at, each in enumerate(evidence.comparisons)}

    def place(cause: Cause) -> int:
        return order.get((cause.stage, cause.tensor or ""), 0)

    if hashed[-1].id == "unknown":
        blind = hashed[-1]
        later = [cause for cause in causes if place(cause) > place(blind)]
        if len(later) < len(causes) or any(cause.proof != "pattern" for cause in later):
            notes.append(f"{blind.tensor} differs too, but one side holds only its hash. {blind.advice}")
            harmless = all(cause.id in HARMLESS for cause in causes)
            hashed = hashed if harmless else hashed[:-1]
        else:
            causes = []
    return sorted(causes + hashed, key=place)


def _leftover(unequal: list[Comparison]) -> Cause | None:
    """Differences that no tensor's values show, such as unequal lengths with no row in common."""
    if not unequal:
        return None
    pair = unequal[0].pair
    summary = f"{pair.name} differs, but not in a way that its values explain."
    advice = "Check the shapes and lengths that the engine writes."
    details: dict[str, object] = {"last_clean": None, "first_bad": pair.name, "between": []}
    return Cause(
        "unknown", "pattern", stage=pair.stage, tensor=pair.name, summary=summary, advice=advice, details=details
    )
