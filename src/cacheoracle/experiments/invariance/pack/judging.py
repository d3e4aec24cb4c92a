"""A1, A2, B, A3, whoever ran them."""

from collections.abc import Sequence

from cacheoracle.experiments.invariance.checks import Checker, finite
from cacheoracle.experiments.invariance.pack.batches import Digests, Runs
from cacheoracle.experiments.invariance.results import Check
from cacheoracle.text import counted, some

_SIDES = {"A2": "A2, alone again", "A3": "A3, alone after the batch", "B": "B, batched"}


def judge_phases(checker: Checker, runs: Runs, requests: Sequence[str]) -> int | None:
    """Add every check. Return the number of a request that batching changed, by more than rounding if any was."""

    def against_first(phase: str, verb: str) -> list[Check]:
        checks = []
        for request in requests:
            pair = runs.dumps[f"{phase}/{request}"], runs.dumps[f"A1/{request}"]
            checks.append(checker.compare(f"{phase} {verb} A1 for {request}", *pair, (_SIDES[phase], "A1, alone")))
        return checks

    checker.add(finite(runs.dumps))
    checker.add(_same_weights(runs.weights))
    unsteady = [phase for phase in ("A2", "A3") if not all(check.passed for check in against_first(phase, "repeats"))]
    if unsteady:
        reason = f"{' and '.join(unsteady)} did not repeat A1, so a difference in B would not show what batching does."
        checker.add(Check("B equals A1", None, reason))
        return None
    moved = {number: check.rounding for number, check in enumerate(against_first("B", "equals")) if not check.passed}
    return min(moved, key=moved.__getitem__, default=None)


def _same_weights(weights: tuple[Digests, Digests] | None) -> Check:
    name = "the weights and adapters are unchanged"
    if weights is None:
        return Check(name, None, "No digests of them were given.")
    before, after = weights
    if moved := [key for key in before | after if before.get(key) != after.get(key)]:
        return Check(name, False, f"The digest changed between A1 and A3: {some(moved)}.")
    return Check(name, True, f"Equal before and after: {counted(len(before), 'digest')}.")
