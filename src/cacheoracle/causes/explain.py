"""From the evidence to its causes."""

from cacheoracle.causes.findings import Cause, Evidence, Explanation


def explain(evidence: Evidence) -> Explanation:
    first = next((found.pair for found in evidence.comparisons if not found.equal), None)
    if first is None:
        return Explanation()
    return Explanation([Cause("unknown", "pattern", stage=first.stage, tensor=first.name)])
