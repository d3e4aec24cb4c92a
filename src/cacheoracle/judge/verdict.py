"""The verdict."""

from dataclasses import replace

from cacheoracle.align.dumps import align
from cacheoracle.align.options import ReadOptions
from cacheoracle.align.pairing import pair_up
from cacheoracle.causes.findings import Evidence, Explanation
from cacheoracle.compare.comparison import Comparison
from cacheoracle.compare.context import compare_provenance, compare_state, compare_tokens
from cacheoracle.compare.stream import compare, compare_all
from cacheoracle.judge.health import Concern, concerns_of, merged
from cacheoracle.judge.result import Criteria, Outcome, Result, Verdict, combine_verdicts
from cacheoracle.progress import progress
from cacheoracle.tensors.dump import Dump


def judge(native: Dump, oracle: Dump, criteria: Criteria | None = None, options: ReadOptions | None = None) -> Result:
    criteria, options = criteria or Criteria(), options or ReadOptions()
    native, oracle = align(native, oracle, options)
    tokens = compare_tokens(native, oracle)
    if tokens and options.positions and (options.positions[1] or max(tokens.lengths)) <= tokens.position:
        tokens = None  # the declared rows come before the prompts part, and no row depends on a later token
    provenance = compare_provenance(native, oracle)
    pairing = pair_up(native, oracle, options)
    state = compare_state(native, oracle, pairing.stages)
    with progress("Comparing", sum(pair.oracle.size for pair in pairing.pairs)) as advance:
        outcomes = [_outcome(stored, criteria) for stored in compare_all(pairing.pairs, criteria.tolerance, advance)]

    verdicts = {outcome.verdict for outcome in outcomes}
    incomplete = criteria.complete and bool(pairing.missing)
    other_fault = bool(tokens or state.differences or incomplete)
    verdict: Verdict = "different" if other_fault else combine_verdicts(verdicts)

    explanation = Explanation()
    if verdict != "identical" and (criteria.explain or criteria.accept_noise):
        from cacheoracle.causes.explain import explain  # imported late: a pass has no use for it

        # What a snapshot did is no cause of a real difference, so those pairs count as equal beside one.
        comparisons = [
            replace(outcome.comparison, pair=outcome.comparison.pair.before_snapshot(), differing=0, elements=[])
            if outcome.verdict == "measurement" and verdict != "measurement"
            else outcome.comparison
            for outcome in outcomes
        ]
        with progress("Looking for the cause"):
            explanation = explain(Evidence(native, oracle, comparisons, tokens, state.differences, criteria.floor))

    concerns = _concerns(outcomes)
    if criteria.accept_noise and verdict == "different" and not other_fault and _only_noise(outcomes, explanation):
        verdict = "within-tolerance"
    notes = list(dict.fromkeys([*native.notes, *oracle.notes, *pairing.notes]))
    return Result(
        verdict,
        native,
        oracle,
        criteria,
        outcomes,
        pairing.missing,
        tokens,
        state,
        provenance,
        explanation,
        concerns,
        notes,
    )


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
    return Outcome(decisive, "within-tolerance" if tolerated else "different", stored)


def _only_noise(outcomes: list[Outcome], explanation: Explanation) -> bool:
    """Whatever the causes say, noise explains no missing rows, no unseen bytes, no NaN and no other integer."""
    unequal = [outcome.comparison for outcome in outcomes if outcome.verdict == "different"]
    return [cause.id for cause in explanation.causes] == ["rounding-noise"] and not any(
        found.differing is None
        or found.pair.lengths
        or found.non_finite
        or not (found.pair.dtype.is_float or found.pair.name.endswith(".codes"))
        for found in unequal
    )


def _concerns(outcomes: list[Outcome]) -> list[Concern]:
    found = [outcome.stored for outcome in outcomes]
    native = ((replace(each.pair.native, stage=each.pair.stage), each.raw_a, each.health_a) for each in found)
    oracle = ((replace(each.pair.oracle, stage=each.pair.stage), each.raw_b, each.health_b) for each in found)
    return merged(concerns_of(native, "native"), concerns_of(oracle, "oracle"))
