"""From two compared dumps to their causes: search each stage, then add what tokens, offsets and hashes show."""

import itertools

import numpy as np

from cacheoracle.causes import kinds
from cacheoracle.causes.detectors import hash_only, rows, unknown
from cacheoracle.causes.detectors.rounding_noise import NoisyTensor, noise_cause
from cacheoracle.causes.findings import Cause, DiffInputs, Explanation
from cacheoracle.causes.gaps import better_inputs, unchecked_steps
from cacheoracle.causes.jumps import with_jump
from cacheoracle.causes.measured_noise import MeasuredNoise
from cacheoracle.causes.noise import NoiseModel
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.precision import with_steps
from cacheoracle.causes.quantized import joined
from cacheoracle.causes.search import search_stage
from cacheoracle.causes.stage import Budget, StageState
from cacheoracle.text import counted, percent

SAMPLED_ELEMENTS = 1 << 25  # shared among the tensors that differ


def explain(inputs: DiffInputs) -> Explanation:
    explanation, unequal = Explanation(), [found for found in inputs.comparisons if not found.equal]
    with np.errstate(all="ignore"):  # damaged dumps hold any numbers, and what is not finite is counted apart
        causes, noise, downstream = _search_stages(
            inputs, Budget(SAMPLED_ELEMENTS // max(len(unequal), 1)), explanation
        )
    causes = [with_jump(inputs, cause) for cause in causes]
    causes, notes = hash_only.with_hashed(inputs.comparisons, causes)
    if inputs.tokens:
        causes.insert(0, rows.other_tokens(inputs.tokens))
    if inputs.state and not any(cause.id in (*kinds.OTHER_ROWS, kinds.RING_ORDER) for cause in causes):
        causes.append(rows.metadata(inputs.state, not unequal))
    if downstream and causes:
        verb = "differs" if downstream == 1 else "differ"
        notes.append(f"{counted(downstream, 'later tensor')} {verb} as a result.")
    if not causes:
        uneven = [found for found in unequal if found.pair.lengths]  # no rounding adds or drops a row
        causes += filter(
            None, [unknown.leftover(uneven) or noise_cause(noise, unchecked_steps(inputs)) or unknown.leftover(unequal)]
        )
    elif worst := max((each.error for each in noise), default=0):
        count = counted(len(noise), "tensor")
        notes.append(f"There is also harmless rounding noise, of at most {percent(worst)}, in {count}.")
    notes += better_inputs(inputs, causes, explanation.limits)
    first_of: dict[str, Cause] = {}
    for cause in causes:
        first_of.setdefault(cause.id, cause)
    return Explanation(list(first_of.values()), explanation.floors, notes, explanation.limits)


def _search_stages(inputs: DiffInputs, budget: Budget, out: Explanation) -> tuple[list[Cause], list[NoisyTensor], int]:
    """Return the causes, the tensors with only noise, and the number downstream. Each tensor's limit goes to `out`."""
    depth = 1 + max((tensor.layer for tensor in inputs.oracle.tensors if tensor.layer is not None), default=-1)
    measured = MeasuredNoise(inputs.floor, inputs.oracle, depth) if inputs.floor else None
    causes: list[Cause] = []
    noise: list[NoisyTensor] = []
    tainted: dict[str, int] = {}  # a later stage holds the rows of an earlier one, and their damage
    downstream = 0
    for stage, group in itertools.groupby(inputs.comparisons, lambda found: found.pair.stage):
        comparisons = [found for found in group if found.pair.has_bytes]
        if all(found.equal for found in comparisons):
            continue
        whole = joined([TensorPair.of(found) for found in comparisons])
        stepped = with_steps(whole, probes=inputs.oracle.in_execution_order)
        pairs = {pair.name: pair for pair in stepped}
        if inputs.tokens:
            tainted = dict.fromkeys(pairs, inputs.tokens.position) | tainted
        caches: dict[str, list[str]] = {}
        for pair in pairs.values():
            if pair.role:
                caches.setdefault(pair.cache, []).append(pair.name)
            elif tainted:  # what has no row for each position depends on all of them
                tainted[pair.name] = 0
        model = NoiseModel.of(pairs.values(), depth)
        result = search_stage(StageState(inputs, budget, measured, model, pairs, caches, tainted, bool(tainted)))
        causes += result.state.causes
        noise += result.noise
        downstream += len(result.downstream - {cause.tensor for cause in result.state.causes})
        tainted = {**result.state.origins, **result.state.tainted_from}
        for name, limit in result.limits.items():
            for stored in [part.pair.name for part in pairs[name].parts] or [name]:
                out.floors[stage, stored], out.limits[stage, stored] = limit.floor, limit.limit
    return causes, noise, downstream
