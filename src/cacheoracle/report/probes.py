"""For dumps of probes: between which two the difference arises."""

from typing import NamedTuple

from cacheoracle.compare.comparison import Comparison
from cacheoracle.judge.result import Result
from cacheoracle.report.sentences import origin


class Boundary(NamedTuple):
    first: str  # the first probe that differs
    last_clean: str | None  # the one before it
    first_above_noise: str | None = None  # where that is a later one
    last_within_noise: str | None = None


def holds_probes(result: Result) -> bool:
    if result.native.in_execution_order or result.oracle.in_execution_order:
        return True
    tensors = [outcome.comparison.pair.oracle for outcome in result.outcomes]
    return len(tensors) > 1 and not any(each.layer is not None or each.name in ("logits", "hidden") for each in tensors)


def probe_boundary(result: Result) -> Boundary | None:
    first, source = result.first, origin(result)
    if first is None or source is None or not holds_probes(result):
        return None
    order = [outcome.comparison for outcome in result.outcomes]
    several_stages = len({each.pair.stage for each in order}) > 1

    def with_previous(found: Comparison) -> tuple[str, str | None]:
        at = order.index(found)
        names = [each.pair.label if several_stages else each.pair.name for each in order[max(at - 1, 0) : at + 1]]
        return names[-1], names[0] if at else None

    if source is first:
        return Boundary(*with_previous(first))
    return Boundary(*with_previous(first), *with_previous(source))


def boundary_lines(result: Result) -> list[str]:
    boundary = probe_boundary(result)
    if boundary is None:
        return []
    before = f"the last clean one is {boundary.last_clean}" if boundary.last_clean else "no probe comes before it"
    lines = [f"The first probe that differs is {boundary.first}; {before}."]
    if boundary.first_above_noise:
        lines.append(
            f"The first above the noise is {boundary.first_above_noise}; "
            f"the last within it is {boundary.last_within_noise}."
        )
    return lines
