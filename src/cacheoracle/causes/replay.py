"""Testing a hypothesis: replay it, compare again, and grade what is left. Every detector's proposals come here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from cacheoracle.causes import thresholds as th
from cacheoracle.causes.analysis import ErrorAnalysis
from cacheoracle.causes.findings import Cause, Proof
from cacheoracle.causes.pair import TensorPair
from cacheoracle.causes.stage import StageState
from cacheoracle.text import percent

Replay = Callable[[TensorPair], TensorPair | None]  # None for a tensor to which it cannot apply
Outcome = Literal["noise", "most rows", "smaller"]  # a replay leaves only noise, mends most rows, or cuts the error


@dataclass(frozen=True)
class Hypothesis:
    """A possible cause, and the way to test it.

    `cause.proof` is the best grade that it can earn. A replay can only lower it. Without a replay it stands, so it is
    "pattern" unless the dumps themselves show the fact, as they show the sign of a zero.

    The scope says where the replay applies. A "computed" fault is replayed on the tested tensor alone. "misplaced" data
    is put back in every tensor in which that helps, and the search goes on with those. "rounded" values must come out
    equal in their bits, in any number of tensors, and "all rounded" values in every tensor that differs.
    """

    cause: Cause
    tested_on: ErrorAnalysis | None = None
    replay: Replay | None = None
    scope: Literal["computed", "misplaced", "rounded", "all rounded"] = "computed"
    tainted: Mapping[str, int] = field(default_factory=dict)  # tensors that it explains from a position on
    settled: Sequence[str] = ()  # tensors that it explains whole
    fitted_numbers: int = 0  # how many numbers were chosen to make the replay match
    repaired: Sequence[TensorPair] = ()  # once it is confirmed: the tensors with the fault undone


Detector = Callable[[StageState, ErrorAnalysis], Iterable[Hypothesis]]  # gives the likeliest hypothesis first


def confirm(state: StageState, hypotheses: Iterable[Hypothesis]) -> Hypothesis | None:
    """Return the first hypothesis that leaves only noise, graded. Failing that, return the one that leaves least."""
    partial: list[tuple[Hypothesis, ErrorAnalysis, Outcome]] = []
    for hypothesis in hypotheses:
        if hypothesis.tested_on is None or hypothesis.replay is None:
            if partial:
                break
            return hypothesis
        before, original = hypothesis.tested_on, state.pairs[hypothesis.tested_on.pair.name]
        if (replayed := hypothesis.replay(original)) is None:
            continue
        if hypothesis.scope in ("rounded", "all rounded"):
            if replayed.marked_if_equal().equal and (confirmed := _graded_rounding(state, hypothesis, original)):
                return confirmed
            continue
        # A few rows are enough to dismiss most hypotheses.
        replayed = replayed.cut(before.pair.rows)
        if replayed.sample_error() >= th.CLOSER * (error := before.pair.sample_error()) and error > before.noise.limit:
            continue
        after = before.of(replayed)
        if hypothesis.fitted_numbers and _evidence(before, after) < th.EVIDENCE * hypothesis.fitted_numbers:
            continue
        if (outcome := outcome_of(before, after)) == "noise":
            return _graded(state, hypothesis, after, outcome)
        if outcome:
            partial.append((hypothesis, after, outcome))
    return _graded(state, *min(partial, key=lambda each: each[1].error)) if partial else None


def outcome_of(before: ErrorAnalysis, after: ErrorAnalysis) -> Outcome | None:
    """Return how well a replay worked, or None if it did not."""
    if after.damage is None:
        kept_data = after.profile.energy > before.profile.energy / th.LOST_ENERGY
        return "noise" if after.error < th.REPLAY_GAIN * before.error and kept_data else None
    if before.damage is None or after.pair.rows != before.pair.rows:
        return None
    wrong = before.profile.by_row > th.WRONG_ROW * before.noise.limit
    mended = wrong & (after.profile.by_row <= before.noise.limit) & (after.profile.row_oracle > 0)
    if np.count_nonzero(mended) > max(th.MENDED_ROWS * np.count_nonzero(wrong), th.MENDED_BY_CHANCE):
        return "most rows"
    return "smaller" if after.error < th.PARTIAL_GAIN * before.error and not before.noise.inherited else None


def _evidence(before: ErrorAnalysis, after: ErrorAnalysis) -> float:
    """Return how unlikely it is, in nats, that a replay cuts the error this much by chance.

    A guess comes r times closer in n elements with a chance of about r to the power -n.
    """
    rows, least = after.profile.rows.size, th.EVIDENCE_FLOORS * before.noise.floor
    closer = np.maximum(before.profile.by_row[:rows], least) / np.maximum(after.profile.by_row, least)
    return float(np.log(closer).sum()) * after.pair.width


def _graded(state: StageState, hypothesis: Hypothesis, after: ErrorAnalysis, outcome: Outcome) -> Hypothesis:
    """A cause is exact only if every bit of every tensor that it explains was replayed."""
    cause, name = replace(hypothesis.cause, residual=after.error), after.pair.name
    pairs = _replayed_pairs(state, hypothesis, name)
    if cause.proof == "exact" and after.error == 0:
        pairs = [pair.marked_if_equal() if state.budget.spend("bit tests", pair.size) else pair for pair in pairs]
    proof: Proof = "exact" if cause.proof == "exact" and all(pair.equal for pair in pairs) else "fit"
    if after.noise.inherited or after.error > after.noise.limit or cause.proof == "pattern":
        left = f"With that undone, an error of {percent(after.error)} is left."
        cause = replace(cause, proof="pattern", summary=f"{cause.summary} {left}")
    else:
        cause = replace(cause, proof=proof)
    if hypothesis.scope == "misplaced":
        counts = {"tensors": len(pairs), "exact_tensors": sum(pair.equal for pair in pairs)}
        return replace(hypothesis, cause=replace(cause, details=cause.details | counts), repaired=pairs)
    if name in hypothesis.tainted or name in hypothesis.settled:
        return replace(hypothesis, cause=cause)
    if outcome == "most rows":  # the other rows may have a cause of their own
        return replace(hypothesis, cause=cause, repaired=[replace(pair, uncut=None) for pair in pairs])
    return replace(hypothesis, cause=cause, settled=[*hypothesis.settled, name])


def _replayed_pairs(state: StageState, hypothesis: Hypothesis, tested: str) -> list[TensorPair]:
    """Replay each tensor that has the fault. Keys follow their values unless that makes them worse."""
    replayed: dict[str, TensorPair] = {}
    pairs = state.pairs.values() if hypothesis.scope == "misplaced" else [state.pairs[tested]]
    for pair in sorted(pairs, key=lambda each: each.role != "values"):
        unexplained = pair.numeric and not pair.equal and pair.name not in state.settled
        if not (unexplained and hypothesis.replay and (undone := hypothesis.replay(pair))):
            continue
        if pair.name != tested and not undone.equal:
            before = pair.sample_error()
            follows = before > th.OTHER_DATA and any(mate.name in replayed for mate in state.layer_of(pair))
            if undone.sample_error() >= before * (th.KEYS_FOLLOW if follows else th.REPLAY_HELPS):
                continue
        replayed[pair.name] = undone
    return list(replayed.values())


def _graded_rounding(state: StageState, hypothesis: Hypothesis, tested: TensorPair) -> Hypothesis | None:
    """Find the other tensors that the same rounding explains. Beyond the budget, only their first rows are tested."""
    names, exact = [tested.name], True
    for pair in state.pairs.values():
        if pair is tested or not (pair.numeric and not pair.equal and hypothesis.replay):
            continue
        whole, replayed = state.budget.spend("bit tests", 4 * pair.size), hypothesis.replay(pair)
        if replayed and replayed.cut(pair.rows if whole else pair.sample_rows()[0][1]).marked_if_equal().equal:
            names.append(pair.name)
            exact &= whole
        elif hypothesis.scope == "all rounded":
            return None
    cause = replace(hypothesis.cause, proof="exact" if exact else "fit", residual=0.0, details={"tensors": len(names)})
    return replace(hypothesis, cause=cause, settled=names)
