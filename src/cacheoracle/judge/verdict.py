"""Judges two dumps."""

from dataclasses import replace

import numpy as np

from cacheoracle.align.options import ReadOptions
from cacheoracle.align.pair import Pair
from cacheoracle.align.pairing import Alignment, align
from cacheoracle.causes import kinds
from cacheoracle.causes.findings import DiffInputs, Explanation
from cacheoracle.compare.comparison import Comparison
from cacheoracle.compare.context import compare_provenance, compare_state, compare_tokens
from cacheoracle.compare.stream import compare, compare_all
from cacheoracle.judge.health import Concern, concerns_of, health_notes, merged
from cacheoracle.judge.result import Criteria, Outcome, Result, combine_verdicts
from cacheoracle.judge.weak_pass import refuse_weak_pass
from cacheoracle.progress import progress
from cacheoracle.tensors.config import ModelConfig
from cacheoracle.tensors.dtypes import DType
from cacheoracle.tensors.dump import Dump, Tensor
from cacheoracle.tensors.sources import boxes


def judge(native: Dump, oracle: Dump, criteria: Criteria | None = None, options: ReadOptions | None = None) -> Result:
    """Align the two dumps, compare them, look for causes, and give the verdict."""
    criteria, options = criteria or Criteria(), options or ReadOptions()
    result = _compare(align(native, oracle, options, criteria.shared_only), criteria, options)
    if options.dtype and not criteria.shared_only:  # to `check`, the dtype says how the engine computes
        result = replace(result, notes=[*_dtype_notes(result, options.dtype), *result.notes])
    if result.verdict != "identical" and (criteria.explain or criteria.accept_noise):
        result = replace(result, explanation=_find_causes(result))
    if criteria.accept_noise and result.verdict == "different" and _only_noise(result):
        refuse_weak_pass(result)
        result = replace(result, verdict="within-tolerance")
    return _with_measurements(result) if result.verdict == "within-tolerance" else result


def _dtype_notes(result: Result, declared: DType) -> list[str]:
    """Say if the native's values contradict the declared dtype. The noise is always taken from the values."""
    from cacheoracle.causes.precision import precision_of
    from cacheoracle.causes.reading import first_elements

    natives = (outcome.comparison.pair.native for outcome in result.outcomes)
    floats = [each for each in natives if each.dtype.is_float and each.source and each.size and not each.quantization]
    # A cache speaks for the engine best, and the embedding worst: it has the dtype of the weights.
    tensor = min(floats, key=lambda each: (not each.key.is_kv, each.name == "layers.0.input"), default=None)
    if tensor is None or not declared.is_float or declared.size == 1:
        return []
    shown = precision_of(first_elements(tensor.data, 4096), tensor.dtype)
    note = (
        f"--dtype says {declared}, but the values of {tensor.origin or tensor.label} have the precision of {shown}. "
        "They were judged as they are."
    )
    return [] if shown == declared else [note]


def _with_measurements(result: Result) -> Result:
    """What a snapshot changed is no pass, and a tolerated error in the engine must not make it one."""
    outcomes = [
        Outcome(each.stored, "measurement", each.stored)
        if _snapshot_made_a_difference(each.stored.pair, each.comparison.pair)
        else each
        for each in result.outcomes
    ]
    measured = any(outcome.verdict == "measurement" for outcome in outcomes)
    return replace(result, verdict="measurement", outcomes=outcomes) if measured else result


def _compare(aligned: Alignment, criteria: Criteria, options: ReadOptions) -> Result:
    """Return the result as far as the bits decide it, with no causes yet."""
    native, oracle = aligned.native, aligned.oracle
    tokens = compare_tokens(native, oracle)
    if tokens and options.positions and (options.positions[1] or max(tokens.lengths)) <= tokens.position:
        tokens = None  # the prompts first differ after the declared rows, and no row depends on a later token
    with progress("Comparing", sum(pair.oracle.size for pair in aligned.pairs)) as advance:
        outcomes = [_outcome(stored, criteria) for stored in compare_all(aligned.pairs, criteria.tolerance, advance)]
    result = Result(
        verdict=combine_verdicts(outcome.verdict for outcome in outcomes),
        native=native,
        oracle=oracle,
        criteria=criteria,
        outcomes=outcomes,
        missing=aligned.missing,
        tokens=tokens,
        state=compare_state(native, oracle, aligned.stages),
        provenance=compare_provenance(native, oracle),
        explanation=Explanation(),
        concerns=(concerns := _concerns(outcomes, oracle.model_config)),
        notes=[*aligned.notes, *health_notes(concerns)],
    )
    return replace(result, verdict="different") if _context_differs(result) else result


def _context_differs(result: Result) -> bool:
    return bool(result.tokens or result.state.differences or (result.criteria.complete and result.missing))


def _find_causes(result: Result) -> Explanation:
    from cacheoracle.causes.explain import explain  # imported late: a pass has no use for it

    # What a snapshot did is no cause of a real difference, so those pairs count as equal beside one.
    comparisons = [
        replace(outcome.comparison, pair=outcome.comparison.pair.before_snapshot(), differing=0, elements=[])
        if outcome.verdict == "measurement" and result.verdict != "measurement"
        else outcome.comparison
        for outcome in result.outcomes
    ]
    native, oracle, floor = result.native, result.oracle, result.criteria.floor
    with progress("Looking for the cause"):
        return explain(DiffInputs(native, oracle, comparisons, result.tokens, result.state.differences, floor))


def _outcome(stored: Comparison, criteria: Criteria) -> Outcome:
    pair, decisive = stored.pair, stored
    original = pair if criteria.native_deep.intersection(pair.oracle.groups) else pair.before_snapshot()
    if original is not pair:
        decisive = compare(original, criteria.tolerance)  # also checks each witness against its hash
    if decisive.equal and stored.equal:
        return Outcome(stored, "identical", stored)
    if decisive.equal:
        return Outcome(stored, "measurement", stored)
    tolerated = criteria.tolerance is not None and decisive.within_tolerance
    if tolerated and _snapshot_made_a_difference(pair, original):
        return Outcome(stored, "measurement", stored)  # as it would be without the tolerated error
    return Outcome(decisive, "within-tolerance" if tolerated else "different", stored)


def _snapshot_made_a_difference(stored: Pair, original: Pair) -> bool:
    """Return whether some element was equal before a snapshot, and is not as stored."""
    if original is stored or not stored.has_bytes:
        return False
    return any((np.not_equal(*stored.bits(box)) & np.equal(*original.bits(box))).any() for box in boxes(stored.shape))


def _only_noise(result: Result) -> bool:
    """Whatever the causes say, noise explains no missing rows, no unseen bytes, no NaN and no other integer."""
    if _context_differs(result) or [cause.id for cause in result.causes] != [kinds.ROUNDING_NOISE]:
        return False
    unequal = [outcome.comparison for outcome in result.outcomes if outcome.verdict == "different"]
    return not any(
        found.differing is None
        or found.pair.lengths
        or found.non_finite
        or not (found.pair.dtype.is_float or found.pair.name.endswith(".codes"))
        for found in unequal
    )


def _concerns(outcomes: list[Outcome], config: ModelConfig) -> list[Concern]:
    found = [outcome.stored for outcome in outcomes]
    native = ((_in_stage(each.pair.native, each.pair.stage), each.raw_a, each.health_a) for each in found)
    oracle = ((_in_stage(each.pair.oracle, each.pair.stage), each.raw_b, each.health_b) for each in found)
    return merged(concerns_of(native, "native", config), concerns_of(oracle, "oracle", config))


def _in_stage(tensor: Tensor, stage: str | None) -> Tensor:
    return tensor if tensor.stage == stage else replace(tensor, stage=stage)
